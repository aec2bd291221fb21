//! Faults put into the simulator, and what the commands say about them.

use serde_json::json;

use super::{Rig, TREE_16, fat_tree};
use crate::{commands::columns, common::Ended, fixture};

fn small_tree() -> Rig {
    Rig::routed(&fat_tree(TREE_16), "ftree")
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn ports_is_complete_and_in_order_when_30_percent_of_queries_are_lost() {
    let rig = Rig::routed(&fat_tree("--radix 36"), "ftree");
    rig.console("Error \"leaf000\" 30 21");
    let expected: Vec<_> =
        (1..=36).map(|n| json!([n, if n <= 6 { "Active" } else { "Down" }])).collect();
    for flags in ["--lid 2", "--path 0,1", "--lid 2 --one-at-a-time", "--path 0,1 --window 64"] {
        let ports = rig.fabric(&format!("ports --json {flags}")).json(0);
        assert_eq!(columns(&ports["ports"], &["port", "state"]), json!(expected), "{flags}");
    }
    let without_retries = rig.fabric("ports --json --lid 2 --retries 0").json(1);
    assert!(without_retries["query_failures"].as_u64().unwrap() > 0);
    assert_eq!(without_retries["ports"].as_array().unwrap().len(), 36);
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn errors_in_another_subnet_are_found_only_from_there() {
    let rig = small_tree();
    Ended::of(rig.ibsim().args(["route", "minhop", "island"]).env("SIM_HOST", "islandhost"))
        .text(0);
    rig.set_counter("host0010", 2, "SymbolErrorCounter", 500);
    let here = rig.fabric("errors --json").json(0);
    assert_eq!(
        json!([here["bad_ports"], here["query_failures"], here["ports_checked"]]),
        json!([[], 0, 64])
    );
    let there =
        Ended::of(rig.fabric_command("errors --json").env("SIM_HOST", "islandhost")).json(1);
    assert_eq!(columns(&there["bad_ports"], &["node", "port"]), json!([["host0010", 2]]));
    assert_eq!(there["query_failures"], 0);
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn every_counter_is_read_from_its_own_field() {
    let rig = small_tree();
    // ibsim has no QP1Dropped.
    let names = eagerlink::fabric::Counter::ALL.iter().map(|counter| counter.name());
    let values: Vec<_> = names.filter(|&name| name != "QP1Dropped").zip(1..).collect();
    values.iter().for_each(|&(name, value)| rig.set_counter("leaf002", 8, name, value));
    rig.write("limits", &values.iter().map(|(name, _)| format!("{name}=1\n")).collect::<String>());
    let found = rig.fabric("errors --json --thresholds limits").json(1);
    let expected: serde_json::Value = values.into_iter().collect();
    assert_eq!(
        columns(&found["bad_ports"], &["node", "port", "counters"]),
        json!([["leaf002", 8, expected]])
    );
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn a_port_that_does_not_answer_fails_the_sweep() {
    let rig = small_tree();
    rig.console("Error \"host0003\"[1] 100 18");
    let report = rig.fabric("errors --json").json(1);
    assert_eq!([&report["query_failures"], &report["ports_checked"]], [1, 63]);
    assert_eq!(columns(&report["failures"], &["node", "port"]), json!([["host0003", 1]]));

    rig.console("Error \"host0003\"[1] 100 17");
    let found = rig.fabric("discover --json").json(1);
    assert_eq!(columns(&found["failures"], &["node", "port"]), json!([["leaf000", 4]]));
    assert_eq!(rig.fabric("errors --json").json(1)["query_failures"], 1);
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn a_baseline_leaves_only_the_increase_and_saturated_counters() {
    let rig = small_tree();
    rig.write("saved", &fixture("baseline-1.txt"));
    rig.set_counter("leaf001", 5, "SymbolErrorCounter", 503);
    let report = rig.fabric("errors --json --baseline saved --save-baseline saved").json(0);
    let keys = ["node", "port", "counters"];
    assert_eq!(
        columns(&report["rising_ports"], &keys),
        json!([["leaf001", 5, { "SymbolErrorCounter": 3 }]])
    );

    rig.set_counter("leaf001", 5, "SymbolErrorCounter", 520);
    rig.set_counter("spine001", 1, "PortXmitConstraintErrors", 999);
    let report = rig.fabric("errors --json --baseline saved --save-baseline saved").json(1);
    assert_eq!(report["baseline"]["ports_missing"], 0);
    let leaf = report["bad_ports"]
        .as_array()
        .unwrap()
        .iter()
        .find(|port| port["node"] == "leaf001")
        .unwrap();
    assert_eq!(leaf["counters"], json!({ "SymbolErrorCounter": 17 }));
    assert_eq!(json!([leaf["peer"]["node"], leaf["peer"]["port"]]), json!(["spine000", 2]));

    let report = rig.fabric("errors --json --baseline saved").json(1);
    assert_eq!(
        columns(&report["bad_ports"], &["node", "saturated"]),
        json!([["spine001", ["PortXmitConstraintErrors"]]])
    );
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn a_narrow_link_is_named_with_both_of_its_ends() {
    let narrow = |net: String, (peer, port)| {
        let line = format!("\"{peer}\"[{port}]\t# \"{peer}\" lid 0 ");
        net.replace(&format!("{line}4x"), &format!("{line}1x"))
    };
    let net = [("spine001", 2), ("leaf001", 6)].into_iter().fold(fat_tree(""), narrow);
    let rig = Rig::routed(&net, "ftree");
    let slow = &rig.fabric("errors --json").json(1)["slow_links"];
    assert_eq!(
        columns(slow, &["node", "port", "rate", "expected_rate"]),
        json!([["spine001", 2, "1xEDR", "4xEDR"]])
    );
    assert_eq!(slow[0]["peer"]["node"], "leaf001");
    rig.fabric("errors --allow-slow-links").text(0);
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn a_trace_shows_the_counters_and_the_dead_cable_on_its_way() {
    let rig = small_tree();
    rig.set_counter("leaf001", 6, "SymbolErrorCounter", 40);
    rig.set_counter("leaf003", 6, "SymbolErrorCounter", 50);
    let trace = rig.fabric("trace 1 12 --json").json(1);
    assert_eq!(trace["path"][3]["in_counters"]["SymbolErrorCounter"], 40);
    assert_eq!(columns(&trace["bad_ports"], &["node", "port"]), json!([["leaf001", 6]]));

    rig.console("Unlink \"leaf001\"[2]");
    assert!(rig.fabric("trace 1 12").text(1).contains("ends at leaf001 port 2, which is down"));
    rig.console("ReLink \"leaf001\"");
    assert_eq!(rig.fabric("trace 1 12 --json").json(1)["outcome"], "inactive_link");
    let inactive = &rig.fabric("errors --json").json(1)["inactive_links"];
    assert_eq!(
        columns(inactive, &["node", "port", "state"]),
        json!([["leaf001", 2, "Initialize"]])
    );

    rig.route("ftree", "");
    rig.console("Unlink \"leaf002\"[5]");
    let routes = rig.fabric("routes --json").json(1);
    assert_eq!(routes["broken_host_pairs"], 2 * 24);
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn a_subnet_without_a_manager_can_be_discovered_and_is_not_clean() {
    let rig = Rig::start(&fat_tree(""));
    let from_switch = Ended::of(rig.fabric_command("discover --json").env("SIM_HOST", "spine000"));
    assert_eq!(from_switch.json(0)["summary"]["links"], 24);
    rig.write("saved", "earlier counters");
    assert_eq!(rig.fabric("errors --json --save-baseline saved").json(1)["ports_checked"], 0);
    assert_eq!(rig.read("saved"), "earlier counters");
    assert_eq!(rig.fabric("routes --json").json(1)["complete"], false);
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn a_named_device_is_used_or_refused_and_never_replaced() {
    let rig = small_tree();
    assert_eq!(
        rig.fabric("ports --json --device ibsim0:1").json(0)["node"]["description"],
        "host0000"
    );
    for device in ["absent0", "ibsim0:7"] {
        let ran = rig.fabric(&format!("ports --device {device}"));
        ran.assert_refusal(1, &["there is no InfiniBand port"]);
    }
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn a_saved_topology_is_held_against_the_live_ports() {
    let narrow =
        |line: &str| match line.contains("\"host0003\" lid") || line.contains("\"leaf000\"[4]") {
            true => line.replace("4xEDR", "1xSDR"),
            false => line.to_owned(),
        };
    let rig =
        Rig::routed(&fat_tree("").split_inclusive('\n').map(narrow).collect::<String>(), "ftree");
    rig.write("saved", &rig.tool("iblinkinfo"));
    let slow = &rig.fabric("errors --json --topology saved").json(1)["slow_links"];
    assert_eq!(columns(slow, &["rate"]), json!([["1xSDR"]]));
    let errors =
        |status| rig.fabric("errors --json --topology saved --allow-slow-links").json(status);
    errors(0);

    rig.console("Unlink \"leaf002\"[5]");
    rig.route("ftree", "");
    rig.fabric("errors --allow-slow-links").text(0);
    assert_eq!(
        columns(&errors(1)["inactive_links"], &["state", "peer_state"]),
        json!([["Down", "Down"]])
    );
    rig.console("Unlink \"leaf001\"[2]");
    assert_eq!(columns(&errors(1)["failures"], &["node", "port"]), json!([["leaf001", 2]]));
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn a_silent_way_back_or_a_silent_port_in_a_drawing_is_not_fine() {
    let rig = small_tree();
    rig.console("Error \"spine000\" 100 25");
    let trace = rig.fabric("trace 1 12 --retries 2 --json").json(1);
    assert_eq!([&trace["outcome"], &trace["reverse"]["outcome"]], ["delivered", "unknown"]);
    rig.console("Error \"host0005\"[1] 100 18");
    let found = rig.fabric("discover --svg picture --retries 2 --json").json(1);
    assert_eq!(columns(&found["failures"], &["node"]), json!([["host0005"]]));
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn a_saved_baseline_keeps_the_ports_that_a_sweep_missed() {
    let rig = small_tree();
    rig.set_counter("host0003", 1, "SymbolErrorCounter", 500);
    rig.fabric("errors --save-baseline saved").text(1);
    rig.console("Error \"host0003\"[1] 100 18");
    rig.fabric("errors --retries 1 --save-baseline saved").text(1);
    rig.fabric("errors --retries 1 --baseline saved --save-baseline next").text(1);
    rig.console("Error \"host0003\"[1] 0 18");
    assert_eq!(rig.fabric("errors --json --baseline next").json(0)["baseline"]["ports_missing"], 0);
}

#[test]
#[ignore = "needs ibsim, OpenSM and infiniband-diags: run scripts/test"]
fn updn_with_one_root_is_healthy_though_some_switches_go_the_long_way() {
    let net = fat_tree("--pods 2 --leaves 2 --spines 2 --cores 2 --hosts 2 --radix 4");
    let topology: eagerlink::fabric::Topology = net.parse().unwrap();
    let root = topology.nodes().find(|node| node.description().starts_with("core")).unwrap();
    let rig = Rig::start(&net);
    rig.write("roots", &format!("{:#018x}\n", root.guid()));
    rig.route("updn", "--root_guid_file roots");
    assert!(rig.fabric("routes --json").json(0)["unused_detours"].as_u64() > Some(0));
}
