//! A topology and its tables, thresholds, a baseline, or a node-name map.
#![no_main]

use eagerlink::fabric::{Baseline, Counter, NodeNames, Tables, Thresholds, Topology};
use eagerlink_fuzz::{NEXT_FILE, accepted, project_file, sow, subnet, text_round_trip};

libfuzzer_sys::fuzz_target!(init: sow(seeds), |input: &[u8]| {
    let input = String::from_utf8_lossy(input);
    let (first, second) = input.split_once(NEXT_FILE).unwrap_or((&input, ""));
    text_round_trip::<Baseline>(first);
    if let Some(thresholds) = accepted(first.parse::<Thresholds>()) {
        assert_eq!(threshold_file(&thresholds).parse::<Thresholds>().unwrap(), thresholds);
    }
    let Some(mut topology) = accepted(first.parse::<Topology>()) else { return };
    accepted(second.parse::<NodeNames>()).iter().for_each(|names| topology.rename(names));
    subnet::check_topology(&topology);
    if let Some(tables) = accepted(Tables::parse(&topology, second)) {
        subnet::check_tables(&topology, &tables);
    }
});

fn threshold_file(thresholds: &Thresholds) -> String {
    let line = |&counter| format!("{counter}={}\n", thresholds.get(counter).unwrap_or(0));
    Counter::ALL.iter().map(line).collect()
}

fn seeds() -> Vec<String> {
    let fixture = |name| project_file(&format!("tests/fabric/fixtures/{name}"));
    let mut seeds = vec![fixture("baseline-1.txt"), threshold_file(&Thresholds::default())];
    for topology in [
        "ibnetdiscover.txt",
        "ibnetdiscover-p.txt",
        "opensm-subnet.lst",
        "iblinkinfo.txt",
        "iblinkinfo-line.txt",
    ] {
        let failure = "a.c:1; umad (DR path slid 0; dlid 0; 0,1,5 Attr 0x11:0) bad status 110\n";
        seeds.push([failure, &fixture(topology), NEXT_FILE, "0x2c90300200000 \"top\""].concat());
        for tables in ["opensm.fdbs", "opensm-lfts.dump", "dump_fts.txt", "ibroute.txt"] {
            seeds.push(fixture(topology) + NEXT_FILE + &fixture(tables));
        }
    }
    let failed = "SubnGet(LFT) failed Node GUID 0x2c90300200000; MAD status 0x0 AM 0x0\n";
    seeds
        .push([&fixture("ibnetdiscover.txt"), NEXT_FILE, failed, &fixture("ibroute.txt")].concat());
    // Short inputs mutate faster, and these have a loop within one byte's reach.
    let ports = "CA 1 1 0x11 4x HDR - SW 2 7 0x20 ( 'a' - 's' )\n\
                 SW 2 7 0x20 4x HDR - CA 1 1 0x11 ( 's' - 'a' )\n\
                 SW 2 1 0x20 4x HDR - SW 3 1 0x30 ( 's' - 't' )\n\
                 SW 3 1 0x30 4x HDR - SW 2 1 0x20 ( 't' - 's' )\n";
    let net = "Switch 8 \"s\"\n[1] \"a\"[1]\n\nHca 2 \"a\"\n[1] \"s\"[1]\n";
    let tables = "dump_ucast_routes: Switch 0x20\n0x0001 : 007\n0x0002 : 000\n0x0003 : 001\n\
                  dump_ucast_routes: Switch 0x30\n0x0001 : 001\n0x0002 : 001\n0x0003 : 000\n";
    seeds.extend([[ports, tables].join(NEXT_FILE), net.to_owned()]);
    seeds
}
