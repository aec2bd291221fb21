//! Sends and injects.

use std::slice;

use eagerlink::{Completion, Endpoint, Envelope, PeerId, Request};

use super::transfer::Transfer;
use crate::{
    errno::{Errno, Result, require},
    offer::{INJECT_SIZE, SEND_FLAGS, within},
    port::{Port, Purpose, Receipt},
    resources::Resources,
    sys::*,
};

/// The completion levels that need word from the peer.
const CONFIRMED: u64 = FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;

/// The memory that an endpoint's copies of injects may hold.
const MOST_COPIED: usize = 64 << 20;

/// With the records of its request.
fn cost_of_copy(bytes: &[u8]) -> usize {
    bytes.len() + 256
}

#[derive(Default)]
pub struct Sender {
    /// The memory that copies of injects hold.
    copied: usize,
}

impl Sender {
    /// Without `reports`, a success gets no entry whatever the queue's binding.
    ///
    /// # Safety
    /// The transfer's buffer is readable and stays unchanged until the send completes, or with
    /// `FI_INJECT` until this returns.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        port: &mut Port,
        transfer: Transfer,
        (flags, reports): (u64, bool),
        resources: &mut Resources,
    ) -> Result {
        let Transfer { buffer, len, context, .. } = transfer;
        let kind = transfer.interface | FI_SEND;
        require(within(flags, SEND_FLAGS), Errno(FI_EBADFLAGS))?;
        port.admit(kind, buffer, len)?;
        let peer = port.peer(transfer.address, resources)?;
        let plain = Envelope::new(peer, transfer.wire_tag(port));
        let envelope = transfer.data.map_or(plain, |data| plain.data(data));
        // SAFETY: the buffer is readable, and `admit` has checked it for null and its length.
        let bytes = if len == 0 { &[] } else { unsafe { slice::from_raw_parts(buffer, len) } };
        let has_gone = flags & CONFIRMED == 0
            && len <= Endpoint::EAGER_LIMIT
            && port.transport.try_send(envelope, bytes)?;
        let receipt = match reports {
            true => port.outputs.receipt(context, kind, flags),
            false => Receipt { context, flags: kind },
        };
        if has_gone {
            port.outputs.succeed(receipt, receipt.event(), resources);
            return Ok(());
        }
        // SAFETY: the caller's contract.
        unsafe { self.start(port, (peer, envelope), bytes, flags, receipt) }
    }

    /// # Safety
    /// As for [`Sender::send`].
    #[inline(never)]
    unsafe fn start(
        &mut self,
        port: &mut Port,
        (peer, envelope): (PeerId, Envelope),
        bytes: &[u8],
        flags: u64,
        receipt: Receipt,
    ) -> Result {
        let envelope = match flags & CONFIRMED {
            0 => envelope,
            levels if levels & FI_MATCH_COMPLETE == 0 => envelope.acknowledged(),
            _ => envelope.synchronous(),
        };
        let request = if flags & FI_INJECT != 0 {
            self.send_copy(&mut port.transport, peer, envelope, bytes)?
        } else {
            // SAFETY: the caller's contract.
            unsafe { port.transport.start_send_raw(envelope, bytes.as_ptr(), bytes.len()) }
        };
        port.track(request, Purpose::Send(receipt));
        Ok(())
    }

    /// For an inject that cannot go eagerly.
    ///
    /// A flooded peer takes no payload until it has received something, and what it waits for may
    /// be this message or a later one, so a copy waits here. Any other that cannot leave lacks a
    /// connection or a credit. Those come by polling, so the caller tries again: otherwise a message
    /// that counts as sent would lie here while its sender computes.
    #[cold]
    fn send_copy(
        &mut self,
        transport: &mut Endpoint,
        peer: PeerId,
        envelope: Envelope,
        bytes: &[u8],
    ) -> Result<Request> {
        require(bytes.len() <= INJECT_SIZE, Errno(libc::EMSGSIZE))?;
        require(self.copied < MOST_COPIED, Errno::AGAIN)?;

        let request = transport.start_send(envelope, bytes.to_vec());
        if !transport.holds_back_for(peer) && transport.cancel(request) {
            transport.test(request)?;
            return Err(Errno::AGAIN);
        }
        self.copied += cost_of_copy(bytes);
        Ok(request)
    }

    pub fn finish(
        &mut self,
        port: &Port,
        receipt: Receipt,
        completion: Completion,
        resources: &mut Resources,
    ) {
        self.copied -= completion.buffer.as_deref().map_or(0, cost_of_copy);
        match completion.result {
            Ok(_) => port.outputs.succeed(receipt, receipt.event(), resources),
            Err(error) => port.outputs.fail(receipt.event(), error.into(), resources),
        }
    }
}
