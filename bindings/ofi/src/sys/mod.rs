//! libfabric's provider interface. The provider calls nothing in libfabric, so it links to nothing.
#![allow(dead_code, non_camel_case_types, non_upper_case_globals, clippy::type_complexity)]

use core::ffi;

pub use libc::iovec;

include!("generated.rs");

/// As a receive's source, any peer. As a result, no address.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;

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
