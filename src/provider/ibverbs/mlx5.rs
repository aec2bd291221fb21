//! What must be known of the mlx5 driver in particular.

use std::{env, io};

use super::handle::Handle;
use crate::{
    Error, Result,
    provider::{attributes::DeviceAttributes, pages::Pages},
    sys::{self, c},
};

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

/// Whether the firmware refuses memory that is not registered with relaxed ordering.
pub(super) fn needs_relaxed_ordering(domain: &Handle<c::ibv_pd>) -> bool {
    let (verbs, device) = (domain.adapter.verbs, &domain.adapter.attributes);
    let Some(register) = verbs.ibv_reg_mr_iova2.filter(|_| drives(device)) else { return false };
    let Ok(pages) = Pages::private(1) else { return false };
    // SAFETY: the domain is alive, and no request ever gets the region's key.
    let try_with = |flags| unsafe {
        let raw = register(domain.raw(), pages.start().cast(), 1, pages.start() as u64, flags);
        Handle::new(&domain.adapter, "memory region", raw, verbs.ibv_dereg_mr).map(drop)
    };
    let is_unsupported = |cause: io::Error| cause.raw_os_error() == Some(libc::EOPNOTSUPP);
    try_with(c::IBV_ACCESS_LOCAL_WRITE).is_err_and(is_unsupported)
        && try_with(c::IBV_ACCESS_LOCAL_WRITE | c::IBV_ACCESS_RELAXED_ORDERING).is_ok()
}

/// Whether the kernel refuses the firmware command with which libmlx5 puts the in-order query.
/// libmlx5 then says no, as if the device had.
pub(super) fn is_query_refused(qp: &Handle<c::ibv_qp>, number: u32) -> bool {
    const QUERY_QP: u32 = 0x50b;
    /// The 32-bit words of `query_qp_out`.
    const REPLY: usize = 68;
    let Ok(driver) = sys::mlx5::get() else { return false };
    let (command, mut reply) = ([QUERY_QP << 16, 0, number, 0].map(u32::to_be), [0u32; REPLY]);
    // SAFETY: the queue pair and its context are alive, and the buffers are locals of these sizes.
    unsafe {
        (driver.mlx5dv_is_supported)((*qp.adapter.raw()).device)
            && (driver.mlx5dv_devx_qp_query)(
                qp.raw(),
                command.as_ptr().cast(),
                size_of_val(&command),
                reply.as_mut_ptr().cast(),
                size_of_val(&reply),
            ) != 0
    }
}
