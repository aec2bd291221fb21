//! The data calls of `FI_RMA`. Each gathers its arguments into an [`Access`].

use std::ptr;

use super::arguments::{Context, Descriptor, Sink, Source, buffer, required, single};
use crate::{
    endpoint::Flags,
    errno::{Errno, Result, require},
    rma::{Access, Operation},
    sys::*,
};

pub static CALLS: fi_ops_rma = data_calls!(fi_ops_rma {
    read(buf: Sink, len: usize, _desc: Descriptor, from: u64, offset: u64, key: u64, context: Context)
        => access(Access::new(reading((buf, len)), [from, offset, key], context), Flags::Default);
    readv(iov: *const iovec, _desc: *mut Descriptor, count: usize, from: u64, offset: u64, key: u64,
        context: Context)
        => access(Access::new(reading(buffer(iov, count)?), [from, offset, key], context),
            Flags::Default);
    readmsg(message: *const fi_msg_rma, flags: u64)
        => access(described(message, reading, 0)?, Flags::Given(flags));
    write(buf: Source, len: usize, _desc: Descriptor, to: u64, offset: u64, key: u64, context: Context)
        => access(Access::new(writing((buf.cast_mut(), len)), [to, offset, key], context),
            Flags::Default);
    writev(iov: *const iovec, _desc: *mut Descriptor, count: usize, to: u64, offset: u64, key: u64,
        context: Context)
        => access(Access::new(writing(buffer(iov, count)?), [to, offset, key], context),
            Flags::Default);
    writemsg(message: *const fi_msg_rma, flags: u64)
        => access(described(message, writing, flags)?, Flags::Given(flags));
    writedata(buf: Source, len: usize, _desc: Descriptor, data: u64, to: u64, offset: u64, key: u64,
        context: Context)
        => access(Access::new(writing((buf.cast_mut(), len)), [to, offset, key], context)
            .carrying(data, FI_REMOTE_CQ_DATA), Flags::Default);
    inject(buf: Source, len: usize, to: u64, offset: u64, key: u64)
        => access(Access::new(writing((buf.cast_mut(), len)), [to, offset, key], ptr::null_mut()),
            Flags::Inject);
    injectdata(buf: Source, len: usize, data: u64, to: u64, offset: u64, key: u64)
        => access(Access::new(writing((buf.cast_mut(), len)), [to, offset, key], ptr::null_mut())
            .carrying(data, FI_REMOTE_CQ_DATA), Flags::Inject);
});

fn reading((start, len): (Sink, usize)) -> (Operation, usize) {
    (Operation::Read { into: start.cast() }, len)
}

fn writing((start, len): (Sink, usize)) -> (Operation, usize) {
    (Operation::Write { from: start.cast() }, len)
}

unsafe fn described(
    message: *const fi_msg_rma,
    operation: fn((Sink, usize)) -> (Operation, usize),
    flags: u64,
) -> Result<Access> {
    // SAFETY: the contract.
    unsafe {
        let fi_msg_rma { msg_iov, iov_count, addr, rma_iov, rma_iov_count, context, data, .. } =
            *required(message)?;
        let local = buffer(msg_iov, iov_count)?;
        let remote =
            single(rma_iov, rma_iov_count)?.unwrap_or(fi_rma_iov { addr: 0, len: 0, key: 0 });
        require(local.1 <= remote.len, Errno::INVALID)?;
        Ok(Access::new(operation(local), [addr, remote.addr, remote.key], context)
            .carrying(data, flags))
    }
}
