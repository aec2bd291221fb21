//! Generates the rdma-core bindings from the installed headers, under the `bindgen` feature.
//!
//! Such a build uses its own output and leaves the tree alone. To replace the committed copy, run
//! `EAGERLINK_UPDATE_BINDINGS=1 cargo check --features bindgen`.

use std::{env, fs, path::PathBuf};

const HEADERS: &str = "#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n";

const TYPES: &str = "ibv_(access_flags|ah|async_event|device_attr|gid_entry|gid_type|mr|port_attr\
    |qp_attr|qp_attr_mask|qp_init_attr|send_flags|srq_attr_mask|srq_init_attr|wc_flags)\
    |ib_uverbs_query_port_flags|rdma_cm_event";

const CONSTANTS: &str = "IBV_LINK_LAYER_.*";

/// `src/sys/mod.rs` supplies these: their layout depends on the C library, or they are only pointed to.
const SUPPLIED: &str = "pthread_(mutex|cond)_t|ibv_(mw|mw_bind|wq|sa_path_rec)\
    |_compat_ibv_port_attr";

const UPDATE: &str = "EAGERLINK_UPDATE_BINDINGS";

pub fn generate() {
    println!("cargo::rerun-if-env-changed={UPDATE}");
    let bindings = bindgen::builder()
        .header_contents("rdma.h", HEADERS)
        .allowlist_type(TYPES)
        .allowlist_var(CONSTANTS)
        .blocklist_type(SUPPLIED)
        // Otherwise the types of their fields would still be generated.
        .opaque_type(SUPPLIED)
        .generate_comments(false)
        .layout_tests(false)
        .prepend_enum_name(false)
        .derive_debug(false)
        .use_core()
        .ctypes_prefix("ffi")
        .generate()
        .expect("the bindgen feature needs libclang, libibverbs-dev and librdmacm-dev")
        .to_string();
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(out.join("generated.rs"), &bindings).expect("OUT_DIR is writable");
    if env::var_os(UPDATE).is_some() {
        fs::write("src/sys/generated.rs", &bindings).expect("src/sys is writable");
    }
}
