//! The limit on the memory that adapters may pin.

use std::{fs, io};

use crate::{Error, ErrorKind, provider::process::in_user_namespace};

/// `RLIMIT_MEMLOCK` in bytes; `None` if there is no limit.
pub(crate) fn limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as _)
}

/// The bytes that count against the limit now.
fn in_use() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:"))?;
    line.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(1024)
}

/// `bytes` in the largest unit that divides it.
pub(crate) fn size(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|&(shift, _)| bytes > 0 && bytes.trailing_zeros() >= shift) {
        Some((shift, unit)) => format!("{} {unit}", bytes >> shift),
        None => format!("{bytes} bytes"),
    }
}

/// Whether the process has `CAP_IPC_LOCK`, which counts only outside a user namespace.
pub(crate) fn may_exceed_limit() -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let capabilities = effective.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
    capabilities.unwrap_or(0) & CAP_IPC_LOCK != 0 && !in_user_namespace()
}

/// For a call that pins memory: regions and queues all count against the locked-memory limit.
pub(super) fn allocation(action: &str, cause: io::Error) -> Error {
    pinning(action, None, cause)
}

/// As [`allocation`], with the `bytes` that the call pins if they are known.
pub(super) fn pinning(action: &str, bytes: Option<u64>, cause: io::Error) -> Error {
    let reason = match (cause.raw_os_error(), limit()) {
        // The kernel says `EPERM` where the limit is 0.
        (Some(libc::ENOMEM | libc::EAGAIN), Some(limit)) | (Some(libc::EPERM), Some(limit @ 0)) => {
            let pinned = in_use().filter(|&bytes| bytes > 0);
            let used = pinned.map(|bytes| format!(", of which {} is in use", size(bytes)));
            // A range that is not aligned takes up to two more pages, of up to 64 KiB.
            let enough = bytes.map(|it| (pinned.unwrap_or(0) + it).div_ceil(1024) + 128);
            let enough = enough.filter(|kib| kib * 1024 > limit);
            format!(
                "the locked-memory limit is {}{}; raise it with `ulimit -l`{}",
                size(limit),
                used.unwrap_or_default(),
                enough.map(|kib| format!(" to {kib} or more")).unwrap_or_default()
            )
        }
        (Some(libc::ENOMEM | libc::EAGAIN), None) => {
            "the device or the host is out of resources; free some, or ask for less".into()
        }
        _ => return Error::os(action, cause),
    };
    Error::new(ErrorKind::Exhausted, format!("cannot {action}: {reason}"))
}
