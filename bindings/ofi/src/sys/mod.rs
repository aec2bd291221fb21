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

/// The `mr_mode` of API 1.0: the provider picks the keys, and peers name virtual addresses.
pub const FI_MR_BASIC: ffi::c_int = 1;

/// `fi_domain_attr` as far as API 2.6 takes it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fi_domain_attr_2_6 {
    pub earlier: fi_domain_attr,
    pub max_ep_auth_key: usize,
    /// From API 2.0.
    pub max_group_id: u32,
    pub max_cntr_value: u64,
    pub max_err_cntr_value: u64,
}

/// As far as API 1.5 takes it. The rest is about device memory, which needs `FI_HMEM`.
#[repr(C)]
pub struct fi_mr_attr {
    pub mr_iov: *const iovec,
    pub iov_count: usize,
    pub access: u64,
    pub offset: u64,
    pub requested_key: u64,
    pub context: *mut ffi::c_void,
    pub auth_key_size: usize,
    pub auth_key: *mut u8,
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
    fid_av_set fid_mc fid_nic fid_pep fid_poll fid_stx fid_wait
    fi_eq_err_entry fi_msg_collective fi_av_set_attr fi_collective_attr fi_poll_attr fi_wait_attr
}
