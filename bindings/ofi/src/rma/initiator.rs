//! Starting accesses, and ending them when their replies have come.

use std::{ffi::c_void, ptr, slice};

use eagerlink::{Completion, Envelope, Error, ErrorKind, Match, PeerId, Request as Handle};
use slab::Slab;

use crate::{
    access::{Action, Atomic, INLINE, Refusal, Request},
    errno::{Errno, Result, require},
    offer::{ACCESSES_PER_PEER, INJECT_SIZE, SEND_FLAGS, tags, within},
    port::{Port, Purpose, Receipt, Table},
    report,
    resources::{Failure, Resources},
    sys::*,
};

/// The arguments of any read, write or atomic.
#[derive(Clone, Copy)]
pub struct Access {
    operation: Operation,
    /// The bytes at the target, and in each buffer of the operation.
    len: usize,
    address: fi_addr_t,
    offset: u64,
    key: u64,
    data: Option<u64>,
    context: *mut c_void,
}

impl Access {
    pub fn new(
        (operation, len): (Operation, usize),
        [address, offset, key]: [u64; 3],
        context: *mut c_void,
    ) -> Self {
        Self { operation, len, address, offset, key, data: None, context }
    }

    /// With remote CQ data, if `flags` says so.
    pub fn carrying(self, data: u64, flags: u64) -> Self {
        Self { data: (flags & FI_REMOTE_CQ_DATA != 0).then_some(data), ..self }
    }
}

#[derive(Clone, Copy)]
pub enum Operation {
    Write {
        from: *const u8,
    },
    Read {
        into: *mut u8,
    },
    /// A buffer that the operation has no use for may be null.
    Atomic {
        atomic: Atomic,
        operands: *const u8,
        compares: *const u8,
        into: *mut u8,
    },
}

#[derive(Default)]
pub struct Initiator {
    under_way: Slab<UnderWay>,
    /// How many of those go to each peer, by its index.
    load: Table<usize>,
    next_number: u64,
    packet: Vec<u8>,
}

struct UnderWay {
    receipt: Receipt,
    peer: PeerId,
    key: u64,
    reply: Handle,
    reply_len: usize,
    /// Its requests that the transport has yet to end. Each may still use a buffer of the program's.
    parts: u8,
    failure: Option<Failure>,
}

/// # Safety
/// `len` bytes at `start` are readable for `'a`, unless `start` is null.
unsafe fn input<'a>(start: *const u8, len: usize) -> Result<&'a [u8]> {
    require(len == 0 || !start.is_null(), Errno::INVALID)?;
    // SAFETY: the caller's contract.
    Ok(if len == 0 { &[] } else { unsafe { slice::from_raw_parts(start, len) } })
}

impl Initiator {
    /// It completes once the target has carried it out, whatever level `flags` asks for. Without
    /// `reports`, a success gets no entry.
    ///
    /// # Safety
    /// The operation's buffers are valid and left alone until it completes. With `FI_INJECT`, those
    /// that it reads need be so only until this returns.
    pub unsafe fn start(
        &mut self,
        port: &mut Port,
        access: Access,
        (flags, reports): (u64, bool),
        resources: &Resources,
    ) -> Result {
        let Access { operation, len, offset, key, data, context, .. } = access;
        require(within(flags, SEND_FLAGS), Errno(FI_EBADFLAGS))?;
        let (kind, buffer) = match operation {
            Operation::Write { from } => (FI_RMA | FI_WRITE, from),
            Operation::Read { into } => (FI_RMA | FI_READ, into.cast_const()),
            Operation::Atomic { atomic, operands, into, .. } => {
                require(len <= atomic.most_bytes(INLINE), Errno(libc::EMSGSIZE))?;
                match Action::Atomic(atomic, &[], &[]).reads() {
                    true => (FI_ATOMIC | FI_READ, into.cast_const()),
                    false => (FI_ATOMIC | FI_WRITE, operands),
                }
            }
        };
        port.admit(kind, buffer, len)?;
        let is_copied = flags & FI_INJECT != 0 && kind & FI_WRITE != 0;
        require(!is_copied || len <= INJECT_SIZE, Errno(libc::EMSGSIZE))?;
        // SAFETY: the caller's contract.
        let (action, long_data) = unsafe {
            match operation {
                Operation::Write { from } if len > INLINE => (Action::LongWrite, input(from, len)?),
                Operation::Write { from } => (Action::Write(input(from, len)?), &[][..]),
                Operation::Read { .. } => (Action::Read, &[][..]),
                Operation::Atomic { atomic, operands, compares, .. } => {
                    let lens = atomic.inputs(len);
                    let inputs = (input(operands, lens[0])?, input(compares, lens[1])?);
                    (Action::Atomic(atomic, inputs.0, inputs.1), &[][..])
                }
            }
        };
        let peer = port.peer(access.address, resources)?;
        let load = self.load.entry(peer.index()).get_or_insert(0);
        require(*load < ACCESSES_PER_PEER, Errno::AGAIN)?;

        let number = self.next_number & tags::NUMBER;
        let plain = Envelope::new(peer, tags::REQUEST | number);
        let envelope = data.map_or(plain, |data| plain.data(data));
        Request { key, offset, len, action }.encode(&mut self.packet);
        let (transport, purpose) =
            (&mut port.transport, Purpose::Access(self.under_way.vacant_key()));
        let has_gone = transport.try_send(envelope, &self.packet)?;
        let request = (!has_gone).then(|| transport.start_send(envelope, self.packet.clone()));
        let (into, reply_len) =
            if action.reads() { (buffer.cast_mut(), len) } else { (ptr::null_mut(), 0) };
        let wanted = Match::peer(peer).tag(tags::REPLY | number);
        // SAFETY: the caller's contract.
        let reply = unsafe { transport.start_recv_raw(wanted, into, reply_len) };
        let envelope = Envelope::new(peer, tags::DATA | number);
        let long_data = (action == Action::LongWrite).then(|| match is_copied {
            true => transport.start_send(envelope, long_data.to_vec()),
            // SAFETY: the caller's contract.
            false => unsafe { transport.start_send_raw(envelope, long_data.as_ptr(), len) },
        });

        let parts = [request, Some(reply), long_data].into_iter().flatten();
        let parts = parts.inspect(|&part| port.track(part, purpose)).count() as u8;
        let receipt = match reports {
            true => port.outputs.receipt(context, kind, flags),
            false => Receipt { context, flags: kind },
        };
        self.under_way.insert(UnderWay {
            receipt,
            peer,
            key,
            reply,
            reply_len,
            parts,
            failure: None,
        });
        (*load, self.next_number) = (*load + 1, number + 1);
        Ok(())
    }

    /// Takes the end of one part of the access in `slot`.
    pub fn finish(
        &mut self,
        port: &mut Port,
        slot: usize,
        completion: Completion,
        resources: &mut Resources,
    ) {
        let access = &mut self.under_way[slot];
        let is_reply = completion.request == access.reply;
        let failure = match completion.result {
            Ok(_) if !is_reply => None,
            Ok(status) => match status.data {
                Some(number) => Some(access.refused(Refusal::from_number(number))),
                None => {
                    (status.len != access.reply_len).then(|| access.refused(Refusal::Malformed))
                }
            },
            Err(error) if error.kind() == ErrorKind::Truncated => {
                Some(access.refused(Refusal::Malformed))
            }
            Err(error) => {
                // What did not leave is never answered.
                port.transport.cancel(access.reply);
                Some(error.into())
            }
        };
        access.failure = access.failure.take().or(failure);
        access.parts -= 1;
        if access.parts == 0 {
            let UnderWay { receipt, peer, failure, .. } = self.under_way.remove(slot);
            *self.load.entry(peer.index()).get_or_insert(1) -= 1;
            match failure {
                None => port.outputs.succeed(receipt, receipt.event(), resources),
                Some(failure) => port.outputs.fail(receipt.event(), failure, resources),
            }
        }
    }
}

impl UnderWay {
    #[cold]
    fn refused(&self, refusal: Refusal) -> Failure {
        let Self { peer, key, receipt, .. } = self;
        let what = match receipt.flags {
            flags if flags & FI_ATOMIC != 0 => "an atomic",
            flags if flags & FI_READ != 0 => "a read",
            _ => "a write",
        };
        let message = format!("{peer} refused {what} with the key {key:#x}: {refusal}");
        report::once(&message);
        let errno = match refusal {
            Refusal::Malformed => libc::EIO,
            Refusal::Unsupported => libc::EOPNOTSUPP,
            Refusal::UnknownKey | Refusal::Forbidden | Refusal::OutOfBounds => libc::EACCES,
        };
        Failure { cause: Some(Error::new(ErrorKind::InvalidInput, message)), ..Errno(errno).into() }
    }
}
