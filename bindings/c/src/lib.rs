//! The C library. The doc comments here become `include/eagerlink.h`.
//!
//! Each function is `unsafe` under the contract at the top of that header: a handle is null or
//! live and used by one thread at a time, and any other pointer is null or valid for its length.
//! "The contract" in a safety note means that.
#![allow(unsafe_code, non_camel_case_types)]

mod accesses;
pub mod arguments;
mod config;
mod endpoint;
mod memory;
mod messages;
#[path = "../../report.rs"]
mod report;
mod requests;
mod result;
mod runtime;
mod servers;
pub mod structures;
mod windows;
