//! What the provider can do, and how it answers an application's hints.

use std::ffi::CStr;

use eagerlink::Endpoint;

use crate::sys::*;

/// Of the provider, its fabric and its domain.
pub const NAME: &CStr = c"eagerlink";

/// On an endpoint with `FI_MSG`, this tag bit marks the untagged messages.
pub const UNTAGGED: u64 = 1 << 63;

pub const INJECT_SIZE: usize = Endpoint::EAGER_LIMIT;
pub const MAX_MESSAGE: usize = isize::MAX as usize;

const INTERFACES: u64 = FI_MSG | FI_TAGGED;
const DIRECTIONS: u64 = FI_SEND | FI_RECV;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const CAPABILITIES: u64 = INTERFACES | DIRECTIONS | REACH | FI_DIRECTED_RECV | FI_REMOTE_CQ_DATA;

/// The flags that may be an endpoint's defaults. `FI_TRANSMIT_COMPLETE` and `FI_DELIVERY_COMPLETE`
/// are served by waiting for the match, which would stall a program that always sends first.
const SEND_DEFAULTS: u64 = FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_MATCH_COMPLETE;
const RECV_DEFAULTS: u64 = FI_COMPLETION;

/// A tag format of alternating bits says that any mask will do.
const ANY_MASK: u64 = 0xaaaa_aaaa_aaaa_aaaa;

/// Queues grow as needed, so this is only what applications size their own by.
const USUAL_DEPTH: usize = 4096;
/// Nothing but memory and descriptors limits the endpoints and completion queues of a domain.
const USUAL_OBJECTS: usize = 1024;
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
    /// What the provider gives for these hints, if it can meet them all. `blank` is all zeros.
    pub fn answer(&self, blank: Self) -> Option<Self> {
        let caps = self.capabilities()?;
        let Self { tx, rx, ep, domain, .. } = *self;
        let usable_tag = if caps & FI_MSG == 0 { u64::MAX } else { !UNTAGGED };
        let possible = within(tx.op_flags, SEND_DEFAULTS)
            && within(rx.op_flags, RECV_DEFAULTS)
            && within(tx.msg_order | rx.msg_order, FI_ORDER_SAS)
            && tx.comp_order | rx.comp_order == 0
            && tx.inject_size <= INJECT_SIZE
            && tx.iov_limit.max(rx.iov_limit) <= 1
            && matches!(ep.type_, FI_EP_UNSPEC | FI_EP_RDM)
            && ep.protocol == 0
            && ep.max_msg_size <= MAX_MESSAGE
            && within(ep.mem_tag_format, usable_tag)
            && ep.tx_ctx_cnt.max(ep.rx_ctx_cnt) <= 1
            && ep.auth_key_size | domain.auth_key_size == 0
            && domain.threading <= FI_THREAD_ENDPOINT
            && matches!(
                or(domain.data_progress, FI_PROGRESS_MANUAL),
                FI_PROGRESS_MANUAL | FI_PROGRESS_CONTROL_UNIFIED
            )
            && domain.av_type <= FI_AV_TABLE
            && domain.cq_data_size <= size_of::<u64>()
            && domain.max_ep_tx_ctx.max(domain.max_ep_rx_ctx) <= 1
            && domain.max_ep_stx_ctx | domain.max_ep_srx_ctx | domain.cntr_cnt == 0
            && within(domain.caps, REACH);
        possible.then_some(Self {
            caps,
            tx: fi_tx_attr {
                caps: caps & (INTERFACES | FI_SEND),
                op_flags: tx.op_flags,
                msg_order: FI_ORDER_SAS,
                inject_size: INJECT_SIZE,
                size: tx.size.max(USUAL_DEPTH),
                iov_limit: 1,
                ..blank.tx
            },
            rx: fi_rx_attr {
                caps: caps & (INTERFACES | FI_RECV | FI_DIRECTED_RECV),
                op_flags: rx.op_flags,
                msg_order: FI_ORDER_SAS,
                size: rx.size.max(USUAL_DEPTH),
                iov_limit: 1,
                ..blank.rx
            },
            ep: fi_ep_attr {
                type_: FI_EP_RDM,
                max_msg_size: MAX_MESSAGE,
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
                cq_data_size: size_of::<u64>(),
                cq_cnt: domain.cq_cnt.max(USUAL_OBJECTS),
                ep_cnt: domain.ep_cnt.max(USUAL_OBJECTS),
                tx_ctx_cnt: domain.tx_ctx_cnt.max(USUAL_OBJECTS),
                rx_ctx_cnt: domain.rx_ctx_cnt.max(USUAL_OBJECTS),
                max_ep_tx_ctx: 1,
                max_ep_rx_ctx: 1,
                caps: REACH,
                max_err_data: MAX_ERROR_TEXT,
                ..blank.domain
            },
        })
    }

    /// Primary capabilities are given only to those who ask for them, or for none at all.
    fn capabilities(&self) -> Option<u64> {
        let asked = or(self.caps, self.tx.caps | self.rx.caps);
        let all_unless_named = |group| or(asked & group, group);
        let caps = or(asked, FI_DIRECTED_RECV)
            | all_unless_named(INTERFACES)
            | all_unless_named(DIRECTIONS)
            | REACH;
        within(asked | self.tx.caps | self.rx.caps, CAPABILITIES).then_some(caps)
    }
}

pub fn within(bits: u64, allowed: u64) -> bool {
    bits & !allowed == 0
}

fn or<T: Default + PartialEq>(hint: T, usual: T) -> T {
    if hint == T::default() { usual } else { hint }
}
