//! Access to a peer's windows, on a queue pair that carries nothing else.
//!
//! An access that the peer's device refuses kills the queue pair. That fails the accesses that are
//! under way, and the next one makes another queue pair. Messages never notice.
#![allow(unsafe_code)]

use std::{collections::VecDeque, mem, slice, sync::Arc};

use crate::{
    Error, ErrorKind,
    transport::{
        memory::{Pinned, Registry, device_out_of_control},
        op::{OpId, Operations},
        peer::{Counters, Fault},
        rail::{Rail, SendBuffer, SendQueue, inline},
        wire::{PeerId, SEGMENT},
    },
    verbs::raw::{
        AtomicTarget, NEVER, RdmaTarget, SendWr, Sge, Time, Wc, opcode, send_flag, status,
    },
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Put,
    Get,
    /// The operation's eight bytes get the old value.
    FetchAdd(u64),
    CompareSwap {
        expected: u64,
        new: u64,
    },
}

/// The accesses to one peer by one rail.
#[derive(Default)]
pub struct Rma {
    link: Link,
    waiting: VecDeque<Access>,
    in_flight: VecDeque<Piece>,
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
        /// When the accesses that wait give up, from the first tick on.
        deadline: Option<Time>,
        obstacle: Option<Error>,
    },
    Open(Box<SendQueue>),
}

struct Access {
    op: OpId,
    verb: Verb,
    target: RdmaTarget,
    /// The key by which the device reaches the operation's memory, where that beats copying.
    direct: Option<(u32, Option<Arc<Pinned>>)>,
    posted: usize,
}

/// A request that an operation waits for.
struct Piece {
    position: u32,
    op: OpId,
    /// What was fetched, and its offset and length in the operation's memory.
    bounce: Option<(SendBuffer, usize, usize)>,
    is_last: bool,
    _pinned: Option<Arc<Pinned>>,
}

impl Rma {
    /// Queues an access. Returns whether a queue pair must be asked for.
    pub fn start(
        &mut self,
        rail: &Rail,
        ops: &Operations,
        registry: &Registry,
        (op, verb, target): (OpId, Verb, RdmaTarget),
    ) -> bool {
        let ((start, len), at) = (ops[op].memory(), rail.port().rail);
        let registered = || {
            let pinned = registry.find(at, start, len)?;
            Some((pinned.region(at)?.lkey(), Some(pinned)))
        };
        let universal = || rail.device().domain().universal_lkey().map(|lkey| (lkey, None));
        let direct = (len > SEGMENT).then(|| universal().or_else(registered)).flatten();
        self.waiting.push_back(Access { op, verb, target, direct, posted: 0 });
        let is_first = matches!(self.link, Link::None);
        if is_first {
            self.link = Link::Connecting { deadline: None, obstacle: None };
        }
        is_first
    }

    pub fn connect(&mut self, queue: Box<SendQueue>) {
        if let Link::Connecting { .. } = self.link {
            self.link = Link::Open(queue);
        }
    }

    /// Notes why there is no queue pair yet.
    pub fn delay(&mut self, error: Error) {
        if let Link::Connecting { obstacle, .. } = &mut self.link {
            *obstacle = Some(error);
        }
    }

    pub fn queue(&mut self) -> Option<&mut SendQueue> {
        if let Link::Open(queue) = &mut self.link { Some(queue) } else { None }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.in_flight.is_empty()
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

    /// Posts what waits, as far as there is room.
    pub fn advance(&mut self, rail: &mut Rail, ops: &mut Operations) -> Result<(), Fault> {
        let Link::Open(queue) = &mut self.link else { return Ok(()) };
        while let Some(access) = self.waiting.front_mut().filter(|_| queue.has_room_for(1)) {
            let Access { op, verb, posted: offset, .. } = *access;
            let (start, whole) = ops[op].memory();
            let longest = rail.device().port_attributes().max_message as usize;
            let len = (whole - offset).min(if access.direct.is_some() { longest } else { SEGMENT });
            let (start, mut buffer) = (start.wrapping_add(offset), None);
            let (local, flags) = match &access.direct {
                &Some((lkey, _)) => {
                    let addr = start.expose_provenance() as u64;
                    (Sge { addr, length: len as u32, lkey }, send_flag::SIGNALED)
                }
                None if verb == Verb::Put && queue.takes_inline(len) => {
                    (inline(&ops[op].bytes()[offset..][..len]), send_flag::INLINE)
                }
                None => {
                    let holding = queue.holding() + self.in_flight.len();
                    let Some(taken) = rail.take_buffer(len, holding) else { break };
                    let buffer = buffer.insert(taken);
                    let put = (verb == Verb::Put)
                        .then(|| buffer.fill(&[&ops[op].bytes()[offset..][..len]]));
                    (put.unwrap_or_else(|| buffer.first(len)), send_flag::SIGNALED)
                }
            };
            // SAFETY: the bytes are inline, or in a buffer or an operation that is kept until the
            // request is complete or the queue pair is destroyed.
            unsafe { queue.post_one(access.request(), local, flags) };
            access.posted += len;
            let (is_last, position) = (access.posted == whole, queue.position());
            if verb == Verb::Put && access.direct.is_none() {
                buffer.into_iter().for_each(|buffer| queue.hold(buffer));
                queue.await_confirmation();
                is_last.then(|| ops.finish(op));
            } else {
                let bounce = buffer.map(|buffer| (buffer, offset, len));
                let _pinned = access.direct.as_ref().and_then(|(_, pinned)| pinned.clone());
                self.in_flight.push_back(Piece { position, op, bounce, is_last, _pinned });
            }
            self.waiting.pop_front_if(|_| is_last);
        }
        queue.refusal().map_or(Ok(()), |error| Err(error.into()))
    }

    /// Takes a completion. One that the window's owner refused costs only the queue pair.
    pub fn complete(
        &mut self,
        peer: PeerId,
        rail: &mut Rail,
        ops: &mut Operations,
        completion: &Wc,
    ) -> Result<(), Fault> {
        let Link::Open(queue) = &mut self.link else { return Ok(()) };
        if queue.number() != completion.qp_num {
            return Ok(());
        }
        queue.complete(completion, rail.buffers());
        while let Some(piece) = self.in_flight.pop_front_if(|it| queue.has_succeeded(it.position)) {
            if let Some((buffer, offset, len)) = piece.bounce {
                // SAFETY: the range is within the memory of a fetch, which is writable until it is done.
                buffer.copy_to(unsafe {
                    slice::from_raw_parts_mut(ops[piece.op].memory().0.add(offset), len)
                });
                rail.buffers().give_back(buffer);
            }
            piece.is_last.then(|| ops.finish(piece.op));
        }
        match completion.status {
            status::SUCCESS => Ok(()),
            status::REMOTE_ACCESS | status::REMOTE_INVALID_REQUEST | status::REMOTE_OPERATION => {
                let why = status::describe(completion.status);
                let message = format!(
                    "{peer} refused this or an earlier access to its windows: {why}. Check that the window is still open"
                );
                self.fail(rail, ops, &Error::invalid(message).about_peer(peer));
                Ok(())
            }
            _ => Err(completion.into()),
        }
    }

    pub fn is_timed(&self) -> bool {
        matches!(self.link, Link::Connecting { .. }) && !self.waiting.is_empty()
    }

    /// Fails the accesses for which no queue pair has come. Returns when to call again.
    pub fn tick(&mut self, peer: PeerId, rail: &Rail, ops: &mut Operations, now: Time) -> Time {
        let Link::Connecting { deadline, obstacle } = &mut self.link else { return NEVER };
        let timeout = rail.device().settings().peer_timeout();
        if !self.waiting.is_empty() && now < *deadline.get_or_insert(now.saturating_add(timeout)) {
            return deadline.unwrap_or(NEVER);
        }
        let message = format!("{peer} made no connection for window access within {timeout:?}");
        let error =
            obstacle.clone().unwrap_or(Error::new(ErrorKind::TimedOut, message).about_peer(peer));
        self.waiting.drain(..).for_each(|access| ops.fail(access.op, error.clone()));
        *deadline = None;
        NEVER
    }

    /// Destroys the queue pair, and ends every access.
    pub fn fail(&mut self, rail: &mut Rail, ops: &mut Operations, error: &Error) {
        if !self.is_confirmed() {
            self.lost_put = Some(error.clone());
        }
        let mut is_stopped = true;
        if let Link::Open(queue) = mem::take(&mut self.link) {
            self.work_requests += queue.work_requests();
            self.doorbells += queue.doorbells();
            is_stopped = queue.destroy(rail.buffers());
        }
        for Piece { op, bounce, is_last, .. } in self.in_flight.drain(..) {
            match bounce {
                Some((buffer, ..)) if is_stopped => rail.buffers().give_back(buffer),
                None if !is_stopped => device_out_of_control(),
                _ => {}
            }
            is_last.then(|| ops.fail(op, error.clone()));
        }
        self.waiting.drain(..).for_each(|access| ops.fail(access.op, error.clone()));
    }
}

impl Access {
    /// For the part that is to be posted next.
    fn request(&self) -> SendWr {
        let RdmaTarget { remote_addr, rkey } = self.target;
        let remote_addr = remote_addr.wrapping_add(self.posted as u64);
        let (opcode, operands) = match self.verb {
            Verb::Put => (opcode::WRITE, None),
            Verb::Get => (opcode::READ, None),
            Verb::FetchAdd(value) => (opcode::FETCH_ADD, Some((value, 0))),
            Verb::CompareSwap { expected, new } => (opcode::COMPARE_SWAP, Some((expected, new))),
        };
        let mut wr = SendWr::new(opcode);
        match operands {
            Some((compare_add, swap)) => {
                wr.target.atomic = AtomicTarget { remote_addr, compare_add, swap, rkey }
            }
            None => wr.target.rdma = RdmaTarget { remote_addr, rkey },
        }
        wr
    }
}
