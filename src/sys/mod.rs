//! Bindings to rdma-core, whose libraries are opened at run time.
