//! Choosing a queue pair's sizes and options.

use std::{fmt, marker::PhantomData, sync::Arc};

use super::{
    Connected, Init, Kind, QueuePair, Rc, SharedReceiveQueue, SharesReceives, Ud,
    address::{DEFAULT_QKEY, MASK_24},
    kind::raw_kind,
    options::{Options, check_size},
    queues::{Queues, Shape},
    shared::SharedQueue,
};
use crate::{
    Error, ErrorKind, Result,
    units::{Mtu, Retry},
    verbs::{CompletionQueue, Device, RemoteAccess, partition::Partition, probe, raw::QpCapacity},
};

const DEFAULT_DEPTH: u32 = 64;
const MAX_SERVICE_LEVEL: u8 = 15;

impl Device {
    /// Starts on a queue pair of kind `K`: [`Rc`], [`Uc`](super::Uc) or [`Ud`].
    #[doc(alias = "ibv_create_qp")]
    pub fn queue_pair<K: Kind>(&self) -> QueuePairBuilder<'_, K> {
        QueuePairBuilder {
            device: self,
            capacity: QpCapacity {
                send_depth: DEFAULT_DEPTH,
                recv_depth: DEFAULT_DEPTH,
                send_sge: 1,
                recv_sge: 1,
                inline: 0,
            },
            inline: None,
            pkey: None,
            psn: None,
            shared: None,
            options: Options {
                retry: self.retry(),
                mtu: self.mtu(),
                qkey: DEFAULT_QKEY,
                pkey_index: self.partition().index,
                service_level: Some(self.settings().service_level()).filter(|&it| it != 0),
                traffic_class: Some(self.settings().traffic_class()).filter(|&it| it != 0),
                hop_limit: Some(self.settings().hop_limit()).filter(|&it| it != u8::MAX),
                max_reads: self.max_reads(),
                remote_access: RemoteAccess::READ | RemoteAccess::WRITE | RemoteAccess::ATOMIC,
            },
            kind: PhantomData,
        }
    }
}

/// The sizes and options of a [`QueuePair`], from [`Device::queue_pair`].
///
/// ```
/// use eagerlink::{units::RnrRetry, verbs::{Device, Rc}};
///
/// let device = Device::open("shm")?;
/// let cq = device.completion_queue(16 + 128)?;
/// let qp = device
///     .queue_pair::<Rc>()
///     .send_depth(16)
///     .receive_depth(128)
///     .retry(device.retry().with_rnr_retry(RnrRetry::new(0)?))
///     .build(&cq)?;
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[must_use]
pub struct QueuePairBuilder<'a, K> {
    device: &'a Device,
    capacity: QpCapacity,
    inline: Option<u32>,
    pkey: Option<u16>,
    psn: Option<u32>,
    shared: Option<Arc<SharedQueue>>,
    options: Options,
    kind: PhantomData<K>,
}

impl<K: Kind> QueuePairBuilder<'_, K> {
    /// Requests in flight in the send queue; 64 by default.
    pub fn send_depth(mut self, depth: u32) -> Self {
        self.capacity.send_depth = depth;
        self
    }

    /// Receives posted at once; 64 by default.
    pub fn receive_depth(mut self, depth: u32) -> Self {
        self.capacity.recv_depth = depth;
        self
    }

    /// Buffers in one request of the send queue; 1 by default.
    pub fn send_segments(mut self, segments: u32) -> Self {
        self.capacity.send_sge = segments;
        self
    }

    /// Buffers in one receive; 1 by default.
    pub fn receive_segments(mut self, segments: u32) -> Self {
        self.capacity.recv_sge = segments;
        self
    }

    /// The inline bytes that the queue pair must take. By default it takes what the device grants
    /// to this kind, up to the `max_inline_data` parameter.
    pub fn max_inline_data(mut self, bytes: usize) -> Self {
        self.inline = Some(bytes.try_into().unwrap_or(u32::MAX));
        self
    }

    /// An MTU below the device's.
    pub fn mtu(mut self, mtu: Mtu) -> Self {
        self.options.mtu = mtu.min(self.device.mtu());
        self
    }

    /// The partition, which must be in the port's P_Key table. Full membership is used if the port
    /// has it. By default it is the `pkey` parameter, or else the first in which the port is a full
    /// member, or else the first.
    pub fn pkey(mut self, pkey: u16) -> Self {
        self.pkey = Some(pkey);
        self
    }

    /// The service level of outgoing packets, 0 to 15; by default the parameter, which is 0.
    pub fn service_level(mut self, level: u8) -> Self {
        self.options.service_level = Some(level);
        self
    }

    /// The traffic class of outgoing packets, which on RoCE v2 is the DSCP and ECN byte; by default
    /// the parameter, which is 0. On InfiniBand it adds a global route header.
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.options.traffic_class = Some(class);
        self
    }

    /// The routers that outgoing packets may cross; by default the parameter, which is 255. On
    /// InfiniBand it adds a global route header. On RoCE, Linux puts the IP route's limit in its place
    /// for all but multicast.
    pub fn hop_limit(mut self, hops: u8) -> Self {
        self.options.hop_limit = Some(hops);
        self
    }

    /// The sequence number of the first packet, for a peer that expects a certain one. By default
    /// it differs from one queue pair to the next, and a reset always changes it.
    pub fn psn(mut self, psn: u32) -> Self {
        self.psn = Some(psn);
        self
    }

    /// Creates the queue pair, with all its completions going to `cq`.
    ///
    /// # Errors
    /// If a size is past the device's limit, or `cq` has too few entries left for both depths.
    pub fn build(self, cq: &CompletionQueue) -> Result<QueuePair<K, Init>> {
        self.build_split(cq, cq)
    }

    /// As [`build`](Self::build), with a completion queue for each direction.
    pub fn build_split(
        mut self,
        send_cq: &CompletionQueue,
        receive_cq: &CompletionQueue,
    ) -> Result<QueuePair<K, Init>> {
        self.check_limits()?;
        if let Some(pkey) = self.pkey {
            let (context, port) = (self.device.context(), self.device.port_number());
            self.options.pkey_index = Partition::find(&**context, port, Some(pkey))?.index;
        }
        let kind = raw_kind::<K>();
        let inline = self.inline.unwrap_or_else(|| self.device.max_inline(kind));
        let shape = Shape {
            kind,
            capacity: QpCapacity { inline, ..self.capacity },
            max_message: match K::DATAGRAMS {
                true => self.options.mtu.bytes(),
                false => self.device.port_attributes().max_message,
            },
        };
        let queues = Queues::new(self.device, shape, send_cq, receive_cq, self.shared);
        let granted = match &queues {
            Ok(queues) => queues.send.limits.inline,
            // A driver that refuses the size does not say what it would take.
            Err(_) if self.inline.is_some() => {
                probe::max_inline(self.device, kind, inline).unwrap_or(inline)
            }
            Err(_) => inline,
        };
        if self.inline.is_some_and(|asked| granted < asked) {
            let message = format!(
                "{} grants {granted} inline bytes, not {inline}; set `max_inline_data` to {granted}",
                self.device.name()
            );
            let kind = queues.err().map_or(ErrorKind::Unsupported, |error| error.kind());
            return Err(Error::new(kind, message));
        }
        let mut queue_pair = QueuePair::new(queues?, self.options);
        queue_pair.psn = self.psn.unwrap_or(queue_pair.psn);
        queue_pair.initialise()?;
        Ok(queue_pair)
    }

    fn check_limits(&self) -> Result<()> {
        let (device, capacity) = (self.device, &self.capacity);
        let (depth, segments) = (device.attributes().max_qp_wr, device.attributes().max_sge);
        check_size(device, ("send depth", "send_depth"), capacity.send_depth, depth)?;
        check_size(device, ("receive depth", "receive_depth"), capacity.recv_depth, depth)?;
        check_size(
            device,
            ("number of send segments", "send_segments"),
            capacity.send_sge,
            segments,
        )?;
        let segments = segments.saturating_sub(K::DATAGRAMS.into());
        check_size(
            device,
            ("number of receive segments", "receive_segments"),
            capacity.recv_sge,
            segments,
        )?;
        let (reads, most) = (self.options.max_reads, device.attributes().max_rd_atomic);
        if reads != 0 {
            let what = ("number of outstanding reads", "max_outstanding_reads");
            check_size(device, what, reads.into(), most.into())?;
        }
        if let Some(psn) = self.psn.filter(|&psn| psn > MASK_24) {
            return Err(Error::invalid(format!("a `psn` is at most {MASK_24:#x}, not {psn:#x}")));
        }
        match self.options.service_level.unwrap_or(0) {
            0..=MAX_SERVICE_LEVEL => Ok(()),
            level => Err(Error::invalid(format!("{level} is no service level: they are 0 to 15"))),
        }
    }
}

impl<K: SharesReceives> QueuePairBuilder<'_, K> {
    /// Takes receives from `queue`, and has none of its own. The queue's depth is reserved once in
    /// each completion queue that its queue pairs use.
    pub fn shared_receives(mut self, queue: &SharedReceiveQueue<K>) -> Self {
        self.shared = Some(queue.shared().clone());
        self
    }
}

impl<K: Connected> QueuePairBuilder<'_, K> {
    /// What the peer may do through this queue pair, whatever keys it has. By default it is all
    /// that the kind allows.
    pub fn remote_access(mut self, access: RemoteAccess) -> Self {
        self.options.remote_access = access;
        self
    }
}

impl QueuePairBuilder<'_, Rc> {
    /// The reads and atomics under way in each direction; by default the device's limit, up to 16.
    /// A connection uses the lower of its two ends' values.
    pub fn max_outstanding_reads(mut self, reads: u8) -> Self {
        self.options.max_reads = reads;
        self
    }

    /// The retry settings of this connection; by default [`Device::retry`].
    pub fn retry(mut self, retry: Retry) -> Self {
        self.options.retry = retry;
        self
    }
}

impl QueuePairBuilder<'_, Ud> {
    /// The key that datagrams to this queue pair must carry; by default `0x11111111`.
    pub fn qkey(mut self, qkey: u32) -> Self {
        self.options.qkey = qkey;
        self
    }
}

impl<K> fmt::Debug for QueuePairBuilder<'_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePairBuilder")
            .field("capacity", &self.capacity)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
