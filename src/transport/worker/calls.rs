//! Starting and ending operations. Every call of the API, blocking or not, comes down to these.

use super::{Entry, Worker, turn::BURST};
use crate::{
    Error, ErrorKind, Result,
    transport::{
        lane::{Doorbell, Path},
        matching::{Arrival, Body, Matching},
        op::{Claim, Loan, OpId, Owner, State, Watch, cancelled},
        peer::Fault,
        proto::{eager, withdrawn},
        wire::{Envelope, Match, PeerId, SEGMENT, Signal, Status},
    },
};

impl Worker {
    /// Sends a message of one packet, if nothing stands in its way. Returns whether it has gone.
    /// For `SHORT`, see [`eager`].
    #[inline(always)]
    pub fn send<const SHORT: bool>(&mut self, envelope: &Envelope, bytes: &[u8]) -> bool {
        let Some(Entry { remote, .. }) = self.peers.get(envelope.peer) else { return false };
        if !envelope.is_standard() || !remote.peer.can_send(bytes.len()) {
            return false;
        }
        // SAFETY: the doorbell is rung at once.
        match unsafe {
            eager::send::<SHORT>(&mut remote.peer, &mut self.rails, envelope, bytes, Doorbell::Now)
        } {
            Some(Path::Datagram) => self.peers.tick_soon(envelope.peer.slot()),
            Some(Path::Loopback) => self.peers.start_polling(envelope.peer.slot()),
            Some(_) => {}
            None => return false,
        }
        true
    }

    /// As [`Worker::send`], with a turn that may clear the way if it must.
    #[inline(always)]
    pub fn try_send(&mut self, envelope: &Envelope, bytes: &[u8]) -> Result<bool> {
        for is_last in [false, true] {
            if self.send::<false>(envelope, bytes) {
                return Ok(true);
            }
            self.connect_if_needed(envelope.peer)?.is_awaited = true;
            if !is_last {
                self.progress();
            }
        }
        Ok(false)
    }

    /// Starts a request's send.
    #[inline(always)]
    pub fn start_send(&mut self, envelope: &Envelope, loan: Loan) -> OpId {
        self.matching.ops.make_room();
        if self.send::<false>(envelope, loan.bytes()) {
            self.matching.ops.sent(envelope, loan)
        } else {
            self.enqueue(envelope, loan)
        }
    }

    /// Starts a send that is long, or cannot go yet.
    #[inline(always)]
    pub fn enqueue(&mut self, envelope: &Envelope, loan: Loan) -> OpId {
        let id = self.matching.ops.start(State::Queued, envelope, loan);
        self.join_backlog(id);
        id
    }

    #[cold]
    #[inline(never)]
    fn join_backlog(&mut self, id: OpId) {
        let Status { peer, len, .. } = self.matching.ops[id].status;
        // The caller may compute next, so the credits that have come are needed now.
        for _ in 0..BURST {
            let Some(Entry { remote, .. }) = self.peers.get(peer) else { break };
            let rail = &mut self.rails[remote.peer.rail()];
            let is_buffered = len <= rail.device().settings().rendezvous_threshold();
            let packets = if is_buffered { len.div_ceil(SEGMENT).max(1) } else { 1 };
            if !remote.peer.is_blocked() && remote.peer.lane.has_room_for(rail, packets) {
                break;
            }
            let ended = self.matching.ops.ended();
            self.progress();
            // Only a turn that has ended an operation may have stopped short of them.
            if self.matching.ops.ended() == ended {
                break;
            }
        }
        if let Err(error) = self.connect_if_needed(peer) {
            return self.matching.ops.fail(id, error);
        }
        if let Some(entry) = self.peers.get(peer) {
            entry.remote.enqueue(&mut self.matching.ops, id);
        }
        self.guard(id, |worker| _ = worker.advance(peer.slot(), true));
    }

    /// Runs peers for a call that has just started an operation. They may log, and if that unwinds,
    /// a blocking call gets its memory back.
    pub(super) fn guard(&mut self, id: OpId, run: impl FnOnce(&mut Self)) {
        struct Guard<'a>(&'a mut Worker, OpId);
        impl Drop for Guard<'_> {
            fn drop(&mut self) {
                if self.0.matching.ops[self.1].owner() != Owner::Request {
                    self.0.interrupt(self.1);
                }
            }
        }
        let guard = Guard(self, id);
        run(guard.0);
        std::mem::forget(guard);
    }

    /// Whether a new receive has only to be posted: no message waits, and its peer is in use.
    #[inline(always)]
    pub fn can_post(&mut self, wanted: &Match) -> bool {
        self.matching.unexpected.bytes() == 0 && self.peers.has(wanted.peer)
    }

    #[inline(always)]
    pub fn start_receive(&mut self, wanted: &Match, loan: Loan) -> OpId {
        self.matching.ops.make_room();
        let id = self.matching.ops.post(wanted, loan);
        if !self.can_post(wanted) {
            self.match_new(id);
        }
        id
    }

    #[cold]
    #[inline(never)]
    fn match_new(&mut self, id: OpId) {
        self.match_posted(id);
        self.run_if_needed(id);
    }

    fn run_if_needed(&mut self, started: OpId) {
        if self.peers.runnable() != 0 {
            self.guard(started, |worker| _ = worker.run());
        }
    }

    /// Gives a receive that was just posted the first unexpected message that it takes.
    pub(super) fn match_posted(&mut self, id: OpId) {
        let wanted = self.matching.ops[id].wanted();
        if !self.match_unexpected(id)
            && let Err(error) = self.ask_for(&wanted)
        {
            self.matching.posted.remove(&mut self.matching.ops, id);
            self.matching.ops.fail(id, error);
        }
    }

    fn match_unexpected(&mut self, id: OpId) -> bool {
        let Matching { ops, posted, unexpected } = &mut self.matching;
        let Some(entry) = unexpected.find(&ops[id].wanted()) else { return false };
        posted.remove(ops, id);
        match ops[id].watch.defers() && !self.can_borrow(id, entry) {
            true => self.matching.tell(id, entry),
            false => self.take_unexpected(id, entry, false),
        }
        true
    }

    /// Whether a receive that defers can begin to fetch a message with no step of its own. The
    /// receives behind it then go on waiting, and are not woken to find that they must.
    fn can_borrow(&self, id: OpId, entry: u32) -> bool {
        let (op, arrival) = (&self.matching.ops[id], &self.matching.unexpected[entry]);
        let Body::Announced { serial, .. } = arrival.body else { return false };
        let (len, room) = (arrival.status.len, op.memory().1);
        let fits = match op.watch {
            Watch::Defers => len <= room,
            Watch::Probes => len == room && room != 0,
            _ => false,
        };
        fits && self.remote(arrival.status.peer).is_some_and(|it| it.receiver.knows(serial))
    }

    /// Matches the messages of `peer` that had to wait for one that was lent, if they no longer do.
    pub(super) fn resume_matching(&mut self, peer: PeerId) {
        if self.matching.unexpected.resume(peer) {
            for id in self.matching.posted.all(&self.matching.ops) {
                self.match_unexpected(id);
            }
            self.peers.get(peer).into_iter().for_each(|entry| entry.remote.limiter.start_over());
            self.peers.wake(peer.slot());
        }
    }

    /// Lets the peers that could send what is wanted know of it, if they need to.
    fn ask_for(&mut self, wanted: &Match) -> Result<()> {
        wanted.source().map(|peer| self.connect_if_needed(peer)).transpose()?;
        for &slot in &self.throttled {
            if self.peers.at(slot).is_some_and(|it| it.remote.limiter.want(&it.remote.peer, wanted))
            {
                self.peers.wake(slot);
            }
        }
        Ok(())
    }

    pub fn start_claimed(&mut self, claim: Claim, loan: Loan) -> OpId {
        let Some(entry) = self.matching.unexpected.claimed(claim.0) else {
            let message = "the claim was received already, or belongs to another endpoint";
            return self.matching.ops.refuse(loan, Error::invalid(message));
        };
        let id = self.matching.ops.start(State::Fetching, &Envelope::new(PeerId::ANY, 0), loan);
        self.take_unexpected(id, entry, true);
        self.run_if_needed(id);
        id
    }

    pub(super) fn take_unexpected(&mut self, id: OpId, entry: u32, is_claimed: bool) {
        let Arrival { status, ref body, .. } = self.matching.unexpected[entry];
        let remote = self.peers.get(status.peer).map(|entry| &mut entry.remote);
        match (body, remote) {
            (&Body::Announced { serial, .. }, Some(remote)) if remote.receiver.knows(serial) => {
                remote.receiver.attach(
                    &mut remote.peer,
                    &mut self.matching,
                    serial,
                    id,
                    is_claimed,
                );
                self.peers.wake(status.peer.slot());
            }
            (_, remote) => match self.matching.unexpected.remove(entry).body {
                Body::Whole(bytes, serial) => {
                    self.matching.ops[id].fill(&bytes);
                    self.matching.ops.finish_receive(id, status);
                    self.matching.unexpected.recycle(bytes);
                    if let Some((serial, remote)) = serial.zip(remote) {
                        remote.peer.signal(Signal::Done { serial, way: None });
                        self.peers.wake(status.peer.slot());
                    }
                }
                Body::Announced { .. } => {
                    let mut directory = self.control.directory();
                    let failure = directory
                        .get(status.peer)
                        .ok()
                        .and_then(|it| self.failure(status.peer, it));
                    let error =
                        failure.map_or_else(|| withdrawn(status), |it| it.about_message(status));
                    self.matching.ops.fail(id, error);
                }
            },
        }
        self.review_throttles(Some(status.peer.slot()));
    }

    /// Wakes the peers whose throttle may be lifted now that messages of `sender` have gone.
    pub(super) fn review_throttles(&mut self, sender: Option<u32>) {
        let is_over = self.matching.unexpected.bytes() <= self.matching.unexpected.cap() / 4;
        for &slot in
            self.throttled.iter().filter(|&&slot| is_over || sender.is_none_or(|it| it == slot))
        {
            self.peers.wake(slot);
        }
    }

    /// The first message that `wanted` would take, after a turn if there was none.
    pub fn probe(&mut self, wanted: &Match) -> Result<Option<(u32, Status)>> {
        if self.matching.unexpected.find(wanted).is_none() {
            self.progress();
        }
        if let Some(entry) = self.matching.unexpected.find(wanted) {
            return Ok(Some((entry, self.matching.unexpected[entry].status)));
        }
        for &slot in &self.throttled {
            let remote = self.peers.at(slot).map(|entry| &mut entry.remote);
            if let Some(peer) =
                remote.and_then(|it| it.limiter.hides(&it.peer, wanted).then(|| it.peer.id()))
            {
                let message = format!(
                    "{peer} holds back a message that fits, which no probe can see until earlier ones are \
                     received; receive it without a probe, or raise max_unexpected"
                );
                return Err(Error::new(ErrorKind::Exhausted, message).about_peer(peer));
            }
        }
        self.peers.get(wanted.peer).into_iter().for_each(|entry| entry.is_awaited = true);
        self.ask_for(wanted).map(|()| None)
    }

    /// Whether a message that a probe has found is here whole.
    pub fn is_whole(&self, entry: u32) -> bool {
        matches!(self.matching.unexpected[entry].body, Body::Whole(..))
    }

    pub fn claim(&mut self, entry: u32) -> Claim {
        Claim(self.matching.unexpected.claim(entry))
    }

    /// Ends an operation that no peer knows of yet. Returns false if it is too late.
    pub fn cancel(&mut self, id: OpId, error: impl FnOnce() -> Error) -> bool {
        let Matching { ops, posted, .. } = &mut self.matching;
        match (ops[id].state(), self.peers.get(ops[id].status.peer)) {
            (State::Posted | State::Indexed, _) => posted.remove(ops, id),
            (State::Queued, Some(entry)) if !ops[id].is_notice() => {
                _ = entry.remote.peer.dequeue(ops[id].detail() as u32)
            }
            _ => return false,
        }
        ops.fail(id, error());
        true
    }

    /// As [`Worker::cancel`], and an announced send is cancelled unless its receiver has matched it.
    pub fn cancel_or_recall(&mut self, id: OpId) -> bool {
        let (state, peer) = (self.matching.ops[id].state(), self.matching.ops[id].status.peer);
        let is_announced = state == State::Announced && !self.matching.ops[id].is_notice();
        let Some(Entry { remote, .. }) = self.peers.get(peer).filter(|_| is_announced) else {
            return self.cancel(id, cancelled);
        };
        let is_in_time = remote.recall(&self.matching.ops, id);
        self.advance(peer.slot(), true);
        is_in_time
    }

    /// How far the transfer of an operation has come, if it has begun.
    pub fn moved(&self, id: OpId) -> Option<usize> {
        let op = &self.matching.ops[id];
        self.peers.find(op.status.peer)?.moved(op)
    }

    /// Ends a blocking call's operation, at no cost to anything else. Returns false if that cannot
    /// be done yet.
    #[cold]
    pub fn give_up(&mut self, id: OpId, error: impl Fn(State) -> Error) -> bool {
        let op = &self.matching.ops[id];
        let (state, peer, serial) = (op.state(), op.status.peer, op.detail());
        if state == State::Done || self.cancel(id, || error(state)) {
            return true;
        }
        let Some(Entry { remote, .. }) = self.peers.get(peer) else { return false };
        let is_free = match state {
            State::Announced => remote.withdraw(serial),
            State::Fetching => remote.detach(&mut self.matching, serial),
            _ => false,
        };
        if is_free {
            self.matching.ops.fail(id, error(state));
        }
        self.peers.wake(peer.slot());
        self.run();
        is_free
    }

    /// Ends a blocking call's operation at once, if need be by destroying a queue pair.
    #[cold]
    pub fn interrupt(&mut self, id: OpId) {
        let error = Error::new(ErrorKind::Cancelled, "a blocking call unwound in mid-transfer");
        let (state, peer) = (self.matching.ops[id].state(), self.matching.ops[id].status.peer);
        if let (State::Accessing, Some(entry)) = (state, self.peers.get(peer)) {
            for (at, rail) in self.rails.iter_mut().enumerate() {
                entry.remote.rma(at).fail(rail, &mut self.matching.ops, &error);
            }
        }
        if !self.give_up(id, |_| error.clone()) && self.matching.ops[id].state() != State::Done {
            self.fail(peer.slot(), Fault::Interrupted);
            self.tear_down(peer.slot());
        }
        let _ = self.matching.ops.take_result(id);
    }
}
