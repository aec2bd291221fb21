//! Polling the rails, and taking each completion to the peer that it is for.

use super::{Worker, drain};
use crate::{
    Error, ErrorKind,
    transport::{
        lane::Lane,
        peer::Fault,
        proto::{
            Remote,
            eager::{self, Run},
        },
        rail::{POLL_BATCH, Queue, RecvBuffer, peer_of},
    },
    verbs::raw::{Wc, status, wc_flag},
};

impl Worker {
    /// Returns whether there was a completion.
    #[inline(always)]
    pub(super) fn poll_queues(&mut self) -> bool {
        let mut has_worked = false;
        for rail in 0..self.rails.len() {
            let count = self.rails[rail].poll(&mut self.completions);
            if count != 0 {
                has_worked |= self.on_completions(rail, count);
            }
        }
        has_worked
    }

    #[inline(always)]
    fn on_completions(&mut self, rail: usize, count: i32) -> bool {
        let Ok(count) = usize::try_from(count) else {
            self.fail_rail(rail, &Error::new(ErrorKind::Io, "the completion queue failed"), |_| {
                true
            });
            return false;
        };
        for at in 0..count.min(POLL_BATCH) {
            let Wc { wr_id, status, imm_data, qp_num, byte_len, wc_flags, .. } =
                self.completions[at];
            // A packet names its sender's slot here in its immediate data.
            let slot = u32::from_be(imm_data);
            let is_packet = matches!(Queue::of(wr_id), Queue::SharedReceive | Queue::OwnReceive)
                && status == status::SUCCESS
                && wc_flags & wc_flag::WITH_IMM != 0;
            if !is_packet
            // SAFETY: the completion has just given the buffer back.
                || !unsafe { self.on_packet(rail, slot, qp_num, RecvBuffer(wr_id), byte_len) }
            {
                self.on_other(rail, &{ self.completions[at] });
            }
        }
        true
    }

    /// Returns false if the peer in `slot` does not have that queue pair.
    ///
    /// # Safety
    /// A completion of that queue pair has just given `buffer` back.
    #[inline(always)]
    unsafe fn on_packet(
        &mut self,
        rail: usize,
        slot: u32,
        qpn: u32,
        buffer: RecvBuffer,
        len: u32,
    ) -> bool {
        let peer = self.peers.at(slot).map(|entry| &mut entry.remote.peer);
        let Some(peer) = peer.filter(|peer| peer.rail() == rail) else { return false };
        let Some(lane) = peer.lane.rc().filter(|lane| lane.queue().number() == qpn) else {
            return false;
        };
        if !lane.has_channel_packets() && peer.is_open() {
            let (matching, rail) = (&mut self.matching, &mut self.rails[rail]);
            // SAFETY: the caller's contract.
            match unsafe { eager::deliver_buffer(peer, matching, rail, (buffer, len)) } {
                Run::Empty => {}
                Run::Delivered => return true,
                run => return self.after_run(slot, run),
            }
        }
        // SAFETY: the same.
        unsafe { self.queue_packet(slot, buffer, len) };
        true
    }

    /// # Safety
    /// A completion of that peer's queue pair has just given `buffer` back.
    #[inline(never)]
    unsafe fn queue_packet(&mut self, slot: u32, buffer: RecvBuffer, len: u32) {
        let lane = self.peers.at(slot).and_then(|entry| entry.remote.peer.lane.rc());
        // SAFETY: the caller's contract.
        match lane.is_some_and(|lane| unsafe { lane.arrive(buffer, len) }) {
            true => self.peers.start_polling(slot),
            false => self.fail(slot, "more packets than it had credits for".into()),
        }
    }

    #[inline(never)]
    fn on_other(&mut self, rail: usize, completion: &Wc) {
        let is_ud = |remote: &Remote| matches!(remote.peer.lane, Lane::Ud(_));
        match Queue::of(completion.wr_id) {
            Queue::SharedReceive | Queue::OwnReceive => self.on_stray_receive(rail, completion),
            Queue::MessageSend | Queue::AccessSend => self.on_sent(rail, completion),
            Queue::DatagramReceive if completion.status == status::SUCCESS => {
                if let Err(error) = self.on_datagram(rail, completion) {
                    self.fail_rail(rail, &error, is_ud);
                }
            }
            // One that failed is sent again, like any that is lost.
            Queue::DatagramSend => {
                self.rails[rail].complete_datagram(completion);
                self.peers.feed();
            }
            _ if completion.status == status::SUCCESS => {}
            _ => {
                let message = format!("UD: {}", status::describe(completion.status));
                self.fail_rail(rail, &Error::new(ErrorKind::Io, message), is_ud);
            }
        }
    }

    fn on_sent(&mut self, at: usize, completion: &Wc) {
        self.peers.feed();
        let (slot, rail) = (peer_of(completion.wr_id), &mut self.rails[at]);
        let Some(remote) = self.peers.at(slot).map(|entry| &mut entry.remote) else { return };
        let is_access = Queue::of(completion.wr_id) == Queue::AccessSend;
        let outcome = if is_access {
            let id = remote.peer.id();
            remote.rma(at).complete(id, rail, &mut self.matching.ops, completion)
        } else {
            let queue = remote.peer.lane.rc().map(|lane| lane.queue_mut());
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

    /// Fails the connection of a receive that cannot be used, and keeps the buffer in service.
    #[cold]
    fn on_stray_receive(&mut self, rail: usize, completion: &Wc) {
        let Wc { wr_id, status, imm_data, qp_num, byte_len, wc_flags, .. } = *completion;
        // The control task hands over a lane before it lets the peer use it.
        self.take_notices();
        let (is_whole, buffer) = (status == status::SUCCESS, RecvBuffer(wr_id));
        if is_whole
            && wc_flags & wc_flag::WITH_IMM != 0
            // SAFETY: the completion has just given the buffer back.
            && unsafe { self.on_packet(rail, u32::from_be(imm_data), qp_num, buffer, byte_len) }
        {
            return;
        }
        let owns = |remote: &&Remote| {
            remote.peer.rail() == rail
                && remote.peer.lane.as_rc().is_some_and(|it| it.queue().number() == qp_num)
        };
        let owner = self.peers.iter().find(owns).map(|remote| remote.peer.id().slot());
        if let Some(slot) = owner {
            self.fail(
                slot,
                if is_whole { "a packet in another's name".into() } else { completion.into() },
            );
        }
        if Queue::of(wr_id) == Queue::SharedReceive
        // SAFETY: the buffer came from this rail's shared queue, and was not read.
            && let Err(error) = unsafe { self.rails[rail].repost_shared(buffer) }
        {
            self.fail_rail(rail, &error, |_| true);
        }
    }

    fn on_datagram(&mut self, rail: usize, completion: &Wc) -> crate::Result<()> {
        let slot = u32::from_be(completion.imm_data);
        if self.peers.at(slot).is_none_or(|entry| matches!(entry.remote.peer.lane, Lane::None)) {
            self.take_notices();
        }
        let peer = self.peers.at(slot).map(|entry| &mut entry.remote.peer);
        let peer =
            peer.filter(|peer| peer.rail() == rail && completion.wc_flags & wc_flag::WITH_IMM != 0);
        let arrive = |datagram: &[u8]| {
            let peer = peer.filter(|peer| !peer.fault().is_some_and(Fault::ends_reading))?;
            let Lane::Ud(lane) = &mut peer.lane else { return None };
            let (arrived, throttle) = (lane.arrive(datagram)?, lane.reliable().peer_throttle());
            peer.hear(throttle);
            Some(arrived)
        };
        // SAFETY: the completion is a successful one of that queue.
        match unsafe { self.rails[rail].read_datagram(completion, arrive) }? {
            Some(Ok(())) => self.drain_all(slot),
            Some(Err(violation)) => self.fail(slot, violation.into()),
            None => self.control.count_rejected(),
        }
        Ok(())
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
