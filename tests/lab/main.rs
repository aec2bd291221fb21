//! `eagerlink lab`, run as a user runs it.
#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;

mod ip;
mod link;
mod order;
mod reports;
mod retry;

fn lab(arguments: &str) -> common::Process {
    common::Process::start(common::EAGERLINK, &format!("lab {arguments}"))
}
