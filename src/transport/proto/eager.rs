//! Messages of one packet. Every call that sends or receives one ends up here.
#![allow(unsafe_code)]

use crate::transport::{
    lane::{Doorbell, Lane, Path},
    matching::{Body, Matching},
    peer::{Counters, Fault, Peer},
    rail::Rail,
    wire::{Envelope, Incoming, Outgoing, PeerId, Status, Violation},
};

/// Hands a message to the peer's lane, if that has credit and room.
///
/// # Safety
/// As for [`Lane::send`](crate::transport::lane::Lane::send).
#[inline(always)]
pub unsafe fn send(
    peer: &mut Peer,
    rails: &mut [Rail],
    envelope: &Envelope,
    bytes: &[u8],
    doorbell: Doorbell,
) -> Option<Path> {
    /// Kept apart, since a call into a driver costs its caller registers.
    #[inline(never)]
    unsafe fn post(
        peer: &mut Peer,
        tag: u64,
        data: Option<u64>,
        bytes: &[u8],
        rails: &mut [Rail],
        doorbell: Doorbell,
    ) -> Option<Path> {
        // SAFETY: the caller's contract.
        let path = unsafe {
            // A connection's is inlined, which is shorter for a packet of a known kind.
            match &mut peer.lane {
                Lane::Rc(lane) => lane.send(rails, Outgoing::eager(tag, data, bytes), doorbell),
                lane => lane.send(rails, Outgoing::eager(tag, data, bytes), doorbell),
            }
        }?;
        peer.counters.count_sent(path, bytes.len());
        Some(path)
    }
    let Envelope { tag, data, .. } = *envelope;
    let Some(lane) = peer.lane.rc().filter(|lane| lane.is_storing()) else {
        // SAFETY: the caller's contract.
        return unsafe { post(peer, tag, data, bytes, rails, doorbell) };
    };
    // SAFETY: it is storing.
    let path = unsafe { lane.store(&Outgoing::eager(tag, data, bytes)) }?;
    peer.counters.count_sent(path, bytes.len());
    Some(path)
}

/// A reader that takes all it can stays on the writer's heels, where each waits for the other's
/// cache lines. One that hands a few messages to its caller first falls behind, and can read ahead.
const LONGEST_RUN: u32 = 8;

/// What [`deliver_run`] did.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Run {
    Empty,
    Delivered,
    /// The peer now has something to do, or has failed.
    Runnable,
}

/// Delivers the messages that are next on a connection, as long as they come by the one path and
/// receives wait for them.
#[inline(never)]
pub fn deliver_run<const BY_RING: bool>(
    peer: &mut Peer,
    matching: &mut Matching,
    rails: &mut [Rail],
) -> Run {
    let path = if BY_RING { Path::EagerRdma } else { Path::SendRecv };
    let expect_reply = |peer: &Peer| {
        if BY_RING && let Lane::Rc(lane) = &peer.lane {
            lane.expect_reply()
        }
    };
    expect_reply(peer);
    let mut left = LONGEST_RUN;
    while let (id, routine, Lane::Rc(lane)) = (peer.id(), peer.routine(), &mut peer.lane)
        // SAFETY: the packet is consumed or forgotten below.
        && let Some(packet) = unsafe { lane.peek_by(path) }
        && packet.word.is_eager_like(routine)
        && deliver(id, &mut peer.counters, matching, &packet, path)
    {
        // SAFETY: it is the packet that was peeked.
        match unsafe { lane.consume(rails, &packet, path) } {
            Ok(false) => {}
            Ok(true) => return Run::Runnable,
            Err(violation) => return refute(peer, violation),
        }
        left -= 1;
        if left == 0 || matching.posted.is_empty(&matching.ops) {
            break;
        }
    }
    if left == LONGEST_RUN {
        return Run::Empty;
    }
    // The peer may have polled the line away meanwhile.
    expect_reply(peer);
    if peer.is_blocked() { Run::Runnable } else { Run::Delivered }
}

#[cold]
#[inline(never)]
fn refute(peer: &mut Peer, violation: Violation) -> Run {
    peer.fail(violation.into());
    Run::Runnable
}

/// Copies a message from where the device put it into the earliest receive that takes it. Returns
/// whether there was one.
#[inline(always)]
pub fn deliver(
    peer: PeerId,
    counters: &mut Counters,
    matching: &mut Matching,
    packet: &Incoming<'_>,
    path: Path,
) -> bool {
    let Matching { ops, posted, .. } = matching;
    let Some(id) = posted.take(ops, peer, packet.tag) else { return false };
    let (start, room) = ops[id].memory();
    // SAFETY: a receive's memory is writable until it is done.
    unsafe { packet.copy_to(start, room) };
    ops.finish_receive(id, arrived(peer, counters, packet, path));
    true
}

/// Keeps a copy of a message that no receive takes yet.
pub fn keep(
    peer: &mut Peer,
    matching: &mut Matching,
    packet: &Incoming<'_>,
    path: Path,
) -> Result<(), Fault> {
    let bytes =
        matching.unexpected.copy(packet).ok_or_else(|| Fault::out_of_memory(packet.len()))?;
    matching
        .unexpected
        .push(arrived(peer.id(), &mut peer.counters, packet, path), Body::Whole(bytes, None));
    Ok(())
}

#[inline(always)]
fn arrived(peer: PeerId, counters: &mut Counters, packet: &Incoming<'_>, path: Path) -> Status {
    counters.count_received(path, packet.len());
    Status { peer, tag: packet.tag, data: packet.data(), len: packet.len() }
}
