//! libfabric's atomic operations, on its datatypes.

use std::{
    cmp::Ordering,
    sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst},
};

// An element's bytes are the low ones of a `u128`, and peers send them as they lie in memory.
const _: () = assert!(cfg!(target_endian = "little"));

/// Which of libfabric's calls an operation comes by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// `fi_atomic`, which returns nothing.
    Update,
    Fetch,
    Compare,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Signed,
    Unsigned,
    Real,
    Complex,
}

/// The kind and size of each `fi_datatype`. Rust has no `long double`.
const DATATYPES: [Option<(Kind, u8)>; 16] = {
    use Kind::*;
    [
        Some((Signed, 1)),
        Some((Unsigned, 1)),
        Some((Signed, 2)),
        Some((Unsigned, 2)),
        Some((Signed, 4)),
        Some((Unsigned, 4)),
        Some((Signed, 8)),
        Some((Unsigned, 8)),
        Some((Real, 4)),
        Some((Real, 8)),
        Some((Complex, 8)),
        Some((Complex, 16)),
        None,
        None,
        Some((Signed, 16)),
        Some((Unsigned, 16)),
    ]
};

/// Declares the operations in the order of `fi_op`.
macro_rules! operations {
    ($($name:ident)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        enum Operation { $($name),* }
        const OPERATIONS: &[Operation] = &[$(Operation::$name),*];
    };
}

operations! {
    Min Max Sum Product Or And BitOr BitAnd Xor BitXor Read Write
    SwapEqual SwapUnequal SwapAtMost SwapLess SwapAtLeast SwapGreater SwapMasked Difference
}

/// An operation and a datatype that go together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    family: Family,
    operation: Operation,
    datatype: u8,
    kind: Kind,
    size: u8,
}

impl Atomic {
    /// From an `fi_datatype` and an `fi_op`.
    pub fn new(family: Family, datatype: u32, operation: u32) -> Option<Self> {
        use Operation::*;
        let (kind, size) = (*DATATYPES.get(datatype as usize)?)?;
        let operation = *OPERATIONS.get(operation as usize)?;
        let suits_datatype = match operation {
            BitOr | BitAnd | BitXor | SwapMasked => matches!(kind, Kind::Signed | Kind::Unsigned),
            Min | Max | SwapAtMost | SwapLess | SwapAtLeast | SwapGreater => kind != Kind::Complex,
            _ => true,
        };
        let suits_family = match operation {
            Read => family == Family::Fetch,
            SwapEqual | SwapUnequal | SwapAtMost | SwapLess | SwapAtLeast | SwapGreater
            | SwapMasked => family == Family::Compare,
            _ => family != Family::Compare,
        };
        let atomic = Self { family, operation, datatype: datatype as u8, kind, size };
        (suits_datatype && suits_family).then_some(atomic)
    }

    /// The `fi_datatype` and the `fi_op`.
    pub fn numbers(self) -> [u8; 2] {
        [self.datatype, self.operation as u8]
    }

    pub fn family(self) -> Family {
        self.family
    }

    /// Of one element.
    pub fn size(self) -> usize {
        self.size.into()
    }

    pub fn writes(self) -> bool {
        self.operation != Operation::Read
    }

    /// The bytes of operands, and of values to compare, that go with `len` bytes of memory.
    pub fn inputs(self, len: usize) -> [usize; 2] {
        [self.writes(), self.family == Family::Compare].map(|is_used| usize::from(is_used) * len)
    }

    /// The most memory whose inputs, and whose old values, fit in `room`.
    pub fn most_bytes(self, room: usize) -> usize {
        if self.family == Family::Compare { room / 2 } else { room }
    }

    /// Updates each element of the `old.len()` bytes at `memory`, and leaves in `old` what it held.
    ///
    /// Aligned elements of up to 8 bytes change by the processor's atomics, so those of other domains
    /// and processes that share the memory are respected.
    ///
    /// # Safety
    /// The bytes are readable, and writable if the operation [writes](Atomic::writes).
    pub unsafe fn apply(self, memory: *mut u8, operands: &[u8], compares: &[u8], old: &mut [u8]) {
        macro_rules! each_element {
            ($bits:ty $(, $atomic:ty)?) => {{
                let input = |bytes: &[u8], index: usize| {
                    let element = bytes.as_chunks().0.get(index);
                    element.map_or(0, |&element| <$bits>::from_le_bytes(element).into())
                };
                for (index, old) in old.as_chunks_mut().0.iter_mut().enumerate() {
                    let (operand, compare) = (input(operands, index), input(compares, index));
                    let update = |held: $bits| {
                        let new = self.combine(size_of::<$bits>(), held.into(), operand, compare);
                        Some(new as $bits).filter(|&new| new != held)
                    };
                    let at = memory.cast::<$bits>().wrapping_add(index);
                    $(if at.cast::<$atomic>().is_aligned() {
                        // SAFETY: the caller's contract, and it is aligned. A read stores nothing.
                        let held = unsafe { <$atomic>::from_ptr(at) }.fetch_update(SeqCst, SeqCst, update);
                        *old = held.unwrap_or_else(|unchanged| unchanged).to_le_bytes();
                        continue;
                    })?
                    // SAFETY: the caller's contract.
                    let held = unsafe { at.read_unaligned() };
                    // SAFETY: as above. A read changes nothing, and so stores nothing.
                    update(held).inspect(|&new| unsafe { at.write_unaligned(new) });
                    *old = held.to_le_bytes();
                }
            }};
        }
        match self.size {
            1 => each_element!(u8, AtomicU8),
            2 => each_element!(u16, AtomicU16),
            4 => each_element!(u32, AtomicU32),
            8 => each_element!(u64, AtomicU64),
            _ => each_element!(u128),
        }
    }

    /// What an element of `size` bytes becomes. Only that many bytes of the result count.
    #[inline(always)]
    fn combine(self, size: usize, held: u128, operand: u128, compare: u128) -> u128 {
        use Operation::*;
        let element = Element { kind: self.kind, size };
        let swap_if = |holds| if holds { operand } else { held };
        let order = || element.compare(compare, held);
        let is_true = |bits| element.compare(bits, 0) != Some(Ordering::Equal);
        match self.operation {
            Min => swap_if(element.compare(operand, held).is_some_and(Ordering::is_lt)),
            Max => swap_if(element.compare(operand, held).is_some_and(Ordering::is_gt)),
            Sum => element.by_parts(held, operand, u128::wrapping_add, |a, b| a + b),
            Difference => element.by_parts(held, operand, u128::wrapping_sub, |a, b| a - b),
            Product => element.multiply(held, operand),
            Or => element.truth(is_true(held) || is_true(operand)),
            And => element.truth(is_true(held) && is_true(operand)),
            Xor => element.truth(is_true(held) != is_true(operand)),
            BitOr => held | operand,
            BitAnd => held & operand,
            BitXor => held ^ operand,
            Read => held,
            Write => operand,
            SwapEqual => swap_if(order() == Some(Ordering::Equal)),
            SwapUnequal => swap_if(order() != Some(Ordering::Equal)),
            SwapAtMost => swap_if(order().is_some_and(Ordering::is_le)),
            SwapLess => swap_if(order().is_some_and(Ordering::is_lt)),
            SwapAtLeast => swap_if(order().is_some_and(Ordering::is_ge)),
            SwapGreater => swap_if(order().is_some_and(Ordering::is_gt)),
            SwapMasked => operand & compare | held & !compare,
        }
    }
}

/// Arithmetic on the bits of one datatype. A `float` is computed as a `double` and rounded, which
/// gives the same for one sum or product.
#[derive(Clone, Copy)]
struct Element {
    kind: Kind,
    size: usize,
}

impl Element {
    fn is_integer(self) -> bool {
        matches!(self.kind, Kind::Signed | Kind::Unsigned)
    }

    fn is_single(self) -> bool {
        self.size == if self.kind == Kind::Complex { 8 } else { 4 }
    }

    /// The real and the imaginary part, which for a real number is zero.
    #[inline(always)]
    fn parts(self, bits: u128) -> [f64; 2] {
        if self.is_single() {
            [bits, bits >> 32].map(|part| f32::from_bits(part as u32).into())
        } else {
            [bits, bits >> 64].map(|part| f64::from_bits(part as u64))
        }
    }

    #[inline(always)]
    fn bits(self, real: f64, imaginary: f64) -> u128 {
        if self.is_single() {
            u128::from((real as f32).to_bits()) | u128::from((imaginary as f32).to_bits()) << 32
        } else {
            u128::from(real.to_bits()) | u128::from(imaginary.to_bits()) << 64
        }
    }

    #[inline(always)]
    fn truth(self, holds: bool) -> u128 {
        if self.is_integer() { holds.into() } else { self.bits(holds.into(), 0.0) }
    }

    #[inline(always)]
    fn compare(self, a: u128, b: u128) -> Option<Ordering> {
        let signed = |bits: u128| (bits << (128 - 8 * self.size)).cast_signed();
        match self.kind {
            Kind::Signed => Some(signed(a).cmp(&signed(b))),
            Kind::Unsigned => Some(a.cmp(&b)),
            Kind::Real | Kind::Complex => self.parts(a).partial_cmp(&self.parts(b)),
        }
    }

    #[inline(always)]
    fn by_parts(
        self,
        a: u128,
        b: u128,
        integer: impl Fn(u128, u128) -> u128,
        real: impl Fn(f64, f64) -> f64,
    ) -> u128 {
        let (x, y) = (self.parts(a), self.parts(b));
        if self.is_integer() {
            integer(a, b)
        } else {
            self.bits(real(x[0], y[0]), real(x[1], y[1]))
        }
    }

    #[inline(always)]
    fn multiply(self, a: u128, b: u128) -> u128 {
        if self.kind != Kind::Complex {
            return self.by_parts(a, b, u128::wrapping_mul, |a, b| a * b);
        }
        let ([p, q], [r, s]) = (self.parts(a), self.parts(b));
        let times = |x: f64, y: f64| if self.is_single() { ((x * y) as f32).into() } else { x * y };
        self.bits(times(p, r) - times(q, s), times(p, s) + times(q, r))
    }
}
