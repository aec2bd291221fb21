//! The endpoint, through its public API.

mod adapters;
mod allocation;
mod closing;
mod failure;
mod fairness;
mod floods;
mod forks;
mod links;
mod long_messages;
mod matching;
mod model;
mod overlap;
mod processes;
mod rings;
mod scale;
mod scarcity;
mod servers;
mod soundness;
#[path = "../standin/mod.rs"]
mod standin;
mod starvation;
mod stops;
mod support;
mod surroundings;
mod tasks;
mod timeouts;
mod waiting;
mod windows;
