//! Bindings to rdma-core, whose libraries are opened at run time.
//!
//! Types and constants are committed bindgen output (see `build/bindings.rs`), so that a build
//! needs neither rdma-core's headers nor libclang.

pub(crate) mod library;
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

    pub type ibv_mw = ffi::c_void;
    pub type ibv_mw_bind = ffi::c_void;
    pub type ibv_wq = ffi::c_void;
    pub type ibv_sa_path_rec = ffi::c_void;
    pub type _compat_ibv_port_attr = ffi::c_void;

    #[cfg(not(feature = "bindgen"))]
    include!("generated.rs");
    #[cfg(feature = "bindgen")]
    include!(concat!(env!("OUT_DIR"), "/generated.rs"));
}
