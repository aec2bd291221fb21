//! Receives, peeks and claims.

use std::ptr;

use eagerlink::{Claim, Match};

use super::{Event, Port, Targets, Transfer, port::Receipt};
use crate::{
    errno::{Errno, Result, require},
    offer::within,
    sys::*,
};

const FLAGS: u64 = FI_COMPLETION | FI_MORE;
const PROBE_FLAGS: u64 = FI_PEEK | FI_CLAIM | FI_DISCARD;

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
        // SAFETY: the caller's contract.
        let request =
            unsafe { self.endpoint.start_recv_raw(wanted, transfer.buffer, transfer.len) };
        self.track(request, receipt);
        Ok(())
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
