//! What stands watch for futures, which can sleep on nothing themselves.

use std::{sync::Arc, task::Waker, thread, time::Duration};

use super::hub::{DRIVER, Hub, Locked, thread_waker};
use crate::{Result, verbs::raw::spawn_without_signals};

/// Turns between two chances for others to have the lock.
const TURNS: usize = 16;

/// What the driver is to do before it looks again. Its waker ends each wait.
pub enum Rest<'a> {
    Yield,
    Nap(Duration),
    /// On the devices, once it has made them ready for that.
    Sleep(Locked<'a>),
    Park,
    Stop,
}

pub fn look<'a>(hub: &'a Hub, waker: &Waker) -> Rest<'a> {
    let mut state = hub.lock();
    if state.endpoint.is_none() {
        return Rest::Stop;
    }
    if state.watch(DRIVER, waker) {
        state.set_sleeping(false);
        // Also while no future waits, since a busy task's next one would have to wake it.
        if let Some(nap) = state.next_nap() {
            // Not every call takes a turn.
            if state.has_waiters() {
                state.worker().progress();
            }
            return Rest::Nap(nap);
        }
        if state.needs_driver() {
            return drive(state);
        }
        state.stop_watching(DRIVER);
    }
    let earlier = state.idle_driver.replace(waker.clone());
    drop((state, earlier));
    Rest::Park
}

fn drive(mut state: Locked<'_>) -> Rest<'_> {
    // A future that led has not been polled for a whole nap.
    state.leader = None;
    let mut worker = state.worker();
    let turns = (0..TURNS).take_while(|_| worker.spin() && !worker.ops().has_woken()).count();
    if turns != 0 {
        worker.note_work();
    }
    let (idle, pace) = (worker.idle_for(), worker.habits.pace);
    let patience =
        if worker.scheduler().is_virtual() { pace.yield_after } else { pace.sleep_after };
    drop(worker);
    if state.dispatch() {
        state.note_call();
        return Rest::Yield;
    }
    if idle < patience { Rest::Yield } else { Rest::Sleep(state) }
}

pub fn on_a_thread(hub: Arc<Hub>) -> Result<()> {
    let run = move || {
        let waker = thread_waker(None);
        loop {
            match look(&hub, &waker) {
                Rest::Yield => thread::yield_now(),
                Rest::Nap(nap) => thread::park_timeout(nap),
                Rest::Sleep(mut state) => {
                    let Some(until) = state.worker().prepare_to_sleep(false) else { continue };
                    let waiter = state.endpoint().control().owner().clone();
                    state.alarm = Some(thread_waker(Some(waiter.clone())));
                    state.set_sleeping(true);
                    drop(state);
                    waiter.wait(until);
                    hub.lock().set_sleeping(false);
                }
                Rest::Park => thread::park(),
                Rest::Stop => return,
            }
        }
    };
    spawn_without_signals("eagerlink-async", run).map(drop)
}
