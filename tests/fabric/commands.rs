//! The `fabric` commands on files.

use std::process::Command;

use serde_json::{Value, json};

use crate::{
    SPINE0,
    common::{EAGERLINK, Ended, Folder},
    detour, fixture, rerouted,
};

/// The values of `keys` in each object of an array.
pub fn columns(objects: &Value, keys: &[&str]) -> Value {
    let row = |object: &Value| keys.iter().map(|&key| object[key].clone()).collect::<Value>();
    objects.as_array().unwrap().iter().map(row).collect()
}

/// The commands on the files `net` and `tables`.
impl Folder {
    pub fn with_subnet(topology: &str, tables: &str) -> Self {
        Self::with(&[("net", topology), ("tables", tables)])
    }

    pub fn with_tables(tables: &str) -> Self {
        Self::with_subnet(&fixture("ibnetdiscover.txt"), tables)
    }

    /// Runs a script, in which `$0` is the command.
    pub fn in_shell(&self, script: &str) -> Ended {
        Ended::of(Command::new("sh").args(["-c", script, EAGERLINK]).current_dir(self))
    }

    pub fn fabric(&self, line: &str) -> Ended {
        let arguments = ["fabric"].into_iter().chain(line.split(' ')).chain(["--topology", "net"]);
        Ended::of(Command::new(EAGERLINK).args(arguments).current_dir(self))
    }
}

#[test]
fn discover_counts_and_lists_the_nodes() {
    let files = Folder::with_tables("");
    let found = files.fabric("discover --json").json(0);
    assert_eq!(found["summary"], json!({ "switches": 5, "cas": 6, "routers": 0, "links": 12 }));
    assert_eq!(found["nodes"][0]["ports"][2]["peer"]["node"], "spine000");
    assert!(files.fabric("discover --list").text(0).ends_with("5 switches, 6 CAs, 12 links\n"));
}

#[test]
fn ports_finds_a_node_by_lid_or_by_route() {
    let files = Folder::with_tables("");
    let spine = files.fabric("ports --path 0,1,4 --json").json(0);
    assert_eq!(spine["node"]["description"], "spine001");
    assert_eq!(columns(&spine["ports"], &["port"]), json!([[1], [2], [3], [4], [5]]));
    assert_eq!(files.fabric("ports --lid 9 --json").json(0), spine);
}

#[test]
fn trace_counts_links_and_goes_both_ways() {
    let trace = Folder::with_tables(&detour()).fabric("trace 2 0x8 --tables tables --json").json(0);
    assert_eq!([&trace["hops"], &trace["minimal_hops"], &trace["reverse"]["hops"]], [5, 3, 3]);
    let expected = json!([
        ["leaf000", null, 4],
        ["spine001", 1, 3],
        ["leaf002", 4, 3],
        ["spine000", 3, 2],
        ["leaf001", 3, 2],
        ["host0003", 1, null],
    ]);
    assert_eq!(columns(&trace["path"], &["node", "in_port", "out_port"]), expected);
}

#[test]
fn trace_fails_if_only_the_acknowledgements_are_lost() {
    let text = Folder::with_tables(&rerouted(&[(SPINE0, 1, 255)]))
        .fabric("trace 1 6 --tables tables")
        .text(1);
    assert!(text.contains("(LID 6): arrives in 4 hops"), "{text}");
    assert!(text.contains("(LID 1): ends at spine000, which has no entry for LID 1"), "{text}");
}

#[test]
fn routes_exits_1_for_each_fault_and_for_an_incomplete_check() {
    for (tables, status, counts) in [
        (fixture("opensm-lfts.dump"), 0, [0, 0, 0]),
        (rerouted(&[(SPINE0, 6, 1)]), 1, [3, 0, 0]),
        (rerouted(&[(SPINE0, 6, 5)]), 1, [0, 3, 0]),
        (detour(), 1, [0, 0, 2]),
        (fixture("ibroute.txt"), 1, [0, 0, 0]),
    ] {
        let report =
            Folder::with_tables(&tables).fabric("routes --tables tables --json").json(status);
        assert_eq!(["loops", "unreachable", "longer_than_minimal"].map(|key| &report[key]), counts);
    }
    let text =
        Folder::with_tables(&detour()).fabric("routes --tables tables --allow-detours").text(0);
    assert!(text.contains("leaf000 (LID 2) to host0003 port 1 (LID 8) arrives in 5 hops, where 3"));
}

#[test]
fn routes_writes_fdbs_to_standard_output_or_a_file() {
    let files = Folder::with_tables(&fixture("dump_fts.txt"));
    assert_eq!(files.fabric("routes --fdbs --tables tables").text(0), fixture("opensm.fdbs"));
    files.fabric("routes --fdbs out --tables tables --json").json(0);
    assert_eq!(files.read("out"), fixture("opensm.fdbs"));
}

#[test]
fn bad_usage_and_bad_files_exit_2_with_nothing_on_standard_output() {
    let files = Folder::with_tables(&fixture("opensm.fdbs")[..1000]);
    for (line, cause) in [
        ("routes --tables tables --json", "tables: line 35"),
        ("routes", "give --tables"),
        ("errors --thresholds tables", "tables: line 1"),
        ("errors --baseline tables", "tables: line 1"),
        ("discover --svg --json", "--json needs standard output"),
        ("discover --svg --dot", "only one of"),
        ("ports --lid 99", "LID 99"),
        ("ports --path 0,1,5", "no link at port 5"),
    ] {
        files.fabric(line).assert_refusal(2, &[cause]);
    }
}

#[test]
fn counter_flags_warn_where_no_counter_is_read() {
    let files = Folder::with_tables(&fixture("opensm.fdbs"));
    for line in ["trace 1 6 --tables tables", "discover"] {
        let ran = files.fabric(&format!("{line} --thresholds /dev/null"));
        assert!(ran.code == Some(0) && ran.stderr.contains("have no effect"), "{ran:?}");
        assert_eq!(files.fabric(line).stderr, "");
    }
}

#[test]
fn drawings_mark_a_link_that_is_slower_than_the_rest() {
    let slow = |line: &str| match line.contains("'spine001'") && line.contains("'leaf002'") {
        true => line.replace("4x EDR", "1x EDR") + "\n",
        false => line.to_owned() + "\n",
    };
    let files = Folder::with_subnet(
        &fixture("ibnetdiscover-p.txt").lines().map(slow).collect::<String>(),
        "",
    );
    for (line, mark) in [("discover --svg", "class=\"bad\""), ("discover --dot", "penwidth")] {
        let drawing = files.fabric(line).text(0);
        let marked: Vec<_> = drawing.lines().filter(|line| line.contains(mark)).collect();
        assert_eq!(marked.len(), 1, "{drawing}");
        assert!(marked[0].contains("leaf002 port 4, cabled to spine001 port 3: 1xEDR, not 4xEDR"));
    }
}
