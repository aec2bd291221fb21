//! Access to a peer's windows, on a queue pair that carries nothing else.
//!
//! An access that the peer's device refuses kills the queue pair. That fails the accesses behind it,
//! and the next one makes another queue pair. Messages never notice.
#![allow(unsafe_code)]

mod access;
mod doubt;
mod mappings;

use std::{collections::VecDeque, mem, slice, sync::Arc};

pub use self::access::{Access, Ending, Verb};
use self::{doubt::Doubt, mappings::Mappings};
use crate::{
    Error, ErrorKind,
    transport::{
        lane::Lane,
        memory::{Pinned, Registry, device_out_of_control},
        op::{OpId, Operations},
        peer::{Counters, Fault, Peer},
        rail::{Rail, SendBuffer, SendQueue, inline, position_of},
        wire::{PeerId, SEGMENT},
    },
    verbs::raw::{self, NEVER, RdmaTarget, SendWr, Sge, Time, Wc, send_flag, status},
};

/// The most that the processor copies in one turn.
pub const LONGEST_COPY: usize = 4 << 20;

/// The accesses to one peer by one rail.
#[derive(Default)]
pub struct Rma {
    link: Link,
    mappings: Mappings,
    waiting: VecDeque<Access>,
    in_flight: VecDeque<Piece>,
    /// The requests behind the next doorbell. It is empty between calls.
    staged: Staged,
    /// Accesses that are over, and have a notice to send.
    notices: Vec<OpId>,

    /// Why a put that had returned did not arrive, until a flush reports it.
    lost_put: Option<Error>,
    /// Of the queue pairs that are gone.
    work_requests: u64,
    doorbells: u64,
}

#[derive(Default)]
enum Link {
    #[default]
    None,
    Connecting {
        /// The first tick.
        since: Option<Time>,
        obstacle: Option<Error>,
        doubt: Option<Doubt>,
    },
    Open(Box<SendQueue>),
}

#[derive(Default)]
struct Staged(Vec<(SendWr, Sge)>);

// SAFETY: the pointers in a request are set and followed only while it is posted.
unsafe impl Send for Staged {}

/// A request in flight.
struct Piece {
    position: u32,
    /// `None` once the operation has ended early.
    op: Option<OpId>,
    /// With the offset and length in the operation's memory of what is fetched into it.
    bounce: Option<(SendBuffer, usize, usize)>,
    /// The access, with its last piece.
    last_of: Option<Access>,
    _pinned: Option<Arc<Pinned>>,
}

impl Rma {
    /// Queues an access to the window at `start`. Returns whether a queue pair must be asked for.
    pub fn start(
        &mut self,
        rail: &Rail,
        ops: &Operations,
        registry: &Registry,
        mut access: Access,
        start: RdmaTarget,
    ) -> bool {
        (access.start, access.direct) = (start, direct(&access, rail, ops, registry));
        self.waiting.push_back(access);
        let is_first = matches!(self.link, Link::None);
        if is_first {
            self.link = Link::Connecting { since: None, obstacle: None, doubt: None };
        }
        is_first
    }

    /// Takes the outcome of the handshake: a queue pair, or why there is none yet.
    pub fn connect(&mut self, ops: &mut Operations, outcome: Result<Box<SendQueue>, Error>) {
        let Link::Connecting { since, obstacle, doubt } = &mut self.link else { return };
        if let Some(doubt) = doubt.take() {
            doubt.ops.into_iter().for_each(|op| ops.fail(op, doubt.error.clone()));
            *since = None;
        }
        match outcome {
            Ok(queue) => self.link = Link::Open(queue),
            Err(error) => *obstacle = Some(error),
        }
    }

    pub fn queue(&mut self) -> Option<&mut SendQueue> {
        if let Link::Open(queue) = &mut self.link { Some(queue) } else { None }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty()
            && self.in_flight.is_empty()
            && self.notices.is_empty()
            && !matches!(self.link, Link::Connecting { doubt: Some(_), .. })
    }

    pub fn uses_lent_memory(&self) -> bool {
        !self.waiting.is_empty() || self.in_flight.iter().any(|piece| piece.op.is_some())
    }

    pub fn take_notices(&mut self) -> Vec<OpId> {
        mem::take(&mut self.notices)
    }

    pub fn trim(&mut self) {
        self.mappings.trim();
        if self.is_idle() {
            self.waiting.shrink_to(16);
            self.in_flight.shrink_to(16);
        }
    }

    /// Whether every put is known to have arrived.
    pub fn is_confirmed(&self) -> bool {
        !matches!(&self.link, Link::Open(queue) if !queue.is_confirmed())
    }

    pub fn take_lost_put(&mut self) -> Option<Error> {
        self.lost_put.take()
    }

    pub fn count(&self, counters: &mut Counters) {
        counters.work_requests += self.work_requests;
        counters.doorbells += self.doorbells;
        if let Link::Open(queue) = &self.link {
            counters.work_requests += queue.work_requests();
            counters.doorbells += queue.doorbells();
        }
    }

    /// Does an access through a mapping, if no other is ahead of it. Returns what an atomic found.
    ///
    /// # Safety
    /// `len` bytes at `local` are readable for a put, and writable for a get.
    #[inline(always)]
    pub unsafe fn access_now(
        &self,
        at: RdmaTarget,
        verb: Verb,
        local: *mut u8,
        len: usize,
    ) -> Option<u64> {
        (self.waiting.is_empty() && self.in_flight.is_empty()).then_some(())?;
        // SAFETY: the caller's contract.
        unsafe { self.mappings.access(at, verb, local, len) }
    }

    /// Does or posts what waits, as far as there is room. Returns whether it could go on at once.
    pub fn advance(&mut self, rail: &mut Rail, ops: &mut Operations) -> Result<bool, Fault> {
        let Self { link: Link::Open(queue), mappings, waiting, in_flight, staged, notices, .. } =
            self
        else {
            return Ok(false);
        };
        let (is_mapped, mut ended_early) = (rail.port().is_mapped(), Vec::new());
        let mut allowance = if is_mapped { LONGEST_COPY } else { usize::MAX };
        let longest = rail.device().port_attributes().max_message as usize;
        while let Some(access) = waiting.front_mut().filter(|_| allowance != 0) {
            let (op, verb, offset) = (access.op, access.verb, access.block.local);
            let (local, mut len) = (ops[op].memory().0.wrapping_add(offset), access.block.len);
            if !matches!(verb, Verb::Atomic(_)) {
                len =
                    len.min(allowance).min(if access.direct.is_some() { longest } else { SEGMENT });
            }
            allowance = allowance.saturating_sub(len.max(64));
            let at = RdmaTarget { remote_addr: access.address(), ..access.start };
            if is_mapped
                && in_flight.is_empty()
                && mappings.fetch(queue.qp(), access.start, verb)
                // SAFETY: the access was checked against the operation's memory.
                && let Some(found) = unsafe { mappings.access(at, verb, local, len) }
            {
                if access.pass(len) {
                    waiting.pop_front().inspect(|access| end(access, found, ops, notices));
                }
                continue;
            }
            if !queue.has_room_for(staged.0.len() + 1) {
                break;
            }
            let (mut wr, mut bounce) = (access.request(), None);
            let element = match (&access.direct, verb) {
                (&Some((lkey, _)), _) => {
                    Sge { addr: local.expose_provenance() as u64, length: len as u32, lkey }
                }
                (None, Verb::Put) if queue.takes_inline(len) => {
                    wr.send_flags = send_flag::INLINE;
                    inline(&ops[op].bytes()[offset..][..len])
                }
                (None, _) => {
                    let Some(buffer) = rail.take_buffer(len.max(8), in_flight.len()) else { break };
                    let (buffer, ..) =
                        bounce.insert((buffer, offset, if verb == Verb::Get { len } else { 0 }));
                    match verb {
                        Verb::Put => buffer.fill(&[&ops[op].bytes()[offset..][..len]]),
                        Verb::Get => buffer.first(len),
                        Verb::Atomic(_) => buffer.first(8),
                    }
                }
            };
            staged.0.push((wr, element));
            let is_early = access.ending == Ending::Early && access.direct.is_none();
            let _pinned = access.direct.as_ref().and_then(|(_, pinned)| pinned.clone());
            let is_last = matches!(verb, Verb::Atomic(_)) || access.pass(len);
            let last_of = waiting.pop_front_if(|_| is_last).filter(|_| !is_early);
            ended_early.extend((is_early && is_last).then_some(op));
            let position = queue.position().wrapping_add(staged.0.len() as u32);
            in_flight.push_back(Piece {
                position,
                op: (!is_early).then_some(op),
                bounce,
                last_of,
                _pinned,
            });
        }
        if let Some((last, _)) = staged.0.last_mut() {
            last.send_flags |= send_flag::SIGNALED;
            // SAFETY: the bytes are inline, or in a buffer or an operation that is kept until the
            // request is complete or the queue pair is destroyed.
            unsafe { queue.post_list(&mut staged.0) };
            staged.0.clear();
        }
        for op in ended_early {
            queue.await_confirmation();
            ops.finish(op);
        }
        queue.refusal().map_or(Ok(allowance == 0 && !waiting.is_empty()), |error| Err(error.into()))
    }

    /// Takes a completion. One that the window's owner refused costs only the queue pair. Returns whether
    /// another must be asked for.
    pub fn complete(
        &mut self,
        peer: PeerId,
        rail: &mut Rail,
        ops: &mut Operations,
        completion: &Wc,
    ) -> Result<bool, Fault> {
        let Link::Open(queue) = &mut self.link else { return Ok(false) };
        if queue.number() != completion.qp_num {
            return Ok(false);
        }
        queue.complete(completion, rail.buffers());
        // The first request to fail vouches for all before it.
        let (position, has_failed) =
            (position_of(completion.wr_id), completion.status != status::SUCCESS);
        let has_succeeded =
            |piece: &mut Piece| position.wrapping_sub(piece.position) as i32 >= has_failed.into();
        while let Some(piece) = self.in_flight.pop_front_if(has_succeeded) {
            self.on_success(piece, rail, ops);
        }
        match completion.status {
            status::SUCCESS => Ok(false),
            status::REMOTE_ACCESS | status::REMOTE_INVALID_REQUEST | status::REMOTE_OPERATION => {
                let why = status::describe(completion.status);
                let refused = |what| {
                    let message = format!(
                        "{peer} refused {what}: {why}. Check that the window is still open"
                    );
                    Error::invalid(message).about_peer(peer)
                };
                let culprit = self.in_flight.front().and_then(|piece| piece.op);
                let behind = refused(
                    "an earlier access to its windows, and this one was flushed behind that",
                );
                let lost_put = refused("a put to its windows, or an access before that");
                for op in self.stop(rail, ops, true, &lost_put) {
                    let is_culprit = Some(op) == culprit;
                    ops.fail(
                        op,
                        if is_culprit {
                            refused("this access to its window")
                        } else {
                            behind.clone()
                        },
                    );
                }
                Ok(false)
            }
            status::RETRY_EXCEEDED => {
                let mut doubt = Doubt::new(peer, completion.into());
                doubt.ops = self.stop(rail, ops, true, &doubt.error);
                self.link = Link::Connecting { since: None, obstacle: None, doubt: Some(doubt) };
                Ok(true)
            }
            _ => Err(completion.into()),
        }
    }

    fn on_success(&mut self, piece: Piece, rail: &mut Rail, ops: &mut Operations) {
        let Piece { op, bounce, last_of, _pinned, .. } = piece;
        let mut word = [0; 8];
        if let Some((buffer, offset, len)) = bounce {
            match op.filter(|_| len != 0) {
                // SAFETY: the range is within the memory of a get, which is writable until it is done.
                Some(op) => buffer.copy_to(unsafe {
                    slice::from_raw_parts_mut(ops[op].memory().0.add(offset), len)
                }),
                None => buffer.copy_to(&mut word),
            }
            rail.buffers().give_back(buffer);
        }
        drop(_pinned);
        let Some(mut access) = last_of else { return };
        let found = match access.verb {
            Verb::Atomic(atomic) => access.outcome(atomic, u64::from_ne_bytes(word)),
            _ => Some(0),
        };
        // Its registration must not outlive the loan.
        access.direct = None;
        match found {
            Some(found) => end(&access, found, ops, &mut self.notices),
            None => self.waiting.push_back(access),
        }
    }

    pub fn is_timed(&self) -> bool {
        matches!(self.link, Link::Connecting { .. }) && !self.is_idle()
    }

    /// Fails the accesses for which no queue pair has come. Returns when to call again.
    pub fn tick(&mut self, peer: &mut Peer, rail: &Rail, ops: &mut Operations, now: Time) -> Time {
        let Link::Connecting { since, obstacle, doubt } = &mut self.link else { return NEVER };
        let (id, timeout) = (peer.id(), rail.device().settings().peer_timeout());
        // On this host an owner that says nothing is paused, which it may be for any time.
        if rail.port().is_mapped() && obstacle.is_none() && doubt.is_none() {
            return now.saturating_add(timeout);
        }
        let patience = if doubt.is_some() { timeout.min(doubt::PATIENCE) } else { timeout };
        let deadline = since.get_or_insert(now).saturating_add(patience);
        if now < deadline && (doubt.is_some() || !self.waiting.is_empty()) {
            return deadline;
        } else if let Some(doubt) = doubt.take_if(|_| matches!(peer.lane, Lane::Loopback(_))) {
            doubt.ops.into_iter().for_each(|op| ops.fail(op, doubt.error.clone()));
            *since = None;
            return now;
        } else if let Some(doubt) = doubt {
            peer.fail(doubt.fault.clone());
            return NEVER;
        }
        let message = format!("{id} made no connection for window access within {timeout:?}");
        let error =
            obstacle.clone().unwrap_or(Error::new(ErrorKind::TimedOut, message).about_peer(id));
        self.waiting.drain(..).for_each(|access| ops.fail(access.op, error.clone()));
        *since = None;
        NEVER
    }

    /// Destroys the queue pair, and ends every access that is not over.
    pub fn fail(&mut self, rail: &mut Rail, ops: &mut Operations, error: &Error) {
        self.stop(rail, ops, false, error).into_iter().for_each(|op| ops.fail(op, error.clone()));
    }

    /// Destroys the queue pair, and returns the operations that are to fail.
    fn stop(
        &mut self,
        rail: &mut Rail,
        ops: &mut Operations,
        has_failed: bool,
        lost_put: &Error,
    ) -> Vec<OpId> {
        if !self.is_confirmed() {
            self.lost_put = Some(lost_put.clone());
        }
        let (mut is_stopped, mut ended) = (true, Vec::new());
        match mem::take(&mut self.link) {
            Link::Open(queue) => {
                self.work_requests += queue.work_requests();
                self.doorbells += queue.doorbells();
                // One that has failed touches no more memory, whether or not it can be destroyed.
                let has_failed = has_failed || queue.is_drained();
                is_stopped = queue.destroy(rail.buffers()) || has_failed;
            }
            Link::Connecting { doubt: Some(doubt), .. } => ended = doubt.ops,
            _ => {}
        }
        self.mappings = Mappings::default();
        for Piece { op, bounce, last_of, _pinned, .. } in self.in_flight.drain(..) {
            match (bounce, op) {
                (Some((buffer, ..)), _) if is_stopped => rail.buffers().give_back(buffer),
                (None, Some(op)) if !is_stopped && !ops.leak_buffer(op) => device_out_of_control(),
                _ => {}
            }
            ended.extend(last_of.map(|access| access.op));
        }
        ended.extend(self.waiting.drain(..).map(|access| access.op));
        ended
    }
}

fn end(access: &Access, found: u64, ops: &mut Operations, notices: &mut Vec<OpId>) {
    if let Verb::Atomic(_) = access.verb {
        ops[access.op].status.data = Some(found);
    }
    if access.ending == Ending::Notice { notices.push(access.op) } else { ops.finish(access.op) }
}

/// The key by which the device reaches an access's memory, if it is not to be copied.
fn direct(
    access: &Access,
    rail: &Rail,
    ops: &Operations,
    registry: &Registry,
) -> Option<(u32, Option<Arc<Pinned>>)> {
    let (device, at) = (rail.device(), rail.port().rail);
    (!matches!(access.verb, Verb::Atomic(_))).then_some(())?;
    // A short blocking put is copied, so that it need not wait for the window's owner.
    let is_short = access.ending == Ending::Early && ops[access.op].memory().1 <= SEGMENT;
    if let Some(lkey) = device.domain().universal_lkey().filter(|_| !is_short) {
        return Some((lkey, None));
    }
    let (first, end, total) = access.blocks().filter(|block| block.len != 0).fold(
        (usize::MAX, 0, 0usize),
        |(first, end, total), it| {
            (first.min(it.local), end.max(it.local + it.len), total.saturating_add(it.len))
        },
    );
    let (start, len) = (ops[access.op].memory().0.wrapping_add(first), end.checked_sub(first)?);
    (total > SEGMENT).then_some(())?;
    let pinned = registry.find(at, start, len).or_else(|| {
        // Not for a few blocks of a large buffer, all of whose pages would be pinned.
        let is_worth_it = total >= device.settings().register_threshold() && total >= len / 4;
        let mut pinned = is_worth_it.then(|| Pinned::borrowed(start, len))?;
        let rights = if access.verb == Verb::Get {
            raw::Access::LOCAL_WRITE
        } else {
            raw::Access::LOCAL_READ
        };
        // SAFETY: the memory is lent to the operation, and this is dropped before that ends.
        unsafe { pinned.register(at, device, rights) }.ok()?;
        Some(Arc::new(pinned))
    })?;
    Some((pinned.region(at)?.lkey(), Some(pinned)))
}
