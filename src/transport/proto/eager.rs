//! Messages of one packet. Every call that sends or receives one ends up here.
//!
//! Each function is compiled twice. With `SHORT` it declines, before it has changed anything,
//! whatever would take a function call: a payload of [`SHORT_BELOW`] bytes or more, a driver, a hash or
//! an error. What is left runs in registers, inside the public call. The caller then tries without.
#![allow(unsafe_code)]

use crate::{
    transport::{
        lane::{Doorbell, Lane, Path, RcLane},
        matching::{Body, Matching},
        op::Watch,
        peer::{Counters, Fault, Peer},
        rail::{Rail, RecvBuffer},
        wire::{Envelope, Incoming, Outgoing, PeerId, Status, Violation},
    },
    verbs::raw::SHORT_BELOW,
};

/// Hands a message to the peer's lane, if that has credit and room.
///
/// # Safety
/// As for [`Lane::send`](crate::transport::lane::Lane::send).
#[inline(always)]
pub unsafe fn send<const SHORT: bool>(
    peer: &mut Peer,
    rails: &mut [Rail],
    envelope: &Envelope,
    bytes: &[u8],
    doorbell: Doorbell,
) -> Option<Path> {
    if SHORT && bytes.len() >= SHORT_BELOW {
        return None;
    }
    let packet = Outgoing::eager(envelope.tag, envelope.data, bytes);
    // SAFETY: the caller's contract.
    let path = unsafe {
        match &mut peer.lane {
            Lane::Rc(lane) => lane.send::<SHORT>(rails, packet, doorbell),
            _ if SHORT => None,
            lane => lane.send(rails, Outgoing::eager(envelope.tag, envelope.data, bytes), doorbell),
        }
    }?;
    peer.counters.count_sent(path, bytes.len());
    Some(path)
}

/// A reader that takes all it can stays on the writer's heels, where each waits for the other's
/// cache lines. One that hands a few messages to its caller first falls behind, and can read ahead.
const LONGEST_RUN: u32 = 8;

/// What came of delivering.
#[derive(Clone, Copy)]
pub enum Run {
    Empty,
    Delivered,
    /// The peer now has something to do.
    Runnable,
    Refuted(Violation),
}

impl Run {
    #[inline(always)]
    fn delivered(peer: &Peer) -> Self {
        if peer.is_blocked() { Self::Runnable } else { Self::Delivered }
    }
}

/// Delivers the messages that are next in a peer's ring, as long as receives wait for them.
#[inline(always)]
pub fn deliver_ring<const SHORT: bool>(peer: &mut Peer, matching: &mut Matching) -> Run {
    let (id, routine) = (peer.id(), peer.routine());
    let Lane::Rc(lane) = &mut peer.lane else { return Run::Empty };
    let (lane, mut left) = (&mut **lane, LONGEST_RUN);
    // SAFETY: each packet is consumed or forgotten below.
    let Some(mut packet) = (unsafe { lane.peek_ring::<SHORT>(routine) }) else { return Run::Empty };
    lane.expect_reply();
    loop {
        if !deliver::<SHORT>(id, &mut peer.counters, matching, &packet, Path::EagerRdma) {
            return if left == LONGEST_RUN { Run::Empty } else { Run::delivered(peer) };
        }
        match lane.consume_cells(&packet) {
            Ok(false) => left -= 1,
            Ok(true) => return Run::Runnable,
            Err(violation) => return Run::Refuted(violation),
        }
        // A look at the next cell takes its cache line from the writer.
        if left == 0 || matching.ops.next_posted(None).is_none() {
            break;
        }
        // SAFETY: as above.
        let Some(next) = (unsafe { lane.peek_ring::<SHORT>(routine) }) else { break };
        packet = next;
    }
    // The peer may have polled the line away meanwhile.
    lane.expect_reply();

    Run::delivered(peer)
}

/// Delivers the message in a receive buffer, if its turn has come and a receive waits for it.
///
/// # Safety
/// As for [`RcLane::arrive`]. Unless the run is empty, the buffer is given away.
#[inline(always)]
pub unsafe fn deliver_buffer<const SHORT: bool>(
    peer: &mut Peer,
    matching: &mut Matching,
    rail: &mut Rail,
    (buffer, len): (RecvBuffer, u32),
) -> Run {
    let (id, routine) = (peer.id(), peer.routine());
    let Lane::Rc(lane) = &mut peer.lane else { return Run::Empty };
    let lane: &mut RcLane = lane;
    // SAFETY: the caller's contract, and the packet is consumed or forgotten here.
    let Some(packet) = (unsafe { lane.peek_buffer::<SHORT>(buffer, len, routine) }) else {
        return Run::Empty;
    };
    if !deliver::<SHORT>(id, &mut peer.counters, matching, &packet, Path::SendRecv) {
        return Run::Empty;
    }
    // SAFETY: the same.
    match unsafe { lane.consume_buffer(rail, buffer, packet.word, true) } {
        Ok(false) => Run::delivered(peer),
        Ok(true) => Run::Runnable,
        Err(violation) => Run::Refuted(violation),
    }
}

/// Delivers what is next on a connection, by either path.
#[inline(never)]
pub fn deliver_next(peer: &mut Peer, matching: &mut Matching, rails: &mut [Rail]) -> Run {
    let Some(early) = peer.lane.as_rc().and_then(RcLane::first_early) else {
        return deliver_ring::<false>(peer, matching);
    };
    // SAFETY: the buffer came by `arrive`, and leaves the queue if it is given away.
    let run = unsafe { deliver_buffer::<false>(peer, matching, &mut rails[peer.rail()], early) };
    peer.lane.rc().filter(|_| !matches!(run, Run::Empty)).map(RcLane::pop_early);
    run
}

/// Copies a message from where the device put it into the earliest receive that takes it. Returns
/// whether there was one.
#[inline(always)]
pub fn deliver<const SHORT: bool>(
    peer: PeerId,
    counters: &mut Counters,
    matching: &mut Matching,
    packet: &Incoming<'_>,
    path: Path,
) -> bool {
    let Matching { ops, posted, .. } = matching;
    let found = match SHORT {
        true => posted.find_near(ops, peer, packet.tag),
        false => posted.take(ops, peer, packet.tag),
    };
    let Some(id) = found else { return false };
    let (start, room) = ops[id].memory();
    if SHORT && (packet.len() > room || ops[id].watch != Watch::None) {
        return false;
    }
    // SAFETY: a receive's memory is writable until it is done.
    unsafe { packet.copy_to(start, if SHORT { packet.len() } else { room }) };
    let status = arrived(peer, counters, packet, path);
    if SHORT {
        ops.finish_posted(id, status);
    } else {
        ops.finish_receive(id, status);
    }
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
    let status = arrived(peer.id(), &mut peer.counters, packet, path);
    matching.unexpected.push(status, Body::Whole(bytes, None));
    matching.notice(status);
    Ok(())
}

#[inline(always)]
fn arrived(peer: PeerId, counters: &mut Counters, packet: &Incoming<'_>, path: Path) -> Status {
    counters.count_received(path, packet.len());
    Status { peer, tag: packet.tag, data: packet.data(), len: packet.len() }
}
