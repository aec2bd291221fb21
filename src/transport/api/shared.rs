//! An endpoint for several threads.

use std::{fmt, ops::DerefMut, sync::Arc, time::Duration};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{
    Endpoint, blocking,
    requests::{find, still_running},
    wait::Waits,
};
use crate::{
    Result,
    transport::{
        memory::{Origin, inherited},
        op::{Claim, Completion, Request, State as OpState},
        wire::{Envelope, Match, PeerId, Status},
        worker::Worker,
    },
    verbs::raw::{Time, Waiter},
};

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
    state: Mutex<State>,
    /// One thread sleeps on the devices, and the others on this until it wakes.
    followers: Condvar,
    origin: Origin,
}

struct State {
    endpoint: Endpoint,
    sleeper: Option<Arc<dyn Waiter>>,
    /// Blocking calls that are under way, and so have lent memory to the endpoint.
    blocked: usize,
}

impl SharedEndpoint {
    /// Shares `endpoint`.
    pub fn new(endpoint: Endpoint) -> Self {
        Self {
            state: Mutex::new(State { endpoint, sleeper: None, blocked: 0 }),
            followers: Condvar::new(),
            origin: Origin::this_process(),
        }
    }

    /// The endpoint, for one thread again.
    pub fn into_inner(self) -> Endpoint {
        self.state.into_inner().endpoint
    }

    /// Makes any other call under the lock. A call that blocks in there blocks every thread, and
    /// one on this `SharedEndpoint` never returns.
    ///
    /// Replacing the endpoint while another thread is in a blocking call aborts the process, since
    /// that call could no longer take its buffer back.
    ///
    /// # Panics
    /// In a forked child, where the thread that held the lock may not exist.
    pub fn with<T>(&self, act: impl FnOnce(&mut Endpoint) -> T) -> T {
        assert!(!self.origin.is_inherited(), "{}", inherited());
        let state = self.state.lock();
        let mut lent = Lent { key: state.endpoint.address().key, state };
        act(&mut lent.state.endpoint)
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
        self.enter()?.wait_for(timeout, take).unwrap_or_else(|| Err(still_running(timeout)))
    }

    fn enter(&self) -> Result<Caller<'_>> {
        // First for the lock's sake, and then because a child can share what it inherited.
        self.origin.check()?;
        let mut state = self.state.lock();
        state.endpoint.enter()?.count_call();
        state.blocked += 1;
        Ok(Caller { state, followers: &self.followers })
    }
}

impl From<Endpoint> for SharedEndpoint {
    fn from(endpoint: Endpoint) -> Self {
        Self::new(endpoint)
    }
}

impl State {
    /// Whatever was done under the lock may be what a waiting thread waits for.
    fn rouse(&self) {
        self.sleeper.iter().for_each(|sleeper| sleeper.wake());
    }
}

/// The endpoint while a closure has it.
struct Lent<'a> {
    state: MutexGuard<'a, State>,
    key: u64,
}

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        if self.state.blocked > 0 && self.state.endpoint.address().key != self.key {
            eprintln!("eagerlink: a shared endpoint was replaced during a blocking call");
            std::process::abort();
        }
        self.state.rouse();
    }
}

/// One thread's blocking call. It holds the lock except while it waits.
struct Caller<'a> {
    state: MutexGuard<'a, State>,
    followers: &'a Condvar,
}

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        self.state.blocked -= 1;
    }
}

impl Waits for Caller<'_> {
    fn worker(&mut self) -> impl DerefMut<Target = Worker> {
        self.state.endpoint.try_enter().expect("the process that made the call")
    }

    fn sleep(&mut self, deadline: Time) -> bool {
        if self.state.sleeper.is_some() {
            let left = deadline.saturating_sub(self.worker().scheduler().now());
            self.followers.wait_for(&mut self.state, left.min(Duration::from_secs(3600)));
            return false;
        }
        let Some(until) = self.worker().prepare_to_sleep(false) else { return true };
        let waiter = self.state.endpoint.control().owner().clone();
        self.worker().habits.shares_waiter = true;
        self.state.sleeper = Some(waiter.clone());
        MutexGuard::unlocked(&mut self.state, || waiter.wait(until.min(deadline)));
        self.state.sleeper = None;
        self.worker().habits.shares_waiter = false;
        self.followers.notify_all();
        false
    }

    fn pause(&mut self, idle: impl FnOnce()) {
        MutexGuard::unlocked_fair(&mut self.state, idle);
    }

    fn rouse_others(&self) {
        self.state.rouse();
    }
}

impl fmt::Debug for SharedEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedEndpoint").finish_non_exhaustive()
    }
}
