//! The endpoint, through its public API.

mod accesses;
mod adapters;
mod allocation;
mod closing;
mod clusters;
mod connectx;
mod failure;
mod fairness;
mod floods;
mod forks;
mod layouts;
mod links;
mod long_messages;
mod matching;
#[path = "../../rigs/mlx5/harness.rs"]
mod mlx5_rig;
mod model;
mod moves;
mod overlap;
mod processes;
mod rings;
mod scale;
mod scarcity;
mod servers;
mod soundness;
mod starvation;
mod stops;
mod support;
mod surroundings;
mod tasks;
mod timeouts;
mod waiting;
mod windows;
