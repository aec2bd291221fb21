//! What the provider can do, and how it answers an application's hints.

use std::ffi::CStr;

use eagerlink::Endpoint;

use crate::{access::INLINE, sys::*};

/// Of the provider, its fabric and its domain.
pub const NAME: &CStr = c"eagerlink";

/// The provider's own tags on the wire.
pub mod tags {
    /// The bit that they all have.
    pub const RESERVED: u64 = 1 << 63;
    pub const UNTAGGED: u64 = RESERVED;
    pub const REQUEST: u64 = RESERVED | 1 << 60;
    pub const DATA: u64 = RESERVED | 2 << 60;
    pub const REPLY: u64 = RESERVED | 3 << 60;
    /// The bits that tell an initiator's accesses apart.
    pub const NUMBER: u64 = (1 << 60) - 1;
}

/// The tag bit that an endpoint with `caps` keeps from its program, if any.
pub fn reserved_tag(caps: u64) -> u64 {
    if caps & (FI_MSG | ONE_SIDED) == 0 { 0 } else { tags::RESERVED }
}

pub const INJECT_SIZE: usize = Endpoint::EAGER_LIMIT;
pub const MAX_MESSAGE: usize = isize::MAX as usize;
/// Reads, writes and atomics under way. One more gets `-FI_EAGAIN`.
pub const ACCESSES_PER_PEER: usize = 512;
/// `FI_OPT_MIN_MULTI_RECV`, until it is set.
pub const MIN_MULTI_RECV: usize = 64;

const TWO_SIDED: u64 = FI_MSG | FI_TAGGED;
const ONE_SIDED: u64 = FI_RMA | FI_ATOMIC;
const ACCESSES: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const TRANSMIT_CAPS: u64 = TWO_SIDED | ONE_SIDED | FI_SEND | FI_READ | FI_WRITE;
const RECEIVE_CAPS: u64 = TWO_SIDED
    | ONE_SIDED
    | (FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE)
    | (FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE | FI_RMA_EVENT);
const CAPABILITIES: u64 = TRANSMIT_CAPS | RECEIVE_CAPS | REACH | FI_REMOTE_CQ_DATA;

/// A target serves requests in order, which orders the data of those up to [`INLINE`] bytes.
const ORDERS: u64 = FI_ORDER_SAS
    | (FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW)
    | (FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW)
    | (FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW);

/// The flags that may be an endpoint's defaults.
const SEND_DEFAULTS: u64 = FI_COMPLETION
    | FI_INJECT
    | (FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE);
const RECV_DEFAULTS: u64 = FI_COMPLETION | FI_MULTI_RECV;
/// The flags of any outgoing operation.
pub const SEND_FLAGS: u64 = SEND_DEFAULTS | FI_REMOTE_CQ_DATA | FI_MORE;
/// The flags of any receive. It always completes with its bytes in place and any remote CQ data.
pub const RECV_FLAGS: u64 =
    FI_COMPLETION | FI_MORE | FI_REMOTE_CQ_DATA | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;

/// A tag format of alternating bits says that any mask will do.
const ANY_MASK: u64 = 0xaaaa_aaaa_aaaa_aaaa;

/// Queues grow as needed, so this is only what applications size their own by.
const USUAL_DEPTH: usize = 4096;
/// Nothing but memory and descriptors limits the endpoints, queues and counters of a domain.
const USUAL_OBJECTS: usize = 1024;
const USUAL_REGIONS: usize = 1 << 20;
/// The room for an error's text in `err_data`.
pub const MAX_ERROR_TEXT: usize = 1024;

/// The parts of an `fi_info`. As hints, zero means "no preference".
#[derive(Clone, Copy)]
pub struct Attributes {
    pub caps: u64,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub domain: fi_domain_attr,
}

impl Attributes {
    #[allow(unsafe_code)]
    // SAFETY: it holds only numbers and raw pointers.
    pub const BLANK: Self = unsafe { std::mem::zeroed() };

    /// What the provider gives for these hints, if it can meet them all.
    pub fn answer(&self) -> Option<Self> {
        let (caps, blank) = (self.capabilities()?, Self::BLANK);
        let Self { tx, rx, ep, domain, .. } = *self;
        let usable_tag = !reserved_tag(caps);
        let possible = within(tx.op_flags, SEND_DEFAULTS)
            && within(rx.op_flags, RECV_DEFAULTS)
            && within(tx.msg_order | rx.msg_order, ORDERS)
            && tx.comp_order | rx.comp_order == 0
            && tx.inject_size <= INJECT_SIZE
            && tx.iov_limit.max(rx.iov_limit).max(tx.rma_iov_limit).max(domain.mr_iov_limit) <= 1
            && matches!(ep.type_, FI_EP_UNSPEC | FI_EP_RDM)
            && ep.protocol == 0
            && ep.max_msg_size <= MAX_MESSAGE
            && ep.max_order_raw_size.max(ep.max_order_war_size).max(ep.max_order_waw_size)
                <= INLINE
            && within(ep.mem_tag_format, usable_tag)
            && ep.tx_ctx_cnt.max(ep.rx_ctx_cnt) <= 1
            && ep.auth_key_size | domain.auth_key_size == 0
            && domain.threading <= FI_THREAD_ENDPOINT
            && matches!(
                or(domain.data_progress, FI_PROGRESS_MANUAL),
                FI_PROGRESS_MANUAL | FI_PROGRESS_CONTROL_UNIFIED
            )
            && domain.av_type <= FI_AV_TABLE
            && domain.cq_data_size.max(domain.mr_key_size) <= size_of::<u64>()
            && domain.max_ep_tx_ctx.max(domain.max_ep_rx_ctx) <= 1
            && domain.max_ep_stx_ctx | domain.max_ep_srx_ctx == 0
            && within(domain.caps, REACH);
        possible.then_some(Self {
            caps,
            tx: fi_tx_attr {
                caps: caps & TRANSMIT_CAPS,
                op_flags: tx.op_flags,
                msg_order: ORDERS,
                inject_size: INJECT_SIZE,
                size: tx.size.max(USUAL_DEPTH),
                iov_limit: 1,
                rma_iov_limit: 1,
                ..blank.tx
            },
            rx: fi_rx_attr {
                caps: caps & RECEIVE_CAPS,
                op_flags: rx.op_flags,
                msg_order: ORDERS,
                size: rx.size.max(USUAL_DEPTH),
                iov_limit: 1,
                ..blank.rx
            },
            ep: fi_ep_attr {
                type_: FI_EP_RDM,
                max_msg_size: MAX_MESSAGE,
                max_order_raw_size: INLINE,
                max_order_war_size: INLINE,
                max_order_waw_size: INLINE,
                mem_tag_format: or(ep.mem_tag_format, ANY_MASK >> usable_tag.leading_zeros()),
                tx_ctx_cnt: 1,
                rx_ctx_cnt: 1,
                ..blank.ep
            },
            domain: fi_domain_attr {
                // Without a hint, the manual promises the model that allows the most.
                threading: or(domain.threading, FI_THREAD_SAFE),
                control_progress: FI_PROGRESS_AUTO,
                data_progress: or(domain.data_progress, FI_PROGRESS_MANUAL),
                resource_mgmt: FI_RM_ENABLED,
                av_type: domain.av_type,
                mr_key_size: size_of::<u64>(),
                cq_data_size: size_of::<u64>(),
                cq_cnt: domain.cq_cnt.max(USUAL_OBJECTS),
                ep_cnt: domain.ep_cnt.max(USUAL_OBJECTS),
                tx_ctx_cnt: domain.tx_ctx_cnt.max(USUAL_OBJECTS),
                rx_ctx_cnt: domain.rx_ctx_cnt.max(USUAL_OBJECTS),
                max_ep_tx_ctx: 1,
                max_ep_rx_ctx: 1,
                cntr_cnt: domain.cntr_cnt.max(USUAL_OBJECTS),
                mr_iov_limit: 1,
                mr_cnt: domain.mr_cnt.max(USUAL_REGIONS),
                caps: REACH,
                max_err_data: MAX_ERROR_TEXT,
                ..blank.domain
            },
        })
    }

    /// Primary capabilities are given only to those who ask for them, or for none at all.
    fn capabilities(&self) -> Option<u64> {
        let asked = or(self.caps, self.tx.caps | self.rx.caps);
        // A region's key is the program's, and peers name offsets into it.
        let lacking = if self.domain.mr_mode == FI_MR_BASIC { ONE_SIDED } else { 0 };
        let interfaces = or(asked & (TWO_SIDED | ONE_SIDED), (TWO_SIDED | ONE_SIDED) & !lacking);
        let implied =
            |by: u64, group| if interfaces & by == 0 { 0 } else { or(asked & group, group) };
        let caps = or(asked, FI_DIRECTED_RECV)
            | interfaces
            | implied(TWO_SIDED, FI_SEND | FI_RECV)
            | implied(ONE_SIDED, ACCESSES)
            | implied(FI_MSG, FI_MULTI_RECV)
            | REACH;
        within(asked | self.tx.caps | self.rx.caps, CAPABILITIES & !lacking).then_some(caps)
    }
}

pub fn within(bits: u64, allowed: u64) -> bool {
    bits & !allowed == 0
}

fn or<T: Default + PartialEq>(hint: T, usual: T) -> T {
    if hint == T::default() { usual } else { hint }
}
