//! What a device tells only through a queue pair: its inline limit and its order of placement.

use super::{
    Device,
    raw::{Access, QpCapacity, QpKind, QpSpec, QueuePair, RemoteQp, Transition},
};
use crate::{ErrorKind, Result};

/// No device takes more, so a larger setting need not be searched.
const INLINE_CEILING: u32 = 1 << 16;

/// The most inline bytes, up to `limit`, that a queue pair of `kind` is granted.
pub(super) fn max_inline(device: &Device, kind: QpKind, limit: u32) -> Result<u32> {
    let grant = |inline| Ok(smallest_qp(device, kind, inline)?.capacity().inline);
    largest_grant(limit.min(INLINE_CEILING), grant)
}

/// Bisects, since a device refuses too much without saying what it would take.
fn largest_grant(limit: u32, grant: impl Fn(u32) -> Result<u32>) -> Result<u32> {
    if let Ok(granted) = grant(limit) {
        return Ok(granted.min(limit));
    }
    let mut best = grant(0)?;
    let (mut accepted, mut refused) = (0, limit);
    while refused - accepted > 1 {
        let middle = accepted.midpoint(refused);
        match grant(middle) {
            Ok(granted) => (accepted, best) = (middle, best.max(granted)),
            Err(_) => refused = middle,
        }
    }
    Ok(best.min(limit))
}

pub(super) fn has_rc(device: &Device) -> bool {
    !smallest_qp(device, QpKind::Rc, 0).is_err_and(|error| error.kind() == ErrorKind::Unsupported)
}

/// An RC queue pair in RTS, connected to itself.
pub(super) fn loopback(device: &Device) -> Result<Box<dyn QueuePair>> {
    let qp = smallest_qp(device, QpKind::Rc, 0)?;
    let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
    let (port, pkey_index) = (device.port_number(), device.partition().index);
    qp.modify(&Transition::Init { port, pkey_index, access, qkey: 0 })?;
    qp.modify(&Transition::Rtr(Some(RemoteQp {
        path: device.path_to(&device.address()),
        mtu: device.mtu(),
        number: qp.number(),
        psn: 0,
        max_dest_rd_atomic: 0,
        min_rnr_timer: device.retry().min_rnr_timer,
    })))?;
    qp.modify(&Transition::Rts { psn: 0, retry: device.retry(), max_rd_atomic: 0 })?;
    Ok(qp)
}

fn smallest_qp(device: &Device, kind: QpKind, inline: u32) -> Result<Box<dyn QueuePair>> {
    let cq = device.context().clone().create_cq(2, None)?;
    let capacity = QpCapacity { send_depth: 1, recv_depth: 1, send_sge: 1, recv_sge: 1, inline };
    let spec = QpSpec { kind, send_cq: &cq, recv_cq: &cq, srq: None, capacity };
    device.domain().clone().create_qp(&spec)
}

#[cfg(test)]
mod tests {
    use super::largest_grant;
    use crate::Error;

    #[test]
    fn the_probe_finds_a_limit_below_what_was_asked() {
        let device = |asked| if asked <= 101 { Ok(asked) } else { Err(Error::invalid("EINVAL")) };
        assert_eq!(largest_grant(220, device).unwrap(), 101);
    }

    #[test]
    fn the_probe_believes_the_grant_and_keeps_to_the_cap() {
        assert_eq!(largest_grant(220, |_| Ok(0)).unwrap(), 0);
        assert_eq!(largest_grant(220, |_| Ok(512)).unwrap(), 220);
    }
}
