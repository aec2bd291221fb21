//! Sends and injects.

use std::slice;

use eagerlink::{Envelope, PeerId, Request};

use super::{Event, Port, Targets, Transfer, port::Receipt};
use crate::{
    errno::{Errno, Result, require},
    offer::{INJECT_SIZE, within},
    sys::*,
};

/// The transport tells of two moments: the buffer is free, and a receive has matched. The second
/// serves for every level above the first.
const AFTER_MATCH: u64 = FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
const FLAGS: u64 =
    FI_COMPLETION | FI_REMOTE_CQ_DATA | FI_MORE | FI_INJECT | FI_INJECT_COMPLETE | AFTER_MATCH;

/// The memory that an endpoint's copies of injects may hold.
const MOST_COPIED: usize = 64 << 20;

/// With the records of its request.
pub(super) fn cost_of_copy(bytes: &[u8]) -> usize {
    bytes.len() + 256
}

impl Port {
    /// # Safety
    /// The transfer's buffer is readable and stays unchanged until the send completes, or with
    /// `FI_INJECT` until this returns.
    #[inline(always)]
    pub unsafe fn send(&mut self, transfer: Transfer, flags: u64, targets: &mut Targets) -> Result {
        require(within(flags, FLAGS), Errno(FI_EBADFLAGS))?;
        let receipt = self.admit(&transfer, FI_SEND, flags)?;
        // SAFETY: the caller's contract.
        unsafe { self.start(transfer, flags, receipt, targets) }
    }

    /// A send that frees its buffer at once and reports only a failure.
    ///
    /// # Safety
    /// The transfer's buffer is readable.
    #[inline(always)]
    pub unsafe fn inject(&mut self, transfer: Transfer, targets: &mut Targets) -> Result {
        let receipt = Receipt { report_success: false, ..self.admit(&transfer, FI_SEND, 0)? };
        // SAFETY: the caller's contract.
        unsafe { self.start(transfer, FI_INJECT, receipt, targets) }
    }

    /// # Safety
    /// As for [`Port::send`], and `receipt` shows that the transfer was admitted.
    #[inline(always)]
    unsafe fn start(
        &mut self,
        transfer: Transfer,
        flags: u64,
        receipt: Receipt,
        targets: &mut Targets,
    ) -> Result {
        let Transfer { buffer, len, .. } = transfer;
        require(flags & FI_INJECT == 0 || len <= INJECT_SIZE, Errno(libc::EMSGSIZE))?;
        let (peer, tag) = (self.peer(transfer.address, targets)?, self.tag_of(&transfer));
        let envelope = || {
            let plain = Envelope::new(peer, tag);
            transfer.data.map_or(plain, |data| plain.data(data))
        };
        // SAFETY: the buffer is readable, and `admit` has checked it for null and its length.
        let bytes = if len == 0 { &[] } else { unsafe { slice::from_raw_parts(buffer, len) } };
        if flags & AFTER_MATCH == 0 && self.endpoint.try_send(envelope(), bytes)? {
            if receipt.report_success {
                targets.queues[receipt.queue].push(Event::new(receipt.context, receipt.flags));
            }
            return Ok(());
        }
        // SAFETY: the caller's contract.
        unsafe { self.start_request(peer, envelope(), bytes, flags, receipt) }
    }

    /// # Safety
    /// As for [`Port::send`].
    #[inline(never)]
    unsafe fn start_request(
        &mut self,
        peer: PeerId,
        envelope: Envelope,
        bytes: &[u8],
        flags: u64,
        receipt: Receipt,
    ) -> Result {
        let envelope = if flags & AFTER_MATCH == 0 { envelope } else { envelope.synchronous() };
        let request = if flags & FI_INJECT != 0 {
            self.send_copy(peer, envelope, bytes)?
        } else {
            // SAFETY: the caller's contract.
            unsafe { self.endpoint.start_send_raw(envelope, bytes.as_ptr(), bytes.len()) }
        };
        self.track(request, receipt);
        Ok(())
    }

    /// For an inject that cannot go eagerly.
    ///
    /// A flooded peer takes no payload until it has received something, and what it waits for may
    /// be this message or a later one, so a copy waits here. Any other that cannot leave lacks a
    /// connection or a credit. Those come by polling, so the caller tries again: otherwise a message
    /// that counts as sent would lie here while its sender computes.
    #[cold]
    fn send_copy(&mut self, peer: PeerId, envelope: Envelope, bytes: &[u8]) -> Result<Request> {
        require(self.copied < MOST_COPIED, Errno::AGAIN)?;
        let request = self.endpoint.start_send(envelope, bytes.to_vec());
        if !self.endpoint.holds_back_for(peer) && self.endpoint.cancel(request) {
            self.endpoint.test(request)?;
            return Err(Errno::AGAIN);
        }
        self.copied += cost_of_copy(bytes);
        Ok(request)
    }
}
