//! Sending: straight to the device when nothing is in the way, else through the peer's backlog.

use std::{mem, slice};

use super::Engine;
use crate::{
    Result,
    transport::{
        connection::Connection,
        counters::{Counters, Path},
        message::{Envelope, PeerId, Status},
        operation::{Loan, State},
        peer::{Link, Peer},
        send_queue::PostFailed,
        wire::{Announcement, Outgoing, SEGMENT, Signal, kind},
    },
};

impl Engine {
    /// The fast path of an adapter. `None` means that the message must go another way.
    #[inline(always)]
    pub fn post_to_ring(&mut self, envelope: &Envelope, bytes: &[u8]) -> Option<Result<()>> {
        let (connection, counters) = self.clear_way(envelope)?;
        if !connection.writer.takes_inline(bytes.len()) || !connection.queue.has_room() {
            return None;
        }
        // SAFETY: the writer takes no more inline. Knowing it lets the header's bits be constants.
        unsafe { std::hint::assert_unchecked(bytes.len() <= SEGMENT) };
        counters.count_sent(Path::EagerRdma, bytes.len());
        let sent = connection.write_inline(eager(envelope, bytes));
        Some(sent.or_else(|refusal| self.fail_refused(envelope.peer, refusal)))
    }

    /// The fast path of a device that maps the ring.
    #[inline(always)]
    pub fn store_in_ring(&mut self, envelope: &Envelope, bytes: &[u8]) -> Option<()> {
        let (connection, counters) = self.clear_way(envelope)?;
        if !connection.writer.takes_stores() || bytes.len() > SEGMENT {
            return None;
        }
        connection.store(eager(envelope, bytes));
        counters.count_sent(Path::EagerRdma, bytes.len());
        Some(())
    }

    #[inline(always)]
    pub fn send_by_ring(&mut self, envelope: &Envelope, bytes: &[u8]) -> Option<Result<()>> {
        match self.store_in_ring(envelope, bytes) {
            Some(()) => Some(Ok(())),
            None => self.post_to_ring(envelope, bytes),
        }
    }

    /// The peer's connection, if nothing keeps an eager message from going first.
    #[inline(always)]
    fn clear_way(&mut self, envelope: &Envelope) -> Option<(&mut Connection, &mut Counters)> {
        let peer = self.peers.get(envelope.peer)?;
        let Link::Rc(connection) = &mut peer.link else { return None };
        // A peer with a backlog is blocked.
        let in_the_way = envelope.synchronous || (peer.flooded | peer.blocked | self.flooded);
        (!in_the_way).then_some((connection, &mut peer.counters))
    }

    /// The second try: after taking in credits and completions if they have run out, as they
    /// regularly do in a stream, by the ring or inline by the send channel.
    #[inline(always)]
    pub fn send_promptly(&mut self, envelope: &Envelope, bytes: &[u8]) -> Option<Result<()>> {
        if self.peers.get(envelope.peer)?.connection()?.is_exhausted() {
            if !self.poll_queues() || self.follow_up() {
                return None;
            }
            if let Some(sent) = self.send_by_ring(envelope, bytes) {
                return Some(sent);
            }
        }
        self.peers.get(envelope.peer).filter(|peer| peer.ready)?;
        let (connection, counters) = self.clear_way(envelope)?;
        if !connection.channel_takes_inline(bytes.len()) {
            return None;
        }
        counters.count_sent(Path::SendRecv, bytes.len());
        let sent = connection.send_inline(eager(envelope, bytes));
        Some(sent.or_else(|refusal| self.fail_refused(envelope.peer, refusal)))
    }

    #[cold]
    #[inline(never)]
    fn fail_refused(&mut self, peer: PeerId, refusal: PostFailed) -> Result<()> {
        self.fail_now(peer.slot(), refusal.into());
        self.engage(peer).map(drop)
    }

    /// Sends an eager message by any path that can take it now.
    fn send_now(&mut self, envelope: &Envelope, bytes: &[u8]) -> Result<bool> {
        let slot = self.engage(envelope.peer)?;
        let peer = &mut self.peers[slot];
        if !peer.ready || !peer.backlog.is_empty() || peer.flooded {
            return Ok(false);
        }
        let rail = &mut self.rails[peer.rail];
        let packet = Outgoing::new(kind::EAGER, envelope.tag, envelope.data, bytes, self.flooded);
        // SAFETY: the bytes are borrowed until after `transmit`.
        let staged = unsafe { peer.link.stage(rail, packet) };
        match staged.and_then(|path| peer.link.transmit(rail, self.flooded).map(|()| path)) {
            Ok(path) => {
                path.into_iter().for_each(|path| peer.counters.count_sent(path, bytes.len()));
                self.note_waits(slot);
                Ok(path.is_some())
            }
            Err(refusal) => self.fail_refused(envelope.peer, refusal).map(|()| false),
        }
    }

    /// Sends an eager message if that needs no waiting, and returns whether it did.
    #[inline(always)]
    pub fn try_send(&mut self, envelope: &Envelope, bytes: &[u8]) -> Result<bool> {
        match self.send_by_ring(envelope, bytes) {
            Some(sent) => sent.map(|()| true),
            None => self.try_send_slowly(envelope, bytes),
        }
    }

    /// As [`Engine::send_now`], with one more try after taking in credits and completions.
    pub fn try_send_slowly(&mut self, envelope: &Envelope, bytes: &[u8]) -> Result<bool> {
        if bytes.len() > SEGMENT || envelope.synchronous {
            return self.engage(envelope.peer).map(|_| false);
        }
        if let Some(sent) = self.send_promptly(envelope, bytes) {
            return sent.map(|()| true);
        }
        let connection = self.peers.get(envelope.peer).and_then(Peer::connection);
        if !connection.is_some_and(|connection| connection.is_exhausted())
            && self.send_now(envelope, bytes)?
        {
            return Ok(true);
        }
        self.turn(false);
        match self.send_by_ring(envelope, bytes) {
            Some(sent) => sent.map(|()| true),
            None => self.send_now(envelope, bytes),
        }
    }

    /// Starts a send, and returns its operation.
    ///
    /// # Safety
    /// The loan's memory stays readable and unchanged until the operation is done.
    #[inline]
    pub unsafe fn start_send(&mut self, envelope: &Envelope, loan: Loan) -> u32 {
        // SAFETY: the caller's contract.
        let bytes = unsafe { slice::from_raw_parts(loan.start, loan.len) };
        let sent = self.try_send(envelope, bytes);
        let status =
            Status { peer: envelope.peer, tag: envelope.tag, data: envelope.data, len: loan.len };
        let index = self.operations.insert(State::Queued, status, loan);
        match sent {
            Ok(false) => self.queue_send(index, envelope.synchronous),
            sent => self.operations.end(index, sent.err()),
        }
        index
    }

    fn queue_send(&mut self, index: u32, synchronous: bool) {
        let operation = &mut self.operations[index];
        operation.synchronous = synchronous;
        let slot = operation.status.peer.slot();
        self.expose_source(index);
        self.peers[slot].backlog.push_back(index);
        self.flush(slot);
    }

    /// Sends what the peer has queued, as far as credits and room allow. Returns whether any went.
    pub(super) fn flush(&mut self, slot: u32) -> bool {
        let peer = &mut self.peers[slot];
        if !peer.ready || peer.fault.is_some() {
            peer.blocked = true;
            return false;
        }
        let staged = if peer.has_queued() { self.stage_queued(slot) } else { Ok(false) };
        let peer = &mut self.peers[slot];
        // Also after a refusal, so that the batch is left empty.
        let transmitted = peer.link.transmit(&mut self.rails[peer.rail], self.flooded);
        match transmitted.and(staged).and_then(|staged| Ok(self.post_reads(slot)? || staged)) {
            Ok(any) => {
                self.staged.drain(..).for_each(|index| self.operations.end(index, None));
                self.note_waits(slot);
                any
            }
            Err(refusal) => {
                self.staged.clear();
                self.fail(slot, refusal.into());
                true
            }
        }
    }

    /// Files a peer under whatever its last attempt to send left it waiting for.
    #[inline]
    fn note_waits(&mut self, slot: u32) {
        let peer = &mut self.peers[slot];
        let rail = &mut self.rails[peer.rail];
        if mem::take(&mut rail.ran_dry) && !mem::replace(&mut peer.starved, true) {
            rail.starved.push_back(slot);
        }
        peer.blocked = peer.has_queued();
        match &peer.link {
            Link::Rc(connection) => peer.blocked |= connection.credits.is_due(),
            Link::Ud(link)
                if !link.reliable.is_acknowledged() && !mem::replace(&mut peer.timed, true) =>
            {
                self.unacknowledged.push(slot);
            }
            Link::Loopback(link) if !link.packets.is_empty() => self.loopback = Some(slot),
            _ => {}
        }
    }

    fn stage_queued(&mut self, slot: u32) -> Result<bool, PostFailed> {
        let Self { peers, rails, operations, staged, flooded, .. } = self;
        let peer = &mut peers[slot];
        let (rail_index, rail) = (peer.rail, &mut rails[peer.rail]);
        let mut any = false;
        let mut stage = |link: &mut Link, kind, tag, data, payload: &[u8]| {
            // SAFETY: `flush` transmits next. Payloads are signals, or belong to operations that
            // end only after that.
            let path =
                unsafe { link.stage(rail, Outgoing::new(kind, tag, data, payload, *flooded)) }?;
            any |= path.is_some();
            Ok(path)
        };
        'blocked: {
            while let Some(signal) = peer.signals.front() {
                let (kind, body) = signal.encode();
                let Some(_) = stage(&mut peer.link, kind, 0, None, &body)? else { break 'blocked };
                peer.signals.pop_front();
            }
            while let Some(&index) = peer.backlog.front() {
                let send = operations.id_of(index);
                let operation = &mut operations[index];
                let Status { tag, data, len, .. } = operation.status;
                if goes_eagerly(peer, len, operation.synchronous) {
                    // SAFETY: the operation's memory is readable until it is done.
                    let bytes = unsafe { slice::from_raw_parts(operation.start, len) };
                    let Some(path) = stage(&mut peer.link, kind::EAGER, tag, data, bytes)? else {
                        break 'blocked;
                    };
                    peer.counters.count_sent(path, len);
                    staged.push(index);
                } else {
                    let source = operation.readable_source(rail_index);
                    let (kind, body) =
                        Signal::Announce(Announcement { send, len: len as u64, source }).encode();
                    let Some(_) = stage(&mut peer.link, kind, tag, data, &body)? else {
                        break 'blocked;
                    };
                    peer.counters.count_sent(Path::Rendezvous, len);
                    operation.state = State::Announced;
                }
                peer.backlog.pop_front();
            }
            while let Some(&index) = peer.streams.front() {
                let operation = &mut operations[index];
                let transfer = &mut operation.transfer;
                let len = (transfer.len - transfer.moved).min(SEGMENT);
                // SAFETY: as above, and a pull is never longer than the message.
                let bytes =
                    unsafe { slice::from_raw_parts(operation.start.add(transfer.moved), len) };
                let Some(_) = stage(&mut peer.link, kind::DATA, transfer.remote, None, bytes)?
                else {
                    break;
                };
                transfer.moved += len;
                if transfer.moved == transfer.len {
                    staged.push(index);
                    peer.streams.pop_front();
                }
            }
        }
        Ok(any)
    }
}

#[inline(always)]
fn eager<'a>(envelope: &Envelope, bytes: &'a [u8]) -> Outgoing<'a> {
    Outgoing::new(kind::EAGER, envelope.tag, envelope.data, bytes, false)
}

#[inline]
fn goes_eagerly(peer: &Peer, len: usize, synchronous: bool) -> bool {
    len <= SEGMENT && !synchronous && !peer.flooded
}
