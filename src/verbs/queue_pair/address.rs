//! Where a queue pair is.

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
};

use crate::verbs::Device;

use crate::{Error, Result, units::Mtu, verbs::PortAddress};

/// Queue-pair numbers and packet sequence numbers have 24 bits.
pub(super) const MASK_24: u32 = 0xff_ffff;

/// The Q_Key of a UD queue pair that is not given one. rdma-core's examples use it too.
pub(super) const DEFAULT_QKEY: u32 = 0x1111_1111;

const VERSION: u8 = 1;

/// What a peer needs in order to connect to a queue pair, or to send it datagrams. Exchange it in
/// any way you like.
///
/// ```
/// use eagerlink::verbs::{Device, QpAddress, Rc};
///
/// let device = Device::open("shm")?;
/// let cq = device.completion_queue(256)?;
/// let address = device.queue_pair::<Rc>().build(&cq)?.address();
/// assert_eq!(QpAddress::from_bytes(&address.to_bytes())?, address);
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QpAddress {
    pub(super) port: PortAddress,
    pub(super) number: u32,
    pub(super) psn: u32,
    pub(super) mtu: Mtu,
    pub(super) qkey: u32,
    /// The reads and atomics that it serves at once.
    pub(super) max_reads: u8,
}

impl QpAddress {
    /// The length of [`QpAddress::to_bytes`].
    pub const ENCODED_LEN: usize = 15 + PortAddress::ENCODED_LEN;

    /// The address that another verbs program gave, with the sequence number of its first packet.
    /// It is taken to have an MTU of 1024 and the Q_Key `0x11111111`, and to serve one read at a
    /// time, as in rdma-core's examples.
    ///
    /// # Errors
    /// If `number` or `psn` has more than 24 bits.
    pub fn new(port: PortAddress, number: u32, psn: u32) -> Result<Self> {
        if number > MASK_24 || psn > MASK_24 {
            return Err(Error::invalid(format!(
                "queue pair {number:#x} with PSN {psn:#x} is no address: each has at most 24 bits"
            )));
        }
        Ok(Self { port, number, psn, mtu: Mtu::new(1024)?, qkey: DEFAULT_QKEY, max_reads: 1 })
    }

    /// With another MTU. A connection uses the lower of its two ends'.
    #[must_use]
    pub const fn with_mtu(self, mtu: Mtu) -> Self {
        Self { mtu, ..self }
    }

    /// With another Q_Key.
    #[must_use]
    pub const fn with_qkey(self, qkey: u32) -> Self {
        Self { qkey, ..self }
    }

    /// With another number of reads and atomics that it serves at once.
    #[must_use]
    pub const fn with_max_outstanding_reads(self, reads: u8) -> Self {
        Self { max_reads: reads, ..self }
    }

    /// The queue pair's port.
    pub const fn port(&self) -> PortAddress {
        self.port
    }

    /// The queue pair's number.
    pub const fn number(&self) -> u32 {
        self.number
    }

    /// The sequence number of the first packet that it sends.
    pub const fn psn(&self) -> u32 {
        self.psn
    }

    /// The largest packet payload that it takes.
    pub const fn mtu(&self) -> Mtu {
        self.mtu
    }

    /// The reads and atomics that it serves at once.
    pub const fn max_outstanding_reads(&self) -> u8 {
        self.max_reads
    }

    /// The address in a form that starts with a version, and is the same on every host.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[..3].copy_from_slice(&[VERSION, self.mtu.code() as u8, self.max_reads]);
        let words = [self.number, self.psn, self.qkey].map(u32::to_be_bytes);
        bytes[3..15].copy_from_slice(words.as_flattened());
        bytes[15..].copy_from_slice(&self.port.to_bytes());
        bytes
    }

    /// The reverse of [`QpAddress::to_bytes`].
    ///
    /// # Errors
    /// If `bytes` are not an address of this version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let refuse = |why: &str| Error::invalid(format!("not a queue pair's address: {why}"));
        let wrong_length = || refuse(&format!("{} bytes, not {}", bytes.len(), Self::ENCODED_LEN));
        let (head, port) = bytes.split_first_chunk::<15>().ok_or_else(wrong_length)?;
        let port = PortAddress::from_bytes(port.try_into().map_err(|_| wrong_length())?);
        let [version, mtu, max_reads, words @ ..] = *head;
        if version != VERSION {
            return Err(refuse(&format!("version {version}, not {VERSION}")));
        }
        let mtu = Mtu::from_code(mtu.into()).ok_or_else(|| refuse("no such MTU"))?;
        let [number, psn, qkey] = [0, 1, 2].map(|at| u32::from_be_bytes(words.as_chunks().0[at]));
        Ok(Self { mtu, qkey, max_reads, ..Self::new(port, number, psn)? })
    }
}

impl fmt::Display for QpAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "queue pair {:#x} at {}", self.number, self.port)
    }
}

/// A first sequence number that differs between incarnations of one queue-pair number, yet repeats
/// on a simulated clock.
pub(super) fn first_psn(device: &Device, number: u32) -> u32 {
    let mut hasher = DefaultHasher::new();
    (device.now(), number).hash(&mut hasher);
    hasher.finish() as u32 & MASK_24
}
