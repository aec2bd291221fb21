//! A fabric's lock, and the ways in which its time passes.

use std::{
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{
    agenda::{NEVER, Nanos, SHORTEST_STEP, nanos},
    options::FabricOptions,
    table::Id,
    world::{Counters, Resources, World},
};
use crate::{Result, provider::real_time::spawn_without_signals, units::Lid};

/// On an idle one it takes up to this, so that spinning through an ACK timeout is cheap.
const LONGEST_STEP: Nanos = 100_000;
const IDLE_TIME_PER_STEP: Nanos = 16;
/// Unused real time that a paced clock may save up and spend at once.
const MOST_CREDIT: Nanos = 5_000_000;

/// Keeps virtual time from passing faster than real time.
struct Pace {
    looked: Instant,
    horizon: Nanos,
}

struct State {
    world: World,
    /// The thread that first used the fabric.
    owner: u64,
    pace: Option<Pace>,
    /// The task that is running, and its thread.
    running: Option<(Id, u64)>,
    driven: bool,
}

impl State {
    fn start_pacing(&mut self) {
        let horizon = self.world.agenda.now;
        self.pace.get_or_insert_with(|| Pace { looked: Instant::now(), horizon });
    }

    /// Moves the clock towards `goal`, but not past an event or the pace. Returns how much real
    /// time has to pass before it can go on.
    fn step_towards(&mut self, goal: Nanos) -> Nanos {
        let agenda = &mut self.world.agenda;
        let goal = goal.min(agenda.next());
        let horizon = match &mut self.pace {
            Some(pace) => {
                let before = std::mem::replace(&mut pace.looked, Instant::now());
                let earned = pace.horizon.max(agenda.now) + nanos(pace.looked - before);
                pace.horizon = earned.min(agenda.now + MOST_CREDIT);
                pace.horizon
            }
            // Only another thread can end this wait.
            None if goal >= NEVER => agenda.now,
            None => goal,
        };
        agenda.now = agenda.now.max(goal.min(horizon));
        goal.saturating_sub(agenda.now)
    }
}

pub(crate) struct Fabric {
    state: Mutex<State>,
    changed: Condvar,
}

type Guard<'a> = MutexGuard<'a, State>;

fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static NUMBER: Cell<u64> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    NUMBER.get()
}

impl Fabric {
    pub(super) fn new(options: FabricOptions) -> Arc<Self> {
        let world = World::new(options);
        let mut state =
            State { world, owner: this_thread(), pace: None, running: None, driven: false };
        if options.paced {
            state.start_pacing();
        }
        Arc::new(Self { state: Mutex::new(state), changed: Condvar::new() })
    }

    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.with(|world| world.agenda.now))
    }

    pub fn counters(&self) -> Counters {
        self.with(|world| world.counters)
    }

    pub fn resources(&self, lid: Lid) -> Result<Resources> {
        self.with(|world| Ok(world.adapter(lid)?.held))
    }

    pub fn set_link(&self, lid: Lid, up: bool) -> Result<()> {
        self.with(|world| world.set_link(lid, up))
    }

    pub fn set_loss(&self, loss: f64) {
        self.with(|world| world.options.loss = loss);
    }

    /// Lets `time` pass, at once even if the clock is paced.
    pub fn advance(&self, time: Duration) {
        let mut state = self.lock();
        let until = (state.world.agenda.now + nanos(time)).min(NEVER - 1);
        self.run_due(&mut state);
        while state.world.agenda.now < until {
            state.world.agenda.now = until.min(state.world.agenda.next());
            self.run_due(&mut state);
        }
        self.changed.notify_all();
    }

    /// Works on the state with the clock standing still.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut World) -> T) -> T {
        let mut state = self.lock();
        let result = work(&mut state.world);
        self.notify(&mut state);
        result
    }

    /// Lets a step of time pass if `cq` is empty, and then calls `take`.
    ///
    /// The step counts from this queue's previous poll, as if each queue had a processor of its
    /// own. So a round over thousands of idle queues takes one step, not thousands.
    pub(super) fn poll<T>(&self, cq: Id, take: impl FnOnce(&mut World) -> T) -> T {
        let mut state = self.lock();
        self.run_due(&mut state);
        let world = &state.world;
        if world.cqs[cq].is_empty() {
            let idle = world.agenda.now - world.last_activity;
            let step = (idle / IDLE_TIME_PER_STEP).clamp(SHORTEST_STEP, LONGEST_STEP);
            let goal = world.cqs[cq].polled_at + step;
            state.step_towards(goal);
            self.run_due(&mut state);
            state.world.cqs[cq].polled_at = state.world.agenda.now;
        }
        take(&mut state.world)
    }

    pub(super) fn wait(&self, waiter: Id, until: Nanos) {
        let mut state = self.lock();
        let World { wakeups, agenda, .. } = &mut state.world;
        wakeups.set_alarm(agenda, waiter, NEVER);
        self.run_until(&mut state, until, |world| world.wakeups.take_ready(waiter));
    }

    /// Keeps time passing while descriptors are open, for threads that sleep on them in `poll`.
    pub(super) fn drive(self: &Arc<Self>) -> Result<()> {
        let mut state = self.lock();
        state.start_pacing();
        if !state.driven {
            let fabric = self.clone();
            spawn_without_signals("eagerlink-sim", move || {
                let mut state = fabric.lock();
                fabric.run_until(&mut state, NEVER, |world| world.wakeups.descriptors == 0);
                state.driven = false;
            })?;
            state.driven = true;
        }
        Ok(())
    }

    /// Returns once the task is running on no other thread, and will not run again.
    pub(super) fn stop_task(&self, id: Id) {
        let mut state = self.lock();
        let task = state.world.wakeups.remove_task(id);
        while state.running.is_some_and(|(task, thread)| task == id && thread != this_thread()) {
            self.changed.wait(&mut state);
        }
        drop(state);
        drop(task);
    }

    fn lock(&self) -> Guard<'_> {
        let mut state = self.state.lock();
        if state.owner != this_thread() {
            state.start_pacing();
        }
        state
    }

    fn notify(&self, state: &mut State) {
        let World { agenda, wakeups, .. } = &mut state.world;
        if std::mem::take(&mut agenda.stirred) | std::mem::take(&mut wakeups.stirred) {
            self.changed.notify_all();
        }
    }

    fn run_until(
        &self,
        state: &mut Guard<'_>,
        until: Nanos,
        mut done: impl FnMut(&mut World) -> bool,
    ) {
        loop {
            self.run_due(state);
            if done(&mut state.world) || state.world.agenda.now >= until {
                return;
            }
            match state.step_towards(until).min(MOST_CREDIT) {
                // A thread that has yet to use the fabric gets its chance to slow the clock.
                0 => MutexGuard::bump(state),
                nap => drop(self.changed.wait_for(state, Duration::from_nanos(nap))),
            }
        }
    }

    /// Does what is due. Tasks run unlocked and one at a time, so never inside each other.
    fn run_due(&self, state: &mut Guard<'_>) {
        state.world.run_due();
        while state.running.is_none()
            && let Some((id, task)) = state.world.wakeups.start_task()
        {
            state.running = Some((id, this_thread()));
            let now = Duration::from_nanos(state.world.agenda.now);
            // A panic ends the task alone, as it would end its thread on a real device.
            let run = AssertUnwindSafe(move || task.run(now));
            let outcome = MutexGuard::unlocked(state, || panic::catch_unwind(run));
            let World { wakeups, agenda, .. } = &mut state.world;
            match outcome {
                Ok(next) => wakeups.end_task(agenda, id, nanos(next)),
                Err(_) => tracing::error!("a background task on a simulated fabric panicked"),
            }
            state.running = None;
            state.world.wakeups.stirred = true;
            state.world.run_due();
        }
        self.notify(state);
    }
}
