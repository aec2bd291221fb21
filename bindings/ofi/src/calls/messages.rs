//! The data calls of `FI_TAGGED` and `FI_MSG`. Each gathers its arguments into a [`Transfer`].

use std::ptr;

use super::arguments::{Context, Descriptor, Sink, Source, buffer, required};
use crate::{endpoint::Flags, errno::Result, messages::Transfer, sys::*};

pub static TAGGED: fi_ops_tagged = data_calls!(fi_ops_tagged {
    recv(buf: Sink, len: usize, _desc: Descriptor, from: u64, tag: u64, ignore: u64, context: Context)
        => recv(flat(buf, len, from, context).tagged(tag, ignore), Flags::Default);
    recvv(iov: *const iovec, _desc: *mut Descriptor, count: usize, from: u64, tag: u64, ignore: u64,
        context: Context) => recv(vectored(iov, count, from, context)?.tagged(tag, ignore), Flags::Default);
    recvmsg(message: *const fi_msg_tagged, flags: u64)
        => recv(tagged_message(message, flags)?, Flags::Given(flags));
    send(buf: Source, len: usize, _desc: Descriptor, to: u64, tag: u64, context: Context)
        => send(flat(buf, len, to, context).tagged(tag, 0), Flags::Default);
    sendv(iov: *const iovec, _desc: *mut Descriptor, count: usize, to: u64, tag: u64, context: Context)
        => send(vectored(iov, count, to, context)?.tagged(tag, 0), Flags::Default);
    sendmsg(message: *const fi_msg_tagged, flags: u64)
        => send(tagged_message(message, flags)?, Flags::Given(flags));
    senddata(buf: Source, len: usize, _desc: Descriptor, data: u64, to: u64, tag: u64, context: Context)
        => send(flat(buf, len, to, context).tagged(tag, 0).carrying(data), Flags::Default);
    inject(buf: Source, len: usize, to: u64, tag: u64)
        => send(flat(buf, len, to, ptr::null_mut()).tagged(tag, 0), Flags::Inject);
    injectdata(buf: Source, len: usize, data: u64, to: u64, tag: u64)
        => send(flat(buf, len, to, ptr::null_mut()).tagged(tag, 0).carrying(data), Flags::Inject);
});

pub static UNTAGGED: fi_ops_msg = data_calls!(fi_ops_msg {
    recv(buf: Sink, len: usize, _desc: Descriptor, from: u64, context: Context)
        => recv(flat(buf, len, from, context), Flags::Default);
    recvv(iov: *const iovec, _desc: *mut Descriptor, count: usize, from: u64, context: Context)
        => recv(vectored(iov, count, from, context)?, Flags::Default);
    recvmsg(message: *const fi_msg, flags: u64)
        => recv(plain_message(required(message)?, flags)?, Flags::Given(flags));
    send(buf: Source, len: usize, _desc: Descriptor, to: u64, context: Context)
        => send(flat(buf, len, to, context), Flags::Default);
    sendv(iov: *const iovec, _desc: *mut Descriptor, count: usize, to: u64, context: Context)
        => send(vectored(iov, count, to, context)?, Flags::Default);
    sendmsg(message: *const fi_msg, flags: u64)
        => send(plain_message(required(message)?, flags)?, Flags::Given(flags));
    senddata(buf: Source, len: usize, _desc: Descriptor, data: u64, to: u64, context: Context)
        => send(flat(buf, len, to, context).carrying(data), Flags::Default);
    inject(buf: Source, len: usize, to: u64) => send(flat(buf, len, to, ptr::null_mut()), Flags::Inject);
    injectdata(buf: Source, len: usize, data: u64, to: u64)
        => send(flat(buf, len, to, ptr::null_mut()).carrying(data), Flags::Inject);
});

#[inline(always)]
fn flat(buffer: Source, len: usize, address: fi_addr_t, context: Context) -> Transfer {
    let buffer = buffer.cast_mut().cast();
    Transfer { interface: FI_MSG, buffer, len, address, tag: 0, ignore: 0, data: None, context }
}

#[inline(always)]
unsafe fn vectored(
    iov: *const iovec,
    count: usize,
    address: fi_addr_t,
    context: Context,
) -> Result<Transfer> {
    // SAFETY: the contract.
    unsafe { buffer(iov, count) }.map(|(start, len)| flat(start, len, address, context))
}

#[inline(always)]
unsafe fn plain_message(message: &fi_msg, flags: u64) -> Result<Transfer> {
    let fi_msg { msg_iov, iov_count, addr, context, data, .. } = *message;
    // SAFETY: the contract.
    let transfer = unsafe { vectored(msg_iov, iov_count, addr, context) }?;
    Ok(if flags & FI_REMOTE_CQ_DATA == 0 { transfer } else { transfer.carrying(data) })
}

#[inline(always)]
unsafe fn tagged_message(message: *const fi_msg_tagged, flags: u64) -> Result<Transfer> {
    // SAFETY: the contract.
    unsafe {
        let fi_msg_tagged { msg_iov, desc, iov_count, addr, tag, ignore, context, data } =
            *required(message)?;
        let plain = fi_msg { msg_iov, desc, iov_count, addr, context, data };
        Ok(plain_message(&plain, flags)?.tagged(tag, ignore))
    }
}
