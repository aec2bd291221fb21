//! Kernel-bypass RDMA transport: safe verbs, tagged messages and fabric diagnostics.

mod error;

pub mod fabric;

pub mod params;

pub mod units;

pub use error::{Error, ErrorKind, Result};
