//! The control task: handshakes, liveness probes and goodbyes, off the data path.
//!
//! It runs on a sleeping thread, or on the virtual clock, so an endpoint whose owner is computing
//! still answers. The worker and the task share only two queues and the directory.

mod assist;
#[cfg(any(fuzzing, test))]
pub(super) mod fuzz;
mod handles;
mod handshake;
mod liveness;
mod packet;
mod routes;
mod sessions;
mod socket;

use std::{
    any::Any,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering},
    },
};

use crossbeam_queue::SegQueue;
use parking_lot::{Mutex, MutexGuard, RwLock, RwLockReadGuard};

pub(super) use self::{
    assist::{Assistant, Hold},
    packet::Counts,
    socket::POOL as SOCKET_POOL,
};
use self::{routes::Routes, sessions::Sessions, socket::Socket};
use super::{
    lane::{Lane, RcLane, Share},
    memory::MAX_RAILS,
    peer::{Directory, Fault, Process},
    rail::{Rail, SendQueue},
    wire::{Address, PeerId},
};
use crate::{
    Error, Result,
    params::GateDecision,
    verbs::raw::{Scheduler, Task, Time, Waiter},
};

/// From the worker to the task.
pub(super) enum Command {
    Connect,
    /// Asks which adapters the peer's windows are accessed by.
    FindWindows,
    /// Asks for a queue pair to the peer's windows on this rail, in place of any earlier one.
    Access(usize),
    /// Asks for a connection in place of UD, by a handshake of this generation.
    Upgrade(u32),
    /// Asks the peer, once, to take a few turns even if its owner is computing.
    Prompt,
    /// Something waits for the peer, so its probes are not to be put off.
    Watch,
    /// Messages wait for the connection or the ring, and the owner may not call again.
    Assist,
    /// Asks the peer to take in what was sent, even if its owner is computing.
    Drain,
    /// Says goodbye, with counts if the parting is in good order.
    Leave(Option<Counts>),
}

/// From the task to the worker.
pub(super) enum Notice {
    Peer(PeerId, News),
    /// Asks which peers are to be [watched](Command::Watch).
    Census,
    RailFailed {
        rail: usize,
        error: Error,
    },
    /// The P_Key has another index, which the rail's UD queue pair must be given.
    Repartitioned {
        rail: usize,
    },
}

pub(super) enum News {
    /// Packets may arrive from now on.
    Linked {
        /// The one to use, and the standby.
        lanes: [Lane; 2],
        gate: Option<Arc<GateDecision>>,
        process: Process,
    },
    /// The peer is reached by this rail, and not by the [first](Control::first_rail).
    Moved {
        rail: usize,
    },
    /// As [`News::Linked`], of a later handshake. It has no lane unless both ends had one to spare.
    Offered {
        generation: u32,
        lane: Option<Box<RcLane>>,
        gate: Option<Arc<GateDecision>>,
    },
    /// Packets may be sent from now on.
    Ready {
        is_connected: bool,
        share: Share,
    },
    /// A queue pair to the peer's windows, or why there is none yet. The task then keeps trying.
    Access {
        rail: usize,
        queue: Result<Box<SendQueue>>,
    },
    Windows(Result<WindowWay>),
    Lost(Fault),
}

/// The adapters by which a peer's windows are accessed.
#[derive(Clone, Copy)]
pub(super) struct WindowWay {
    pub rail: usize,
    /// Which of the owner's.
    pub adapter: u8,
    /// Atomics of two adapters are not atomic against each other, so an owner takes them by one.
    pub has_atomics: bool,
}

pub(super) struct Control {
    has_notices: AtomicBool,
    notices: SegQueue<Notice>,
    commands: SegQueue<(PeerId, Address, Command)>,
    directory: Mutex<Directory>,
    /// Only the task writes them.
    routes: RwLock<Routes>,
    /// Goodbyes that are still under way.
    leaving: AtomicUsize,
    /// The endpoint is closing, and takes no new peers.
    is_closing: AtomicBool,
    rejected_packets: AtomicU64,
    /// On each rail, the last failed queue pair to have let go of the shared receive queue.
    last_flushed: [AtomicU32; MAX_RAILS],
    owner: Arc<dyn Waiter>,
    task: Arc<dyn Waiter>,
    assistant: OnceLock<Weak<dyn Assistant>>,
    hold: Hold,
}

/// Dropping it stops the task.
pub(super) type Running = Box<dyn Any + Send + Sync>;

impl Control {
    pub fn start(
        rails: &[Rail],
        scheduler: &dyn Scheduler,
        key: u64,
        salt: u32,
    ) -> Result<(Arc<Self>, Running)> {
        let sockets: Vec<_> =
            rails.iter().map(|rail| Socket::open(rail.port().clone())).collect::<Result<_>>()?;
        let routes = Routes::new(key, sockets.iter().map(|it| (&it.port.device, it.number())))?;
        let owner_channels: Vec<_> = rails.iter().map(|rail| rail.channel().clone()).collect();
        let channels: Vec<_> = sockets.iter().map(|socket| socket.channel.clone()).collect();
        let mut devices: Vec<_> =
            rails.iter().map(|rail| rail.device().context().clone()).collect();
        devices.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let control = Arc::new(Self {
            has_notices: AtomicBool::new(false),
            notices: SegQueue::new(),
            commands: SegQueue::new(),
            directory: Mutex::new(Directory::new(salt)),
            routes: RwLock::new(routes),
            leaving: AtomicUsize::new(0),
            is_closing: AtomicBool::new(false),
            rejected_packets: AtomicU64::new(0),
            last_flushed: Default::default(),
            owner: scheduler.waiter(&owner_channels, &[])?,
            task: scheduler.waiter(&channels, &devices)?,
            assistant: OnceLock::new(),
            hold: Hold::default(),
        });
        let sessions = Arc::new(Mutex::new(Sessions::new(sockets, control.clone())));
        let running = scheduler.spawn(control.task.clone(), sessions)?;
        Ok((control, running))
    }

    pub fn set_assistant(&self, assistant: Weak<dyn Assistant>) {
        self.assistant.get_or_init(|| assistant);
    }

    /// Keeps the next [`Command::Assist`] in force.
    pub fn hold_assistance(&self) -> Hold {
        self.hold.clone()
    }

    pub fn address(&self) -> Address {
        self.routes().address()
    }

    fn routes(&self) -> RwLockReadGuard<'_, Routes> {
        self.routes.read()
    }

    /// The rail that a peer is on, unless a notice says otherwise.
    pub fn first_rail(&self, address: &Address) -> usize {
        self.routes().first_rail(address)
    }

    pub fn is_on_host(&self, address: &Address) -> bool {
        self.routes().on_host(address).is_some()
    }

    /// Fails, with the reason, if no adapter here can reach one of the peer's.
    pub fn check_adapters(&self, address: &Address) -> Result<()> {
        self.routes().check(address)
    }

    /// The way to the peer's windows, if there is nothing to choose.
    pub fn sole_way(&self, address: &Address) -> Option<WindowWay> {
        let route = self.routes().sole(address)?;
        Some(WindowWay { rail: route.rail, adapter: 0, has_atomics: true })
    }

    pub fn directory(&self) -> MutexGuard<'_, Directory> {
        self.directory.lock()
    }

    /// What the endpoint's owner sleeps on.
    pub fn owner(&self) -> &Arc<dyn Waiter> {
        &self.owner
    }

    pub fn command(&self, peer: PeerId, address: &Address, command: Command) {
        if let Command::Leave(_) = command {
            self.leaving.fetch_add(1, Ordering::AcqRel);
        }
        self.commands.push((peer, *address, command));
        self.task.wake();
    }

    /// Has newcomers told goodbye from now on. The worker knows of all others once nothing
    /// [is leaving](Control::is_leaving).
    pub fn refuse_newcomers(&self) {
        self.leaving.fetch_add(1, Ordering::AcqRel);
        if self.is_closing.swap(true, Ordering::AcqRel) {
            self.left();
        }
        self.task.wake();
    }

    #[inline(always)]
    pub fn has_notices(&self) -> bool {
        self.has_notices.load(Ordering::Relaxed)
    }

    pub fn next_notice(&self) -> Option<Notice> {
        // Cleared before the queue is seen empty, so a notice that comes later sets it again.
        self.notices.pop().or_else(|| {
            self.has_notices.swap(false, Ordering::SeqCst);
            self.notices.pop()
        })
    }

    pub fn is_leaving(&self) -> bool {
        self.leaving.load(Ordering::Acquire) != 0
    }

    /// Whether this queue pair is the last to have let go of its rail's shared receive queue.
    pub fn has_flushed(&self, rail: usize, qpn: u32) -> bool {
        self.last_flushed[rail].load(Ordering::Acquire) == qpn
    }

    pub fn rejected_packets(&self) -> u64 {
        self.rejected_packets.load(Ordering::Relaxed)
    }

    pub fn count_rejected(&self) {
        self.rejected_packets.fetch_add(1, Ordering::Relaxed);
    }

    fn tell(&self, peer: PeerId, news: News) {
        self.notify(Notice::Peer(peer, news));
    }

    fn notify(&self, notice: Notice) {
        self.notices.push(notice);
        self.has_notices.store(true, Ordering::SeqCst);
        self.owner.wake();
    }

    fn note_flushed(&self, rail: usize, qpn: u32) {
        self.last_flushed[rail].store(qpn, Ordering::Release);
        self.owner.wake();
    }

    fn left(&self) {
        self.leaving.fetch_sub(1, Ordering::AcqRel);
        self.owner.wake();
    }
}

impl Task for Mutex<Sessions> {
    fn run(&self, now: Time) -> Time {
        self.lock().run(now)
    }
}
