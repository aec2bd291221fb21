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
        op::{OpId, Operations, Request, Watch},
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
pub const LONGEST_RUN: u32 = 8;

/// Which receive a short message may go to, and how that ends.
pub trait Recipient {
    fn find(&self, matching: &Matching, peer: PeerId, tag: u64) -> Option<OpId>;
    fn end(&mut self, ops: &mut Operations, id: OpId, status: Status);
}

/// The earliest receive that takes the message. Its completion waits to be taken.
pub struct Earliest;

impl Recipient for Earliest {
    #[inline(always)]
    fn find(
        &self,
        Matching { ops, posted, .. }: &Matching,
        peer: PeerId,
        tag: u64,
    ) -> Option<OpId> {
        posted.find_near(ops, peer, tag).filter(|&id| ops[id].watch == Watch::None)
    }

    #[inline(always)]
    fn end(&mut self, ops: &mut Operations, id: OpId, status: Status) {
        ops.finish_posted(id, status);
    }
}

/// The raw request that is first in line, while it is being tested. Its status goes straight to the
/// caller's function, and it leaves no completion.
pub struct Tested<F>(pub OpId, pub F);

impl<F: FnMut(Request, Status)> Recipient for Tested<F> {
    #[inline(always)]
    fn find(
        &self,
        Matching { ops, posted, .. }: &Matching,
        peer: PeerId,
        tag: u64,
    ) -> Option<OpId> {
        posted.first_takes(ops, self.0, peer, tag).then_some(self.0)
    }

    #[inline(always)]
    fn end(&mut self, ops: &mut Operations, id: OpId, status: Status) {
        self.1(ops[id].request(), status);
        ops.forget_posted(id);
    }
}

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

/// Delivers up to `most` messages that are next in a peer's ring, as long as receives wait for them.
#[inline(always)]
pub fn deliver_ring<const SHORT: bool>(
    peer: &mut Peer,
    matching: &mut Matching,
    most: u32,
    recipient: &mut impl Recipient,
) -> Run {
    let (id, routine) = (peer.id(), peer.routine());
    let Lane::Rc(lane) = &mut peer.lane else { return Run::Empty };
    let (lane, mut left) = (&mut **lane, most);
    // SAFETY: each packet is consumed or forgotten below.
    let Some(mut packet) = (unsafe { lane.peek_ring::<SHORT>(routine) }) else { return Run::Empty };
    lane.expect_reply();
    loop {
        let counters = &mut peer.counters;
        if !deliver_to::<SHORT>(id, counters, matching, &packet, Path::EagerRdma, recipient) {
            return if left == most { Run::Empty } else { Run::delivered(peer) };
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

/// Delivers the message of a receive buffer, if its turn has come and a receive waits for it. The bytes
/// are `peeked` if the completion is still in its queue, which it then leaves.
///
/// # Safety
/// As for [`RcLane::arrive`]. Unless the run is empty, the buffer is given away.
#[inline(always)]
pub unsafe fn deliver_buffer<const SHORT: bool>(
    peer: &mut Peer,
    matching: &mut Matching,
    rail: &mut Rail,
    (buffer, len): (RecvBuffer, u32),
    peeked: Option<&[u8]>,
    recipient: &mut impl Recipient,
) -> Run {
    let (id, routine) = (peer.id(), peer.routine());
    let Lane::Rc(lane) = &mut peer.lane else { return Run::Empty };
    let lane: &mut RcLane = lane;
    // SAFETY: the caller's contract, and the packet is consumed or forgotten here.
    let bytes = if peeked.is_some() { peeked } else { unsafe { lane.bytes(buffer, len) } };
    let Some(packet) = bytes.and_then(
        #[inline(always)]
        |bytes| lane.peek_bytes::<SHORT>(bytes, routine),
    ) else {
        return Run::Empty;
    };
    if !deliver_to::<SHORT>(id, &mut peer.counters, matching, &packet, Path::SendRecv, recipient) {
        return Run::Empty;
    }
    if peeked.is_some() {
        // SAFETY: the caller's contract, and the bytes are not used again.
        unsafe { rail.completions().pass_arrival() };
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
        return deliver_ring::<false>(peer, matching, LONGEST_RUN, &mut Earliest);
    };
    let rail = &mut rails[peer.rail()];
    // SAFETY: the buffer came by `arrive`, and leaves the queue if it is given away.
    let run = unsafe { deliver_buffer::<false>(peer, matching, rail, early, None, &mut Earliest) };
    peer.lane.rc().filter(|_| !matches!(run, Run::Empty)).map(RcLane::pop_early);
    run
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
    deliver_to::<false>(peer, counters, matching, packet, path, &mut Earliest)
}

#[inline(always)]
fn deliver_to<const SHORT: bool>(
    peer: PeerId,
    counters: &mut Counters,
    matching: &mut Matching,
    packet: &Incoming<'_>,
    path: Path,
    recipient: &mut impl Recipient,
) -> bool {
    let found = match SHORT {
        true => recipient.find(matching, peer, packet.tag),
        false => matching.posted.take(&mut matching.ops, peer, packet.tag),
    };
    let (Some(id), ops, len) = (found, &mut matching.ops, packet.len()) else { return false };
    let room = ops[id].memory().1;
    if SHORT && len > room {
        return false;
    }
    let status = arrived(peer, counters, packet, path);
    // SAFETY: a receive's memory is writable until its owner hears that it is done, which is after
    // this returns. Its record is not reused before then either.
    unsafe {
        // Each kind of header gets code of its own, and the copy comes when few registers are in use.
        match packet.data() {
            data if !SHORT => {
                packet.copy_to(ops[id].memory().0, room);
                ops.finish_receive(id, Status { data, ..status });
            }
            None => {
                recipient.end(ops, id, status);
                packet.copy_all_to(ops[id].memory().0, false);
            }
            data => {
                recipient.end(ops, id, Status { data, ..status });
                packet.copy_all_to(ops[id].memory().0, true);
            }
        }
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
    let status = Status { data: packet.data(), ..status };
    let entry = matching.unexpected.push(status, Body::Whole(bytes, None));
    matching.notice(entry);
    Ok(())
}

/// Counts a message, and describes all but its side data.
#[inline(always)]
fn arrived(peer: PeerId, counters: &mut Counters, packet: &Incoming<'_>, path: Path) -> Status {
    counters.count_received(path, packet.len());
    Status { peer, tag: packet.tag, data: None, len: packet.len() }
}
