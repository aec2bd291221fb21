//! Sleeping until a doorbell fires, or until a stalled request is due a poll.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{doorbell::Doorbell, hub::Hub, socket::WakeSocket};
use crate::{
    Error, Result,
    provider::real_time::{Epoll, TimerFd},
};

/// How long an armed completion queue sleeps while one of its requests is stalled.
const STALL_TICK: Duration = Duration::from_millis(1);

/// The owner's side of a completion queue's doorbell.
pub(super) struct Bell {
    pub hub: Arc<Hub>,
    pub id: u32,
    pub index: u32,
    /// How many of the send queues have a stalled request.
    stalls: AtomicU32,
    sleeper: Option<Arc<Sleeper>>,
}

impl Bell {
    pub fn new(hub: Arc<Hub>, index: u32, sleeper: Option<Arc<Sleeper>>) -> Arc<Self> {
        let bell = Arc::new(Self { id: hub.serial(), hub, index, stalls: 0.into(), sleeper });
        bell.doorbell().assign(bell.sleeper.as_ref().map_or(0, |sleeper| sleeper.id));
        if let Some(sleeper) = &bell.sleeper {
            sleeper.state.lock().bells.push(bell.clone());
        }
        bell
    }

    pub fn leave_channel(&self) {
        if let Some(sleeper) = &self.sleeper {
            sleeper.state.lock().bells.retain(|bell| bell.id != self.id);
        }
    }

    #[inline]
    pub fn doorbell(&self) -> &Doorbell {
        &self.hub.directory.doorbells[self.index as usize]
    }

    /// `None` without a channel.
    pub fn arm(&self, urgent_only: bool) -> Option<()> {
        self.sleeper.as_ref()?;
        self.doorbell().arm(urgent_only);
        self.tick_if_stalled();
        Some(())
    }

    /// Reports a completion that arose in this process.
    #[inline]
    pub fn alert(&self, urgent: bool) {
        if let Some(sleeper) = &self.sleeper {
            self.doorbell().trip(urgent, || sleeper.wake_if_fired());
        }
    }

    pub fn begin_stall(&self) {
        self.stalls.fetch_add(1, SeqCst);
        self.tick_if_stalled();
    }

    pub fn end_stall(&self) {
        self.stalls.fetch_sub(1, SeqCst);
    }

    fn needs_tick(&self) -> bool {
        self.stalls.load(SeqCst) > 0 && self.doorbell().is_armed()
    }

    fn tick_if_stalled(&self) {
        // Whoever has fired it may be stopped before its wake.
        let is_due =
            self.needs_tick() || self.stalls.load(SeqCst) > 0 && self.doorbell().has_fired();
        if let Some(sleeper) = self.sleeper.as_ref().filter(|_| is_due) {
            let mut state = sleeper.state.lock();
            state.tick.get_or_insert_with(|| Instant::now() + STALL_TICK);
            sleeper.set_timer(&state);
        }
    }
}

/// The part of a channel that the service thread may hold. Which queues fired is in their
/// doorbells, so a wake carries no data, and one that finds others waiting can be dropped.
pub(super) struct Sleeper {
    id: u32,
    pub epoll: Epoll,
    /// Peers wake through this, and this process through the timer.
    socket: WakeSocket,
    timer: TimerFd,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    bells: Vec<Arc<Bell>>,
    tick: Option<Instant>,
}

impl Sleeper {
    pub fn new(hub: &Hub) -> Result<Self> {
        let (id, epoll, timer) = (hub.serial(), Epoll::new()?, TimerFd::new()?);
        let socket = WakeSocket::bind(hub.gid, id)
            .map_err(|cause| Error::os("create a channel on shm", cause))?;
        epoll.watch(&socket, 0)?;
        epoll.watch(&timer, 0)?;
        Ok(Self { id, epoll, socket, timer, state: Mutex::default() })
    }

    pub fn next_event(&self) -> Option<u64> {
        let mut state = self.state.lock();
        // Before looking at the doorbells, so that a later firing leaves its wake behind.
        self.socket.clear();
        if state.tick.take_if(|at| *at <= Instant::now()).is_some() {
            for bell in state.bells.iter().filter(|bell| bell.needs_tick()) {
                bell.doorbell().trip(true, || ());
            }
        }
        let fired = state.bells.iter().position(|bell| bell.doorbell().has_fired());
        let id = fired.map(|index| {
            let bell = &state.bells[index];
            bell.doorbell().acknowledge();
            let id = bell.id.into();
            // The others come first next time.
            state.bells.rotate_left(index + 1);
            id
        });
        self.set_timer(&state);
        id
    }

    pub fn wake_if_fired(&self) {
        self.set_timer(&self.state.lock());
    }

    fn set_timer(&self, state: &State) {
        let fired = state.bells.iter().any(|bell| bell.doorbell().has_fired());
        let tick = || state.tick.map(|at| at.saturating_duration_since(Instant::now()));
        self.timer.restart(if fired { Some(Duration::ZERO) } else { tick() });
    }
}
