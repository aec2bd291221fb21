//! Turns a bare `errno` from a driver into an error that names the cause and the remedy.

use std::io;

use super::{
    adapter::Adapter,
    locked_memory::{allocation, pinning, size},
};
use crate::{
    Error, ErrorKind, Result,
    provider::attributes::{Access, LinkLayer, Path, PortState, QpCapacity, QpKind, Transition},
    units::Quoted,
};

pub(super) fn no_such_device(name: &str) -> Error {
    let message = format!("there is no device {}; `eagerlink doctor` may say why", Quoted(name));
    Error::new(ErrorKind::Unavailable, message)
}

/// Refuses a `value` above the device's `limit`, which `ibv_devinfo -v` calls `name`.
pub(super) fn within(action: &str, name: &str, value: u32, limit: u32) -> Result<()> {
    if value <= limit {
        return Ok(());
    }
    Err(Error::invalid(format!("cannot {action}: {value} is above the device's {name} of {limit}")))
}

/// For a call whose `EINVAL` has one likely `reason`.
pub(super) fn refusal(action: &str, reason: &str, cause: io::Error) -> Error {
    match cause.raw_os_error() {
        Some(libc::EINVAL) => Error::invalid(format!("cannot {action}: {reason}")),
        _ => Error::os(action, cause),
    }
}

pub(super) fn register(adapter: &Adapter, len: usize, access: Access, cause: io::Error) -> Error {
    let action = format!("register {} on {adapter}", size(len as u64));
    let refused = matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP));
    if refused && access.contains(Access::ON_DEMAND) {
        let message = format!("cannot {action}: it has no on-demand paging; leave out `on_demand`");
        return Error::new(ErrorKind::Unsupported, message);
    }
    let largest = adapter.limits.max_mr_size;
    let reason = match cause.raw_os_error() {
        _ if len == 0 => "a region cannot be empty".into(),
        _ if len as u64 > largest => format!("the device's max_mr_size is {}", size(largest)),
        Some(libc::EFAULT) => {
            "the memory is unmapped, read-only or part of a file; `share` registers it for reading alone"
                .into()
        }
        Some(libc::EINVAL) => {
            format!(
                "{cause}; under fork protection, part of a huge page needs RDMAV_HUGEPAGES_SAFE=1"
            )
        }
        _ => return pinning(&action, Some(len as u64), cause),
    };
    Error::invalid(format!("cannot {action}: {reason}"))
}

/// Refuses what the device's attributes rule out, since drivers give one `errno` for all of it.
pub(super) fn check_qp(adapter: &Adapter, kind: QpKind, asked: &QpCapacity) -> Result<()> {
    let (action, device) = (creating_qp(adapter, kind), &adapter.attributes);
    if device.iwarp && kind != QpKind::Rc {
        return Err(Error::new(
            ErrorKind::Unsupported,
            format!("cannot {action}: iWARP has only RC"),
        ));
    }
    within(&action, "max_qp_wr", asked.send_depth.max(asked.recv_depth), device.max_qp_wr)?;
    within(&action, "max_sge", asked.send_sge.max(asked.recv_sge), device.max_sge)
}

pub(super) fn create_qp(
    adapter: &Adapter,
    kind: QpKind,
    asked: &QpCapacity,
    cause: io::Error,
) -> Error {
    let action = creating_qp(adapter, kind);
    if cause.raw_os_error() != Some(libc::EINVAL) {
        return allocation(&action, cause);
    }
    // No attribute gives the inline limit, and larger entries leave room for fewer of them.
    let QpCapacity { send_depth, send_sge, inline, .. } = asked;
    Error::invalid(format!(
        "cannot {action}: it refuses {send_depth} sends with {send_sge} scatter entries and \
         max_inline_data {inline}; lower one of them"
    ))
}

fn creating_qp(adapter: &Adapter, kind: QpKind) -> String {
    let kind = match kind {
        QpKind::Rc => "an RC",
        QpKind::Uc => "a UC",
        QpKind::Ud => "a UD",
    };
    format!("create {kind} queue pair on {adapter}")
}

pub(super) fn modify(adapter: &Adapter, number: u32, to: &Transition, cause: io::Error) -> Error {
    let action = |state| format!("move queue pair {number:#x} to {state}");
    let most_reads = adapter.attributes.max_rd_atomic;
    let too_many = |reads| format!("{reads} outstanding reads are above the device's {most_reads}");
    let (state, fault) = match *to {
        Transition::Init { port, pkey_index, qkey, .. } => {
            let fault = match adapter.pkey_table(port) {
                Err(error) => Some(error.to_string()),
                Ok(_) if cause.raw_os_error() == Some(libc::EPERM) && qkey >> 31 == 1 => {
                    Some(format!("Q_Key {qkey:#x} is privileged; use one below 0x80000000"))
                }
                Ok(table) => (usize::from(pkey_index) >= table.len().max(1)).then(|| {
                    format!("P_Key index {pkey_index} is past the port's {} entries", table.len())
                }),
            };
            ("INIT", fault)
        }
        Transition::Rtr(Some(remote)) => match adapter.port_attributes(remote.path.port) {
            _ if remote.max_dest_rd_atomic > most_reads => {
                ("RTR", Some(too_many(remote.max_dest_rd_atomic)))
            }
            Ok(port) if remote.mtu.bytes() > port.active_mtu.bytes() => {
                ("RTR", Some(format!("MTU {} is above the port's {}", remote.mtu, port.active_mtu)))
            }
            _ => return path(adapter, &action("RTR"), &remote.path, cause),
        },
        Transition::Rtr(None) => ("RTR", None),
        Transition::Rts { max_rd_atomic, .. } => {
            ("RTS", (max_rd_atomic > most_reads).then(|| too_many(max_rd_atomic)))
        }
        Transition::Error => ("the error state", None),
        Transition::Reset => ("RESET", None),
    };
    let action = format!("{} on {adapter}", action(state));
    match fault {
        Some(fault) => Error::invalid(format!("cannot {action}: {fault}")),
        None => {
            refusal(&action, "it cannot get there from its state; if it failed, reset it", cause)
        }
    }
}

/// For a call that resolves `path`.
pub(super) fn path(adapter: &Adapter, action: &str, path: &Path, cause: io::Error) -> Error {
    let port = match adapter.port_attributes(path.port) {
        Ok(port) => port,
        Err(error) => return error,
    };
    let gids = adapter.gid_table(path.port).unwrap_or_default();
    let source = path.global.and_then(|route| {
        gids.iter().find(|entry| entry.index == u32::from(route.source_gid_index))
    });
    let ends = match (path.global, source) {
        (Some(route), Some(source)) => format!("from GID {} to GID {}", source.gid, route.gid),
        (Some(route), None) => format!("to GID {}", route.gid),
        (None, _) => format!("from LID {} to LID {}", port.lid, path.lid),
    };
    let action = format!("{action} on {adapter}:{} {ends}", path.port);
    let (kind, reason) = match (path.global, cause.raw_os_error()) {
        _ if port.state != PortState::Active => {
            (ErrorKind::Unavailable, "the port is not active; run `eagerlink doctor`".into())
        }
        (None, _) if port.grh_required => {
            (ErrorKind::InvalidInput, "this port needs the peer's GID".into())
        }
        (Some(route), _) if source.is_none() => (
            ErrorKind::Unavailable,
            format!("the port has no GID at index {}", route.source_gid_index),
        ),
        (_, Some(libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENODATA)) => (
            ErrorKind::PeerFailed,
            format!(
                "{cause}; check that the two addresses can ping each other, or choose another GID index"
            ),
        ),
        _ if port.link_layer == LinkLayer::InfiniBand && path.lid.get() == 0 => {
            (ErrorKind::InvalidInput, "the peer has no LID; is a subnet manager running?".into())
        }
        (_, Some(libc::EINVAL)) => (
            ErrorKind::InvalidInput,
            format!("{cause}; both ends need the same link layer, and GIDs of one IP version"),
        ),
        _ => return Error::os(action, cause),
    };
    Error::new(kind, format!("cannot {action}: {reason}"))
}
