//! The one seam to a device.
//!
//! The control path is a set of traits. The data path is libibverbs' own calling convention: a
//! function pointer, a handle and C work requests ([`work`]), so for an adapter it is the driver's
//! entry in the ops table with nothing in between. Two shorter forms stand beside it: a peer's
//! memory that is [`mapped`] here, and a ConnectX's own queues ([`mlx5`]).
//!
//! Every object keeps its parents alive, so any drop order is right. No `Drop` panics or waits
//! without a bound.

pub(crate) mod attributes;
pub(crate) mod copy;
pub(crate) mod ibverbs;
pub(crate) mod interfaces;
pub(crate) mod mapped;
pub(crate) mod mlx5;
mod names;
pub(crate) mod pages;
pub(crate) mod process;
pub(crate) mod real_time;
pub(crate) mod schedule;
pub(crate) mod shared_bytes;
pub(crate) mod shm;
pub(crate) mod sim;
pub(crate) mod work;

use std::{
    any::Any,
    ffi::c_void,
    os::fd::{BorrowedFd, OwnedFd},
    ptr,
    sync::Arc,
    time::Duration,
};

use crate::{
    Error, ErrorKind, Result,
    units::{Gid, Lid, Retry},
};
use attributes::{
    Access, DeviceAttributes, Event, GidEntry, Path, PortAttributes, QpCapacity, QpKind, QpState,
    Transition,
};
pub(crate) use names::open;
use pages::Span;
use schedule::{Task, Time};
use work::{Poller, RecvPoster, SendPoster, Wc};

/// What many systems allow an ordinary user. The built-in caps fit in it.
pub(crate) const COMMON_LOCKED_MEMORY: u64 = 8 << 20;

/// An open device. Objects passed to it must come from it; others are refused with an error.
pub(crate) trait Context: Any + Send + Sync {
    fn attributes(&self) -> &DeviceAttributes;
    /// Ports count from 1.
    fn port(&self, port: u8) -> Result<PortAttributes>;
    /// The valid entries only: tables have holes, and entries of other network namespaces.
    fn gids(&self, port: u8) -> Result<Vec<GidEntry>>;
    fn pkeys(&self, port: u8) -> Result<Vec<u16>>;
    fn create_domain(self: Arc<Self>) -> Result<Arc<dyn Domain>>;
    fn create_channel(self: Arc<Self>) -> Result<Arc<dyn Channel>>;
    /// The interrupts that completion channels can be spread over.
    fn completion_vectors(&self) -> u32 {
        1
    }
    /// A channel whose queues use this vector, which is below [`Context::completion_vectors`].
    fn create_channel_on(self: Arc<Self>, _vector: u32) -> Result<Arc<dyn Channel>> {
        self.create_channel()
    }
    /// Holds at least `entries`, or fails.
    fn create_cq(
        self: Arc<Self>,
        entries: u32,
        channel: Option<&Arc<dyn Channel>>,
    ) -> Result<Arc<dyn CompletionQueue>>;
    /// Whether `create_ah(path)`, the move to RTR towards queue pair `qpn` there, and datagrams to
    /// it can go ahead without waiting for the peer. Never waits: after `false`, ask again when
    /// [`Context::event_fd`] has been readable, which [`Context::next_event`] clears.
    ///
    /// On a device with a `host_id`, `Ok` means that the peer's process lives, even if it is
    /// stopped, and `PeerFailed` that the process or the queue pair is gone.
    fn resolve(&self, _path: &Path, _qpn: u32) -> Result<bool> {
        Ok(true)
    }
    /// The next asynchronous event, already acknowledged. Never blocks.
    fn next_event(&self) -> Option<Event>;
    /// Whether [`Context::next_event`] has given [`Event::DeviceFatal`].
    fn has_failed(&self) -> bool {
        false
    }
    /// Readable while [`Context::next_event`] has something.
    fn event_fd(&self) -> Result<BorrowedFd<'_>>;
    fn scheduler(&self) -> Arc<dyn Scheduler>;
    /// Whether [`Domain::create_window`] works, and regions take [`Access::WINDOWS`].
    fn has_windows(&self) -> bool {
        false
    }
    /// Whether a queue pair that fails gives back a shared receive that it had begun to fill.
    fn flushes_shared_receives(&self) -> bool {
        true
    }
    /// How many bytes this process may register, which default caps and pools follow.
    fn locked_memory(&self) -> u64 {
        COMMON_LOCKED_MEMORY
    }
    fn counters(&self, _port: u8) -> attributes::PortCounters {
        attributes::PortCounters::default()
    }
    /// The link's data rate in Gbit/s.
    fn rate_gbit(&self, _port: u8) -> Option<f64> {
        None
    }
    fn numa_node(&self) -> Option<u32> {
        None
    }
    /// The node's GUID; 0 on a device that has none.
    fn guid(&self) -> u64 {
        0
    }
    /// Has the fabric route a multicast group to and from a port. It attaches no queue pair.
    fn join(&self, _request: &Join) -> Result<Membership> {
        let message = format!("{} has no multicast", self.attributes().name);
        Err(Error::new(ErrorKind::Unsupported, message))
    }
    /// The `ibv_context`; null on other devices. Where it is not, the handles of the context's
    /// objects, and the queues in their posters and pollers, are libibverbs' too.
    fn handle(&self) -> *mut c_void {
        ptr::null_mut()
    }
}

/// What [`Context::join`] asks for.
pub(crate) struct Join {
    pub port: u8,
    /// The port's GID in use.
    pub source: Gid,
    /// An IP multicast address, or an InfiniBand MGID.
    pub group: Gid,
    pub send_only: bool,
    pub timeout: Duration,
}

/// A port's place in a multicast group, which it leaves when this is dropped.
pub(crate) struct Membership {
    pub gid: Gid,
    pub lid: Lid,
    /// What holds the place.
    pub _ticket: Box<dyn Send + Sync>,
}

/// A protection domain.
pub(crate) trait Domain: Any + Send + Sync {
    /// Registers `span`. A device that cannot give it another [address](Span::address) refuses.
    ///
    /// # Safety
    /// The memory stays mapped, and its file open, until the region is deregistered. No Rust
    /// reference covers bytes while `access` lets the device or a peer write them.
    #[allow(unsafe_code)]
    unsafe fn register(self: Arc<Self>, span: Span<'_>, access: Access) -> Result<Box<dyn Region>>;
    /// A local key that covers all of the process's memory, on a device that needs no pinning.
    fn universal_lkey(&self) -> Option<u32> {
        None
    }
    /// Whether all memory is registered with relaxed ordering, because the device takes no other.
    fn is_always_relaxed(&self) -> bool {
        false
    }
    /// The same protection, for queue pairs to which only one thread at a time posts. They share a
    /// doorbell register that no others have.
    fn for_one_thread(self: Arc<Self>) -> Result<Arc<dyn Domain>> {
        Err(Error::new(ErrorKind::Unsupported, "the device has no thread domains"))
    }
    fn create_qp(self: Arc<Self>, spec: &QpSpec<'_>) -> Result<Box<dyn QueuePair>>;
    fn create_srq(self: Arc<Self>, depth: u32, max_sge: u32) -> Result<Arc<dyn SharedRecvQueue>>;
    fn create_ah(self: Arc<Self>, path: &Path) -> Result<Arc<dyn AddressHandle>>;
    /// The way back to the sender of a datagram; `header` is the receive buffer's first 40 bytes.
    /// It fails for one that was sent to a group, as `ibv_init_ah_from_wc` does.
    fn reply_path(&self, port: u8, completion: &Wc, header: &[u8; 40]) -> Result<Path>;
    /// A memory window of type 2, unbound.
    fn create_window(self: Arc<Self>) -> Result<Box<dyn Window>> {
        Err(Error::new(ErrorKind::Unsupported, "the device has no memory windows"))
    }
    fn handle(&self) -> *mut c_void {
        ptr::null_mut()
    }
}

/// A memory window of type 2, which [`work::opcode::BIND`] and [`work::opcode::INVALIDATE`] open
/// and close in turn. Dropping it kills its key at once. While it may be bound, drop it before its
/// region and its queue pair.
pub(crate) trait Window: Send + Sync {
    fn handle(&self) -> *mut c_void;
    /// The key of the last bind that was posted.
    fn rkey(&self) -> u32;
    /// To be called with a bind's key once the bind is posted, and before the next is.
    fn set_rkey(&mut self, rkey: u32);
    /// The key for the next bind. Only its low byte is ours to choose, so it recurs after 256.
    fn next_rkey(&self) -> u32 {
        self.rkey() & !0xff | self.rkey().wrapping_add(1) & 0xff
    }
    /// After an error the key may still work, so the region's memory must be leaked.
    fn destroy(self: Box<Self>) -> Result<()>;
}

/// A memory registration. Dropping it deregisters too, but cannot report failure.
pub(crate) trait Region: Send + Sync {
    fn lkey(&self) -> u32;
    fn rkey(&self) -> u32;
    /// Takes over the file of the region's span, and closes it once one peer has mapped it. No
    /// other peer can after that.
    fn share_once(&self, _file: OwnedFd) {}
    /// After an error the device may still reach the memory, which must then be leaked.
    fn deregister(self: Box<Self>) -> Result<()>;
    /// What goes into [`work::Bind::region`].
    fn handle(&self) -> *mut c_void {
        ptr::null_mut()
    }
}

/// Where armed completion queues report.
pub(crate) trait Channel: Any + Send + Sync {
    /// Readable while [`Channel::next_event`] has something.
    fn fd(&self) -> Result<BorrowedFd<'_>>;
    /// The [`CompletionQueue::id`] of a queue that fired, already acknowledged. Never blocks. The
    /// queue may turn out to be empty.
    fn next_event(&self) -> Option<u64>;
    fn handle(&self) -> *mut c_void {
        ptr::null_mut()
    }
}

pub(crate) trait CompletionQueue: Any + Send + Sync {
    /// Unique among the context's live completion queues.
    fn id(&self) -> u64;
    /// Valid while `self` lives. One thread polls at a time; others may post meanwhile.
    fn poller(&self) -> Poller;
    /// Asks for one channel event at the next completion. Poll afterwards: completions that were
    /// there before raise none.
    fn arm(&self, solicited_only: bool) -> Result<()>;
}

pub(crate) trait SharedRecvQueue: Any + Send + Sync {
    /// Unique among the context's live shared receive queues.
    fn id(&self) -> u64;
    /// Valid while `self` lives. Any number of threads may post at once.
    fn poster(&self) -> RecvPoster;
    /// Asks for one [`Event::SrqLimitReached`] when fewer than `limit` receives are left.
    fn arm_limit(&self, limit: u32) -> Result<()>;
}

/// A resolved destination for datagrams. It must outlive the completions of sends that use it.
pub(crate) trait AddressHandle: Send + Sync {
    /// What goes into [`work::DatagramTarget::ah`].
    fn raw(&self) -> *mut c_void;
    /// Waits for what [`Context::resolve`] would ask for. Without either, the first datagrams to
    /// queue pair `qpn` may be dropped.
    fn prepare(&self, _qpn: u32) -> Result<()> {
        Ok(())
    }
}

/// What [`Domain::create_qp`] makes. Requests are unsignalled unless they ask.
pub(crate) struct QpSpec<'a> {
    pub kind: QpKind,
    pub send_cq: &'a Arc<dyn CompletionQueue>,
    pub recv_cq: &'a Arc<dyn CompletionQueue>,
    pub srq: Option<&'a Arc<dyn SharedRecvQueue>>,
    pub capacity: QpCapacity,
}

/// A queue pair. Dropping it destroys it too, but cannot report failure.
///
/// One thread at a time uses each of its posters and `modify`; it need not be the thread that
/// polls its completion queues.
pub(crate) trait QueuePair: Any + Send + Sync {
    fn number(&self) -> u32;
    /// What was granted, which can differ from what was asked for in both directions.
    fn capacity(&self) -> QpCapacity;
    /// Valid while `self` lives.
    fn send_poster(&self) -> SendPoster;
    /// Valid while `self` lives. Not for a queue pair on a shared receive queue.
    fn recv_poster(&self) -> RecvPoster;
    /// The peer's region at `target`, on a device that reaches it through a mapping, if that allows
    /// `access`. Loads and stores are not ordered with the requests that are posted. Never waits: the first call asks
    /// the peer for the mapping, and a later one finds it.
    fn map(&self, _target: work::RdmaTarget, _access: Access) -> Option<mapped::Mapped> {
        None
    }
    /// Copies `len` of the peer's registered bytes within the call, on a device whose reads the
    /// processor does. It never waits, fails the queue pair or makes a completion. `true` means that
    /// the key and the peer lived throughout; after `false`, `to` may hold anything.
    ///
    /// # Safety
    /// `len` bytes at `to` may be written.
    #[allow(unsafe_code)]
    unsafe fn read_now(&self, _from: work::RdmaTarget, _to: *mut u8, _len: usize) -> bool {
        false
    }
    /// Promises that one remote queue pair connects to this one, once. The device may then free
    /// what another connection would need, which on `shm` is a descriptor. Call it before either
    /// end moves to RTR.
    fn connect_once(&self) {}
    fn modify(&self, transition: &Transition) -> Result<()>;
    fn state(&self) -> Result<QpState>;
    /// The settings as the device holds them. Meaningful for RC in RTS.
    fn retry(&self) -> Result<Retry>;
    /// Whether RDMA writes arriving here are placed in order; `None` if the device cannot be asked.
    /// Ask in RTS.
    fn in_order(&self) -> Option<bool>;
    /// Whether a no from [`QueuePair::in_order`] is the kernel's, which keeps the query from the device.
    fn is_query_refused(&self) -> bool {
        false
    }
    fn attach_multicast(&self, group: Gid, lid: Lid) -> Result<()>;
    fn detach_multicast(&self, group: Gid, lid: Lid) -> Result<()>;
    /// Leaves its multicast groups and stops for good. Its unpolled completions may stay in their
    /// queues or vanish. After an error the device may still reach posted buffers, which must then
    /// be leaked.
    fn destroy(self: Box<Self>) -> Result<()>;
}

/// Real time for real devices, which all share one; virtual time for a simulated fabric.
pub(crate) trait Scheduler: Send + Sync {
    fn now(&self) -> Time;

    /// Virtual time passes only in polls and waits, so spinning before a wait gains nothing.
    fn is_virtual(&self) -> bool;

    /// A way to sleep until one of `channels`, or the asynchronous events of one of `devices`, has
    /// something to take.
    fn waiter(
        &self,
        channels: &[Arc<dyn Channel>],
        devices: &[Arc<dyn Context>],
    ) -> Result<Arc<dyn Waiter>>;

    /// Runs `task` soon, and again whenever `waiter` would wake or the time that it asked for
    /// comes, without any call on the task's owner. Dropping the result stops that, and returns
    /// once no run is under way on another thread.
    fn spawn(
        &self,
        waiter: Arc<dyn Waiter>,
        task: Arc<dyn Task>,
    ) -> Result<Box<dyn Any + Send + Sync>>;
}

pub(crate) trait Waiter: Any + Send + Sync {
    /// Returns when a source has something, after a [`Waiter::wake`] that no wait has yet seen, at
    /// `until`, or for no reason. It takes nothing from the sources, and clears the alarm.
    fn wait(&self, until: Time);

    /// Ends the current or the next wait. Any thread may call it, a task included.
    fn wake(&self);

    /// Readable when [`Waiter::wait`] would return at once, and after the alarm.
    fn fd(&self) -> Result<BorrowedFd<'_>>;

    /// Makes [`Waiter::fd`] readable at `at`.
    fn set_alarm(&self, at: Time);

    /// Stops watching the sources of a device that has failed.
    fn forget(&self, _channel: &Arc<dyn Channel>, _device: Option<&Arc<dyn Context>>) {}
}
