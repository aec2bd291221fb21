//! A receive or a probe that can be dropped at any moment, and loses no message then.
//!
//! Between two steps its operation [defers](Watch::Defers). So a message that has left its place among
//! the unexpected ones has always been handed over in that same step.

use super::Worker;
use crate::{
    Error, ErrorKind, Result,
    transport::{
        matching::{Body, Matching},
        memory::Buffer,
        op::{Completion, Loan, OpId, Owner, Request, Sighting, State, Watch, cancelled},
        wire::{Match, Status},
    },
};

pub struct Reception {
    wanted: Match,
    goal: Goal,
    /// While it has no operation.
    buffer: Option<Buffer>,
    op: Option<Request>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Goal {
    Fill,
    /// A buffer of the message's length, if that is at most this.
    Allocate(usize),
    Probe,
}

impl Reception {
    #[inline]
    pub fn into(wanted: Match, buffer: Buffer) -> Self {
        Self { wanted, goal: Goal::Fill, buffer: Some(buffer), op: None }
    }

    pub fn allocating(wanted: Match, limit: usize) -> Self {
        Self { wanted, goal: Goal::Allocate(limit), buffer: None, op: None }
    }

    pub fn probing(wanted: Match) -> Self {
        Self { wanted, goal: Goal::Probe, buffer: None, op: None }
    }

    pub fn wanted(&self) -> Match {
        self.wanted
    }

    /// Its buffer, unless an operation has that.
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }

    /// Its operation, once it has taken a step.
    #[inline]
    pub fn request(&self) -> Option<Request> {
        self.op
    }

    #[inline]
    fn id(&self, worker: &mut Worker) -> Option<OpId> {
        worker.ops().find_own(self.op?)
    }

    /// Goes as far as it can without a turn. Until [`Reception::rest`], it takes messages as any receive.
    #[inline]
    pub fn step(&mut self, worker: &mut Worker) -> Option<Completion> {
        loop {
            let Some(id) = self.id(worker) else {
                worker.count_call();
                if let Some(ended) = self.start(worker) {
                    return Some(ended);
                }
                continue;
            };
            let op = &mut worker.ops()[id];
            match op.state() {
                State::Done => return Some(self.finish(worker, id)),
                State::Noticed => {
                    if let Some(ended) = self.restart(worker, id) {
                        return Some(ended);
                    }
                }
                _ => {
                    if self.goal == Goal::Fill {
                        op.watch = Watch::None;
                    }
                    return None;
                }
            }
        }
    }

    /// Call after a step that has not ended it, before anybody else has the worker.
    pub fn rest(&self, worker: &mut Worker) {
        if let Some(id) = self.id(worker).filter(|_| self.goal == Goal::Fill) {
            worker.ops().watch(id, Watch::Defers);
        }
    }

    #[inline]
    fn finish(&mut self, worker: &mut Worker, id: OpId) -> Completion {
        if worker.ops()[id].watch == Watch::HoldsPlace {
            let entry = worker.ops()[id].detail() as u32;
            worker.matching.unexpected.remove(entry);
            worker.review_throttles(None);
            let peer = worker.ops()[id].status.peer;
            worker.resume_matching(peer);
        }
        self.op = None;
        let mut ended = worker.ops().take_own(id);
        if let Goal::Allocate(limit) = self.goal {
            match (&mut ended.result, &mut ended.buffer) {
                (Ok(status), Some(buffer)) => _ = buffer.set_len(status.len),
                (Err(error), _) if error.kind() == ErrorKind::Truncated => {
                    *error = error.status().map_or(error.clone(), |status| too_long(status, limit));
                }
                _ => {}
            }
        }
        ended
    }

    #[cold]
    fn restart(&mut self, worker: &mut Worker, id: OpId) -> Option<Completion> {
        let op = &worker.ops()[id];
        let (noticed, sighting, serial) = (op.status, op.sighting(), op.serial());
        let buffer = worker.ops().take_own(id).buffer.filter(|_| self.goal == Goal::Fill);
        (self.buffer, self.op) = (buffer, None);
        worker.release(noticed, sighting);
        let ended = self.look(worker, sighting.map(|it| (noticed, it)), Some(serial));
        // It may have taken an earlier message that was given back meanwhile.
        worker.offer(noticed);
        ended
    }

    /// Starts an operation, unless the outcome is known without one.
    #[inline]
    fn start(&mut self, worker: &mut Worker) -> Option<Completion> {
        if self.goal != Goal::Fill {
            return self.look(worker, None, None);
        }
        let id = worker.start_receive(&{ self.wanted }, self.loan());
        self.op = Some(worker.ops()[id].request());
        None
    }

    /// In place of the first step: takes its place among the receives, and no message yet.
    pub fn defer(&mut self, worker: &mut Worker) {
        let id = self.post(worker, Watch::Defers);
        worker.match_posted(id);
    }

    #[inline]
    fn loan(&mut self) -> Loan {
        Loan::owned(self.buffer.take().unwrap_or_else(|| Vec::new().into()))
            .for_owner(Owner::TimedCall)
    }

    /// With a `serial`, a new operation gets the place of the one that had that.
    fn look(
        &mut self,
        worker: &mut Worker,
        noticed: Option<(Status, Sighting)>,
        serial: Option<u64>,
    ) -> Option<Completion> {
        let ended = |result| Some(Completion { request: Request(0), result, buffer: None });
        let entry = worker.matching.unexpected.find(&self.wanted);
        let held_back = noticed.filter(|it| it.1 == Sighting::HeldBack).map(|it| it.0);
        let found = entry.map(|entry| worker.matching.unexpected[entry].status).or(held_back);

        match (self.goal, found) {
            (Goal::Probe, Some(status)) => return ended(Ok(status)),
            (Goal::Allocate(limit), Some(status)) if status.len > limit => self.buffer = None,
            (Goal::Allocate(_), Some(status)) => match allocate(status) {
                Ok(buffer) => self.buffer = Some(buffer),
                Err(error) => return ended(Err(error)),
            },
            // It must wait for an earlier message. With a buffer, it can begin as soon as that ends.
            (Goal::Allocate(limit), None) => {
                let expected = noticed.map(|it| it.0).filter(|it| (1..=limit).contains(&it.len));
                self.buffer = expected.and_then(|status| allocate(status).ok());
            }
            _ => {}
        }
        let id = self.post(worker, Watch::None);
        serial.into_iter().for_each(|serial| worker.backdate(id, serial));
        match entry {
            Some(entry) => {
                worker.matching.posted.remove(&mut worker.matching.ops, id);
                worker.take_unexpected(id, entry, false);
            }
            None => worker.match_posted(id),
        }
        if worker.peers.runnable() != 0 {
            worker.run();
        }
        None
    }

    /// `watch` is for one that fills a buffer. The others never take a message unseen.
    fn post(&mut self, worker: &mut Worker, watch: Watch) -> OpId {
        let (watch, limit) = match self.goal {
            Goal::Fill => (watch, usize::MAX),
            Goal::Allocate(limit) => (Watch::Probes, limit),
            Goal::Probe => (Watch::Peeks, usize::MAX),
        };
        worker.ops().make_room();
        let id = worker.ops().post(&{ self.wanted }, self.loan());
        worker.ops().watch(id, watch);
        worker.ops()[id].status.len = limit;
        self.op = Some(worker.ops()[id].request());
        id
    }

    /// Ends it, and leaves its message for the next receive. Returns false if that cannot be done yet.
    pub fn abandon(&mut self, worker: &mut Worker) -> bool {
        let Some(id) = self.id(worker) else { return true };
        if worker.ops()[id].watch != Watch::HoldsPlace {
            worker.ops().watch(id, Watch::Dropped);
        }
        let op = &worker.ops()[id];
        if op.state() != State::Noticed && !worker.give_up(id, |_| cancelled()) {
            return false;
        }
        let op = &worker.ops()[id];
        let (status, sighting) = (op.status, op.sighting());
        let place = (op.watch == Watch::HoldsPlace).then_some(op.detail() as u32);
        let Completion { result, buffer, .. } = worker.ops().take_own(id);
        self.op = None;
        if let Some(entry) = place {
            if let Some(mut buffer) = buffer.filter(|_| result.is_ok()) {
                let _ = buffer.set_len(status.len);
                worker.matching.unexpected.replace(entry, Body::Whole(buffer.into_vec(), None));
            }
            let is_listed = worker.control.directory().get(status.peer).is_ok();
            if is_listed && worker.is_whole(entry) {
                worker.matching.unexpected.take_back(entry);
                worker.offer(status);
            } else {
                worker.matching.unexpected.remove(entry);
            }
            worker.resume_matching(status.peer);
        } else if sighting.is_some() {
            worker.release(status, sighting);
            worker.offer(status);
        }
        true
    }

    /// How far its transfer has come, if that has begun.
    pub fn moved(&self, worker: &mut Worker) -> Option<usize> {
        self.id(worker).and_then(|id| worker.moved(id))
    }
}

impl Worker {
    /// Gives a receive that was posted anew its old place among the others.
    fn backdate(&mut self, id: OpId, serial: u64) {
        let Matching { ops, posted, .. } = &mut self.matching;
        let wanted =
            matches!(ops[id].state(), State::Posted | State::Indexed).then(|| ops[id].wanted());
        wanted.inspect(|_| posted.remove(ops, id));
        ops[id].backdate(serial);
        wanted.inspect(|wanted| posted.put_back(ops, id, wanted));
    }

    /// Ends a reservation. The messages of a peer that was removed go with it.
    fn release(&mut self, Status { peer, .. }: Status, sighting: Option<Sighting>) {
        if let Some(Sighting::Reserved(id)) = sighting
            && let Some(entry) = self.matching.unexpected.restore(id)
            && !self.peers.has(peer)
            && self.control.directory().get(peer).is_err()
        {
            self.matching.unexpected.remove(entry);
        }
    }

    /// Shows the unexpected messages like this one to the posted receives, after the one that was told
    /// of it has left it there.
    fn offer(&mut self, Status { peer, tag, .. }: Status) {
        while let Some(entry) = self.matching.unexpected.first_like(peer, tag) {
            if !self.matching.admits(peer, tag, Some(entry)) {
                return;
            }
            match self.matching.posted.take(&mut self.matching.ops, peer, tag) {
                Some(id) => self.take_unexpected(id, entry, false),
                None => return self.matching.notice(entry),
            }
        }
    }
}

fn allocate(status @ Status { peer, len, .. }: Status) -> Result<Buffer> {
    // An empty buffer would be taken for a probe's.
    let bytes = bytemuck::allocation::try_zeroed_vec(len.max(1));
    bytes.map(Buffer::from).map_err(|()| {
        let action = format!("allocate {len} bytes for the message from {peer}, which is kept");
        Error::out_of_memory(action).about_message(status)
    })
}

fn too_long(status @ Status { peer, tag, len, .. }: Status, limit: usize) -> Error {
    let message = format!(
        "the message from {peer} with tag {tag:#x} was discarded: it has {len} bytes, and the limit is {limit}"
    );
    Error::new(ErrorKind::Truncated, message).about_message(status)
}
