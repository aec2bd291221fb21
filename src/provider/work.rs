//! The data path: work requests and completions in libibverbs' layout, and the calls that take them.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    ptr,
};

/// The bytes before the payload in every UD receive buffer.
pub(crate) const GRH_BYTES: usize = 40;

/// The destination queue pair of a multicast datagram.
pub(crate) const MULTICAST_QPN: u32 = 0xff_ffff;

/// `ibv_wr_opcode`.
pub(crate) mod opcode {
    pub const WRITE: u32 = 0;
    pub const WRITE_WITH_IMM: u32 = 1;
    pub const SEND: u32 = 2;
    pub const SEND_WITH_IMM: u32 = 3;
    pub const READ: u32 = 4;
    pub const COMPARE_SWAP: u32 = 5;
    pub const FETCH_ADD: u32 = 6;
    /// Kills the window key that is in `imm_data`, in host order.
    pub const INVALIDATE: u32 = 7;
    /// As [`SendWr::bind`](super::SendWr::bind) says, with no list and an `imm_data` of 0.
    pub const BIND: u32 = 8;
}

/// `ibv_send_flags`.
pub(crate) mod send_flag {
    pub const FENCE: u32 = 1;
    pub const SIGNALED: u32 = 1 << 1;
    pub const SOLICITED: u32 = 1 << 2;
    /// The bytes are copied before the post returns, and local keys are ignored.
    pub const INLINE: u32 = 1 << 3;
}

/// `ibv_wc_opcode`.
pub(crate) mod wc_opcode {
    pub const SEND: u32 = 0;
    pub const WRITE: u32 = 1;
    pub const READ: u32 = 2;
    pub const COMPARE_SWAP: u32 = 3;
    pub const FETCH_ADD: u32 = 4;
    pub const BIND: u32 = 5;
    pub const INVALIDATE: u32 = 6;
    pub const RECV: u32 = 128;
    pub const RECV_WRITE_WITH_IMM: u32 = 129;
}

/// `ibv_wc_flags`.
pub(crate) mod wc_flag {
    pub const GRH: u32 = 1;
    pub const WITH_IMM: u32 = 1 << 1;
}

/// `ibv_wc_status`.
pub(crate) mod status {
    pub const SUCCESS: u32 = 0;
    pub const LOCAL_LENGTH: u32 = 1;
    pub const LOCAL_OPERATION: u32 = 2;
    pub const LOCAL_PROTECTION: u32 = 4;
    pub const FLUSHED: u32 = 5;
    pub const WINDOW_BIND: u32 = 6;
    pub const BAD_RESPONSE: u32 = 7;
    pub const LOCAL_ACCESS: u32 = 8;
    pub const REMOTE_INVALID_REQUEST: u32 = 9;
    pub const REMOTE_ACCESS: u32 = 10;
    pub const REMOTE_OPERATION: u32 = 11;
    pub const RETRY_EXCEEDED: u32 = 12;
    pub const RNR_RETRY_EXCEEDED: u32 = 13;
    pub const REMOTE_ABORTED: u32 = 16;
    pub const GENERAL: u32 = 21;

    /// libibverbs' names, without `IBV_WC_`, by status.
    #[rustfmt::skip]
    pub const NAMES: [&str; 24] = [
        "SUCCESS", "LOC_LEN_ERR", "LOC_QP_OP_ERR", "LOC_EEC_OP_ERR", "LOC_PROT_ERR", "WR_FLUSH_ERR",
        "MW_BIND_ERR", "BAD_RESP_ERR", "LOC_ACCESS_ERR", "REM_INV_REQ_ERR", "REM_ACCESS_ERR",
        "REM_OP_ERR", "RETRY_EXC_ERR", "RNR_RETRY_EXC_ERR", "LOC_RDD_VIOL_ERR",
        "REM_INV_RD_REQ_ERR", "REM_ABORT_ERR", "INV_EECN_ERR", "INV_EEC_STATE_ERR", "FATAL_ERR",
        "RESP_TIMEOUT_ERR", "GENERAL_ERR", "TM_ERR", "TM_RNDV_INCOMPLETE",
    ];

    /// The status in words, with its name in libibverbs.
    pub fn describe(status: u32) -> &'static str {
        match status {
            SUCCESS => "success",
            LOCAL_LENGTH => "the message does not fit the local buffer (LOC_LEN_ERR)",
            LOCAL_OPERATION => "the queue pair cannot do this request (LOC_QP_OP_ERR)",
            LOCAL_PROTECTION => "the local key does not cover the buffer (LOC_PROT_ERR)",
            FLUSHED => "flushed because the queue pair failed (WR_FLUSH_ERR)",
            WINDOW_BIND => "the memory window could not be bound or invalidated (MW_BIND_ERR)",
            BAD_RESPONSE => "the peer gave an unexpected response (BAD_RESP_ERR)",
            LOCAL_ACCESS => "an incoming write broke the access rights (LOC_ACCESS_ERR)",
            REMOTE_INVALID_REQUEST => "the peer found the request invalid (REM_INV_REQ_ERR)",
            REMOTE_ACCESS => "the remote key does not allow this access (REM_ACCESS_ERR)",
            REMOTE_OPERATION => "the peer could not complete the request (REM_OP_ERR)",
            RETRY_EXCEEDED => "no acknowledgement came within retry_cnt tries (RETRY_EXC_ERR)",
            RNR_RETRY_EXCEEDED => {
                "the peer posted no receive within rnr_retry tries (RNR_RETRY_EXC_ERR)"
            }
            _ => "the device reported a general error",
        }
    }
}

/// `ibv_sge`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

/// `ibv_send_wr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SendWr {
    pub wr_id: u64,
    pub next: *mut SendWr,
    pub sg_list: *mut Sge,
    pub num_sge: c_int,
    pub opcode: u32,
    pub send_flags: u32,
    /// Big-endian.
    pub imm_data: u32,
    pub target: Target,
    /// XRC, which nothing here uses.
    pub unused: u32,
    pub bind: Bind,
}

/// What binds a memory window of type 2 to a range of a region, for this queue pair's peer.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Bind {
    /// [`Window::handle`](super::Window::handle).
    pub window: *mut c_void,
    /// [`Window::next_rkey`](super::Window::next_rkey).
    pub rkey: u32,
    /// [`Region::handle`](super::Region::handle), of a region that allows windows.
    pub region: *mut c_void,
    pub addr: u64,
    pub length: u64,
    pub access: u32,
}

impl Bind {
    /// The most bytes that every adapter binds. mlx5 refuses more.
    pub const LONGEST: u64 = 1 << 31;
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) union Target {
    pub rdma: RdmaTarget,
    pub atomic: AtomicTarget,
    pub ud: DatagramTarget,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub(crate) struct RdmaTarget {
    pub remote_addr: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct AtomicTarget {
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct DatagramTarget {
    pub ah: *mut c_void,
    pub remote_qpn: u32,
    pub remote_qkey: u32,
}

impl SendWr {
    pub const fn new(opcode: u32) -> Self {
        let atomic = AtomicTarget { remote_addr: 0, compare_add: 0, swap: 0, rkey: 0 };
        Self {
            wr_id: 0,
            next: ptr::null_mut(),
            sg_list: ptr::null_mut(),
            num_sge: 0,
            opcode,
            send_flags: 0,
            imm_data: 0,
            target: Target { atomic },
            unused: 0,
            bind: Bind {
                window: ptr::null_mut(),
                rkey: 0,
                region: ptr::null_mut(),
                addr: 0,
                length: 0,
                access: 0,
            },
        }
    }
}

/// `ibv_recv_wr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct RecvWr {
    pub wr_id: u64,
    pub next: *mut RecvWr,
    pub sg_list: *mut Sge,
    pub num_sge: c_int,
}

/// `ibv_wc`. After an error only `wr_id`, `status`, `vendor_err` and `qp_num` are valid.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Wc {
    pub wr_id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_err: u32,
    /// On UD it includes [`GRH_BYTES`].
    pub byte_len: u32,
    /// Big-endian.
    pub imm_data: u32,
    pub qp_num: u32,
    pub src_qp: u32,
    pub wc_flags: u32,
    pub pkey_index: u16,
    pub slid: u16,
    pub sl: u8,
    pub dlid_path_bits: u8,
}

/// Posts a chain of requests. Returns 0, or an `errno` and the first request that was not taken.
pub(crate) type PostFn<Wr> = unsafe extern "C" fn(*mut c_void, *mut Wr, *mut *mut Wr) -> c_int;

/// Fills up to that many completions. Returns their number, or a negative one on failure.
pub(crate) type PollFn = unsafe extern "C" fn(*mut c_void, c_int, *mut Wc) -> c_int;

/// The way to post to one work queue.
#[derive(Clone, Copy)]
pub(crate) struct Poster<Wr> {
    pub post: PostFn<Wr>,
    pub queue: *mut c_void,
}

pub(crate) type SendPoster = Poster<SendWr>;
pub(crate) type RecvPoster = Poster<RecvWr>;

/// A post that failed. The requests before `first_refused` were taken.
pub(crate) struct Refused<Wr> {
    pub errno: c_int,
    pub first_refused: *mut Wr,
}

impl<Wr> Poster<Wr> {
    /// Refuses every request with `ENOTCONN`.
    pub const CLOSED: Self = Self { post: Self::refuse, queue: ptr::null_mut() };

    extern "C" fn refuse(_: *mut c_void, _: *mut Wr, _: *mut *mut Wr) -> c_int {
        libc::ENOTCONN
    }

    /// Posts a chain behind one doorbell. The provider does not change it or keep pointers to it.
    ///
    /// # Safety
    /// The queue is alive and used as its trait allows. The chain and its lists are valid. Inline
    /// bytes are readable now; all other buffers stay registered, and are left to the device,
    /// until the request is known to be complete or the queue pair is destroyed.
    #[inline(always)]
    pub unsafe fn post(&self, chain: *mut Wr) -> Result<(), Refused<Wr>> {
        // Not every driver sets this on every failure.
        let mut first_refused = chain;
        // SAFETY: the caller's contract is the provider's.
        match unsafe { (self.post)(self.queue, chain, &mut first_refused) } {
            0 => Ok(()),
            errno => Err(Refused { errno, first_refused }),
        }
    }

    /// As [`Poster::post`], for a caller that gives up the queue on any refusal. Returns the `errno`.
    ///
    /// # Safety
    /// The same.
    #[inline(always)]
    pub unsafe fn post_or_fail(&self, chain: *mut Wr) -> i32 {
        let mut first_refused = std::mem::MaybeUninit::uninit();
        // SAFETY: the caller's contract is the provider's, which only writes `first_refused`.
        unsafe { (self.post)(self.queue, chain, first_refused.as_mut_ptr()) }
    }
}

/// The way to poll one completion queue.
#[derive(Clone, Copy)]
pub(crate) struct Poller {
    pub poll: PollFn,
    pub queue: *mut c_void,
}

impl Poller {
    /// The number of completions written to the start of `into`; negative if the queue failed.
    ///
    /// # Safety
    /// The queue is alive, and no other thread is polling it.
    #[inline(always)]
    pub unsafe fn poll(&self, into: &mut [Wc]) -> c_int {
        // SAFETY: `into` has room for as many as are asked for; the rest is the caller's contract.
        unsafe { (self.poll)(self.queue, into.len() as c_int, into.as_mut_ptr()) }
    }
}

// SAFETY: these are plain handles, tied to no thread. Using one is `unsafe`, and that contract
// says which threads may do so at once.
unsafe impl<Wr> Send for Poster<Wr> {}
// SAFETY: as above.
unsafe impl<Wr> Sync for Poster<Wr> {}
// SAFETY: as above.
unsafe impl Send for Poller {}
// SAFETY: as above.
unsafe impl Sync for Poller {}
