//! Our nodes, links, tables and traces against those of the standard tools.

use std::collections::BTreeSet;

use eagerlink::fabric::Topology;
use serde_json::{Value, json};

use super::{Rig, TREE_16, TREE_648, fat_tree};
use crate::{commands::columns, links};

/// The records of `ibnetdiscover`, character for character, in any order.
fn records(text: &str) -> BTreeSet<&str> {
    text.split("\n\n").skip(1).map(str::trim_end).collect()
}

/// Each switch GUID, LID and port in the output of `ibroute` or in `opensm.fdbs`.
fn entries(text: &str) -> BTreeSet<(String, u16, u8)> {
    let (mut switch, mut entries) = ("", BTreeSet::new());
    for line in text.lines() {
        let mut words = line.split([' ', ':']).filter(|word| !word.is_empty());
        if !line.starts_with("0x") {
            switch = words.find(|word| word.starts_with("0x0002c9")).unwrap_or(switch);
        } else if let Ok(port) = words.nth(1).unwrap().parse() {
            entries.insert((
                switch.to_owned(),
                u16::from_str_radix(&line[2..6], 16).unwrap(),
                port,
            ));
        }
    }
    entries
}

/// For each link of `ibtracert`: the port left by, the node reached and the port entered by.
fn ibtracert(rig: &Rig, from: u64, to: u64) -> Vec<Value> {
    let hop = |line: &str| {
        let fields: Vec<_> = line.split(['[', ']', '"']).collect();
        json!([fields[1].parse::<u8>().unwrap(), fields[5], fields[3].parse::<u8>().unwrap()])
    };
    let text = rig.tool(&format!("ibtracert {from} {to}"));
    text.lines().filter(|line| line.starts_with('[')).map(hop).collect()
}

fn assert_trace_agrees(rig: &Rig, from: u64, to: u64, flags: &str) {
    let ours = rig.fabric(&format!("trace {from} {to} --json{flags}")).json(0);
    for (ours, theirs) in
        [(&ours, ibtracert(rig, from, to)), (&ours["reverse"], ibtracert(rig, to, from))]
    {
        let path = ours["path"].as_array().unwrap().windows(2);
        let hops =
            path.map(|pair| json!([pair[0]["out_port"], pair[1]["node"], pair[1]["in_port"]]));
        assert_eq!(hops.collect::<Vec<_>>(), theirs, "between LIDs {from} and {to}");
        assert_eq!(ours["hops"], theirs.len());
    }
}

/// The LIDs of the nodes whose names start with `prefix`.
fn lids(rig: &Rig, prefixes: &[&str]) -> Vec<u64> {
    let topology: Topology = rig.read("topology").parse().unwrap();
    let named =
        topology.nodes().filter(|node| prefixes.iter().any(|p| node.description().starts_with(p)));
    named.map(|node| node.port(1).unwrap().lid().unwrap().get().into()).collect()
}

fn assert_agreement(shape: &str, engine: &str, [switches, cas, links]: [usize; 3]) {
    let rig = Rig::start(&fat_tree(shape));
    // updn's search for roots gives up on small trees, so it is told which switches are spines.
    let net: Topology = rig.read("net").parse().unwrap();
    let top = if shape.contains("--pods") { "core" } else { "spine" };
    let roots = net.nodes().filter(|node| node.description().starts_with(top));
    rig.write("roots", &roots.map(|node| format!("{:#018x}\n", node.guid())).collect::<String>());
    rig.route(engine, if engine == "updn" { "--root_guid_file roots" } else { "" });

    rig.write("topology", &rig.tool("ibnetdiscover"));
    for tool in ["iblinkinfo", "iblinkinfo --line"] {
        let [theirs, known] = [rig.tool(tool), rig.read("topology")].map(|it| it.parse().unwrap());
        assert!(crate::links(&theirs) == crate::links(&known), "{tool}");
    }
    let ours = rig.fabric("discover").text(0);
    assert_eq!(records(&ours), records(&rig.read("topology")));
    let summary = json!({ "switches": switches, "cas": cas, "routers": 0, "links": links });
    assert_eq!(rig.fabric("discover --json").json(0)["summary"], summary);

    let live = rig.fabric("routes --json --fdbs ours.fdbs").json(0);
    assert_eq!(live["routes"], switches * (switches + cas));
    assert_eq!(live["missing_between_spines"] == 0, engine == "minhop");
    let each_switch = lids(&rig, &["leaf", "spine", "core"]).into_iter();
    let ibroute: String = each_switch.map(|lid| rig.tool(&format!("ibroute -n {lid}"))).collect();
    assert!(
        entries(&rig.read("ours.fdbs")) == entries(&ibroute),
        "the tables differ from ibroute's"
    );
    assert!(entries(&ibroute).len() > switches * cas);

    rig.write("ibroute", &ibroute);
    for files in [
        "topology --tables ibroute",
        "dumps/opensm-subnet.lst --tables dumps/opensm.fdbs",
        "topology --tables dumps/opensm-lfts.dump",
    ] {
        let saved =
            rig.fabric(&format!("routes --json --fdbs saved.fdbs --topology {files}")).json(0);
        assert_eq!(saved["host_pairs_by_hops"], live["host_pairs_by_hops"]);
        assert!(rig.read("saved.fdbs") == rig.read("ours.fdbs"), "{files}");
    }

    let (hosts, leaves) = (lids(&rig, &["host"]), lids(&rig, &["leaf"]));
    assert_trace_agrees(&rig, hosts[0], hosts[1], "");
    assert_trace_agrees(&rig, hosts[2], hosts[cas - 1], "");
    assert_trace_agrees(&rig, leaves[0], hosts[cas / 2], "");
    assert_trace_agrees(&rig, hosts[3], hosts[cas - 3], " --topology topology --tables ibroute");

    assert_eq!(rig.fabric("errors --json").json(0)["query_failures"], 0);
    rig.set_counter("host0003", 1, "PortRcvErrors", 11);
    rig.set_counter("leaf001", 5, "SymbolErrorCounter", 10);
    rig.set_counter("leaf001", 6, "SymbolErrorCounter", 9);
    rig.set_counter("spine001", 2, "PortXmitDiscards", 100);
    let mut found =
        columns(&rig.fabric("errors --json").json(1)["bad_ports"], &["node", "port", "counters"]);
    found.as_array_mut().unwrap().sort_by_key(Value::to_string);
    let injected = json!([
        ["host0003", 1, { "PortRcvErrors": 11 }],
        ["leaf001", 5, { "SymbolErrorCounter": 10 }],
        ["spine001", 2, { "PortXmitDiscards": 100 }],
    ]);
    assert_eq!(found, injected);
}

macro_rules! agreement {
    ($($name:ident: $shape:expr, $engine:literal, $counts:expr;)*) => {$(
        #[test]
        #[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
        fn $name() {
            assert_agreement($shape, $engine, $counts);
        }
    )*};
}

agreement! {
    we_agree_with_the_tools_on_16_cas_under_ftree: TREE_16, "ftree", [6, 16, 24];
    we_agree_with_the_tools_on_16_cas_under_minhop: TREE_16, "minhop", [6, 16, 24];
    we_agree_with_the_tools_on_16_cas_under_updn: TREE_16, "updn", [6, 16, 24];
    we_agree_with_the_tools_on_648_cas_under_ftree: TREE_648, "ftree", [54, 648, 1296];
    we_agree_with_the_tools_on_648_cas_under_minhop: TREE_648, "minhop", [54, 648, 1296];
    we_agree_with_the_tools_on_648_cas_under_updn: TREE_648, "updn", [54, 648, 1296];
    we_agree_with_the_tools_on_three_levels_under_ftree: "--pods 3 --leaves 2", "ftree", [16, 24, 48];
    we_agree_with_the_tools_on_three_levels_under_updn: "--pods 3 --leaves 2", "updn", [16, 24, 48];
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn every_lid_of_a_port_has_its_own_route_even_if_the_file_has_no_lmc() {
    let rig = Rig::start(&fat_tree("--dual-same 2"));
    rig.route("minhop", "--lmc 2");
    rig.write("topology", &rig.tool("ibnetdiscover"));
    rig.write("ports", &rig.tool("ibnetdiscover -p"));
    assert_eq!(records(&rig.fabric("discover").text(0)), records(&rig.read("topology")));
    let topology: Topology = rig.read("ports").parse().unwrap();
    assert_eq!((topology.nodes().len(), topology.links().count()), (22, 25));

    assert_eq!(rig.fabric("routes --json --fdbs ours.fdbs").json(0)["routes"], 6 * (6 + 4 * 17));
    assert_eq!(entries(&rig.read("ours.fdbs")), entries(&rig.read("dumps/opensm.fdbs")));
    for topology in ["topology", "ports", "dumps/opensm-subnet.lst"] {
        let line = format!("routes --topology {topology} --tables dumps/opensm-lfts.dump --fdbs");
        assert_eq!(rig.fabric(&line).text(0), rig.read("ours.fdbs"), "{topology}");
    }
    let hosts = lids(&rig, &["host"]);
    let (from, to) = (hosts[0], hosts[15]);
    assert_ne!(ibtracert(&rig, from, to), ibtracert(&rig, from, to + 1));
    (0..4).for_each(|offset| assert_trace_agrees(&rig, from, to + offset, ""));
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn a_detour_is_as_long_as_ibtracert_says_though_opensm_says_otherwise() {
    let rig = Rig::start(&fat_tree("--leaves 3 --spines 2 --hosts 2 --radix 5"));
    rig.route("ftree", "");
    let mut tables = rig.read("dumps/opensm-lfts.dump");
    for switch in ["('spine001')", "('leaf002')"] {
        let start = tables.find(switch).unwrap();
        let port = start + tables[start..].find("0x0008 ").unwrap() + 7;
        tables.replace_range(port..port + 3, "003");
    }
    rig.write("detour", &tables);
    rig.route("file", "--lfts_file detour");
    assert!(rig.read("dumps/opensm.fdbs").lines().nth(9).unwrap().ends_with(": 03   : yes"));
    assert_eq!(ibtracert(&rig, 2, 8).len(), 5);
    assert_trace_agrees(&rig, 2, 8, "");
    assert_trace_agrees(
        &rig,
        2,
        8,
        " --topology dumps/opensm-subnet.lst --tables dumps/opensm.fdbs",
    );

    rig.write("one", &rig.tool("ibroute -D 0,1"));
    let partial = rig.fabric("routes --tables one --json").json(1);
    assert_eq!(partial["switches_without_table"].as_array().unwrap().len(), 4);
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn ibsim_loads_our_topology_and_gives_the_same_subnet() {
    let ours = Rig::routed(&fat_tree("--dual-same 2"), "minhop").fabric("discover").text(0);
    let renamed = ours.replace("\"host0007\"", "\"rack=4 \"w=0\"\"").parse::<Topology>().unwrap();
    let renamed = renamed.to_string();
    let reloaded = Rig::start(&renamed);
    let theirs = reloaded.tool("ibnetdiscover");
    assert_eq!(links(&theirs.parse().unwrap()), links(&renamed.parse().unwrap()));
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn every_rate_has_the_name_that_ibnetdiscover_gives_it() {
    for rate in ["1xSDR", "12xDDR", "8xQDR", "4xFDR10", "4xFDR", "2xHDR"] {
        // FDR10 is read from an attribute that only some devices have, such as this one.
        let net = fat_tree(&format!("--leaves 1 --rate {rate}"))
            .replace("vendid", "devid=0xc738\nvendid");
        let rig = Rig::start(&net);
        let ours = rig.fabric("discover").text(0);
        assert_eq!(records(&ours), records(&rig.tool("ibnetdiscover")));
        assert!(ours.contains(&format!(" {rate}\n")), "{ours}");
    }
}
