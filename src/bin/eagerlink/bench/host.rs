//! This process's CPU and memory.
#![allow(unsafe_code)]

use std::{fs, mem};

use eagerlink::{Error, ErrorKind, Result};

/// Keeps the calling thread on `cpu`. Threads that exist already stay free to move.
pub fn pin(cpu: usize) -> Result<()> {
    // SAFETY: a set is plain data, the index is inside it, and the call gets its true size.
    let pinned = cpu < libc::CPU_SETSIZE as usize
        && unsafe {
            let mut set: libc::cpu_set_t = mem::zeroed();
            libc::CPU_SET(cpu, &mut set);
            libc::sched_setaffinity(0, size_of_val(&set), &set) == 0
        };
    pinned.then_some(()).ok_or_else(|| {
        let message =
            format!("cannot run on CPU {cpu}: it is missing or not allowed; check --cpus");
        Error::new(ErrorKind::InvalidInput, message)
    })
}

/// The most memory that this process has had resident.
pub fn peak_resident_bytes() -> Option<u64> {
    bytes_in("/proc/self/status", "VmHWM:")
}

/// Refuses a run that could only end with the kernel killing something.
pub fn check_memory(bytes: u64) -> Result<()> {
    match bytes_in("/proc/meminfo", "MemAvailable:") {
        Some(available) if bytes > available => Err(Error::new(
            ErrorKind::InvalidInput,
            format!(
                "the run needs {} MiB of memory and {} MiB are available; ask for less",
                bytes >> 20,
                available >> 20
            ),
        )),
        _ => Ok(()),
    }
}

fn bytes_in(file: &str, label: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(label))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
