//! Receives, peeks and claims.

use std::ptr;

use eagerlink::{Claim, Match};

use super::transfer::Transfer;
use crate::{
    errno::{Errno, Result, require},
    offer::{RECV_FLAGS, within},
    port::{Port, Purpose, Receipt},
    resources::Resources,
    sys::*,
};

const PROBE_FLAGS: u64 = FI_PEEK | FI_CLAIM | FI_DISCARD;

/// Posts a receive for one message.
///
/// # Safety
/// The transfer's buffer is writable, and left alone until the receive completes.
#[inline(always)]
pub unsafe fn post(
    port: &mut Port,
    transfer: Transfer,
    flags: u64,
    resources: &Resources,
) -> Result {
    let Transfer { buffer, len, context, .. } = transfer;
    let kind = transfer.interface | FI_RECV;
    port.admit(kind, buffer, len)?;
    let source = transfer.source(port, resources)?;
    let (wanted, receipt) =
        (transfer.wanted(port, source), port.outputs.receipt(context, kind, flags));
    // SAFETY: the caller's contract.
    let request = unsafe { port.transport.start_recv_raw(wanted, buffer, len) };
    port.track(request, Purpose::Receive(receipt, len));
    Ok(())
}

/// # Safety
/// As for [`post`]. With `FI_CLAIM` the context is null or points to an `fi_context`.
#[inline(never)]
pub unsafe fn peek_or_claim(
    port: &mut Port,
    transfer: Transfer,
    flags: u64,
    resources: &mut Resources,
) -> Result {
    let action = flags & PROBE_FLAGS;
    let known = within(flags, RECV_FLAGS | PROBE_FLAGS);
    require(known && action != FI_DISCARD && action != PROBE_FLAGS, Errno(FI_EBADFLAGS))?;
    require(action & FI_CLAIM == 0 || !transfer.context.is_null(), Errno::INVALID)?;
    let (buffer, len) =
        if action == FI_CLAIM { (transfer.buffer, transfer.len) } else { (ptr::null_mut(), 0) };
    port.admit(FI_TAGGED | FI_RECV, buffer, len)?;
    let receipt = port.outputs.receipt(transfer.context, FI_TAGGED | FI_RECV, flags);

    // Between a peek and its receive, the context is the provider's to keep the claim in.
    let kept_claim = transfer.context.cast::<u64>();

    let claim = if action & FI_PEEK == 0 {
        // SAFETY: with `FI_CLAIM` the context is an `fi_context`, and it is not null.
        Claim::from_bits(unsafe { kept_claim.read_unaligned() })
    } else {
        let source = transfer.source(port, resources)?;
        let wanted = transfer.wanted(port, source);
        let Some(claim) = peek(port, wanted, action, receipt, resources)? else { return Ok(()) };
        if action & FI_CLAIM != 0 {
            // SAFETY: as above.
            unsafe { kept_claim.write_unaligned(claim.to_bits()) };
            return Ok(());
        }
        claim
    };
    // SAFETY: the caller's contract.
    let request = unsafe { port.transport.start_recv_claimed_raw(claim, buffer, len) };
    let purpose = match action {
        FI_CLAIM => Purpose::Receive(receipt, len),
        _ => Purpose::Discard(receipt),
    };
    port.track(request, purpose);
    Ok(())
}

/// Reports what a peek finds, except a message to discard, whose receive will report it.
/// Returns the claim, if `action` takes the message out of matching.
fn peek(
    port: &mut Port,
    wanted: Match,
    action: u64,
    receipt: Receipt,
    resources: &mut Resources,
) -> Result<Option<Claim>> {
    let (claim, status) = match action {
        FI_PEEK => (None, port.transport.probe(wanted)?),
        _ => port.transport.claim(wanted)?.unzip(),
    };
    match status {
        None => {
            port.outputs.announce_failure(receipt.event(), Errno(libc::ENOMSG).into(), resources)
        }
        Some(_) if action & FI_DISCARD != 0 || receipt.flags & FI_COMPLETION == 0 => {}
        Some(status) => {
            let event = port.arrival(receipt, &status, resources);
            port.outputs.announce(FI_RECV, event, resources);
        }
    }
    Ok(claim)
}
