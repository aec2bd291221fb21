//! The data calls of `FI_TAGGED` and `FI_MSG`. Each gathers its arguments into a [`Transfer`].

use std::{ffi::c_void, ptr};

use super::{endpoint::enter, required, status};
use crate::{
    errno::{Errno, Result},
    state::Transfer,
    sys::*,
};

/// Defines the calls of a table. After `=>` comes the function that serves the call.
macro_rules! data_calls {
    ($table:ident { $(
        $name:ident($($argument:tt: $kind:ty),*) => $serve:ident($($input:expr),+);
    )* }) => {{
        $(unsafe extern "C" fn $name(handle: *mut fid_ep, $($argument: $kind),*) -> isize {
            // SAFETY: the contract.
            status(#[inline(always)] || unsafe { $serve(handle, $($input),+) }) as isize
        })*
        table!($table { $($name: $name),* })
    }};
}

type Source = *const c_void;
type Sink = *mut c_void;
type Context = *mut c_void;
/// No memory needs registering, so descriptors are ignored.
type Descriptor = *mut c_void;

pub static TAGGED: fi_ops_tagged = data_calls!(fi_ops_tagged {
    recv(buf: Sink, len: usize, _: Descriptor, from: u64, tag: u64, ignore: u64, context: Context)
        => serve_recv(flat(buf, len, from, context).tagged(tag, ignore), None);
    recvv(iov: *const iovec, _: *mut Descriptor, count: usize, from: u64, tag: u64, ignore: u64,
        context: Context) => serve_recv(vectored(iov, count, from, context)?.tagged(tag, ignore), None);
    recvmsg(message: *const fi_msg_tagged, flags: u64)
        => serve_recv(tagged_message(message, flags)?, Some(flags));
    send(buf: Source, len: usize, _: Descriptor, to: u64, tag: u64, context: Context)
        => serve_send(flat(buf, len, to, context).tagged(tag, 0), None);
    sendv(iov: *const iovec, _: *mut Descriptor, count: usize, to: u64, tag: u64, context: Context)
        => serve_send(vectored(iov, count, to, context)?.tagged(tag, 0), None);
    sendmsg(message: *const fi_msg_tagged, flags: u64)
        => serve_send(tagged_message(message, flags)?, Some(flags));
    senddata(buf: Source, len: usize, _: Descriptor, data: u64, to: u64, tag: u64, context: Context)
        => serve_send(flat(buf, len, to, context).tagged(tag, 0).carrying(data), None);
    inject(buf: Source, len: usize, to: u64, tag: u64)
        => serve_inject(flat(buf, len, to, ptr::null_mut()).tagged(tag, 0));
    injectdata(buf: Source, len: usize, data: u64, to: u64, tag: u64)
        => serve_inject(flat(buf, len, to, ptr::null_mut()).tagged(tag, 0).carrying(data));
});

pub static UNTAGGED: fi_ops_msg = data_calls!(fi_ops_msg {
    recv(buf: Sink, len: usize, _: Descriptor, from: u64, context: Context)
        => serve_recv(flat(buf, len, from, context), None);
    recvv(iov: *const iovec, _: *mut Descriptor, count: usize, from: u64, context: Context)
        => serve_recv(vectored(iov, count, from, context)?, None);
    recvmsg(message: *const fi_msg, flags: u64)
        => serve_recv(plain_message(required(message)?, flags)?, Some(flags));
    send(buf: Source, len: usize, _: Descriptor, to: u64, context: Context)
        => serve_send(flat(buf, len, to, context), None);
    sendv(iov: *const iovec, _: *mut Descriptor, count: usize, to: u64, context: Context)
        => serve_send(vectored(iov, count, to, context)?, None);
    sendmsg(message: *const fi_msg, flags: u64)
        => serve_send(plain_message(required(message)?, flags)?, Some(flags));
    senddata(buf: Source, len: usize, _: Descriptor, data: u64, to: u64, context: Context)
        => serve_send(flat(buf, len, to, context).carrying(data), None);
    inject(buf: Source, len: usize, to: u64) => serve_inject(flat(buf, len, to, ptr::null_mut()));
    injectdata(buf: Source, len: usize, data: u64, to: u64)
        => serve_inject(flat(buf, len, to, ptr::null_mut()).carrying(data));
});

/// Without `flags`, the endpoint's defaults apply.
#[inline(always)]
unsafe fn serve_send(handle: *mut fid_ep, transfer: Transfer, flags: Option<u64>) -> Result {
    // SAFETY: the contract.
    unsafe {
        enter(
            handle,
            #[inline(always)]
            |port, targets| port.send(transfer, flags.unwrap_or(port.send_defaults), targets),
        )
    }
}

#[inline(always)]
unsafe fn serve_inject(handle: *mut fid_ep, transfer: Transfer) -> Result {
    // SAFETY: the contract.
    unsafe {
        enter(
            handle,
            #[inline(always)]
            |port, targets| port.inject(transfer, targets),
        )
    }
}

#[inline(always)]
unsafe fn serve_recv(handle: *mut fid_ep, transfer: Transfer, flags: Option<u64>) -> Result {
    // SAFETY: the contract.
    unsafe {
        enter(
            handle,
            #[inline(always)]
            |port, targets| port.recv(transfer, flags.unwrap_or(port.recv_defaults), targets),
        )
    }
}

#[inline(always)]
fn flat(buffer: Source, len: usize, address: fi_addr_t, context: Context) -> Transfer {
    let buffer = buffer.cast_mut().cast();
    Transfer { interface: FI_MSG, buffer, len, address, tag: 0, ignore: 0, data: None, context }
}

/// `iov_limit` is 1.
#[inline(always)]
unsafe fn vectored(
    iov: *const iovec,
    count: usize,
    address: fi_addr_t,
    context: Context,
) -> Result<Transfer> {
    match count {
        0 => Ok(flat(ptr::null(), 0, address, context)),
        // SAFETY: the contract.
        1 => unsafe { required(iov) }.map(|iov| flat(iov.iov_base, iov.iov_len, address, context)),
        _ => Err(Errno::INVALID),
    }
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

impl Transfer {
    #[inline(always)]
    fn tagged(self, tag: u64, ignore: u64) -> Self {
        Self { interface: FI_TAGGED, tag, ignore, ..self }
    }

    #[inline(always)]
    fn carrying(self, data: u64) -> Self {
        Self { data: Some(data), ..self }
    }
}
