//! One receive queue for many queue pairs.
#![allow(unsafe_code)]

use std::{fmt, marker::PhantomData, sync::Arc};

use parking_lot::Mutex;

use super::{SharesReceives, options::check_size};
use crate::{
    Error, ErrorKind, Result,
    verbs::{
        Device, PostError, Sink, raw,
        work::{Limits, Position, ReceiveQueue, Ring},
    },
};

impl Device {
    /// A shared queue of `depth` receives, each of up to `segments` buffers, for queue pairs of
    /// kind `K`.
    #[doc(alias = "ibv_create_srq")]
    pub fn shared_receive_queue<K: SharesReceives>(
        &self,
        depth: u32,
        segments: u32,
    ) -> Result<SharedReceiveQueue<K>> {
        let (attributes, header) = (self.attributes(), u32::from(K::DATAGRAMS));
        if attributes.max_srq_wr == 0 {
            let message = format!("{} has no shared receive queues", self.name());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        check_size(
            self,
            ("depth of a shared receive queue", "depth"),
            depth,
            attributes.max_srq_wr,
        )?;
        let most = attributes.max_sge.saturating_sub(header);
        check_size(self, ("number of receive segments", "segments"), segments, most)?;
        let queue = self.domain().clone().create_srq(depth, segments + header)?;
        let ring = ReceiveQueue::ring(self, 0, depth, segments, K::DATAGRAMS)?;
        ring.set_label(format!("a shared receive queue on {}", self.name()));
        let limits = Limits::of(self, segments, "segments");
        let start = Position::start_of(ring.clone());
        // SAFETY: `shared` keeps the device's queue alive. Only a queue pair makes the device use
        // a receive, and each has the ring admitted to its completion queue's ledger.
        let receives = unsafe { ReceiveQueue::new(start, queue.poster(), limits) };
        let receives = Arc::new(Mutex::new(receives));
        let shared = Arc::new(SharedQueue { queue, ring, device: self.clone() });
        Ok(SharedReceiveQueue { receives, shared, kind: PhantomData })
    }
}

/// What a shared receive queue's queue pairs keep alive.
pub(in crate::verbs) struct SharedQueue {
    pub queue: Arc<dyn raw::SharedRecvQueue>,
    pub ring: Arc<Ring>,
    pub device: Device,
}

/// Receives that any of several queue pairs of kind `K` may use.
///
/// Any number of threads may post to it, through a reference or a clone. They take turns under a
/// lock, as they would in the driver.
///
/// A receive completes on the completion queue of the queue pair that took it. Those that are
/// never taken are dropped with the last of the queue and its queue pairs. So are those
/// that a queue pair takes after its completion queue has been dropped.
///
/// ```
/// use eagerlink::verbs::{Device, Rc};
///
/// let device = Device::open("shm")?;
/// let cq = device.completion_queue(256)?;
/// let shared = device.shared_receive_queue::<Rc>(32, 1)?;
/// let pool = device.buffer_pool(32, 4096)?;
/// while let Some(buffer) = pool.take() {
///     shared.receive(0, buffer)?;
/// }
/// shared.arm_limit(8)?;
/// let first = device.queue_pair().shared_receives(&shared).build(&cq)?;
/// let second = device.queue_pair().shared_receives(&shared).build(&cq)?;
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub struct SharedReceiveQueue<K> {
    receives: Arc<Mutex<ReceiveQueue>>,
    shared: Arc<SharedQueue>,
    kind: PhantomData<K>,
}

impl<K: SharesReceives> SharedReceiveQueue<K> {
    /// As [`QueuePair::receive`](super::QueuePair::receive).
    #[inline]
    pub fn receive(&self, id: u64, into: impl Sink) -> Result<(), PostError> {
        let mut receives = self.receives.lock();
        receives.seek_free_slot();
        // SAFETY: the ring was made for `K`.
        unsafe { receives.post(id, into, K::DATAGRAMS) }
    }

    /// Asks for one [`Event::SrqLimitReached`](crate::verbs::Event::SrqLimitReached) when fewer
    /// than `limit` receives are left.
    pub fn arm_limit(&self, limit: u32) -> Result<()> {
        let SharedQueue { queue, ring, device } = &*self.shared;
        check_size(device, ("limit of this shared receive queue", "limit"), limit, ring.depth())?;
        queue.arm_limit(limit)
    }

    /// The number by which [`Event`](crate::verbs::Event)s name this queue.
    pub fn id(&self) -> u64 {
        self.shared.queue.id()
    }

    pub(in crate::verbs) fn shared(&self) -> &Arc<SharedQueue> {
        &self.shared
    }
}

impl<K> Clone for SharedReceiveQueue<K> {
    fn clone(&self) -> Self {
        Self { receives: self.receives.clone(), shared: self.shared.clone(), kind: PhantomData }
    }
}

impl<K> fmt::Debug for SharedReceiveQueue<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let SharedQueue { ring, device, .. } = &*self.shared;
        write!(f, "SharedReceiveQueue({} deep on {})", ring.depth(), device.name())
    }
}
