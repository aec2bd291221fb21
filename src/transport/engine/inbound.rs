//! Arriving packets: putting each path's in the one order, and passing them to their handlers.

use std::{mem, sync::atomic::Ordering};

use super::Engine;
use crate::{
    transport::{
        counters::Path,
        fault::Fault,
        peer::{Link, Peer},
        receives::RecvBuffer,
        reliable::DatagramHeader,
        wire::{Incoming, Signal, Violation, kind},
        work_id::Queue,
    },
    verbs::raw::{GRH_BYTES, Wc, wc_flag},
};

/// No more packets than this can be in flight, so a sequence number further ahead is wrong.
const MOST_AHEAD: u16 = 256;

impl Engine {
    /// Handles the packets of an RC peer whose turn has come. Returns whether there were any.
    ///
    /// Unless `greedy`, and once an operation has ended, it leaves a message that no receive
    /// waits for in the ring: the next receive can then take it with one copy.
    pub(super) fn drain(&mut self, slot: u32, greedy: bool) -> bool {
        let ended = self.operations.ended;
        let mut any = false;
        for _ in 0..MOST_AHEAD {
            match self.next_packet(slot, greedy && self.operations.ended == ended) {
                Ok(false) => break,
                Ok(true) => any = true,
                Err(fault) => {
                    self.fail(slot, fault);
                    return true;
                }
            }
            if self.peers[slot].connection().is_some_and(|connection| connection.credits.is_due()) {
                self.flush(slot);
            }
        }
        if any && self.peers[slot].blocked {
            self.mark_pending(slot);
        }
        any
    }

    #[inline(always)]
    pub(super) fn next_packet(&mut self, slot: u32, keep_unexpected: bool) -> Result<bool, Fault> {
        let peer = &mut self.peers[slot];
        let Link::Rc(connection) = &mut peer.link else { return Ok(false) };
        if let Some(Fault::Violation(_)) = peer.fault {
            return Ok(false);
        }
        let early = connection.early.front().copied();
        // SAFETY: only housekeeping and teardown drop a ring, and no handler calls those.
        let in_ring =
            connection.reader.as_ref().and_then(|reader| unsafe { reader.peek() }).transpose()?;
        if let Some(packet) = in_ring {
            match packet.word.sequence().wrapping_sub(connection.expected) {
                0 => {
                    let needed =
                        keep_unexpected || early.is_some() || packet.word.kind() != kind::EAGER;
                    if !needed && self.posted.find(peer.id, packet.tag).is_none() {
                        return Ok(false);
                    }
                    match (packet.word.kind(), &connection.reader) {
                        (kind::EAGER, Some(reader)) if !keep_unexpected => reader.look_ahead(),
                        (kind::DATA, Some(reader)) => reader.look_at_next(),
                        _ => {}
                    }
                    connection.accept(packet.word)?;
                    connection.free_slot();
                    (peer.ready, peer.flooded) = (true, packet.word.flooded());
                    self.handle(slot, Path::EagerRdma, &packet)?;
                    return Ok(true);
                }
                MOST_AHEAD.. => return Err("a ring packet out of sequence".into()),
                _ => {}
            }
        }
        match early {
            Some((buffer, len)) => self.next_channel_packet(slot, buffer, len, in_ring.is_some()),
            None => Ok(false),
        }
    }

    fn next_channel_packet(
        &mut self,
        slot: u32,
        buffer: RecvBuffer,
        len: usize,
        ring_waits: bool,
    ) -> Result<bool, Fault> {
        let peer = &mut self.peers[slot];
        let Link::Rc(connection) = &mut peer.link else { return Ok(false) };
        // SAFETY: the buffer is posted again only after the handler, which drops no connection.
        let packet = Incoming::parse(&unsafe { connection.receives.bytes(buffer) }[..len])?;
        let ahead = packet.word.sequence().wrapping_sub(connection.expected);
        if ahead != 0 {
            // The packets in between must be on their way into the ring.
            let explained = ahead < MOST_AHEAD && !ring_waits && self.rings.contains(&slot);
            return if explained { Ok(false) } else { Err("a packet out of sequence".into()) };
        }
        connection.accept(packet.word)?;
        (peer.ready, peer.flooded) = (true, packet.word.flooded());
        self.handle(slot, Path::SendRecv, &packet)?;
        self.retire_channel_packet(slot, packet.word.kind() != kind::CREDIT).map(|()| true)
    }

    /// Gives the buffer of the peer's first channel packet, which has been handled, back to the device.
    #[inline]
    pub(super) fn retire_channel_packet(
        &mut self,
        slot: u32,
        took_credit: bool,
    ) -> Result<(), Fault> {
        let peer = &mut self.peers[slot];
        let Link::Rc(connection) = &mut peer.link else { return Ok(()) };
        let Some((buffer, _)) = connection.early.pop_front() else { return Ok(()) };
        // SAFETY: the buffer came from this connection's completion, and has been handled.
        unsafe { connection.repost(&mut self.rails[peer.rail], buffer) }?;
        if took_credit {
            connection.credits.free_receive()?;
            self.consider_ring(slot);
        }
        Ok(())
    }

    /// The sender of a packet, which names its slot here in the immediate data.
    #[inline(always)]
    fn sender(&mut self, rail: usize, completion: &Wc) -> Option<&mut Peer> {
        let slot = u32::from_be(completion.imm_data);
        // The control task hands over a link before it lets the peer use it.
        if self.peers.at(slot).is_none_or(|peer| matches!(peer.link, Link::None)) {
            self.take_notices();
        }
        self.peers
            .at(slot)
            .filter(|peer| peer.rail == rail && completion.wc_flags & wc_flag::WITH_IMM != 0)
    }

    #[inline(always)]
    pub(super) fn on_channel_packet(&mut self, rail: usize, completion: &Wc) {
        let connection = self.sender(rail, completion).and_then(Peer::connection);
        let Some(connection) =
            connection.filter(|connection| connection.queue.number == completion.qp_num)
        else {
            return self.on_stray_receive(rail, completion, "a packet in another's name".into());
        };
        let (slot, buffer) = (u32::from_be(completion.imm_data), RecvBuffer(completion.wr_id));
        if connection.accept_bare_credits(buffer, completion.byte_len) {
            self.after_bare_credits(slot, buffer);
        } else if !connection.queue_early(buffer, completion.byte_len as usize) {
            self.fail(slot, "more packets than it had credits for".into());
        } else if self.held_back != Some(slot) {
            self.drain(slot, false);
        }
    }

    #[inline(always)]
    fn after_bare_credits(&mut self, slot: u32, buffer: RecvBuffer) {
        let peer = &mut self.peers[slot];
        let Link::Rc(connection) = &mut peer.link else { return };
        peer.flooded = false;
        // SAFETY: the buffer came from this connection's completion, and has been read.
        match unsafe { connection.repost(&mut self.rails[peer.rail], buffer) } {
            Ok(()) if peer.blocked => self.mark_pending(slot),
            Ok(()) => {}
            Err(error) => self.fail(slot, error.into()),
        }
    }

    /// Fails the connection of a receive that cannot be used, and keeps the buffer in service.
    #[cold]
    pub(super) fn on_stray_receive(&mut self, rail: usize, completion: &Wc, fault: Fault) {
        self.take_notices();
        let owns = |peer: &&Peer| matches!(&peer.link, Link::Rc(connection) if peer.rail == rail && connection.queue.number == completion.qp_num);
        let owner = self.peers.iter().find(owns).map(|peer| peer.id.slot());
        owner.into_iter().for_each(|slot| self.fail(slot, fault.clone()));
        if Queue::of(completion.wr_id) != Queue::SharedReceive {
            return;
        }
        // SAFETY: the buffer came from this rail's shared queue, and was not read.
        let reposted = unsafe { self.rails[rail].repost_shared(RecvBuffer(completion.wr_id)) };
        if let Err(error) = reposted {
            self.fail_rail(rail, &error, |_| true);
        }
    }

    #[inline(never)]
    pub(super) fn on_datagram(&mut self, rail: usize, completion: &Wc) {
        let buffer = RecvBuffer(completion.wr_id);
        // SAFETY: the completion gave the buffer back, and it is posted after its last use.
        let bytes = unsafe { self.rails[rail].datagram_receives.bytes(buffer) };
        let datagram =
            bytes.get(GRH_BYTES..completion.byte_len as usize).and_then(DatagramHeader::decode);
        let received = datagram.and_then(|(header, fragment)| {
            let peer = self.sender(rail, completion)?;
            let Link::Ud(link) = &mut peer.link else { return None };
            (header.token == link.reliable.token()).then(|| {
                let received = link.reliable.receive(&header, fragment);
                (peer.ready, peer.flooded) = (true, link.reliable.peer_is_flooded());
                (peer.id.slot(), received)
            })
        });
        // SAFETY: the buffer is this queue's, and the fragment has been copied.
        if let Err(error) = unsafe { self.rails[rail].datagram_receives.post(&[buffer]) } {
            self.fail_rail(rail, &error, |peer| matches!(peer.link, Link::Ud(_)));
        }
        match received {
            Some((slot, received)) => {
                self.mark_pending(slot);
                if let Err(violation) = received.and_then(|()| self.drain_copies(slot)) {
                    self.fail(slot, violation.into());
                }
            }
            None => drop(self.control.shared.rejected_packets.fetch_add(1, Ordering::Relaxed)),
        }
    }

    /// Handles the whole packets of a UD or loopback link. Returns whether there were any.
    pub(super) fn drain_copies(&mut self, slot: u32) -> Result<bool, Violation> {
        let mut any = false;
        while !matches!(self.peers[slot].fault, Some(Fault::Violation(_))) {
            let peer = &mut self.peers[slot];
            let path = match &mut peer.link {
                Link::Ud(link) => {
                    link.reliable.take_packet(&mut self.packet)?.then_some(Path::Datagram)
                }
                Link::Loopback(link) => link.packets.pop_front().map(|packet| {
                    link.spare.push(mem::replace(&mut self.packet, packet));
                    peer.flooded = self.flooded;
                    Path::Loopback
                }),
                Link::Rc(_) | Link::None => None,
            };
            let Some(path) = path else { break };
            let bytes = mem::take(&mut self.packet);
            self.handle(slot, path, &Incoming::parse(&bytes)?)?;
            (self.packet, any) = (bytes, true);
        }
        Ok(any)
    }

    #[inline(always)]
    fn handle(&mut self, slot: u32, path: Path, packet: &Incoming<'_>) -> Result<(), Violation> {
        match packet.word.kind() {
            kind::EAGER => self.on_message(slot, path, packet, None),
            kind::DATA => return self.on_data(slot, packet),
            kind::CREDIT => {}
            _ => return self.on_signal(slot, packet),
        }
        Ok(())
    }

    fn on_signal(&mut self, slot: u32, packet: &Incoming<'_>) -> Result<(), Violation> {
        match packet.signal()? {
            Signal::Announce(announcement) => {
                self.on_message(slot, Path::Rendezvous, packet, Some(announcement))
            }
            Signal::Pull { send, recv, len } => return self.on_pull(slot, send, recv, len),
            Signal::Done { send } => self.on_done(slot, send),
            Signal::Withdraw { send } => self.on_withdraw(slot, send),
            Signal::Nudge => {}
            signal => return self.on_flow_signal(slot, signal),
        }
        Ok(())
    }
}
