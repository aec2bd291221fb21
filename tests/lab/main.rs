//! `eagerlink lab`, run as a user runs it.
#![cfg(feature = "cli")]

#[path = "../common/process.rs"]
mod process;

mod ip;
mod link;
mod order;
mod reports;
mod retry;
mod support;
