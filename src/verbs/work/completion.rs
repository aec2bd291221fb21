//! The end of a request.

use std::{
    fmt,
    mem::{self, ManuallyDrop},
};

use super::Header;
use crate::{
    Error, ErrorKind, Result,
    units::{Gid, Lid},
    verbs::{
        Buffer, Buffers, PortAddress,
        raw::{Wc, status, wc_flag, wc_opcode},
    },
};

/// What a completed request was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A send.
    Send,
    /// An RDMA write.
    Write,
    /// An RDMA read.
    Read,
    /// A compare-and-swap.
    CompareSwap,
    /// A fetch-and-add.
    FetchAdd,
    /// A receive.
    Receive,
    /// A receive that a peer's RDMA write with immediate data used up. Its buffers are empty.
    WriteReceived,
    /// The binding of a memory window.
    Bind,
    /// The invalidation of a memory window.
    Invalidate,
}

/// How a request ended. On RC, any failure also fails the queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// It was carried out. On UC and UD that does not mean that it arrived.
    Success,
    /// The queue pair failed, was reset or was dropped first. It may or may not have taken effect.
    Flushed,
    /// The message was longer than the receive.
    LocalLength,
    /// The queue pair could not carry the request out.
    LocalOperation,
    /// A local key did not cover its segment.
    LocalProtection,
    /// The peer's answer did not fit the request.
    BadResponse,
    /// A peer's write with immediate data broke the access rights, and used up this receive.
    LocalAccess,
    /// The remote key did not allow the access.
    RemoteAccess,
    /// The peer found the request invalid, as when its receive was too short.
    RemoteInvalidRequest,
    /// The peer could not carry the request out.
    RemoteOperation,
    /// No acknowledgement came within `retry_cnt` tries.
    RetryExceeded,
    /// The peer posted no receive within `rnr_retry` tries.
    RnrRetryExceeded,
    /// A memory window could not be bound or invalidated.
    WindowBind,
    /// An `ibv_wc_status` that has no variant. A later release may give it one, so report it and
    /// do not match on the number.
    Other(u32),
}

macro_rules! status_codes {
    ($($variant:ident = $code:ident,)*) => {
        impl Status {
            #[inline]
            fn from_code(code: u32) -> Self {
                match code {
                    $(status::$code => Self::$variant,)*
                    other => Self::Other(other),
                }
            }

            fn code(self) -> u32 {
                match self {
                    $(Self::$variant => status::$code,)*
                    Self::Other(code) => code,
                }
            }
        }
    };
}

status_codes! {
    Success = SUCCESS,
    Flushed = FLUSHED,
    LocalLength = LOCAL_LENGTH,
    LocalOperation = LOCAL_OPERATION,
    LocalProtection = LOCAL_PROTECTION,
    BadResponse = BAD_RESPONSE,
    LocalAccess = LOCAL_ACCESS,
    RemoteAccess = REMOTE_ACCESS,
    RemoteInvalidRequest = REMOTE_INVALID_REQUEST,
    RemoteOperation = REMOTE_OPERATION,
    RetryExceeded = RETRY_EXCEEDED,
    RnrRetryExceeded = RNR_RETRY_EXCEEDED,
    WindowBind = WINDOW_BIND,
}

/// libibverbs' name without its `IBV_WC_`, such as `RETRY_EXC_ERR`.
impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match status::NAMES.get(self.code() as usize) {
            Some(name) => f.pad(name),
            None => write!(f, "status {}", self.code()),
        }
    }
}

/// A request that is over, with its buffers. Dropping it drops them.
#[must_use = "a completion may report a failure"]
#[doc(alias = "ibv_wc")]
pub struct Completion {
    pub(super) id: u64,
    pub(super) operation: Operation,
    pub(super) buffers: ManuallyDrop<Buffers>,
    pub(super) error: ManuallyDrop<Option<Error>>,
    /// It is known to have no error and at most one buffer.
    pub(super) plain: bool,
    /// With `byte_len` as [`Completion::byte_len`] gives it, and what a failure leaves undefined
    /// zeroed.
    pub(in crate::verbs) wc: Wc,
    /// The header of a datagram that was received.
    pub(in crate::verbs) header: Option<Header>,
}

impl Completion {
    /// The id that the request was given.
    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// What the request was. Unlike the opcode in `ibv_wc`, it is right after a failure too.
    #[inline(always)]
    pub fn operation(&self) -> Operation {
        match self.operation {
            Operation::Receive if self.wc.opcode == wc_opcode::RECV_WRITE_WITH_IMM => {
                Operation::WriteReceived
            }
            other => other,
        }
    }

    /// How the request ended.
    #[inline(always)]
    pub fn status(&self) -> Status {
        Status::from_code(self.wc.status)
    }

    /// The failure, if any, with both ends, the retry settings and what to try.
    #[inline(always)]
    pub fn result(&self) -> Result<()> {
        self.error.as_ref().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// The number of the local queue pair.
    #[inline(always)]
    pub fn qp_number(&self) -> u32 {
        self.wc.qp_num
    }

    /// The bytes that arrived here, without any datagram header. It is 0 for a send, a write and a
    /// failure.
    #[inline(always)]
    pub fn byte_len(&self) -> usize {
        self.wc.byte_len as usize
    }

    /// The immediate data that came with a received message.
    #[inline(always)]
    pub fn immediate(&self) -> Option<u32> {
        let present =
            self.operation == Operation::Receive && self.wc.wc_flags & wc_flag::WITH_IMM != 0;
        present.then(|| u32::from_be(self.wc.imm_data))
    }

    /// The number of the queue pair that sent a received datagram.
    /// [`QueuePair::reply_to`](crate::verbs::QueuePair::reply_to) gives the rest of its address.
    #[inline(always)]
    pub fn source_qp_number(&self) -> Option<u32> {
        self.header.map(|_| self.wc.src_qp)
    }

    /// The port that sent a received datagram. Its GID is zero if the datagram came by LID alone.
    /// With [`source_qp_number`](Self::source_qp_number) it tells senders apart, and costs no
    /// system call.
    pub fn source_port(&self) -> Option<PortAddress> {
        let gid = self.route().map_or_else(Gid::default, |header| header.ends().0);
        self.header.map(|_| PortAddress::new(Lid::new(self.wc.slid), gid))
    }

    /// The multicast group that a received datagram was sent to, as its packets name it.
    pub fn multicast_group(&self) -> Option<Gid> {
        self.route().filter(|header| header.is_multicast()).map(|header| header.ends().1)
    }

    /// The service level of a received datagram.
    pub fn service_level(&self) -> Option<u8> {
        self.header.map(|_| self.wc.sl)
    }

    /// The adapter's own code for a failure; 0 after a success.
    pub fn vendor_error(&self) -> u32 {
        if self.error.is_some() { self.wc.vendor_err } else { 0 }
    }

    /// The header of a received datagram, if it had one on the wire.
    fn route(&self) -> Option<&Header> {
        self.header.as_ref().filter(|_| self.wc.wc_flags & wc_flag::GRH != 0)
    }

    /// What the remote word held before a successful atomic into a buffer.
    pub fn previous(&self) -> Option<u64> {
        let atomic = matches!(self.operation, Operation::CompareSwap | Operation::FetchAdd);
        let word = self.buffer().filter(|_| atomic && self.error.is_none())?.last_chunk()?;
        Some(u64::from_ne_bytes(*word))
    }

    /// The request's first buffer, if it had any.
    #[inline(always)]
    pub fn buffer(&self) -> Option<&Buffer> {
        self.buffers.first()
    }

    /// The request's first buffer, if it had any. Others are dropped.
    #[inline(always)]
    pub fn into_buffer(mut self) -> Option<Buffer> {
        #[inline(never)]
        fn first_of(mut buffers: Buffers, _: Option<Error>) -> Option<Buffer> {
            buffers.next()
        }

        let (buffers, error) = (mem::take(&mut *self.buffers), self.error.take());
        if self.plain {
            mem::forget(error);
            return buffers.into_only();
        }
        first_of(buffers, error)
    }

    /// All the request's buffers.
    #[inline(always)]
    pub fn into_buffers(mut self) -> Buffers {
        mem::take(&mut *self.buffers)
    }

    #[inline(always)]
    pub(super) fn rebuilt(mut self) -> Self {
        Self {
            buffers: mem::take(&mut self.buffers),
            error: mem::take(&mut self.error),
            plain: false,
            ..self
        }
    }
}

/// Passes what it owns by value. The compiler's own drop takes the address of the whole, which
/// would make every poll write out all the fields, used or not.
impl Drop for Completion {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn discard(_: Buffers, _: Option<Error>) {}

        if !self.buffers.is_empty() || self.error.is_some() {
            discard(mem::take(&mut *self.buffers), self.error.take());
        }
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("id", &self.id)
            .field("operation", &self.operation())
            .field("status", &self.status())
            .field("byte_len", &self.byte_len())
            .field("buffers", &*self.buffers)
            .finish_non_exhaustive()
    }
}

/// Words for the failure in `wc`, on the queue called `label`. `first` says that the request was
/// the first on its connection, and a receive had `room` bytes.
pub(super) fn explain(wc: &Wc, operation: Operation, label: &str, first: bool, room: u64) -> Error {
    let larger = format!(
        "; it had room for {room} bytes, so post larger receives, with the `capacity` of the \
         peer's longest message"
    );
    let (kind, advice) = match Status::from_code(wc.status) {
        Status::Flushed => (ErrorKind::Cancelled, ""),
        Status::LocalLength if operation == Operation::Receive => (ErrorKind::Truncated, &*larger),
        Status::LocalLength => (ErrorKind::Truncated, ""),
        Status::RetryExceeded if first => (
            ErrorKind::PeerFailed,
            "; no request on this connection was ever acknowledged, so check that the peer has \
             connected and that the two addresses reach each other",
        ),
        Status::RetryExceeded => (
            ErrorKind::PeerFailed,
            "; check the peer and the fabric, or raise retry_cnt or ack_timeout",
        ),
        Status::RnrRetryExceeded => (
            ErrorKind::PeerFailed,
            "; have the peer post receives sooner, or raise rnr_retry or its min_rnr_timer",
        ),
        Status::RemoteAccess => {
            (ErrorKind::InvalidInput, "; check the key, the range and the rights that it gives")
        }
        Status::RemoteInvalidRequest if operation == Operation::Send => {
            (ErrorKind::InvalidInput, "; check the `capacity` of the peer's receives")
        }
        Status::LocalProtection | Status::RemoteInvalidRequest => (ErrorKind::InvalidInput, ""),
        _ => (ErrorKind::Io, ""),
    };
    let request = match operation {
        Operation::Send => "a send",
        Operation::Write => "an RDMA write",
        Operation::Read => "an RDMA read",
        Operation::CompareSwap => "a compare-and-swap",
        Operation::FetchAdd => "a fetch-and-add",
        Operation::Receive | Operation::WriteReceived => "a receive",
        Operation::Bind => "the bind of a window",
        Operation::Invalidate => "the invalidation of a window",
    };
    let cause = status::describe(wc.status);
    let mut codes = String::new();
    if let other @ Status::Other(_) = Status::from_code(wc.status) {
        codes += &format!(" ({other})");
    }
    if wc.vendor_err != 0 {
        codes += &format!(", vendor error {:#x}", wc.vendor_err);
    }
    Error::new(kind, format!("{request} on {label} failed: {cause}{codes}{advice}"))
}
