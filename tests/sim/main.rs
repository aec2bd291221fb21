//! The simulated fabric and the packet link on it, through the public API.

mod fabric;
mod link;
mod soundness;
