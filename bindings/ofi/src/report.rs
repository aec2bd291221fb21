//! What the provider writes to standard error.

use std::{
    collections::BTreeSet,
    env,
    fmt::Display,
    io::{self, Write},
    process,
};

use eagerlink::{Endpoint, Path, Traffic};
use parking_lot::Mutex;

/// Where launchers put the rank.
const RANK_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];

/// A lost peer ends many operations with the same words, which are worth one line.
pub fn once(problem: impl Display) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().insert(problem.to_string()) {
        line(problem);
    }
}

/// The message counts by path, if `EAGERLINK_STATS` asks for them.
pub fn statistics(endpoint: &Endpoint) {
    if env::var_os("EAGERLINK_STATS").is_none_or(|value| value.is_empty() || value == "0") {
        return;
    }
    let by_path = |traffic: &dyn Fn(Path) -> Traffic| {
        let count = |&path| format!("{path}={}", traffic(path).messages);
        Path::ALL.iter().map(count).collect::<Vec<_>>().join(" ")
    };
    let counters = endpoint.counters();
    let devices: Vec<_> = endpoint.devices().map(|device| device.name()).collect();
    line(format_args!(
        "on {}, sent {}, received {}",
        devices.join(" and "),
        by_path(&|path| counters.sent(path)),
        by_path(&|path| counters.received(path)),
    ));
}

fn line(text: impl Display) {
    let rank = RANK_VARIABLES.iter().find_map(|name| env::var(name).ok()?.parse::<u32>().ok());
    let who = rank.map_or_else(|| format!("pid {}", process::id()), |rank| format!("rank {rank}"));
    // One write keeps the ranks' lines apart, and a closed standard error must not end the job.
    let _ = io::stderr().write_all(format!("eagerlink: {who}: {text}\n").as_bytes());
}
