//! The client against a scripted subnet, for what ibsim cannot do: replies that are reordered,
//! duplicated, late or malformed, links that train low, and agents that misbehave.

mod agents;
mod diagnoses;
mod transactions;
mod wire;
