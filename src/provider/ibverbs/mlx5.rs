//! What must be known of the mlx5 driver in particular.

use std::env;

use crate::{Error, Result, provider::attributes::DeviceAttributes};

const NO_LOCKS: &str = "MLX5_SINGLE_THREADED";

/// Whether mlx5 drives `device`. udev renames devices, so they are known by their ids.
pub(super) fn drives(device: &DeviceAttributes) -> bool {
    matches!(device.vendor_id, 0x02c9 | 0x15b3)
        && matches!(device.vendor_part_id, 0x1011..=0x10ff | 0x2101 | 0xa2d0..=0xa2ff)
}

/// Refuses a driver that runs without locks. Queue pairs share doorbell pages and completion
/// queues across threads, and an endpoint has a thread of its own.
pub(super) fn check_locking(device: &DeviceAttributes) -> Result<()> {
    if drives(device) && env::var_os(NO_LOCKS).is_some_and(|value| value == "1") {
        return Err(Error::invalid(format!(
            "cannot open {}: {NO_LOCKS}=1 turns off the driver's locks, which eagerlink needs; \
             unset {NO_LOCKS}",
            device.name
        )));
    }
    Ok(())
}
