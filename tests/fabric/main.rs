//! Fabric diagnostics, from files and on a simulated subnet.
//!
//! The fixtures are what infiniband-diags and OpenSM (ftree) wrote for
//! `scripts/fat-tree.py --leaves 3 --spines 2 --hosts 2 --radix 5`. Ports 1 and 2 of a leaf go to
//! its hosts and ports 3 and 4 to the spines; port n of a spine goes to the nth leaf.
//!
//! | Switch   | LID | Its hosts' LIDs |
//! |----------|-----|-----------------|
//! | leaf000  | 2   | 1, 4            |
//! | leaf001  | 3   | 6, 8            |
//! | leaf002  | 5   | 10, 11          |
//! | spine000 | 7   |                 |
//! | spine001 | 9   |                 |

#[cfg(feature = "cli")]
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod files;
#[cfg(feature = "cli")]
mod host_rig;
mod routes;
mod settings;
#[cfg(feature = "cli")]
mod verdicts;

use std::path::{Path, PathBuf};

use eagerlink::fabric::Topology;

fn fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fabric/fixtures").join(name)
}

fn fixture(name: &str) -> String {
    std::fs::read_to_string(fixture_path(name)).unwrap()
}

fn tree() -> Topology {
    fixture("ibnetdiscover.txt").parse().unwrap()
}

/// Every link with the names, ports, GUIDs and LIDs of its ends, in an order that no format affects.
fn links(topology: &Topology) -> Vec<String> {
    let describe = |ends: [eagerlink::fabric::Port<'_>; 2]| {
        let mut ends =
            ends.map(|end| format!("{end} {:x} {:?} {:?}", end.guid(), end.lid(), end.rate()));
        ends.sort();
        ends.join(" - ")
    };
    let mut links: Vec<_> = topology.links().map(describe).collect();
    links.sort();
    links
}

const LEAF0: usize = 0;
const LEAF1: usize = 1;
const LEAF2: usize = 2;
const SPINE0: usize = 3;
const SPINE1: usize = 4;

/// `opensm.fdbs` with the port changed for each switch and LID given, and the hop counts left alone.
fn rerouted(changes: &[(usize, usize, u8)]) -> String {
    let mut lines: Vec<_> = fixture("opensm.fdbs").lines().map(str::to_owned).collect();
    for &(switch, lid, port) in changes {
        lines[13 * switch + 1 + lid].replace_range(9..12, &format!("{port:03}"));
    }
    lines.join("\n") + "\n"
}

/// LID 8 goes from leaf000 through spine001, leaf002 and spine000 to leaf001.
fn detour() -> String {
    rerouted(&[(SPINE1, 8, 3), (LEAF2, 8, 3)])
}
