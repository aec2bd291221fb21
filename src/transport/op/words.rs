//! Moves values into and out of records one word at a time.
//!
//! A load that spans two recent stores waits for every store before them, and so for a ring's cache
//! line. Volatile accesses keep the compiler from making such loads, here and in the caller.

use std::{
    array,
    mem::{self, MaybeUninit},
    ptr,
};

use crate::transport::{memory::Buffer, wire::Status};

type Words = [MaybeUninit<u64>; 2];

#[inline(always)]
fn read<T: Copy>(field: &T) -> T {
    // SAFETY: it is a reference.
    unsafe { ptr::read_volatile(field) }
}

#[inline(always)]
pub fn status(Status { peer, tag, data, len }: &Status) -> Status {
    let data = data.is_some().then_some(data.unwrap_or(0));
    Status { peer: read(peer), tag: read(tag), data, len: read(len) }
}

/// Leaks what was in `place`.
#[inline(always)]
pub fn write(place: &mut Option<Buffer>, buffer: Option<Buffer>) {
    let place = ptr::from_mut(place).cast::<MaybeUninit<u64>>();
    // SAFETY: all of the value is moved to a place of its type.
    unsafe {
        let words = mem::transmute::<Option<Buffer>, Words>(buffer);
        (0..2).for_each(|at| place.add(at).write_volatile(words[at]));
    }
}

#[inline(always)]
pub fn take(place: &mut Option<Buffer>) -> Option<Buffer> {
    place.as_ref()?;
    let place = ptr::from_mut(place);
    // SAFETY: all of the value is moved out, and its place is then overwritten.
    unsafe {
        let words: Words = array::from_fn(|at| read(&(*place.cast::<Words>())[at]));
        place.write(None);
        mem::transmute::<Words, Option<Buffer>>(words)
    }
}
