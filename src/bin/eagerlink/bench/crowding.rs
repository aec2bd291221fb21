//! Whether each rank had a core to itself.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::host;
use crate::common::warn;

/// Where a rank runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    /// Containers of one host have other names, and the same kernel.
    boot: String,
    /// The CPUs that are threads of its core.
    core: String,
}

impl Seat {
    pub fn now() -> Option<Self> {
        Some(Self { boot: host::boot_id()?, core: host::core()? })
    }

    /// As [`Seat::now`], if the thread cannot move.
    pub fn fixed() -> Option<Self> {
        Self::now().filter(|_| host::is_pinned())
    }
}

/// Each is printed once, as soon as it is known.
#[derive(Default)]
pub struct Warnings {
    shared_core: Option<String>,
    overload: Option<String>,
}

impl Warnings {
    /// `seats` are those of all ranks.
    pub fn check_seats(&mut self, seats: &[Option<Seat>]) {
        if let [Some(first), Some(second)] = seats
            && first == second
        {
            let message = format!(
                "both ends share a core (CPU {}), so the figures show how they take turns; give \
                 them two with --cpus",
                first.core
            );
            once(&mut self.shared_core, message);
        }
    }

    /// A rank was ready to run, and had no CPU, for `stalled` of `elapsed`.
    pub fn check_stall(&mut self, rank: usize, stalled: Duration, elapsed: Duration) {
        if stalled >= (elapsed / 10).max(Duration::from_millis(1)) {
            let message = format!(
                "the host is overloaded: rank {rank} waited for a CPU for {:.0}% of a round, so the \
                 figures are worse than on an idle host",
                100.0 * stalled.div_duration_f64(elapsed).min(1.0)
            );
            once(&mut self.overload, message);
        }
    }

    pub fn all(&self) -> Vec<&String> {
        self.shared_core.iter().chain(&self.overload).collect()
    }
}

fn once(place: &mut Option<String>, message: String) {
    if place.is_none() {
        warn(place.insert(message));
    }
}
