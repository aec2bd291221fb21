//! The health of ports and links: error counters, and rates below par.

mod baseline;
mod counter;
mod slow;
mod sweep;
mod thresholds;

pub use baseline::Baseline;
pub use counter::Counter;
pub use slow::{SlowCause, SlowLink};
pub use sweep::{Reading, Sweep};
pub use thresholds::Thresholds;
