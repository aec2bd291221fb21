//! What devices and links have counted of a run's losses.

use std::{collections::BTreeMap, time::Duration};

use eagerlink::{
    link::Link,
    verbs::{Device, PortCounters},
};
use serde_json::{Map, Value};

/// Linux answers from a cache for 10 ms, rounded up to its tick.
const CACHED_FOR: Duration = Duration::from_millis(25);

/// A device's counts, in the order of [`Counts::KEYS`]. `None` is one that it does not keep.
#[derive(Clone, Copy, Default)]
pub struct Counts(pub [Option<u64>; 4]);

impl Counts {
    pub const KEYS: [&str; 4] = ["retransmissions", "naks", "timeouts", "overflows"];

    pub fn of(device: &Device) -> Self {
        if device.provider() == "ibverbs" {
            device.sleep(CACHED_FOR);
        }
        let PortCounters { retransmissions, naks, timeouts, overflows, .. } =
            device.port_counters();
        Self([retransmissions, naks, timeouts, overflows])
    }

    /// What `device` has counted since these were read from it.
    pub fn growth(self, device: &Device) -> Self {
        let now = Self::of(device);
        Self(std::array::from_fn(|at| Some(now.0[at]?.saturating_sub(self.0[at]?))))
    }

    pub fn plus(self, other: Self) -> Self {
        let both = |at: usize| self.0[at].into_iter().chain(other.0[at]);
        Self(std::array::from_fn(|at| both(at).reduce(u64::saturating_add)))
    }

    pub fn overflows(self) -> Option<u64> {
        self.0[3]
    }

    pub fn with_overflows(mut self, overflows: Option<u64>) -> Self {
        self.0[3] = overflows;
        self
    }

    pub fn fields(self) -> Map<String, Value> {
        Self::KEYS.into_iter().zip(self.0).map(|(key, count)| (key.into(), count.into())).collect()
    }
}

/// How many sends failed with each status, by libibverbs' name for it.
pub type Errors = BTreeMap<String, u64>;

pub fn errors_of(link: &Link) -> Errors {
    link.send_errors().iter().map(|(status, count)| (status.to_string(), *count)).collect()
}

/// Adds the numbers in `part` to those under the same keys in `total`, at any depth.
pub fn accumulate(total: &mut Value, part: &Value) {
    for (key, value) in part.as_object().into_iter().flatten() {
        let sum = &mut total[key];
        match (sum.as_u64(), value.as_u64()) {
            (Some(so_far), Some(more)) => *sum = (so_far + more).into(),
            _ if sum.is_null() => *sum = value.clone(),
            _ => accumulate(sum, value),
        }
    }
}
