//! What the bindings write to standard error.

use std::{
    collections::BTreeSet,
    env,
    fmt::Display,
    io::{self, Write},
    process,
    sync::{Mutex, PoisonError},
};

use eagerlink::{Endpoint, Path, PeerInfo, Traffic, Transport, verbs::Device};

/// Where launchers put the rank.
const RANK_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];

/// Each names a peer, and a server has ever new ones.
const MOST_REMEMBERED: usize = 1024;

/// A lost peer ends many operations with the same words, which are worth one line.
pub fn once(problem: impl Display) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut said = SAID.lock().unwrap_or_else(PoisonError::into_inner);
    if said.len() == MOST_REMEMBERED {
        said.clear();
    }
    if said.insert(problem.to_string()) {
        line(problem);
    }
}

/// The message counts by path and the settings in force, if `EAGERLINK_STATS` asks for them.
pub fn statistics(endpoint: &Endpoint) {
    let wish = env::var_os("EAGERLINK_STATS").unwrap_or_default();
    if ["", "0", "no", "off", "false"].iter().any(|off| wish.eq_ignore_ascii_case(off)) {
        return;
    }
    let by_path = |traffic: &dyn Fn(Path) -> Traffic| {
        let count = |&path| format!("{path}={}", traffic(path).messages);
        Path::ALL.iter().map(count).collect::<Vec<_>>().join(" ")
    };
    let counters = endpoint.counters();
    let devices: Vec<_> = endpoint.devices().map(|device| device.name()).collect();
    let peers: Vec<_> = endpoint.peers().iter().flat_map(|&it| endpoint.peer_info(it)).collect();
    let settings: String = endpoint.devices().map(|device| in_force(device, &peers)).collect();
    line(format_args!(
        "on {}, sent {}, received {}{settings}",
        devices.join(" and "),
        by_path(&|path| counters.sent(path)),
        by_path(&|path| counters.received(path)),
    ));
}

/// What the connections on `device` have got, or without any, what one would get.
fn in_force(device: &Device, peers: &[PeerInfo]) -> String {
    let peers = || peers.iter().filter(|peer| peer.device.name() == device.name());
    let mut retries: BTreeSet<_> = peers().filter_map(|it| Some(it.retry?.to_string())).collect();
    if retries.is_empty() {
        retries.insert(device.retry().to_string());
    }
    let mut gates: BTreeSet<_> =
        peers().filter_map(|it| Some(it.gate.as_ref()?.to_string())).collect();
    if let on_ud @ 1.. = peers().filter(|peer| peer.transport == Some(Transport::Ud)).count() {
        gates.insert(format!("eager RDMA is off for peers on UD ({on_ud})"));
    }
    if gates.is_empty() {
        gates.insert(device.eager_gate().map_or_else(|it| it.to_string(), |it| it.to_string()));
    }
    format!("; {}: {}", device.name(), Vec::from_iter(retries.into_iter().chain(gates)).join("; "))
}

fn line(text: impl Display) {
    let rank = RANK_VARIABLES.iter().find_map(|name| env::var(name).ok()?.parse::<u32>().ok());
    let who = rank.map_or_else(|| format!("pid {}", process::id()), |rank| format!("rank {rank}"));
    // One write keeps the ranks' lines apart, and a closed standard error must not end the job.
    let _ = io::stderr().write_all(format!("eagerlink: {who}: {text}\n").as_bytes());
}
