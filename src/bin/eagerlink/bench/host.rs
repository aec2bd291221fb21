//! This host, and this process's CPU and memory.

use std::{env, fs, time::Duration};

use eagerlink::{Error, ErrorKind, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// Keeps the calling thread on `cpu`. Threads that exist already stay free to move.
pub fn pin(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        set.set(cpu);
    }
    sched_setaffinity(None, &set).map_err(|_| {
        let message =
            format!("cannot run on CPU {cpu}: it is missing or not allowed; check --cpus");
        Error::new(ErrorKind::InvalidInput, message)
    })
}

/// Whether the calling thread may run on one CPU alone.
pub fn is_pinned() -> bool {
    sched_getaffinity(None).is_ok_and(|set| set.count() == 1)
}

/// The CPUs of the core on which the calling thread runs.
pub fn core() -> Option<String> {
    field(
        &format!("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", sched_getcpu()),
        "",
    )
}

pub fn boot_id() -> Option<String> {
    field("/proc/sys/kernel/random/boot_id", "")
}

/// For how long the calling thread has been ready to run, and has had no CPU.
pub fn time_stalled() -> Duration {
    let times = field("/proc/thread-self/schedstat", "");
    Duration::from_nanos(times.and_then(|it| it.split(' ').nth(1)?.parse().ok()).unwrap_or(0))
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

pub fn name() -> Option<String> {
    field("/proc/sys/kernel/hostname", "")
}

/// Its model, or where Linux names none, its architecture.
pub fn processor() -> String {
    field("/proc/cpuinfo", "model name\t:").unwrap_or_else(|| env::consts::ARCH.into())
}

fn bytes_in(file: &str, label: &str) -> Option<u64> {
    Some(field(file, label)?.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// The rest of the first line that begins with `label`.
fn field(file: &str, label: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    Some(text.lines().find_map(|line| line.strip_prefix(label))?.trim().into())
}

/// A vector of a length that the user chose.
pub fn filled<T: Copy>(len: usize, value: T) -> Result<Vec<T>> {
    let mut values = Vec::new();
    extend(&mut values, len, value).map(|()| values)
}

pub fn extend<T: Copy>(values: &mut Vec<T>, more: usize, value: T) -> Result<()> {
    values.try_reserve_exact(more).map_err(|_| {
        let bytes = more.saturating_mul(size_of::<T>());
        let message = format!("cannot allocate {bytes} bytes; check `ulimit -v` and `ulimit -d`");
        Error::new(ErrorKind::Exhausted, message)
    })?;
    values.resize(values.len() + more, value);
    Ok(())
}
