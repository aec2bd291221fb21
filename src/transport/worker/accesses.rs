//! Starting accesses to windows. Every one-sided call, blocking or not, comes down to these.
#![allow(unsafe_code)]

use std::{fmt::Display, mem};

use super::{Entry, Worker};
use crate::{
    Error, ErrorKind, Result,
    transport::{
        control::{Command, WindowWay},
        lane::Lane,
        memory::RemoteWindow,
        op::{Atomic, Batch, Block, Loan, OpId, State},
        proto::{Access, Ending, LONGEST_COPY, Verb, WindowRoute},
        wire::{Envelope, PeerId},
    },
    verbs::raw::RdmaTarget,
};

impl Worker {
    /// Does an access at `offset`, if the processor reaches the window and nothing stands in its way.
    /// Returns what an atomic found.
    ///
    /// # Safety
    /// `len` bytes at `local` are readable for a put, and writable for a get.
    #[inline(always)]
    pub unsafe fn access_now(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        verb: Verb,
        (local, len): (*mut u8, usize),
    ) -> Option<u64> {
        let (rma, start) =
            (self.peers.get(window.peer())?.remote.first_rma()?, window.target(false)?);
        let at = RdmaTarget { remote_addr: start.remote_addr.wrapping_add(offset as u64), ..start };
        let is_plain = match verb {
            Verb::Atomic(atomic) => {
                atomic.width() == 8
                    && at.remote_addr.is_multiple_of(8)
                    && !window.atomics_by_adapter()
                    && window.covers(offset, 8)
            }
            _ => len <= LONGEST_COPY && window.covers(offset, len),
        };
        is_plain.then_some(())?;
        // SAFETY: the caller's contract.
        unsafe { rma.access_now(at, verb, local, len) }
    }

    /// Starts a request's put or get of the part of a window at `offset` that is as long as the loan.
    #[inline(always)]
    pub fn start_transfer(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        verb: Verb,
        loan: Loan,
    ) -> OpId {
        self.matching.ops.make_room();
        // SAFETY: the memory is lent for this.
        match unsafe { self.access_now(window, offset, verb, loan.memory()) } {
            Some(_) => self.matching.ops.sent(&Envelope::new(window.peer(), 0), loan),
            None => self.enqueue_access(window, offset, (verb, Ending::Complete), loan),
        }
    }

    /// Starts a request's atomic, whose loan is empty.
    #[inline(always)]
    pub fn start_atomic(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        atomic: Atomic,
        loan: Loan,
    ) -> OpId {
        self.matching.ops.make_room();
        let verb = Verb::Atomic(atomic);
        // SAFETY: an atomic uses no local memory.
        let Some(found) = (unsafe { self.access_now(window, offset, verb, loan.memory()) }) else {
            return self.enqueue_access(window, offset, (verb, Ending::Complete), loan);
        };
        let id = self.matching.ops.sent(&Envelope::new(window.peer(), 0).data(found), loan);
        self.matching.ops[id].status.len = atomic.width();
        id
    }

    /// Starts an access that could not be done at once.
    #[inline(never)]
    pub fn enqueue_access(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        how: (Verb, Ending),
        loan: Loan,
    ) -> OpId {
        let len = if let Verb::Atomic(atomic) = how.0 { atomic.width() } else { loan.memory().1 };
        let id = self.matching.ops.start(State::Accessing, &Envelope::new(window.peer(), 0), loan);
        self.check_and_launch(Access::new(
            id,
            window,
            how,
            Block { remote: offset, local: 0, len },
        ));
        id
    }

    pub fn start_batch(&mut self, window: &RemoteWindow, batch: Batch, loan: Loan) -> OpId {
        let Batch { is_put, blocks, notice } = batch;
        let envelope = notice.unwrap_or(Envelope::new(window.peer(), 0));
        if envelope.peer != window.peer() {
            let message = format!(
                "a notice goes to the window's owner, {}, not to {}",
                window.peer(),
                envelope.peer
            );
            return self.matching.ops.refuse(loan, Error::invalid(message));
        }
        let id = self.matching.ops.start(State::Accessing, &envelope, loan);
        let verb = if is_put { Verb::Put } else { Verb::Get };
        let ending = if notice.is_some() { Ending::Notice } else { Ending::Complete };
        let mut blocks = blocks.into_iter();
        let first = blocks.next().unwrap_or_default();
        self.check_and_launch(Access::new(id, window, (verb, ending), first).followed_by(blocks));
        id
    }

    /// Starts a read that follows every earlier put to the window's owner. Even an empty window has one
    /// byte registered, which the loan takes.
    pub fn start_flush(&mut self, window: &RemoteWindow, loan: Loan) -> OpId {
        let id = self.matching.ops.start(State::Accessing, &Envelope::new(window.peer(), 0), loan);
        let byte = Block { remote: 0, local: 0, len: 1 };
        self.launch(Access::new(id, window, (Verb::Get, Ending::Complete), byte));
        id
    }

    /// Why a put to this window's owner did not arrive, once.
    pub fn take_lost_put(&mut self, window: &RemoteWindow) -> Option<Error> {
        let remote = &mut self.peers.get(window.peer())?.remote;
        let home = remote.peer.rail();
        let rail = match remote.window_route {
            WindowRoute::Found(way) if !self.rails[home].port().is_mapped() => way.rail,
            _ => home,
        };
        remote.rma(rail).take_lost_put()
    }

    fn check_and_launch(&mut self, access: Access) {
        let op = &mut self.matching.ops[access.op];
        match access.check(op.memory().1) {
            Ok(len) => {
                op.status.len = len;
                self.launch(access);
            }
            Err(error) => self.matching.ops.fail(access.op, error.about_peer(access.window.peer())),
        }
    }

    fn launch(&mut self, access: Access) {
        let (id, slot) = (access.op, access.window.peer().slot());
        self.route(access);
        self.guard(id, |worker| _ = worker.advance(slot, true));
    }

    /// Queues an access on its rail, or until the control task has found which that is.
    pub(super) fn route(&mut self, access: Access) {
        let found = match self.locate(&access.window, access.verb) {
            Ok(found) => found,
            Err(error) => return self.matching.ops.fail(access.op, error),
        };
        let Some(Entry { remote, .. }) = self.peers.get(access.window.peer()) else { return };
        let Some((rail, start)) = found else { return remote.unrouted.push(access) };
        let (ops, registry) = (&self.matching.ops, &self.registry);
        if remote.rma(rail).start(&self.rails[rail], ops, registry, access, start) {
            self.control.command(remote.peer.id(), remote.peer.address(), Command::Access(rail));
        }
    }

    /// Routes the accesses that waited for this answer. After a failure the next one asks again.
    pub(super) fn take_way(&mut self, id: PeerId, way: Result<WindowWay>) {
        let Some(Entry { remote, .. }) = self.peers.get(id) else { return };
        remote.window_route = way.clone().map_or(WindowRoute::Unknown, WindowRoute::Found);
        for access in mem::take(&mut remote.unrouted) {
            match &way {
                Ok(_) => self.route(access),
                Err(error) => self.matching.ops.fail(access.op, error.about_peer(id)),
            }
        }
    }

    /// The rail that an access takes, and the window's start there. `None` if that is not known yet.
    fn locate(&mut self, window: &RemoteWindow, verb: Verb) -> Result<Option<(usize, RdmaTarget)>> {
        let (id, is_atomic) = (window.peer(), matches!(verb, Verb::Atomic(_)));
        self.connect_if_needed(id)?;
        let Some(Entry { remote, .. }) = self.peers.get(id) else { return Ok(None) };
        let (home, address) = (remote.peer.rail(), *remote.peer.address());
        let refuse = |why: &dyn Display| {
            let message = format!("no device here can do this on the window of {id}: {why}");
            Error::new(ErrorKind::Unsupported, message).about_peer(id)
        };
        let one_kind =
            || refuse(&"all its atomics must go through one kind of device that has them");
        let is_on_host = self.rails[home].port().is_mapped();
        let has_adapters = || self.control.check_adapters(&address).is_ok();
        if is_on_host && matches!(remote.peer.lane, Lane::None) && has_adapters() {
            // `shm` may yet refuse it.
            return Ok(None);
        } else if is_on_host && !(is_atomic && window.atomics_by_adapter()) {
            return Ok(Some((home, window.target(false).ok_or_else(one_kind)?)));
        }
        if let WindowRoute::Unknown = remote.window_route {
            has_adapters().then_some(()).ok_or_else(one_kind)?;
            remote.window_route = match self.control.sole_way(&address) {
                Some(way) => WindowRoute::Found(way),
                None => {
                    self.control.command(id, &address, Command::FindWindows);
                    WindowRoute::Sought
                }
            };
        }
        let WindowRoute::Found(way) = remote.window_route else { return Ok(None) };
        let device = self.rails[way.rail].device();
        device.check_rc().map_err(|error| refuse(&format_args!("{error}, which windows need")))?;
        if is_atomic && !(window.atomics_by_adapter() && device.attributes().atomics) {
            return Err(one_kind());
        } else if is_atomic && !way.has_atomics {
            return Err(refuse(&"its owner takes atomics by one adapter, which none here reaches"));
        }
        let start = window.adapter_target(way.adapter);
        Ok(Some((
            way.rail,
            start.ok_or_else(|| refuse(&"its owner's adapter has no RC queue pairs"))?,
        )))
    }
}
