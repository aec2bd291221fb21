//! Which of a host's ports suits the calling thread best.

use std::{cmp::Reverse, env, fs, path::Path};

use rustix::thread::sched_getaffinity;

use super::{Device, GidKind, sources::is_link_local};

/// Where launchers put a process's rank among those of its host.
const LOCAL_RANK_VARIABLES: [&str; 6] = [
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "LOCAL_RANK",
    "SLURM_LOCALID",
];

/// An active port, in the order of [`DeviceOptions::rank`](super::DeviceOptions::rank).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RankedPort {
    /// The port, open.
    pub device: Device,
    /// Why it stands where it does.
    pub reason: String,
}

/// Lower is better, field by field.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    handicap: Option<&'static str>,
    mbit: Reverse<u32>,
    distance: u32,
}

/// Equal ones keep their order for local rank 0, and take turns at being first for the others.
pub(super) fn rank(devices: Vec<Device>) -> Vec<RankedPort> {
    let nodes = Path::new("/sys/devices/system/node");
    let allowed = sched_getaffinity(None).ok();
    let is_allowed = |cpu| allowed.is_none_or(|set| cpu < size_of_val(&set) * 8 && set.is_set(cpu));
    let merit = |device: &Device| Merit {
        handicap: match device.gid_kind() {
            _ if device.attributes().iwarp => Some("it is iWARP, which has no UD"),
            GidKind::InfiniBand => None,
            _ => is_link_local(device.gid()).then_some("it has only a link-local address"),
        },
        mbit: Reverse((device.rate_gbit().unwrap_or(0.0) * 1000.0) as u32),
        distance: device
            .numa_node()
            .and_then(|it| distance(nodes, it, is_allowed))
            .unwrap_or(u32::MAX),
    };
    let local_rank = LOCAL_RANK_VARIABLES.iter().find_map(|it| env::var(it).ok()?.parse().ok());
    let merits: Vec<_> = devices.iter().map(merit).collect();
    let ranked = |(at, reason): (usize, _)| RankedPort { device: devices[at].clone(), reason };
    order(&merits, local_rank).into_iter().map(ranked).collect()
}

/// The places of `merits`, best first, each with its reason.
fn order(merits: &[Merit], local_rank: Option<usize>) -> Vec<(usize, String)> {
    let mut order: Vec<_> = (0..merits.len()).collect();
    order.sort_by_key(|&at| merits[at]);
    let Some(best) = order.first().map(|&at| merits[at]) else { return Vec::new() };
    let is_as_fast = |it: &Merit| (it.handicap, it.mbit) == (best.handicap, best.mbit);
    let has_farther = merits.iter().any(|it| is_as_fast(it) && *it != best);
    for equals in order.chunk_by_mut(|&a, &b| merits[a] == merits[b]).filter(|it| it.len() > 1) {
        let (rank, count) = (local_rank.unwrap_or(0), equals.len());
        // Launchers often deal ranks out to the NUMA nodes in turn, so that one node's are all even.
        // The sum of a rank's digits spreads those as well as it does consecutive ones.
        let digits = std::iter::successors(Some(rank), |&rest| (rest != 0).then_some(rest / count));
        equals.rotate_left(
            if has_farther { digits.map(|it| it % count).sum() } else { rank } % count,
        );
    }
    let equals = merits.iter().filter(|&&it| it == best).count();
    let reason = |(place, &at): (usize, &usize)| {
        let reason = match (merits[at], local_rank) {
            _ if merits.len() == 1 => "it is the only active port".into(),
            (it, _) if it.handicap != best.handicap => it.handicap.unwrap_or_default().into(),
            (it, _) if it.mbit != best.mbit => "another is faster".into(),
            (it, _) if it != best => "another as fast is nearer to this thread".into(),
            _ if equals == 1 && has_farther => "it is the nearest of the fastest".into(),
            _ if equals == 1 => "it is the fastest that suits an endpoint".into(),
            (_, Some(rank)) if place == 0 => {
                format!("it is local rank {rank}'s turn among {equals} as fast and as near")
            }
            _ if place == 0 => format!("it is the first of {equals} as fast and as near"),
            _ => "it is as good as the first, and other local ranks prefer it".into(),
        };
        (at, reason)
    };
    order.iter().enumerate().map(reason).collect()
}

/// The mean distance to `node` from the processors that are allowed.
fn distance(nodes: &Path, node: u32, is_allowed: impl Fn(usize) -> bool) -> Option<u32> {
    let numbered = |folder: &Path, prefix: &str| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let number = |it: fs::DirEntry| it.file_name().to_str()?.strip_prefix(prefix)?.parse().ok();
        let mut numbers: Vec<usize> = entries.filter_map(number).collect();
        numbers.sort_unstable();
        numbers
    };
    // A row has a column for each node that is online, so a column is not a node's number.
    let online = numbered(nodes, "node");
    let column = online.iter().position(|&it| it == node as usize)?;
    let (mut sum, mut processors) = (0, 0);
    for folder in online.iter().map(|it| nodes.join(format!("node{it}"))) {
        let count =
            numbered(&folder, "cpu").into_iter().filter(|&it| is_allowed(it)).count() as u32;
        let row = fs::read_to_string(folder.join("distance")).ok()?;
        sum += count * row.split_whitespace().nth(column)?.parse::<u32>().ok()?;
        processors += count;
    }
    sum.checked_div(processors)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merits(ports: &[(u32, u32)]) -> Vec<Merit> {
        let merit = |&(mbit, distance)| Merit { handicap: None, mbit: Reverse(mbit), distance };
        ports.iter().map(merit).collect()
    }

    #[test]
    fn fitness_counts_first_then_rate_then_distance() {
        let mut merits = merits(&[(25, 10), (400, 32), (800, 10), (400, 10)]);
        merits[2].handicap = Some("iWARP");
        let (places, reasons): (Vec<_>, Vec<_>) = order(&merits, Some(5)).into_iter().unzip();
        assert_eq!(places, [3, 1, 0, 2]);
        for (reason, part) in reasons.iter().zip(["nearest", "nearer", "faster", "iWARP"]) {
            assert!(reason.contains(part), "{reason}");
        }
    }

    #[test]
    fn ranks_spread_evenly_whether_a_node_has_a_block_of_them_or_every_other() {
        let merits = merits(&[(400, 32), (400, 10), (400, 32), (400, 10)]);
        for ranks in [[0, 1, 2, 3], [4, 5, 6, 7], [0, 2, 4, 6], [1, 3, 5, 7]] {
            let mut firsts = ranks.map(|rank| order(&merits, Some(rank))[0].0);
            firsts.sort_unstable();
            assert_eq!(firsts, [1, 1, 3, 3], "{ranks:?}");
        }
    }

    #[test]
    fn distance_is_a_mean_over_allowed_processors_though_node_numbers_have_gaps() {
        let nodes = tempfile::tempdir().unwrap();
        for (node, cpus, row) in [(0, [0, 1], "10 40\n"), (8, [2, 3], "40 10\n")] {
            let folder = nodes.path().join(format!("node{node}"));
            cpus.iter().for_each(|it| fs::create_dir_all(folder.join(format!("cpu{it}"))).unwrap());
            fs::write(folder.join("distance"), row).unwrap();
            fs::write(folder.join("cpulist"), "").unwrap();
        }
        let from = |cpus: &[usize], node| distance(nodes.path(), node, |it| cpus.contains(&it));
        assert_eq!([from(&[3], 8), from(&[3], 0), from(&[0, 1, 2], 8)], [10, 40, 30].map(Some));
        assert_eq!(from(&[0], 1), None);
    }
}
