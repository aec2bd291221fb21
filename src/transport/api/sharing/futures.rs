//! Polling: what every future of an endpoint does, and the three things that one can wait for.

use std::{
    pin::Pin,
    task::{Context, Poll},
    thread,
};

use super::hub::{AN_EVENT, Cause, Hub, Id, State, closed};
use crate::{
    Endpoint, Error, Result,
    transport::{
        memory::Buffer,
        op::{Completion, Request, State as OpState, Watch},
        peer::Event,
        worker::{Reception, Worker},
    },
};

/// The turns that the leading future takes in one poll, which is about a round trip on one host.
const TURNS: usize = 24;

/// After this many futures in a row that never had to wait, one does, so that other tasks and timers run.
const LONGEST_STREAK: u32 = 128;

/// What a future waits for.
pub trait Goal: Unpin {
    type Output;

    /// Does what must be done once, with the endpoint's public calls.
    fn start(&mut self, _endpoint: &mut Endpoint) {}

    /// Goes as far as it can without a turn.
    fn step(&mut self, worker: &mut Worker) -> Option<Self::Output>;

    /// In place of the first step: takes its place in any order, and does not end.
    fn defer(&mut self, _worker: &mut Worker) {}

    /// Makes ready to be woken, and says by what.
    fn rest(&mut self, worker: &mut Worker) -> Cause;

    /// Its future was dropped.
    fn abandon(&mut self, _state: &mut State) {}

    /// The endpoint cannot be used.
    fn refuse(self, error: Error) -> Self::Output;
}

pub struct Pending<'a, G: Goal> {
    hub: &'a Hub,
    /// `None` once it has ended.
    goal: Option<G>,
    /// From the first poll that has left it pending.
    waiter: Option<Waiter>,
}

#[derive(Clone, Copy)]
struct Waiter {
    id: Id,
    cause: Cause,
    epoch: u64,
}

impl<'a, G: Goal> Pending<'a, G> {
    pub fn new(hub: &'a Hub, goal: G) -> Self {
        Self { hub, goal: Some(goal), waiter: None }
    }
}

impl Waiter {
    fn leave(self, state: &mut State) {
        state.remove_task(self.cause, self.id);
        state.leader.take_if(|leader| *leader == self.id);
    }
}

impl<G: Goal> Future for Pending<'_, G> {
    type Output = G::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<G::Output> {
        let Self { hub, goal: slot, waiter } = self.get_mut();
        let goal = slot.as_mut().expect("a future that has not ended");
        // Once it has begun, it may still find its outcome on an endpoint that is closed.
        let entered = match *waiter {
            None => hub.enter(),
            Some(_) => hub.origin.check().map(|()| hub.lock()),
        };
        let mut locked = match entered {
            Ok(locked) if waiter.is_none_or(|it| it.epoch == locked.epoch) => locked,
            entered => {
                let error = entered.map_or_else(
                    |error| error,
                    |mut state| {
                        waiter.inspect(|waiter| waiter.leave(&mut state));
                        closed()
                    },
                );
                return Poll::Ready(slot.take().expect("it was there").refuse(error));
            }
        };
        let state = &mut *locked;
        state.note_call();
        match *waiter {
            Some(waiter) => waiter.leave(state),
            None => goal.start(state.endpoint()),
        }
        state.streak = state.streak.saturating_add(1);
        let (leads, yields) =
            (state.leader.is_none(), waiter.is_none() && state.streak > LONGEST_STREAK);
        let endpoint = state.endpoint.as_mut().expect("a handle keeps it");
        let mut worker = endpoint.try_enter().expect("the process that made the call");
        let mut turns = if leads { TURNS } else { 1 };
        loop {
            if yields {
                break goal.defer(&mut worker);
            }
            if let Some(output) = goal.step(&mut worker) {
                worker.note_work();
                drop(worker);
                *slot = None;
                if waiter.is_some() {
                    state.find_leader();
                }
                return Poll::Ready(output);
            }
            if turns == 0 {
                break;
            }
            if worker.spin() {
                worker.note_work();
            }
            turns = if worker.ops().has_woken() { 0 } else { turns - 1 };
        }
        let cause = goal.rest(&mut worker);
        let (idle, pace) = (worker.idle_for(), worker.habits.pace);
        let patience =
            if worker.scheduler().is_virtual() { pace.yield_after } else { pace.sleep_after };
        drop(worker);
        if state.has_closed {
            let mut goal = slot.take().expect("it was there");
            goal.abandon(state);
            return Poll::Ready(goal.refuse(closed()));
        }
        state.streak = 0;
        let id = waiter.map_or_else(|| state.new_id(), |waiter| waiter.id);
        *waiter = Some(Waiter { id, cause, epoch: state.epoch });
        state.add_task(cause, id, context.waker().clone());
        if yields {
            drop(locked);
            context.waker().wake_by_ref();
        } else if leads && idle >= patience {
            state.hand_over();
        } else if leads {
            state.leader = Some(id);
            drop(locked);
            if idle >= pace.yield_after {
                thread::yield_now();
            }
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl<G: Goal> Drop for Pending<'_, G> {
    #[inline]
    fn drop(&mut self) {
        let (Some(waiter), Some(mut goal)) = (self.waiter, self.goal.take()) else { return };
        if self.hub.origin.is_inherited() {
            return;
        }
        let mut state = self.hub.lock();
        let has_led = state.leader == Some(waiter.id);
        waiter.leave(&mut state);
        if waiter.epoch == state.epoch {
            state.note_call();
            goal.abandon(&mut state);
        }
        if has_led {
            state.find_leader();
        }
    }
}

fn refused(error: Error, buffer: Option<Buffer>) -> Completion {
    Completion { request: Request(0), result: Err(error), buffer }
}

/// A send or an access, which `start` begins on the buffer.
pub struct Operation<F> {
    start: Option<(F, Buffer)>,
    request: Request,
}

impl<F: FnOnce(&mut Endpoint, Buffer) -> Request + Unpin> Operation<F> {
    pub fn new(buffer: Buffer, start: F) -> Self {
        Self { start: Some((start, buffer)), request: Request(0) }
    }
}

impl<F: FnOnce(&mut Endpoint, Buffer) -> Request + Unpin> Goal for Operation<F> {
    type Output = Completion;

    #[inline]
    fn start(&mut self, endpoint: &mut Endpoint) {
        let Some((start, buffer)) = self.start.take() else { return };
        self.request = start(endpoint, buffer);
        if let Some(mut worker) = endpoint.try_enter()
            && let Some(id) = worker.ops().find(self.request)
        {
            worker.ops().adopt(id);
        }
    }

    #[inline]
    fn step(&mut self, worker: &mut Worker) -> Option<Completion> {
        let id = worker.ops().find_own(self.request)?;
        (worker.ops()[id].state() == OpState::Done).then(|| worker.ops().take_own(id))
    }

    fn rest(&mut self, worker: &mut Worker) -> Cause {
        if let Some(id) = worker.ops().find_own(self.request) {
            worker.ops().watch(id, Watch::Wakes);
        }
        self.request.index() as Cause
    }

    fn abandon(&mut self, state: &mut State) {
        let mut worker = state.worker();
        worker.ops().find_own(self.request).inspect(|&id| _ = worker.cancel_or_recall(id));
        let has_ended = self.step(&mut worker).is_some();
        drop(worker);
        if !has_ended {
            state.detach(self.request);
        }
    }

    fn refuse(self, error: Error) -> Completion {
        refused(error, self.start.map(|(_, buffer)| buffer))
    }
}

impl Goal for Reception {
    type Output = Completion;

    #[inline]
    fn step(&mut self, worker: &mut Worker) -> Option<Completion> {
        Reception::step(self, worker)
    }

    fn defer(&mut self, worker: &mut Worker) {
        Reception::defer(self, worker);
    }

    fn rest(&mut self, worker: &mut Worker) -> Cause {
        Reception::rest(self, worker);
        self.request().expect("a step has started it").index() as Cause
    }

    fn abandon(&mut self, state: &mut State) {
        if !Reception::abandon(self, &mut state.worker()) {
            let stand_in = Reception::probing(self.wanted());
            state.abandoned.push(std::mem::replace(self, stand_in));
        }
    }

    fn refuse(self, error: Error) -> Completion {
        refused(error, self.into_buffer())
    }
}

pub struct NextEvent;

impl Goal for NextEvent {
    type Output = Result<Event>;

    fn step(&mut self, worker: &mut Worker) -> Option<Result<Event>> {
        worker.next_event().transpose()
    }

    fn rest(&mut self, _: &mut Worker) -> Cause {
        AN_EVENT
    }

    fn refuse(self, error: Error) -> Result<Event> {
        Err(error)
    }
}
