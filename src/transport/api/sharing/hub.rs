//! The lock around a shared endpoint, and who waits for what.

use std::{
    collections::BTreeMap,
    mem,
    ops::{Deref, DerefMut},
    sync::Arc,
    task::{Wake, Waker},
    thread::{self, Thread},
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};

use crate::{
    Endpoint, Error, ErrorKind, Result,
    transport::{
        memory::Origin,
        op::{Request, State as OpState},
        worker::{Entered, Reception, Worker},
    },
    verbs::raw::Waiter,
};

/// The watcher's naps double while others keep calling.
const FIRST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// What wakes a waiter: the end of the operation with this index, or else this.
pub type Cause = u32;
pub const AN_EVENT: Cause = u32::MAX;

/// Tells one call or future from the others.
pub type Id = u64;
pub const DRIVER: Id = 0;

pub struct Hub {
    state: Mutex<State>,
    pub origin: Origin,
}

#[derive(Default)]
pub struct State {
    /// `None` once the last handle is gone.
    pub endpoint: Option<Endpoint>,
    /// Counts the times that the endpoint was replaced, which ends what was under way.
    pub epoch: u64,
    /// Whether closing has begun, and whether it is over.
    pub is_closed: bool,
    pub has_closed: bool,
    /// Blocking calls that are under way, and so have lent memory to the endpoint.
    pub blocked: usize,
    last_id: Id,
    tasks: BTreeMap<(Cause, Id), Waker>,
    threads: BTreeMap<(Cause, Id), Waker>,
    /// The operations of dropped futures: those that only have to end, and receives that still have to
    /// give their message back.
    detached: BTreeMap<Cause, Request>,
    pub abandoned: Vec<Reception>,
    /// The future that keeps itself polled.
    pub leader: Option<Id>,
    /// Polls since one left its future pending.
    pub streak: u32,
    pub watcher: Option<(Id, Waker)>,
    /// Ends the watcher's sleep on the devices.
    pub alarm: Option<Waker>,
    /// The watcher is a thread that waits on the endpoint's waiter.
    pub sleeps_on_waiter: bool,
    /// Somebody has called since the watcher last looked.
    was_called: bool,
    nap: Duration,
    /// The driver, while it has nothing to do.
    pub idle_driver: Option<Waker>,
    /// A waker may run any code, even when it is dropped. So those happen once the lock is free.
    to_wake: Vec<Waker>,
    to_drop: Vec<Waker>,
}

pub struct Locked<'a>(Option<MutexGuard<'a, State>>);

impl Hub {
    pub fn new(mut endpoint: Endpoint) -> Self {
        endpoint.try_enter().into_iter().for_each(|mut worker| worker.ops().lists_woken = true);
        let state = State { endpoint: Some(endpoint), ..State::default() };
        Self { state: Mutex::new(state), origin: Origin::this_process() }
    }

    /// Not for a forked child, where the thread that held the lock may not exist.
    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        Locked(Some(self.state.lock()))
    }

    /// The lock, for a call that needs the endpoint.
    #[inline]
    pub fn enter(&self) -> Result<Locked<'_>> {
        // First for the lock's sake, and then because a child can share what it inherited.
        self.origin.check()?;
        let mut locked = self.lock();
        locked.endpoint().check()?;
        if locked.is_closed { Err(closed()) } else { Ok(locked) }
    }
}

pub fn closed() -> Error {
    Error::new(ErrorKind::Cancelled, "the endpoint was closed or replaced")
}

impl State {
    #[inline]
    pub fn endpoint(&mut self) -> &mut Endpoint {
        self.endpoint.as_mut().expect("a handle keeps it")
    }

    #[inline]
    pub fn worker(&mut self) -> Entered<'_, Worker> {
        self.endpoint().try_enter().expect("the process that made the call")
    }

    pub fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    pub fn wake(&mut self, waker: Option<Waker>) {
        self.to_wake.extend(waker);
    }

    /// Notes a call, which may have set a timer that the watcher does not know of.
    #[inline]
    pub fn note_call(&mut self) {
        self.was_called = true;
        if self.alarm.is_some() {
            // A later call can clear the waiter before its sleeper has run, so each call sounds it.
            let alarm = if self.sleeps_on_waiter { self.alarm.clone() } else { self.alarm.take() };
            self.to_wake.extend(alarm);
        }
    }

    /// Marks the start or the end of a thread's wait on the endpoint's waiter.
    pub fn set_sleeping(&mut self, is_sleeping: bool) {
        self.sleeps_on_waiter = is_sleeping;
        self.to_drop.extend(self.alarm.take_if(|_| !is_sleeping));
        let worker = self.endpoint.as_mut().and_then(Endpoint::try_enter);
        worker.into_iter().for_each(|mut worker| worker.habits.shares_waiter = is_sleeping);
    }

    /// Has the watcher take over at once, from a caller that is about to rest.
    pub fn hand_over(&mut self) {
        self.was_called = false;
        self.to_wake.extend(self.watcher.as_ref().map(|(_, waker)| waker.clone()));
    }

    /// How long the watcher is to nap, if others are taking the turns.
    pub fn next_nap(&mut self) -> Option<Duration> {
        let longer = (2 * self.nap).clamp(FIRST_NAP, LONGEST_NAP);
        self.nap = if mem::take(&mut self.was_called) { longer } else { Duration::ZERO };
        Some(self.nap).filter(|nap| !nap.is_zero())
    }

    /// Makes `id` the watcher, unless there is another.
    pub fn watch(&mut self, id: Id, waker: &Waker) -> bool {
        self.watcher.get_or_insert_with(|| (id, waker.clone())).0 == id
    }

    /// Frees the watch for a thread. The driver may be a task that nobody polls.
    pub fn relieve_driver(&mut self) {
        if let Some((_, waker)) =
            self.watcher.take_if(|it| it.0 == DRIVER && !self.sleeps_on_waiter)
        {
            self.to_wake.push(waker);
            self.to_drop.extend(self.alarm.take());
        }
    }

    /// Passes the watch on to a thread that waits, if `id` has it.
    pub fn stop_watching(&mut self, id: Id) {
        if let Some((_, waker)) = self.watcher.take_if(|(watcher, _)| *watcher == id) {
            self.to_drop.extend([waker].into_iter().chain(self.alarm.take()));
        }
        if self.watcher.is_none() {
            self.to_wake.extend(self.threads.values().next().cloned());
        }
    }

    pub fn has_waiters(&self) -> bool {
        self.needs_driver() || !self.threads.is_empty()
    }

    pub fn needs_driver(&self) -> bool {
        !(self.tasks.is_empty() && self.detached.is_empty() && self.abandoned.is_empty())
    }

    pub fn add_task(&mut self, cause: Cause, id: Id, waker: Waker) {
        self.to_drop.extend(self.tasks.insert((cause, id), waker));
    }

    pub fn remove_task(&mut self, cause: Cause, id: Id) {
        self.to_drop.extend(self.tasks.remove(&(cause, id)));
    }

    pub fn add_thread(&mut self, cause: Cause, id: Id, waker: Waker) {
        self.threads.insert((cause, id), waker);
    }

    pub fn remove_thread(&mut self, cause: Cause, id: Id) {
        self.threads.remove(&(cause, id));
    }

    /// Has another future lead, if none does.
    #[inline]
    pub fn find_leader(&mut self) {
        if self.leader.is_none() && !self.tasks.is_empty() && self.to_wake.is_empty() {
            self.to_wake.extend(self.tasks.pop_first().map(|(_, waker)| waker));
        }
    }

    /// Takes the completion of a watched operation when it comes.
    pub fn detach(&mut self, request: Request) {
        self.detached.insert(request.index() as Cause, request);
    }

    /// Wakes every waiter, and forgets what dropped futures had under way.
    pub fn start_over(&mut self) {
        self.epoch += 1;
        (self.detached, self.abandoned) = Default::default();
        self.wake_all();
    }

    pub fn wake_all(&mut self) {
        self.to_wake.extend(mem::take(&mut self.tasks).into_values());
        self.to_wake.extend(self.threads.values().cloned());
        self.to_wake.extend(self.alarm.take().into_iter().chain(self.idle_driver.take()));
        self.hand_over();
    }

    /// Wakes those whose operations have ended. Returns whether there was any.
    #[inline]
    pub fn dispatch(&mut self) -> bool {
        let has_news =
            self.endpoint.as_mut().and_then(Endpoint::try_enter).is_some_and(|mut it| {
                it.ops().has_woken() || it.events.as_ref().is_some_and(|events| !events.is_empty())
            });
        (has_news || !self.abandoned.is_empty()) && self.dispatch_news()
    }

    #[inline(never)]
    fn dispatch_news(&mut self) -> bool {
        let Self { endpoint, tasks, threads, detached, abandoned, to_wake, .. } = self;
        let Some(mut worker) = endpoint.as_mut().and_then(Endpoint::try_enter) else {
            return false;
        };
        let before = to_wake.len();
        let mut wake = |cause| {
            let waiters = (cause, Id::MIN)..=(cause, Id::MAX);
            to_wake.extend(tasks.extract_if(waiters.clone(), |_, _| true).map(|(_, waker)| waker));
            to_wake.extend(threads.extract_if(waiters, |_, _| true).map(|(_, waker)| waker));
        };
        abandoned.retain_mut(|reception| !reception.abandon(&mut worker));
        while let Some(cause) = worker.ops().next_woken() {
            wake(cause);
            let id = detached.get(&cause).and_then(|&request| worker.ops().find_own(request));
            if let Some(id) = id.filter(|&id| worker.ops()[id].state() == OpState::Done) {
                detached.remove(&cause);
                worker.ops().take_own(id);
            }
        }
        if worker.events.as_ref().is_some_and(|events| !events.is_empty()) {
            wake(AN_EVENT);
        }
        to_wake.len() != before
    }
}

impl Locked<'_> {
    /// Lets a thread that waits for the lock have it next.
    pub fn unlock_fairly(mut self) {
        self.unlock(true);
    }

    #[inline]
    fn unlock(&mut self, is_fair: bool) {
        let unlock = |state| if is_fair { MutexGuard::unlock_fair(state) } else { drop(state) };
        let Some(mut state) = self.0.take() else { return };
        state.dispatch();
        if state.idle_driver.is_some() && state.watcher.is_none() && state.needs_driver() {
            let driver = state.idle_driver.take();
            state.wake(driver);
        }
        if state.to_wake.is_empty() && state.to_drop.is_empty() {
            return unlock(state);
        }
        let (to_wake, _to_drop) = (mem::take(&mut state.to_wake), mem::take(&mut state.to_drop));
        unlock(state);
        to_wake.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        self.unlock(false);
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        self.0.as_ref().expect("it is held until it is dropped")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        self.0.as_mut().expect("it is held until it is dropped")
    }
}

/// Wakes this thread from a park, and with a `waiter` from a sleep on that.
pub fn thread_waker(waiter: Option<Arc<dyn Waiter>>) -> Waker {
    struct Sleeper(Thread, Option<Arc<dyn Waiter>>);
    impl Wake for Sleeper {
        fn wake(self: Arc<Self>) {
            self.1.as_ref().map_or_else(|| self.0.unpark(), |waiter| waiter.wake());
        }
    }
    Arc::new(Sleeper(thread::current(), waiter)).into()
}
