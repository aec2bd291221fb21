//! libfabric's provider interface. The provider calls nothing in libfabric, so it links to nothing.
//!
//! The generated part is from the headers of 1.17. Later releases only add fields at the ends of
//! structures, and the few additions that the provider must know are written out here.
#![allow(dead_code, non_camel_case_types, non_upper_case_globals, clippy::type_complexity)]

use core::ffi;

pub use libc::iovec;

include!("generated.rs");

/// As a receive's source, any peer. As a result, no address.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;

/// From API 2.0: manual progress, with control calls serialised too.
pub const FI_PROGRESS_CONTROL_UNIFIED: fi_progress = 3;

/// `fi_domain_attr` as far as API 2.0 takes it.
#[repr(C)]
pub struct fi_domain_attr_2_0 {
    pub earlier: fi_domain_attr,
    pub max_ep_auth_key: usize,
    pub max_group_id: u32,
}

pub type fi_collective_op = ffi::c_uint;
pub type fi_datatype = ffi::c_uint;
pub type fi_op = ffi::c_uint;

macro_rules! opaque {
    ($($name:ident)*) => {$(
        #[repr(C)]
        pub struct $name([u8; 0]);
    )*};
}

opaque! {
    fid_av_set fid_cntr fid_mc fid_mr fid_nic fid_pep fid_poll fid_stx fid_wait
    fi_eq_err_entry fi_ioc fi_msg_atomic fi_msg_collective fi_msg_rma
    fi_atomic_attr fi_av_set_attr fi_cntr_attr fi_collective_attr fi_mr_attr fi_poll_attr fi_wait_attr
}
