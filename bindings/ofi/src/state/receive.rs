//! Receives, peeks and claims.

use std::{ptr, slice};

use eagerlink::{Claim, Match};

use super::{Event, Port, Targets, Transfer, port::Receipt};
use crate::{
    errno::{Errno, Result, require},
    offer::within,
    sys::*,
};

const FLAGS: u64 = FI_COMPLETION | FI_MORE;
const PROBE_FLAGS: u64 = FI_PEEK | FI_CLAIM | FI_DISCARD;

/// The newest receive, kept back until the next poll.
///
/// `MPI_Recv` posts a receive and polls at once. Its message can then be copied from the ring with
/// no request, no matching table and no completion inside the transport.
pub(super) struct HeldReceive {
    wanted: Match,
    buffer: *mut u8,
    receipt: Receipt,
}

impl Port {
    /// # Safety
    /// The transfer's buffer is writable, and left alone until the receive completes. With
    /// `FI_CLAIM` its context is null or points to an `fi_context`.
    #[inline(always)]
    pub unsafe fn recv(&mut self, transfer: Transfer, flags: u64, targets: &mut Targets) -> Result {
        if !within(flags, FLAGS) {
            // SAFETY: the caller's contract.
            return unsafe { self.peek_or_claim(transfer, flags, targets) };
        }
        let receipt = self.admit(&transfer, FI_RECV, flags)?;
        let wanted = self.wanted(&transfer, targets)?;
        self.post_held();
        self.held = Some(HeldReceive { wanted, buffer: transfer.buffer, receipt });
        Ok(())
    }

    /// Ends the held receive straight from its peer's ring, if that is all there is to wait for and
    /// `queue` is to hear of it.
    #[inline(always)]
    pub(super) fn receive_held(&mut self, queue: usize) -> Option<fi_cq_tagged_entry> {
        let HeldReceive { wanted, buffer, receipt } = self.held.as_ref()?;
        if self.under_way > 0 || receipt.queue != queue || !receipt.report_success {
            return None;
        }
        let buffer = match receipt.room {
            0 => &mut [],
            // SAFETY: the buffer was admitted, and is the receive's alone until it completes.
            room => unsafe { slice::from_raw_parts_mut(*buffer, room) },
        };
        let status = self.endpoint.try_recv_fast(*wanted, buffer)?;
        let event = Event::new(receipt.context, receipt.flags).describing(&status);
        self.held = None;
        Some(event.entry)
    }

    /// Comes before anything that could tell that the newest receive is not posted yet.
    #[inline(always)]
    pub(super) fn post_held(&mut self) {
        if self.held.is_some() {
            self.post();
        }
    }

    #[inline(never)]
    fn post(&mut self) {
        let Some(HeldReceive { wanted, buffer, receipt }) = self.held.take() else { return };
        // SAFETY: the buffer is the receive's alone until it completes.
        let request = unsafe { self.endpoint.start_recv_raw(wanted, buffer, receipt.room) };
        self.track(request, receipt);
    }

    #[inline(always)]
    fn wanted(&mut self, transfer: &Transfer, targets: &Targets) -> Result<Match> {
        let directed = self.caps & FI_DIRECTED_RECV != 0 && transfer.address != FI_ADDR_UNSPEC;
        let source = if directed {
            Match::peer(self.peer(transfer.address, targets)?)
        } else {
            Match::any()
        };
        Ok(source.masked_tag(self.tag_of(transfer), !transfer.ignore | self.reserved_tag))
    }

    /// # Safety
    /// As for [`Port::recv`].
    #[inline(never)]
    unsafe fn peek_or_claim(
        &mut self,
        mut transfer: Transfer,
        flags: u64,
        targets: &mut Targets,
    ) -> Result {
        let action = flags & PROBE_FLAGS;
        let known = within(flags, FLAGS | PROBE_FLAGS) && transfer.interface == FI_TAGGED;
        require(known && action != FI_DISCARD && action != PROBE_FLAGS, Errno(FI_EBADFLAGS))?;
        require(action & FI_CLAIM == 0 || !transfer.context.is_null(), Errno::INVALID)?;
        if action != FI_CLAIM {
            (transfer.buffer, transfer.len) = (ptr::null_mut(), 0);
        }
        let receipt = self.admit(&transfer, FI_RECV, flags)?;
        self.post_held();
        // Between a peek and its receive, the context is the provider's to keep the claim in.
        let kept_claim = transfer.context.cast::<u64>();

        let claim = if action & FI_PEEK == 0 {
            // SAFETY: with `FI_CLAIM` the context is an `fi_context`, and it is not null.
            Claim::from_bits(unsafe { kept_claim.read_unaligned() })
        } else {
            let wanted = self.wanted(&transfer, targets)?;
            let Some(claim) = self.peek(wanted, action, &receipt, targets)? else { return Ok(()) };
            if action & FI_CLAIM != 0 {
                // SAFETY: as above.
                unsafe { kept_claim.write_unaligned(claim.to_bits()) };
                return Ok(());
            }
            claim
        };
        // SAFETY: the caller's contract.
        let request =
            unsafe { self.endpoint.start_recv_claimed_raw(claim, transfer.buffer, transfer.len) };
        self.track(request, receipt);
        Ok(())
    }

    /// Reports what a peek finds, except a message to discard, whose receive will report it.
    /// Returns the claim, if `action` takes the message out of matching.
    fn peek(
        &mut self,
        wanted: Match,
        action: u64,
        receipt: &Receipt,
        targets: &mut Targets,
    ) -> Result<Option<Claim>> {
        let (claim, status) = match action {
            FI_PEEK => (None, self.endpoint.probe(wanted)?),
            _ => self.endpoint.claim(wanted)?.unzip(),
        };
        let queue = &mut targets.queues[receipt.queue];
        let event = Event::new(receipt.context, receipt.flags);
        match status {
            None => queue.push(event.failing(Errno(libc::ENOMSG))),
            Some(_) if receipt.discard || !receipt.report_success => {}
            Some(status) => queue.push(event.describing(&status)),
        }
        Ok(claim)
    }
}
