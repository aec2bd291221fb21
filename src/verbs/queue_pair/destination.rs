//! Where a datagram goes.

use std::{fmt, sync::Arc};

use crate::verbs::{PortAddress, device::DomainId, raw::AddressHandle};

/// An address handle, a queue-pair number and a Q_Key, for
/// [`Request::send_to`](crate::verbs::Request::send_to).
///
/// Making one can take a system call, so keep it. Any UD queue pair of the same
/// [`Device`](crate::verbs::Device) may use it, and it may be dropped while sends are in flight.
///
/// ```
/// use eagerlink::verbs::{Device, Inline, Request, Ud};
/// use std::time::Duration;
///
/// let device = Device::open("shm")?;
/// let mut cq = device.completion_queue(256)?;
/// let mut qp = device.queue_pair::<Ud>().build(&cq)?.activate()?;
/// qp.receive(0, device.buffer(5)?)?;
///
/// let itself = qp.destination(&qp.address())?;
/// qp.post(Request::send_to(Inline(b"hello"), &itself).unsignalled())?;
/// let received = cq.wait(Duration::from_secs(10))?;
/// assert_eq!(&received.buffer().unwrap()[..], b"hello");
/// assert_eq!(qp.reply_to(&received)?.qp_number(), qp.number());
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone)]
pub struct Destination {
    pub(in crate::verbs) handle: Arc<dyn AddressHandle>,
    pub(in crate::verbs) raw_handle: usize,
    pub(in crate::verbs) domain: DomainId,
    pub(in crate::verbs) queue_pair: u32,
    pub(in crate::verbs) qkey: u32,
    pub(super) port: PortAddress,
}

impl Destination {
    /// The port or group that it leads to. The GID is zero on a path that goes by LID alone.
    pub fn port(&self) -> PortAddress {
        self.port
    }

    /// The number of the queue pair that it leads to.
    pub fn qp_number(&self) -> u32 {
        self.queue_pair
    }

    /// With another Q_Key.
    #[must_use]
    pub fn with_qkey(self, qkey: u32) -> Self {
        Self { qkey, ..self }
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Destination(queue pair {:#x} at {})", self.queue_pair, self.port)
    }
}
