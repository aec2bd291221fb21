//! A simulated InfiniBand fabric inside one process, for testing protocols without an adapter.
//!
//! It has packets, acknowledgements, timers and seeded faults, and runs on a virtual clock that
//! moves only while somebody polls or waits. With one thread, a seed repeats a run exactly.
//! `docs/sim.md` lists the options and describes the model.

use std::{fmt, sync::Arc, time::Duration};

pub use crate::provider::sim::{Counters, Resources};
use crate::{
    Result,
    provider::sim,
    units::{Lid, not_allowed},
};

/// A fabric of its own, which only devices opened by [`Fabric::device_name`] join. Clones are
/// handles to the same fabric.
///
/// ```
/// use std::time::Duration;
///
/// let fabric = eagerlink::sim::Fabric::new("loss=0.01,seed=7")?;
/// let slow_adapter = format!("{},rx_rate=100M", fabric.device_name());
/// assert!(slow_adapter.starts_with("sim:fabric="));
///
/// fabric.advance(Duration::from_secs(30));
/// assert_eq!(fabric.now().as_secs(), 30);
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone)]
pub struct Fabric {
    number: u64,
    shared: Arc<sim::Fabric>,
}

impl Fabric {
    /// Makes a fabric from the options that can follow `sim:` in a device name. Those for a
    /// single adapter become the defaults of its adapters.
    pub fn new(options: &str) -> Result<Self> {
        let (number, shared) = sim::isolated(options)?;
        Ok(Self { number, shared })
    }

    /// A device name, such as `sim:fabric=3`. Each opening of it adds an adapter with the next
    /// LID, from 1. Options for that adapter may follow after a comma.
    pub fn device_name(&self) -> String {
        format!("sim:fabric={}", self.number)
    }

    /// The virtual time since the fabric was made.
    pub fn now(&self) -> Duration {
        self.shared.now()
    }

    /// Lets `time` pass at once, with all the packets, timers and background work that fall in it.
    pub fn advance(&self, time: Duration) {
        self.shared.advance(time);
    }

    /// Cuts or restores the link of the adapter with this LID. Its port changes state and raises
    /// an event; its queue pairs notice only that packets vanish.
    pub fn set_link(&self, lid: Lid, up: bool) -> Result<()> {
        self.shared.set_link(lid, up)
    }

    /// Loses each packet from now on with this probability, 0 to 1.
    pub fn set_loss(&self, probability: f64) -> Result<()> {
        if !(0.0..=1.0).contains(&probability) {
            return Err(not_allowed(probability, "probability", "0 to 1, such as 0.01"));
        }
        self.shared.set_loss(probability);
        Ok(())
    }

    /// What is held on the adapter with this LID.
    pub fn resources(&self, lid: Lid) -> Result<Resources> {
        self.shared.resources(lid)
    }

    /// What has happened to packets so far.
    pub fn counters(&self) -> Counters {
        self.shared.counters()
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric").field("number", &self.number).finish_non_exhaustive()
    }
}
