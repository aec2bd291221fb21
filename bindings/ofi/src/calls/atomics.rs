//! The calls of `FI_ATOMIC`. Each data call gathers its arguments into an [`Access`].

use std::{ffi::c_int, ptr};

use super::arguments::{Context, Descriptor, Sink, Source, required, single, status};
use crate::{
    access::{Atomic, Family, INLINE},
    endpoint::Flags,
    errno::{Errno, Result, require},
    rma::{Access, Operation},
    sys::*,
};

type List = *const fi_ioc;
type Descriptors = *mut Descriptor;
type Datatype = fi_datatype;

pub static CALLS: fi_ops_atomic = data_calls!(fi_ops_atomic {
    write(buf: Source, count: usize, _desc: Descriptor, to: u64, offset: u64, key: u64,
        datatype: Datatype, op: fi_op, context: Context)
        => access(Access::new(update(flat(buf, count)).of(datatype, op)?, [to, offset, key], context),
            Flags::Default);
    writev(iov: List, _desc: Descriptors, count: usize, to: u64, offset: u64, key: u64,
        datatype: Datatype, op: fi_op, context: Context)
        => access(Access::new(update(listed(iov, count)?).of(datatype, op)?, [to, offset, key], context),
            Flags::Default);
    writemsg(message: *const fi_msg_atomic, flags: u64)
        => access(described(message, flags, update)?, Flags::Given(flags));
    inject(buf: Source, count: usize, to: u64, offset: u64, key: u64, datatype: Datatype, op: fi_op)
        => access(Access::new(update(flat(buf, count)).of(datatype, op)?, [to, offset, key],
            ptr::null_mut()), Flags::Inject);

    readwrite(buf: Source, count: usize, _desc: Descriptor, result: Sink, _desc2: Descriptor, to: u64,
        offset: u64, key: u64, datatype: Datatype, op: fi_op, context: Context)
        => access(Access::new(fetch(flat(buf, count), flat(result, count)).of(datatype, op)?,
            [to, offset, key], context), Flags::Default);
    readwritev(iov: List, _desc: Descriptors, count: usize, results: *mut fi_ioc, _desc2: Descriptors,
        result_count: usize, to: u64, offset: u64, key: u64, datatype: Datatype, op: fi_op,
        context: Context)
        => access(Access::new(fetch(listed(iov, count)?, listed(results, result_count)?)
            .of(datatype, op)?, [to, offset, key], context), Flags::Default);
    readwritemsg(message: *const fi_msg_atomic, results: *mut fi_ioc, _desc: Descriptors,
        result_count: usize, flags: u64)
        => access({
            let results = listed(results, result_count)?;
            described(message, flags, |operands| fetch(operands, results))?
        }, Flags::Given(flags));

    compwrite(buf: Source, count: usize, _desc: Descriptor, compares: Source, _desc2: Descriptor, result: Sink,
        _desc3: Descriptor, to: u64, offset: u64, key: u64, datatype: Datatype, op: fi_op, context: Context)
        => access(Access::new(compare(flat(buf, count), flat(compares, count), flat(result, count))
            .of(datatype, op)?, [to, offset, key], context), Flags::Default);
    compwritev(iov: List, _desc: Descriptors, count: usize, compares: List, _desc2: Descriptors,
        compare_count: usize, results: *mut fi_ioc, _desc3: Descriptors, result_count: usize, to: u64,
        offset: u64, key: u64, datatype: Datatype, op: fi_op, context: Context)
        => access(Access::new(compare(listed(iov, count)?, listed(compares, compare_count)?,
            listed(results, result_count)?).of(datatype, op)?, [to, offset, key], context),
            Flags::Default);
    compwritemsg(message: *const fi_msg_atomic, compares: List, _desc: Descriptors, compare_count: usize,
        results: *mut fi_ioc, _desc2: Descriptors, result_count: usize, flags: u64)
        => access({
            let (compares, results) = (listed(compares, compare_count)?, listed(results, result_count)?);
            described(message, flags, |operands| compare(operands, compares, results))?
        }, Flags::Given(flags));
} also
    writevalid: valid::<0>,
    readwritevalid: valid::<FI_FETCH_ATOMIC>,
    compwritevalid: valid::<FI_COMPARE_ATOMIC>
);

const UNSUPPORTED: Errno = Errno(libc::EOPNOTSUPP);
const NO_BUFFER: fi_ioc = fi_ioc { addr: ptr::null_mut(), count: 0 };

/// The local buffers of a call.
struct Buffers {
    family: Family,
    operands: fi_ioc,
    compares: fi_ioc,
    results: fi_ioc,
}

fn update(operands: fi_ioc) -> Buffers {
    Buffers { family: Family::Update, operands, compares: NO_BUFFER, results: NO_BUFFER }
}

fn fetch(operands: fi_ioc, results: fi_ioc) -> Buffers {
    Buffers { family: Family::Fetch, operands, compares: NO_BUFFER, results }
}

fn compare(operands: fi_ioc, compares: fi_ioc, results: fi_ioc) -> Buffers {
    Buffers { family: Family::Compare, operands, compares, results }
}

impl Buffers {
    /// The operation, and how many bytes it has.
    fn of(self, datatype: Datatype, op: fi_op) -> Result<(Operation, usize)> {
        let Self { family, operands, compares, results } = self;
        let atomic = Atomic::new(family, datatype, op).ok_or(UNSUPPORTED)?;
        let count = if atomic.writes() { operands.count } else { results.count };
        require(family == Family::Update || count <= results.count, Errno::INVALID)?;
        require(family != Family::Compare || count <= compares.count, Errno::INVALID)?;
        let [operands, compares, into] = [operands, compares, results].map(|it| it.addr.cast());
        let operation = Operation::Atomic { atomic, operands, compares, into };
        Ok((operation, count.saturating_mul(atomic.size())))
    }
}

fn flat(start: Source, count: usize) -> fi_ioc {
    fi_ioc { addr: start.cast_mut(), count }
}

unsafe fn listed(list: List, count: usize) -> Result<fi_ioc> {
    // SAFETY: the contract.
    Ok(unsafe { single(list, count) }?.unwrap_or(NO_BUFFER))
}

unsafe fn described(
    message: *const fi_msg_atomic,
    flags: u64,
    buffers: impl FnOnce(fi_ioc) -> Buffers,
) -> Result<Access> {
    // SAFETY: the contract.
    unsafe {
        let it = required(message)?;
        // A read has no operands, and programs count them all the same.
        let operands =
            if it.msg_iov.is_null() { NO_BUFFER } else { listed(it.msg_iov, it.iov_count)? };
        let remote = single(it.rma_iov, it.rma_iov_count)?.ok_or(Errno::INVALID)?;
        let mut buffers = buffers(operands);
        require(operands.addr.is_null() || operands.count <= remote.count, Errno::INVALID)?;
        buffers.results.count = buffers.results.count.min(remote.count);
        let operation = buffers.of(it.datatype, it.op)?;
        Ok(Access::new(operation, [it.addr, remote.addr, remote.key], it.context)
            .carrying(it.data, flags))
    }
}

fn limits(datatype: Datatype, op: fi_op, flags: u64) -> Result<fi_atomic_attr> {
    let family = match flags {
        0 => Family::Update,
        FI_FETCH_ATOMIC => Family::Fetch,
        FI_COMPARE_ATOMIC => Family::Compare,
        _ if flags & FI_TAGGED != 0 => return Err(UNSUPPORTED),
        _ => return Err(Errno(FI_EBADFLAGS)),
    };
    let atomic = Atomic::new(family, datatype, op).ok_or(UNSUPPORTED)?;
    Ok(fi_atomic_attr { count: atomic.most_bytes(INLINE) / atomic.size(), size: atomic.size() })
}

pub unsafe extern "C" fn query(
    _: *mut fid_domain,
    datatype: Datatype,
    op: fi_op,
    out: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    // SAFETY: the contract.
    let out = unsafe { out.as_mut() };
    status(|| {
        limits(datatype, op, flags).map(|limits| out.into_iter().for_each(|out| *out = limits))
    })
}

unsafe extern "C" fn valid<const FLAGS: u64>(
    _: *mut fid_ep,
    datatype: Datatype,
    op: fi_op,
    count: *mut usize,
) -> c_int {
    // SAFETY: the contract.
    let out = unsafe { count.as_mut() };
    status(|| limits(datatype, op, FLAGS).map(|it| out.into_iter().for_each(|out| *out = it.count)))
}
