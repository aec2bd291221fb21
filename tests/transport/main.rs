//! The endpoint, through its public API.

mod adapters;
mod allocation;
mod closing;
mod failure;
mod floods;
mod forks;
mod long_messages;
mod matching;
mod model;
mod processes;
mod progress;
mod rings;
mod scale;
mod scarcity;
mod soundness;
mod stalls;
#[path = "../standin/mod.rs"]
mod standin;
mod support;
mod waiting;
mod windows;
