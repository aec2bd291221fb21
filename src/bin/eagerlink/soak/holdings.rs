//! What a process holds, and whether that grows.

use std::{fs, io};

use super::problem::Problem;

/// Two for each quarter of the run.
pub const MIN_SAMPLES: u64 = 8;

/// Each resource's name, and how much pools and the allocator may still add after warming up.
pub const RESOURCES: [(&str, u64); 3] =
    [("resident_bytes", 4 << 20), ("mappings", 4), ("descriptors", 2)];

/// In the order of [`RESOURCES`].
#[derive(Clone, Copy)]
pub struct Holdings(pub [u64; 3]);

impl Holdings {
    pub fn of(process: u32) -> Result<Self, Problem> {
        let folder = format!("/proc/{process}");
        let read = || {
            let status = fs::read_to_string(format!("{folder}/status"))?;
            let kibibytes: Option<u64> = (status.lines()).find_map(|line| {
                line.strip_prefix("VmRSS:")?.split_whitespace().next()?.parse().ok()
            });
            let maps = fs::read(format!("{folder}/maps"))?;
            Ok(Self([
                kibibytes.ok_or(io::ErrorKind::NotFound)? << 10,
                maps.iter().filter(|&&byte| byte == b'\n').count() as u64,
                fs::read_dir(format!("{folder}/fd"))?.count() as u64,
            ]))
        };
        read().map_err(|cause: io::Error| {
            Problem::failure(format_args!("cannot read {folder}: {cause}"))
        })
    }
}

/// One resource over a run. Rings come and go, so a leak is what raises even the lowest sample.
pub struct Trend {
    /// The most in the first half.
    pub early: u64,
    /// The least in the last quarter.
    pub late: u64,
    pub grew: bool,
}

impl Trend {
    /// `None` if there are too few samples to tell.
    pub fn of(samples: &[u64], slack: u64) -> Option<Self> {
        let count = Some(samples.len()).filter(|&count| count as u64 >= MIN_SAMPLES)?;
        let early = *samples[..count / 2].iter().max()?;
        let late = *samples[count - count / 4..].iter().min()?;
        Some(Self { early, late, grew: late > early + slack })
    }
}

#[cfg(test)]
mod tests {
    use super::Trend;

    #[test]
    fn a_steady_leak_is_growth_and_warming_up_or_a_spike_is_not() {
        let grew = |samples: [u64; 8]| Trend::of(&samples, 2).unwrap().grew;
        assert!(grew([10, 11, 12, 13, 14, 15, 16, 17]));
        assert!(!grew([1, 50, 90, 99, 99, 100, 100, 101]));
        assert!(!grew([10, 10, 10, 10, 10, 10, 10, 99]));
    }
}
