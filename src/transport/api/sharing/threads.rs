//! An endpoint for several threads.

use std::{fmt, ops::DerefMut, sync::Arc, thread, time::Duration};

use super::hub::{Cause, Hub, Id, Locked, State, thread_waker};
use crate::{
    Endpoint, Result,
    transport::{
        api::{
            blocking, closing,
            requests::{find, still_running},
            wait::Waits,
        },
        memory::inherited,
        op::{Claim, Completion, OpId, Request, State as OpState, Watch},
        wire::{Envelope, Match, PeerId, Status},
        worker::Worker,
    },
    verbs::raw::Time,
};

/// How long a thread parks whose wait no operation's end will finish.
const BLIND_PARK: Duration = Duration::from_millis(1);

/// An [`Endpoint`] behind a lock, which blocking calls release while they wait.
///
/// ```
/// # use eagerlink::{Config, Endpoint, Match, SharedEndpoint};
/// let endpoint = SharedEndpoint::new(Endpoint::open(Config::default().device("shm"))?);
/// let me = endpoint.with(|endpoint| endpoint.add_peer(&endpoint.address()))?;
/// std::thread::scope(|scope| {
///     scope.spawn(|| endpoint.send(me, 1, b"from another thread"));
///     endpoint.recv(Match::any(), &mut [0; 32])
/// })?;
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub struct SharedEndpoint {
    pub(super) hub: Arc<Hub>,
}

impl SharedEndpoint {
    /// Shares `endpoint`.
    pub fn new(endpoint: Endpoint) -> Self {
        Self { hub: Arc::new(Hub::new(endpoint)) }
    }

    /// The endpoint, for one thread again.
    pub fn into_inner(self) -> Endpoint {
        let mut endpoint = self.hub.lock().endpoint.take().expect("a handle keeps it");
        endpoint.try_enter().into_iter().for_each(|mut worker| worker.ops().lists_woken = false);
        endpoint
    }

    /// Makes any other call under the lock. A call that blocks in there blocks every thread, and
    /// one on this `SharedEndpoint` never returns.
    ///
    /// Replacing the endpoint while another thread is in a blocking call aborts the process, since
    /// that call could no longer take its buffer back. The one that was replaced is only good for closing.
    ///
    /// # Panics
    /// In a forked child, where the thread that held the lock may not exist.
    pub fn with<T>(&self, act: impl FnOnce(&mut Endpoint) -> T) -> T {
        assert!(!self.hub.origin.is_inherited(), "{}", inherited());
        let mut state = self.hub.lock();
        let mut lent = Lent { key: state.endpoint().address().key, state };
        act(lent.state.endpoint())
    }

    /// As [`Endpoint::send`].
    pub fn send(&self, peer: PeerId, tag: u64, bytes: &[u8]) -> Result<()> {
        self.send_with(Envelope::new(peer, tag), bytes, None)
    }

    /// As [`Endpoint::send_with`].
    pub fn send_with(
        &self,
        envelope: Envelope,
        bytes: &[u8],
        timeout: Option<Duration>,
    ) -> Result<()> {
        blocking::send(&mut self.enter()?, &envelope, bytes, timeout)
    }

    /// As [`Endpoint::recv`].
    pub fn recv(&self, wanted: Match, buffer: &mut [u8]) -> Result<Status> {
        blocking::recv(&mut self.enter()?, &wanted, buffer, None)
    }

    /// As [`Endpoint::recv_timeout`].
    pub fn recv_timeout(
        &self,
        wanted: Match,
        buffer: &mut [u8],
        timeout: Duration,
    ) -> Result<Status> {
        blocking::recv(&mut self.enter()?, &wanted, buffer, Some(timeout))
    }

    /// As [`Endpoint::recv_claimed`].
    pub fn recv_claimed(&self, claim: Claim, buffer: &mut [u8]) -> Result<Status> {
        blocking::recv_claimed(&mut self.enter()?, claim, buffer)
    }

    /// As [`Endpoint::wait`].
    pub fn wait(&self, request: Request, timeout: Option<Duration>) -> Result<Completion> {
        // It is looked up each time, since another thread may take its completion.
        let take = |worker: &mut Worker| match find(worker, request) {
            Ok(id) => {
                (worker.ops()[id].state() == OpState::Done).then(|| Ok(worker.ops().take(id)))
            }
            Err(error) => Some(Err(error)),
        };
        let mut caller = self.enter()?;
        caller.awaited = Some(request);
        caller.wait_for(timeout, take).unwrap_or_else(|| Err(still_running(timeout)))
    }

    /// As [`Endpoint::remove_peer`].
    pub fn remove_peer(&self, peer: PeerId) -> Result<()> {
        let mut caller = self.enter()?;
        let linger = caller.state().endpoint().linger();
        closing::remove_peer(&mut caller, peer, linger)
    }

    /// As [`Endpoint::close`]. Every later call fails, and so do the receives that wait.
    pub(super) fn close(&self, timeout: Duration) -> Result<()> {
        let mut caller = self.enter()?;
        // The endpoint itself closes with the last handle, for the peers that join until then.
        caller.state().is_closed = true;
        let closed = closing::close(&mut caller, timeout, None);
        caller.worker().cancel_all_receives(&super::hub::closed());
        caller.state().has_closed = true;
        caller.state().wake_all();
        closed
    }

    fn enter(&self) -> Result<Caller<'_>> {
        let mut state = self.hub.enter()?;
        state.note_call();
        state.worker().count_call();
        state.blocked += 1;
        Ok(Caller { hub: &self.hub, state: Some(state), id: None, awaited: None })
    }
}

impl From<Endpoint> for SharedEndpoint {
    fn from(endpoint: Endpoint) -> Self {
        Self::new(endpoint)
    }
}

/// The endpoint closes here, and not on the driver's thread.
impl Drop for SharedEndpoint {
    fn drop(&mut self) {
        if self.hub.origin.is_inherited() {
            return;
        }
        let mut state = self.hub.lock();
        let mut endpoint = state.endpoint.take();
        // Closing sleeps on the driver's waiter, and could take the wake that is meant for the driver.
        while endpoint.is_some() && state.sleeps_on_waiter {
            endpoint.iter_mut().for_each(|endpoint| endpoint.control().owner().wake());
            drop(state);
            thread::yield_now();
            state = self.hub.lock();
        }
        state.start_over();
        drop((state, endpoint));
    }
}

/// The endpoint while a closure has it.
struct Lent<'a> {
    state: Locked<'a>,
    key: u64,
}

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        if self.state.endpoint().address().key != self.key {
            if self.state.blocked > 0 {
                eprintln!("eagerlink: a shared endpoint was replaced during a blocking call");
                std::process::abort();
            }
            self.state
                .endpoint()
                .try_enter()
                .into_iter()
                .for_each(|mut it| it.ops().lists_woken = true);
            self.state.start_over();
        }
        self.state.note_call();
    }
}

/// One thread's blocking call. It holds the lock except while it waits.
struct Caller<'a> {
    hub: &'a Hub,
    state: Option<Locked<'a>>,
    /// From its first sleep on.
    id: Option<Id>,
    awaited: Option<Request>,
}

impl Caller<'_> {
    fn state(&mut self) -> &mut State {
        self.state.get_or_insert_with(|| self.hub.lock())
    }

    fn unlocked(&mut self, idle: impl FnOnce()) {
        self.state.take().into_iter().for_each(Locked::unlock_fairly);
        idle();
    }

    fn is_watcher(&mut self) -> bool {
        let id = self.id;
        self.state().watcher.as_ref().is_some_and(|(watcher, _)| Some(*watcher) == id)
    }
}

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        let (id, state) = (self.id, self.state());
        state.blocked -= 1;
        id.into_iter().for_each(|id| state.stop_watching(id));
    }
}

impl Waits for Caller<'_> {
    fn worker(&mut self) -> impl DerefMut<Target = Worker> {
        self.state().worker()
    }

    fn sleep_on(&mut self, id: OpId) {
        let request = self.worker().ops()[id].request();
        self.awaited = Some(request);
    }

    fn sleep(&mut self, deadline: Time) -> bool {
        let (awaited, known) = (self.awaited, self.id);
        let state = self.state();
        let (id, waker) = (known.unwrap_or_else(|| state.new_id()), thread_waker(None));
        let mut worker = state.worker();
        let mut left = deadline.saturating_sub(worker.scheduler().now());
        match awaited.map(|request| worker.ops().find_own(request)) {
            Some(Some(op)) if worker.ops()[op].state() != OpState::Done => {
                worker.ops().watch(op, Watch::Wakes);
            }
            Some(_) => return true,
            None => left = left.min(BLIND_PARK),
        }
        drop(worker);
        self.id = Some(id);
        let state = self.state();
        let cause = awaited.map_or(0, |request| request.index() as Cause);
        state.relieve_driver();
        if !state.watch(id, &waker) {
            state.hand_over();
        } else if let Some(nap) = state.next_nap() {
            left = left.min(nap);
        } else {
            let Some(until) = state.worker().prepare_to_sleep(false) else { return true };
            let waiter = state.endpoint().control().owner().clone();
            state.alarm = Some(thread_waker(Some(waiter.clone())));
            state.set_sleeping(true);
            self.unlocked(|| waiter.wait(until.min(deadline)));
            self.state().set_sleeping(false);
            return false;
        }
        state.add_thread(cause, id, waker);
        self.unlocked(|| thread::park_timeout(left.min(Duration::from_secs(3600))));
        self.state().remove_thread(cause, id);
        false
    }

    fn pause(&mut self, idle: impl FnOnce()) {
        self.unlocked(idle);
        if !self.is_watcher() {
            self.state().note_call();
        }
    }
}

impl fmt::Debug for SharedEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedEndpoint").finish_non_exhaustive()
    }
}
