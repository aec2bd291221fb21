//! The functions of libibverbs. Posting, polling and arming are not among them: they are entries
//! in each context's ops table.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_uint, c_void},
    sync::OnceLock,
};

use super::{
    c::*,
    library::{Library, functions},
};
use crate::Result;

functions! {
    /// libibverbs. `ibv_query_port` fills in the fields up to `flags`.
    struct Verbs {
        ibv_fork_init @ c"IBVERBS_1.1" () -> c_int;
        ibv_get_device_list @ c"IBVERBS_1.1" (*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list @ c"IBVERBS_1.1" (*mut *mut ibv_device);
        ibv_open_device @ c"IBVERBS_1.1" (*mut ibv_device) -> *mut ibv_context;
        ibv_close_device @ c"IBVERBS_1.1" (*mut ibv_context) -> c_int;
        ibv_query_device @ c"IBVERBS_1.1" (*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port @ c"IBVERBS_1.1" (*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        ibv_query_gid @ c"IBVERBS_1.1" (*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_query_pkey @ c"IBVERBS_1.1" (*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        ibv_get_async_event @ c"IBVERBS_1.1" (*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event @ c"IBVERBS_1.1" (*mut ibv_async_event);
        ibv_alloc_pd @ c"IBVERBS_1.1" (*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd @ c"IBVERBS_1.1" (*mut ibv_pd) -> c_int;
        ibv_reg_mr @ c"IBVERBS_1.1" (*mut ibv_pd, *mut c_void, usize, c_uint) -> *mut ibv_mr;
        ibv_dereg_mr @ c"IBVERBS_1.1" (*mut ibv_mr) -> c_int;
        ibv_create_comp_channel @ c"IBVERBS_1.0" (*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel @ c"IBVERBS_1.0" (*mut ibv_comp_channel) -> c_int;
        ibv_create_cq @ c"IBVERBS_1.1"
            (*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_destroy_cq @ c"IBVERBS_1.1" (*mut ibv_cq) -> c_int;
        ibv_get_cq_event @ c"IBVERBS_1.1"
            (*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events @ c"IBVERBS_1.1" (*mut ibv_cq, c_uint);
        ibv_create_srq @ c"IBVERBS_1.1" (*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        ibv_modify_srq @ c"IBVERBS_1.1" (*mut ibv_srq, *mut ibv_srq_attr, c_uint) -> c_int;
        ibv_destroy_srq @ c"IBVERBS_1.1" (*mut ibv_srq) -> c_int;
        ibv_create_qp @ c"IBVERBS_1.1" (*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp @ c"IBVERBS_1.1" (*mut ibv_qp, *mut ibv_qp_attr, c_uint) -> c_int;
        ibv_query_qp @ c"IBVERBS_1.1"
            (*mut ibv_qp, *mut ibv_qp_attr, c_uint, *mut ibv_qp_init_attr) -> c_int;
        ibv_destroy_qp @ c"IBVERBS_1.1" (*mut ibv_qp) -> c_int;
        ibv_create_ah @ c"IBVERBS_1.1" (*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        ibv_init_ah_from_wc @ c"IBVERBS_1.1"
            (*mut ibv_context, u8, *const ibv_wc, *const c_void, *mut ibv_ah_attr) -> c_int;
        ibv_destroy_ah @ c"IBVERBS_1.1" (*mut ibv_ah) -> c_int;
        ibv_attach_mcast @ c"IBVERBS_1.1" (*mut ibv_qp, *const ibv_gid, u16) -> c_int;
        ibv_detach_mcast @ c"IBVERBS_1.1" (*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    }
    optional {
        // Since rdma-core 28, as are the optional access flags that it takes.
        ibv_reg_mr_iova2 @ c"IBVERBS_1.8"
            (*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        // Since rdma-core 32.
        _ibv_query_gid_table @ c"IBVERBS_1.11"
            (*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
        // Since rdma-core 35.
        ibv_is_fork_initialized @ c"IBVERBS_1.13" () -> c_int;
        // Since rdma-core 36.
        ibv_query_qp_data_in_order @ c"IBVERBS_1.14" (*mut ibv_qp, ibv_wr_opcode, u32) -> c_int;
    }
}

/// Loads libibverbs at the first call. A failure is not remembered: it may be a lack of descriptors.
pub(crate) fn get() -> Result<&'static Verbs> {
    static VERBS: OnceLock<Verbs> = OnceLock::new();
    if let Some(verbs) = VERBS.get() {
        return Ok(verbs);
    }
    let packages = "rdma-core (Debian: libibverbs1 and ibverbs-providers; Fedora: libibverbs)";
    let verbs = Verbs::load(&Library::open("libibverbs.so.1", "EAGERLINK_LIBIBVERBS", packages)?)?;
    Ok(VERBS.get_or_init(|| verbs))
}
