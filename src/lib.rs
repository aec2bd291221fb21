//! Kernel-bypass RDMA transport: safe verbs, tagged messages and fabric diagnostics.

mod error;

pub mod fabric;

pub mod params;

#[allow(dead_code, unused_imports)]
mod provider;

pub mod sim;

mod sys;

pub mod units;

#[allow(dead_code, unused_imports)]
pub mod verbs;

pub use error::{Error, ErrorKind, Result};
