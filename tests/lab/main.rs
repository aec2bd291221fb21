//! `eagerlink lab`, run as a user runs it.
#![cfg(feature = "cli")]

mod ip;
mod link;
mod order;
mod reports;
mod retry;
mod support;
