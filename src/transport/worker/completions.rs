//! Polling the rails, and taking each completion to the peer that it is for.

use std::ops::Range;

use super::{Entry, Worker, turn::drain};
use crate::{
    Error, ErrorKind,
    transport::{
        control::Command,
        lane::Lane,
        peer::Fault,
        proto::{
            Remote,
            eager::{self, Earliest, Recipient, Run},
        },
        rail::{Arrival, POLL_BATCH, Queue, Rail, RecvBuffer, peer_of},
    },
    verbs::raw::{Wc, status, wc_flag, wc_opcode},
};

/// The completions of one rail's last poll.
#[derive(Default)]
pub(super) struct Batch {
    rail: usize,
    /// The rail's queue gives up packets one by one, and none that it gave before is waiting.
    has_arrivals: bool,
    /// Those that are still to be handled.
    rest: Range<usize>,
    completions: [Wc; POLL_BATCH],
}

/// A write with an immediate also takes a receive, and leaves an older packet in its buffer.
#[inline(always)]
fn holds_packet(completion: &Wc) -> bool {
    completion.status == status::SUCCESS
        && completion.opcode == wc_opcode::RECV
        && completion.wc_flags & wc_flag::WITH_IMM != 0
}

impl Worker {
    /// Polls each rail once. Returns whether there was a completion.
    ///
    /// It stops at a message that takes the last posted receive, since the caller's next receive can
    /// take the next message with less work. The next call goes on from there.
    #[inline(always)]
    pub(super) fn poll_queues(&mut self) -> bool {
        let (mut polls, mut has_worked) = (self.polled_rails, false);
        loop {
            while let Some(at) = self.batch.rest.next() {
                if self.on_completion(at) {
                    return true;
                }
                has_worked = true;
            }
            let Some(left) = polls.checked_sub(1) else { return has_worked };
            let rail = self.batch.rail.checked_sub(1).unwrap_or(self.polled_rails - 1);
            (polls, self.batch.rail) = (left, rail);
            self.batch.has_arrivals = self.rails[rail].completions().is_direct();
            if self.rails[rail].completions().may_have_arrival() {
                if self.take_arrivals() {
                    return true;
                }
                has_worked = true;
            }
            let Batch { rest, completions, has_arrivals, .. } = &mut self.batch;
            match usize::try_from(self.rails[rail].completions().poll(completions)) {
                Ok(0) => {}
                Ok(count) => (*rest, *has_arrivals) = (0..count, false),
                Err(_) => self.fail_queue(),
            }
        }
    }

    #[cold]
    fn fail_queue(&mut self) {
        let error = Error::new(ErrorKind::Io, "the completion queue failed");
        self.fail_rail(self.batch.rail, &error, |_| true);
    }

    /// Whether [`Worker::deliver_arrival`] can take the packets of the rail that was polled last.
    #[inline(always)]
    pub(super) fn has_arrivals(&self) -> bool {
        self.batch.has_arrivals
    }

    /// Returns whether it stopped at a message for the last posted receive.
    #[inline(never)]
    fn take_arrivals(&mut self) -> bool {
        (0..POLL_BATCH).map_while(|_| self.take_arrival()).any(|was_last| was_last)
    }

    /// Takes the next completion without a poll, if it is a packet. Returns whether that was a
    /// message for the last posted receive.
    #[inline(always)]
    pub(super) fn take_arrival(&mut self) -> Option<bool> {
        self.deliver_arrival(&mut Earliest)?.or_else(|| self.take_other_arrival())
    }

    /// The same for a short message whose receive waits. `Some(None)` is another packet, which stays.
    #[inline(always)]
    pub(super) fn deliver_arrival(
        &mut self,
        recipient: &mut impl Recipient,
    ) -> Option<Option<bool>> {
        self.on_arrival(
            #[inline(always)]
            |rail| {
                // SAFETY: the bytes are not used once the completion has been passed.
                let (arrival, bytes) = unsafe { rail.completions().peek_arrival() }?;
                Some((arrival, Some(bytes)))
            },
            recipient,
        )
    }

    #[cold]
    #[inline(never)]
    fn take_other_arrival(&mut self) -> Option<bool> {
        let arrival = self.rails[self.batch.rail].completions().take_arrival()?;
        let Arrival { id, len, immediate, qp_num } = arrival;
        let (opcode, wc_flags, imm_data) = (wc_opcode::RECV, wc_flag::WITH_IMM, immediate.to_be());
        let completion =
            Wc { wr_id: id, opcode, byte_len: len, imm_data, qp_num, wc_flags, ..Wc::default() };
        Some(self.on_receive(self.batch.rail, &completion))
    }

    /// Returns whether it was a message for the last posted receive.
    #[inline(never)]
    fn on_completion(&mut self, at: usize) -> bool {
        let completion = &self.batch.completions[at % POLL_BATCH];
        let Wc { wr_id: id, imm_data, qp_num, byte_len: len, .. } = *completion;
        let is_packet = matches!(Queue::of(id), Queue::SharedReceive | Queue::OwnReceive)
            && holds_packet(completion);
        let arrival = Arrival { id, len, immediate: u32::from_be(imm_data), qp_num };
        if is_packet
            && let Some(Some(was_last)) = self.on_arrival(|_| Some((arrival, None)), &mut Earliest)
        {
            return was_last;
        }
        self.on_other(at)
    }

    /// Delivers a short message whose receive waits, and returns whether that was the last. Any other
    /// packet is left alone. `peek` gives the packet, and its bytes if its completion is still queued.
    #[inline(always)]
    fn on_arrival<'a>(
        &mut self,
        peek: impl FnOnce(&mut Rail) -> Option<(Arrival, Option<&'a [u8]>)>,
        recipient: &mut impl Recipient,
    ) -> Option<Option<bool>> {
        let (at, matching) = (self.batch.rail, &mut self.matching);
        let rail = self.rails.get_mut(at)?;
        // A packet names its sender's slot here in its immediate data.
        let (Arrival { id, len, immediate: slot, qp_num }, peeked) = peek(rail)?;
        let peer = self.peers.at(slot).map(|entry| &mut entry.remote.peer).filter(|peer| {
            let lane = peer.lane.as_rc().filter(|lane| lane.is_at(at, qp_num));
            lane.is_some_and(|lane| !lane.has_channel_packets()) && peer.is_open()
        });
        let (Some(peer), buffer) = (peer, (RecvBuffer(id), len)) else { return Some(None) };
        // SAFETY: the completion has just given the buffer back.
        match unsafe {
            eager::deliver_buffer::<true>(peer, matching, rail, buffer, peeked, recipient)
        } {
            Run::Empty => return Some(None),
            Run::Delivered => {}
            run => {
                let slot = peer.id().slot();
                self.after_run(slot, run);
            }
        }
        Some(Some(self.matching.posted.is_empty(&self.matching.ops)))
    }

    /// Takes any completion, as [`Worker::on_completion`] does a short message's.
    #[inline(never)]
    fn on_other(&mut self, at: usize) -> bool {
        let (rail, completion) = (self.batch.rail, &{ self.batch.completions[at] });
        match Queue::of(completion.wr_id) {
            Queue::SharedReceive | Queue::OwnReceive => return self.on_receive(rail, completion),
            Queue::MessageSend | Queue::AccessSend => self.on_sent(rail, completion),
            Queue::DatagramReceive => self.on_datagram(rail, completion),
            // One that failed is sent again, like any that is lost.
            Queue::DatagramSend => {
                self.rails[rail].complete_datagram(completion);
                self.peers.feed();
            }
        }
        false
    }

    fn on_sent(&mut self, at: usize, completion: &Wc) {
        self.peers.feed();
        let (slot, rail) = (peer_of(completion.wr_id), &mut self.rails[at]);
        let Some(remote) = self.peers.at(slot).map(|entry| &mut entry.remote) else { return };
        let is_access = Queue::of(completion.wr_id) == Queue::AccessSend;
        let outcome = if is_access {
            let id = remote.peer.id();
            let outcome = remote.rma(at).complete(id, rail, &mut self.matching.ops, completion);
            if let Ok(true) = outcome {
                self.control.command(id, remote.peer.address(), Command::Access(at));
            }
            outcome.map(drop)
        } else {
            let queue = remote.peer.connection_mut().map(|lane| lane.queue_mut());
            let Some(queue) = queue.filter(|queue| queue.number() == completion.qp_num) else {
                return;
            };
            queue.complete(completion, rail.buffers());
            if completion.status == status::SUCCESS { Ok(()) } else { Err(completion.into()) }
        };
        match outcome {
            Ok(()) if is_access || remote.awaits_completions() => self.peers.wake(slot),
            Ok(()) => {}
            Err(fault) => self.fail(slot, fault),
        }
    }

    /// Queues a channel packet in its lane, and delivers it if it can.
    fn on_receive(&mut self, rail: usize, completion: &Wc) -> bool {
        let Wc { wr_id, imm_data, qp_num, byte_len, .. } = *completion;
        let slot = u32::from_be(imm_data);
        let is_its_own = |worker: &mut Self| {
            let lane = worker.peers.at(slot).and_then(|entry| entry.remote.peer.connection());
            lane.is_some_and(|lane| lane.is_at(rail, qp_num))
        };
        if !is_its_own(self) {
            // The control task hands over a lane before it lets the peer use it.
            self.take_notices();
        }
        let is_usable = holds_packet(completion) && is_its_own(self);
        let Some(Entry { remote: Remote { peer, .. }, .. }) =
            self.peers.at(slot).filter(|_| is_usable)
        else {
            self.on_stray_receive(rail, completion);
            return false;
        };
        let (lane, buffer) = (peer.connection_mut(), RecvBuffer(wr_id));
        // SAFETY: the completion has just given the buffer back.
        if !lane.is_some_and(|lane| unsafe { lane.arrive(buffer, byte_len) }) {
            self.fail(slot, "more packets than it had credits for".into());
            return false;
        }
        let is_delivered = peer.is_open() && self.deliver(slot);
        if self.peers.at(slot).is_some_and(|entry| entry.remote.peer.needs_polling()) {
            self.peers.start_polling(slot);
        }
        is_delivered && self.matching.posted.is_empty(&self.matching.ops)
    }

    /// Fails the connection of a receive that cannot be used, and keeps the buffer in service.
    #[cold]
    fn on_stray_receive(&mut self, rail: usize, completion: &Wc) {
        let Wc { wr_id, status, qp_num, .. } = *completion;
        let (is_whole, buffer) = (status == status::SUCCESS, RecvBuffer(wr_id));
        let owns = |it: &&Remote| it.peer.connection().is_some_and(|lane| lane.is_at(rail, qp_num));
        let owner = self.peers.iter().find(owns).map(|remote| remote.peer.id().slot());
        if let Some(slot) = owner {
            self.fail(
                slot,
                if is_whole {
                    "a receive with no packet of its own".into()
                } else {
                    completion.into()
                },
            );
        }
        if Queue::of(wr_id) == Queue::SharedReceive
        // SAFETY: the buffer came from this rail's shared queue, and was not read.
            && let Err(error) = unsafe { self.rails[rail].repost_shared(buffer) }
        {
            self.fail_rail(rail, &error, |_| true);
        }
    }

    fn on_datagram(&mut self, rail: usize, completion: &Wc) {
        let slot = u32::from_be(completion.imm_data);
        // The control task hands over a lane before it lets the peer move to it.
        if self.control.has_notices()
            || self.peers.at(slot).is_none_or(|entry| matches!(entry.remote.peer.lane, Lane::None))
        {
            self.take_notices();
        }
        let peer = self.peers.at(slot).map(|entry| &mut entry.remote.peer);
        let peer =
            peer.filter(|peer| peer.rail() == rail && completion.wc_flags & wc_flag::WITH_IMM != 0);
        let arrive = |datagram: &[u8]| {
            let peer = peer.filter(|peer| !peer.fault().is_some_and(Fault::ends_reading))?;
            let lane = peer.datagrams_mut()?;
            let (arrived, throttle) = (lane.arrive(datagram)?, lane.reliable().peer_throttle());
            if peer.uses_datagrams() {
                peer.hear(throttle);
            }
            Some(arrived)
        };
        // SAFETY: the completion is of one of that queue's receives.
        match unsafe { self.rails[rail].read_datagram(completion, arrive) } {
            Some(Some(Ok(()))) => {
                self.drain_all(slot);
                // One that has moved on may still wait for its last acknowledgement.
                let standby = self.peers.at(slot).and_then(|it| it.remote.peer.standby.ud());
                standby.into_iter().for_each(|lane| lane.flush(&mut self.rails[rail]));
                self.connect_if_busy(slot);
            }
            Some(Some(Err(violation))) => self.fail(slot, violation.into()),
            Some(None) => self.control.count_rejected(),
            // It is sent again, like any that is lost.
            None => self.peers.feed(),
        }
        self.mend_datagrams(rail);
    }

    /// Only a queue pair that cannot be restarted costs its peers.
    pub(super) fn mend_datagrams(&mut self, rail: usize) {
        if let Err(error) = self.rails[rail].mend_datagrams() {
            self.fail_rail(rail, &error, |remote| remote.peer.uses_datagrams());
        }
    }

    /// Handles every packet that has come from a peer, and wakes it.
    pub(super) fn drain_all(&mut self, slot: u32) {
        // No credits go back meanwhile, so an honest peer's packets run out well before this does.
        for _ in 0..1 << 16 {
            let is_readable = |fault: Option<&Fault>| !fault.is_some_and(Fault::ends_reading);
            let entry = self.peers.at(slot).filter(|entry| is_readable(entry.remote.peer.fault()));
            let visit =
                entry.map(|entry| drain(entry, &mut self.rails, &mut self.matching, u64::MAX));
            self.after_packets(slot);
            match visit {
                Some(Ok(true)) => {}
                Some(Err(fault)) => return self.fail(slot, fault),
                _ => return,
            }
        }
    }
}
