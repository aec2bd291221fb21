//! Bindings to rdma-core, whose libraries are opened at run time.
//!
//! Types and constants are committed bindgen output (see `build/bindings.rs`), so that a build
//! needs neither rdma-core's headers nor libclang.

pub(crate) mod library;
pub(crate) mod mlx5;
pub(crate) mod rdmacm;
pub(crate) mod umad;
pub(crate) mod verbs;

#[cfg(test)]
mod host_rig;

/// The C types and constants, under their C names.
#[allow(dead_code, non_camel_case_types, non_upper_case_globals, clippy::all)]
pub(crate) mod c {
    use std::ffi;

    use libc::{pthread_cond_t, pthread_mutex_t};

    #[repr(C)]
    pub struct ibv_mw {
        pub context: *mut ibv_context,
        pub pd: *mut ibv_pd,
        pub rkey: u32,
        pub handle: u32,
        pub type_: ibv_mw_type,
    }

    #[repr(C)]
    pub struct rdma_cm_join_mc_attr_ex {
        pub comp_mask: u32,
        pub join_flags: u32,
        pub addr: *const libc::sockaddr,
    }

    /// The end of `verbs_context`, which grows at its front.
    #[repr(C)]
    pub struct verbs_context_tail {
        pub alloc_parent_domain: Option<
            unsafe extern "C" fn(*mut ibv_context, *mut ibv_parent_domain_init_attr) -> *mut ibv_pd,
        >,
        pub dealloc_td: Option<unsafe extern "C" fn(*mut ibv_td) -> ffi::c_int>,
        /// It takes an `ibv_td_init_attr`, which is one mask.
        pub alloc_td: Option<unsafe extern "C" fn(*mut ibv_context, *mut u32) -> *mut ibv_td>,
        others: [usize; 21],
        placeholder: u64,
        pub sz: usize,
        pub context: ibv_context,
    }

    #[repr(C)]
    pub struct ibv_parent_domain_init_attr {
        pub pd: *mut ibv_pd,
        pub td: *mut ibv_td,
        pub comp_mask: u32,
        pub allocator: [*mut ffi::c_void; 3],
    }

    pub const IBV_DEVICE_MEM_WINDOW_TYPE_2A: u32 = 8388608;
    pub const IBV_DEVICE_MEM_WINDOW_TYPE_2B: u32 = 16777216;
    pub const RDMA_CM_JOIN_MC_ATTR_ADDRESS: u32 = 1;
    pub const RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS: u32 = 2;
    pub const RDMA_MC_JOIN_FLAG_FULLMEMBER: u32 = 0;
    pub const RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER: u32 = 1;

    pub type ibv_mw_bind = ffi::c_void;
    pub type ibv_td = ffi::c_void;
    pub type ibv_wq = ffi::c_void;
    pub type ibv_sa_path_rec = ffi::c_void;
    pub type _compat_ibv_port_attr = ffi::c_void;

    #[cfg(not(feature = "bindgen"))]
    include!("generated.rs");
    #[cfg(feature = "bindgen")]
    include!(concat!(env!("OUT_DIR"), "/generated.rs"));
}
