//! Messages of one packet. Every call that sends or receives one ends up here.
#![allow(unsafe_code)]

use crate::transport::{
    lane::{Doorbell, Path},
    matching::{Body, Matching},
    peer::{Fault, Peer},
    rail::Rail,
    wire::{Envelope, Incoming, Outgoing, Status},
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
    let packet = Outgoing::eager(envelope.tag, envelope.data, bytes);
    // SAFETY: the caller's contract.
    let path = unsafe { peer.lane.send(rails, packet, doorbell) }?;
    peer.counters.count_sent(path, bytes.len());
    Some(path)
}

/// Copies a message from where the device put it into the earliest receive that takes it. Returns
/// whether there was one.
#[inline(always)]
pub fn deliver(
    peer: &mut Peer,
    matching: &mut Matching,
    packet: &Incoming<'_>,
    path: Path,
) -> bool {
    let Matching { ops, posted, .. } = matching;
    let Some(id) = posted.take(ops, peer.id(), packet.tag) else { return false };
    let (start, room) = ops[id].memory();
    // SAFETY: a receive's memory is writable until it is done.
    unsafe { packet.copy_to(start, room) };
    ops.finish_receive(id, arrived(peer, packet, path));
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
    matching.unexpected.push(arrived(peer, packet, path), Body::Whole(bytes, None));
    Ok(())
}

#[inline(always)]
fn arrived(peer: &mut Peer, packet: &Incoming<'_>, path: Path) -> Status {
    peer.counters.count_received(path, packet.len());
    Status { peer: peer.id(), tag: packet.tag, data: packet.data(), len: packet.len() }
}
