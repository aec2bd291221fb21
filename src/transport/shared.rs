//! An endpoint for several threads.

use std::{fmt, hint, sync::Arc, thread, time::Duration};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{
    endpoint::{Endpoint, wait_for_request},
    engine::{Blocking, Engine, Patience, Step, Waits},
    message::{Envelope, Match, PeerId, Status},
    operation::{Completion, Request},
};
use crate::{Result, verbs::raw::Waiter};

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
        }
    }

    /// The endpoint, for one thread again.
    pub fn into_inner(self) -> Endpoint {
        self.state.into_inner().endpoint
    }

    /// Makes any other call under the lock. A call that blocks in there blocks every thread.
    ///
    /// Replacing the endpoint while another thread is in a blocking call aborts the process, since
    /// that call could no longer take its buffer back.
    pub fn with<T>(&self, act: impl FnOnce(&mut Endpoint) -> T) -> T {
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
        if self.with(|endpoint| endpoint.try_send(envelope, bytes))? {
            return Ok(());
        }
        Caller::enter(self).send_slice(&envelope, bytes, timeout)
    }

    /// As [`Endpoint::recv`].
    pub fn recv(&self, wanted: Match, buffer: &mut [u8]) -> Result<Status> {
        Caller::enter(self).recv_slice(&wanted, buffer, None)
    }

    /// As [`Endpoint::recv_timeout`].
    pub fn recv_timeout(
        &self,
        wanted: Match,
        buffer: &mut [u8],
        timeout: Duration,
    ) -> Result<Status> {
        Caller::enter(self).recv_slice(&wanted, buffer, Some(timeout))
    }

    /// As [`Endpoint::wait`].
    pub fn wait(&self, request: Request, timeout: Option<Duration>) -> Result<Completion> {
        wait_for_request(&mut Caller::enter(self), request, timeout)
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

impl<'a> Caller<'a> {
    fn enter(shared: &'a SharedEndpoint) -> Self {
        let mut state = shared.state.lock();
        state.blocked += 1;
        Self { state, followers: &shared.followers }
    }

    /// Returns whether something happened instead.
    fn sleep(&mut self, deadline: Duration) -> bool {
        if self.state.sleeper.is_some() {
            let left = deadline.saturating_sub(self.state.endpoint.engine.scheduler.now());
            self.followers.wait_for(&mut self.state, left.min(Duration::from_secs(3600)));
            return false;
        }
        let engine = &mut self.state.endpoint.engine;
        let Some(until) = engine.prepare_to_sleep() else { return true };
        let waiter = engine.control.shared.owner.clone();
        engine.shares_waiter = true;
        self.state.sleeper = Some(waiter.clone());
        MutexGuard::unlocked(&mut self.state, || waiter.wait(until.min(deadline)));
        self.state.sleeper = None;
        self.state.endpoint.engine.shares_waiter = false;
        self.followers.notify_all();
        false
    }
}

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        self.state.blocked -= 1;
    }
}

impl Waits for Caller<'_> {
    fn with<T>(&mut self, act: impl FnOnce(&mut Engine) -> T) -> T {
        self.state.rouse();
        act(&mut self.state.endpoint.engine)
    }

    fn wait_for<T>(
        &mut self,
        timeout: Option<Duration>,
        mut ready: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Option<T> {
        let (mut patience, mut step) = (Patience::new(timeout), Step::Spin);
        loop {
            if let Some(found) = ready(&mut self.state.endpoint.engine) {
                return Some(found);
            }
            let mut worked = false;
            match step {
                Step::GiveUp => return None,
                Step::Spin => MutexGuard::unlocked_fair(&mut self.state, hint::spin_loop),
                Step::Yield => MutexGuard::unlocked_fair(&mut self.state, thread::yield_now),
                Step::Sleep(deadline) => worked = self.sleep(deadline),
            }
            if self.state.endpoint.engine.progress() {
                worked = true;
                self.state.rouse();
            }
            let engine = &self.state.endpoint.engine;
            step = patience.next(worked, &*engine.scheduler, &engine.pace);
        }
    }
}

impl fmt::Debug for SharedEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedEndpoint").finish_non_exhaustive()
    }
}
