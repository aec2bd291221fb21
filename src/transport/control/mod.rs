//! The control task: handshakes, liveness probes and goodbyes, off the data path.
//!
//! It runs on a sleeping thread, or on the virtual clock, so an endpoint whose owner is computing
//! still answers. The owner and the task share only two queues and the directory.

#[cfg(any(fuzzing, test))]
pub(super) mod fuzz;
mod handshake;
mod liveness;
mod packet;
mod sessions;
mod socket;

use std::{
    any::Any,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering},
    },
};

use crossbeam_queue::SegQueue;
pub(super) use packet::Purpose;
use parking_lot::Mutex;

use self::{sessions::Sessions, socket::Socket};
use super::{
    address::Address,
    directory::Directory,
    fault::Fault,
    message::PeerId,
    peer::Link,
    rail::{MAX_RAILS, Rail},
    send_queue::SendQueue,
};
use crate::{
    Result,
    params::GateDecision,
    verbs::raw::{Scheduler, Task, Time, Waiter},
};

/// From the owner to the task.
pub(super) enum Command {
    Connect {
        rail: usize,
        purpose: Purpose,
    },
    /// Says goodbye, with the count of messages received if the parting is in good order.
    Leave {
        received: Option<u64>,
    },
}

/// From the task to the owner.
pub(super) enum Notice {
    /// Packets may arrive from now on.
    Linked {
        link: Link,
        gate: Option<GateDecision>,
    },
    /// Packets may be sent from now on.
    Ready,
    Lane {
        rail: usize,
        queue: Box<SendQueue>,
    },
    /// Why a lane is not there yet. The task keeps trying.
    LaneDelayed(crate::Error),
    Lost(Fault),
}

pub(super) struct Shared {
    pub directory: Mutex<Directory>,
    commands: SegQueue<(PeerId, Address, Command)>,
    pub notices: SegQueue<(PeerId, Notice)>,
    /// Goodbyes that are still under way.
    leaving: AtomicUsize,
    pub rejected_packets: AtomicU64,
    /// On each rail, the last failed queue pair to have let go of the shared receive queue.
    pub last_flushed: [AtomicU32; MAX_RAILS],
    pub owner: Arc<dyn Waiter>,
}

/// The owner's handle. Dropping it stops the task.
pub(super) struct Control {
    _running: Box<dyn Any + Send + Sync>,
    pub shared: Arc<Shared>,
    pub address: Address,
    task: Arc<dyn Waiter>,
}

impl Control {
    pub fn start(rails: &[Rail], scheduler: &dyn Scheduler, key: u64, salt: u32) -> Result<Self> {
        let sockets: Vec<_> =
            rails.iter().map(|rail| Socket::open(rail.port.clone())).collect::<Result<_>>()?;
        let mut address = Address { key, host_id: 0, local: None, network: None };
        for socket in &sockets {
            match socket.port.device.attributes().host_id {
                Some(id) => (address.host_id, address.local) = (id, Some(socket.door())),
                None => address.network = Some(socket.door()),
            }
        }
        let channels: Vec<_> = rails.iter().map(|rail| rail.channel.clone()).collect();
        let shared = Arc::new(Shared {
            directory: Mutex::new(Directory::new(salt)),
            commands: SegQueue::new(),
            notices: SegQueue::new(),
            leaving: AtomicUsize::new(0),
            rejected_packets: AtomicU64::new(0),
            last_flushed: Default::default(),
            owner: scheduler.waiter(&channels, &[])?,
        });
        let channels: Vec<_> = sockets.iter().map(|socket| socket.channel.clone()).collect();
        let devices: Vec<_> = rails.iter().map(|rail| rail.device().context().clone()).collect();
        let task = scheduler.waiter(&channels, &devices)?;
        let sessions = Mutex::new(Sessions::new(address, sockets, shared.clone()));
        Ok(Self {
            _running: scheduler.spawn(task.clone(), Arc::new(sessions))?,
            shared,
            address,
            task,
        })
    }

    pub fn command(&self, peer: PeerId, address: Address, command: Command) {
        if let Command::Leave { .. } = command {
            self.shared.leaving.fetch_add(1, Ordering::AcqRel);
        }
        self.shared.commands.push((peer, address, command));
        self.task.wake();
    }

    pub fn is_leaving(&self) -> bool {
        self.shared.leaving.load(Ordering::Acquire) != 0
    }
}

impl Shared {
    fn tell(&self, peer: PeerId, notice: Notice) {
        self.notices.push((peer, notice));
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
