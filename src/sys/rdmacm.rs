//! The functions of librdmacm. Each returns -1 or null, and sets `errno`, when it fails.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_uint, c_void},
    sync::OnceLock,
};

use libc::sockaddr;

use super::{
    c::*,
    library::{Library, functions},
};
use crate::Result;

functions! {
    /// librdmacm, from rdma-core 23 on.
    struct RdmaCm {
        rdma_create_event_channel @ c"RDMACM_1.0" () -> *mut rdma_event_channel;
        rdma_destroy_event_channel @ c"RDMACM_1.0" (*mut rdma_event_channel);
        rdma_get_cm_event @ c"RDMACM_1.0"
            (*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        rdma_ack_cm_event @ c"RDMACM_1.0" (*mut rdma_cm_event) -> c_int;
        rdma_create_id @ c"RDMACM_1.0"
            (*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, rdma_port_space) -> c_int;
        rdma_destroy_id @ c"RDMACM_1.0" (*mut rdma_cm_id) -> c_int;
        rdma_migrate_id @ c"RDMACM_1.0" (*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
        rdma_bind_addr @ c"RDMACM_1.0" (*mut rdma_cm_id, *const sockaddr) -> c_int;
        rdma_listen @ c"RDMACM_1.0" (*mut rdma_cm_id, c_int) -> c_int;
        rdma_resolve_addr @ c"RDMACM_1.0"
            (*mut rdma_cm_id, *const sockaddr, *const sockaddr, c_int) -> c_int;
        rdma_resolve_route @ c"RDMACM_1.0" (*mut rdma_cm_id, c_int) -> c_int;
        rdma_connect @ c"RDMACM_1.0" (*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        rdma_accept @ c"RDMACM_1.0" (*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        rdma_reject @ c"RDMACM_1.0" (*mut rdma_cm_id, *const c_void, u8) -> c_int;
        rdma_disconnect @ c"RDMACM_1.0" (*mut rdma_cm_id) -> c_int;
        rdma_join_multicast_ex @ c"RDMACM_1.1"
            (*mut rdma_cm_id, *mut rdma_cm_join_mc_attr_ex, *mut c_void) -> c_int;
        rdma_leave_multicast @ c"RDMACM_1.0" (*mut rdma_cm_id, *const sockaddr) -> c_int;
        rdma_init_qp_attr @ c"RDMACM_1.2" (*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_uint) -> c_int;
        rdma_establish @ c"RDMACM_1.2" (*mut rdma_cm_id) -> c_int;
    }
}

/// Loads librdmacm at the first call.
pub(crate) fn get() -> Result<&'static RdmaCm> {
    static RDMA_CM: OnceLock<RdmaCm> = OnceLock::new();
    if let Some(rdma_cm) = RDMA_CM.get() {
        return Ok(rdma_cm);
    }
    // First, so that librdmacm links to the libibverbs that the user chose.
    super::verbs::get()?;
    let packages = "rdma-core (Debian: librdmacm1; Fedora: librdmacm)";
    let rdma_cm = RdmaCm::load(&Library::open("librdmacm.so.1", "EAGERLINK_LIBRDMACM", packages)?)?;
    Ok(RDMA_CM.get_or_init(|| rdma_cm))
}
