//! What the commands make of operators' files: a verdict covers only what was checked.

use std::{fs, os::unix::fs::symlink};

use serde_json::{Value, json};

use crate::{LEAF0, SPINE0, SPINE1, commands::columns, common::Folder, fixture, rerouted};

const FAILED: &str = "ibroute: iberror: failed: dump tables: linear forwarding table get failed\n";

/// What `ibroute` prints for each switch. The last one is leaf000's.
fn listings() -> Vec<String> {
    let text = fixture("dump_fts.txt").replace("slid 0;", "slid 65535;");
    let mut listings: Vec<_> = text.split_inclusive("dumped \n").map(String::from).collect();
    listings.retain(|listing| listing.contains("Unicast"));
    listings.sort_by_key(|listing| listing.contains("(leaf000):"));
    listings
}

/// The listings in `each/`, with leaf000's changed.
fn one_file_for_each_switch(change: impl Fn(&str) -> String) -> Folder {
    let (files, mut listings) = (Folder::with_tables(""), listings());
    listings[4] = change(&listings[4]);
    fs::create_dir(files.path("each")).unwrap();
    for (number, listing) in listings.iter().enumerate() {
        files.write(&format!("each/{number}"), listing);
    }
    files
}

fn head(listing: &str, rows: usize) -> String {
    listing.split_inclusive('\n').take(3 + rows).collect()
}

fn counts(report: &Value) -> Value {
    json!([report["unreachable"], report["unchecked"], report["complete"]])
}

#[test]
fn tables_may_be_several_files_or_a_folder_and_the_lids_may_stand_anywhere() {
    let files = one_file_for_each_switch(str::to_owned);
    let glob = "each/0 each/1 each/2 each/3 each/4";
    files.write("each/notes", "taken on Monday\n");
    for tables in [glob, "each"] {
        assert_eq!(files.fabric(&format!("routes --json --tables {tables}")).json(0)["routes"], 55);
    }
    assert!(files.fabric("routes --tables each").stderr.contains("notes: line 1: the file has no"));
    for line in [
        format!("1 6 --tables {glob}"),
        format!("--tables {glob} 1 6"),
        format!("1 --tables {glob} 6"),
        "--tables each 1 --retries 1 6".into(),
    ] {
        let trace = files.fabric(&format!("trace --json {line}")).json(0);
        assert_eq!([&trace["from"]["lid"], &trace["to_lid"]], [1, 6], "{line}");
    }
    assert!(files.fabric("trace --tables each 1").stderr.contains("<TO_LID>"));
}

#[test]
fn a_listing_in_which_the_tool_failed_gives_the_rows_that_it_has() {
    let routes = |status, change: &dyn Fn(&str) -> String| {
        one_file_for_each_switch(change).fabric("routes --tables each --json").json(status)
    };
    let whole = routes(0, &|listing| head(listing, 11) + FAILED);
    assert_eq!((counts(&whole), &whole["skipped_lines"]), (json!([0, 0, true]), &json!(1)));
    assert_eq!(counts(&routes(1, &|listing| head(listing, 9) + FAILED)), json!([0, 2, false]));

    let at_once = "SubnGet() failed; MAD status 0x0 AM 0x0\n";
    let nothing = routes(1, &|listing| at_once.to_owned() + &head(listing, 0));
    assert_eq!(counts(&nothing), counts(&routes(1, &|_| FAILED.into())));
    assert_eq!(counts(&nothing), counts(&routes(1, &|_| String::new())));
    assert_eq!(nothing["unreachable"], 0);
    routes(0, &|listing| head(listing, 3) + FAILED + listing);

    // Without the tool's word for it, or inside a row, it is a cut.
    for cut in
        [head(&listings()[4], 11), at_once.to_owned() + &head(&listings()[4], 4) + "0x0005 00"]
    {
        let ran = one_file_for_each_switch(|_| cut.clone()).fabric("routes --tables each");
        ran.assert_refusal(2, &["cut short"]);
    }
}

#[test]
fn a_block_that_dump_fts_could_not_read_is_unchecked_whatever_it_printed() {
    let failure = "SubnGet(LFT) failed on switch 'leaf000' DR path slid 0; dlid 0; 0,1 Node GUID \
                   0x2c90300200000 SMA LID 2; MAD status 0x0 AM 0x0\n";
    let files = Folder::with_tables(&(failure.to_owned() + &fixture("dump_fts.txt")));
    let report = files.fabric("routes --tables tables --json").json(1);
    assert!(report["unchecked"].as_u64() > Some(9) && report["unreachable"] == 0, "{report}");
}

#[test]
fn a_trace_whose_way_back_was_not_read_is_not_fine() {
    let files = Folder::with_tables(&fixture("ibroute.txt"));
    files.fabric("trace 1 4 --tables tables").text(0);
    let trace = files.fabric("trace 1 7 --tables tables --json").json(1);
    let found = json!([trace["outcome"], trace["reverse"]["outcome"], trace["complete"]]);
    assert_eq!(found, json!(["delivered", "unknown", false]));
}

#[test]
fn a_failed_query_in_a_dump_makes_it_incomplete_unless_its_answer_is_there() {
    for name in ["ibnetdiscover.txt", "ibnetdiscover-p.txt", "iblinkinfo.txt"] {
        let discover = |message: &str, status| {
            let files = Folder::with_subnet(&format!("{message}\n{}", fixture(name)), "");
            let found = files.fabric("discover --json").json(status);
            assert_eq!(json!([found["complete"], found["skipped_lines"]]), json!([status == 0, 1]));
            found
        };
        let failed = |query| {
            format!("src/query_smp.c:186; umad (DR path slid 0; dlid 0; {query}) bad status 110")
        };
        discover(&failed("0,1,4 Attr 0x11:0"), 0);
        discover(&failed("0,1 Attr 0xff90:5"), 0);
        discover("ibwarn: [7] mad_rpc: _do_madrpc failed; dport (Lid 40)", 1);
        for query in ["0,1,5 Attr 0x11:0", "0,1 Attr 0x15:5"] {
            let failures = &discover(&failed(query), 1)["failures"];
            assert_eq!(columns(failures, &["node", "port"]), json!([["leaf000", 5]]), "{name}");
        }
    }
}

#[test]
fn a_topology_that_gives_a_port_two_lids_guids_or_rates_is_read_and_not_called_complete() {
    for (name, from, to, warning) in [
        ("ibnetdiscover.txt", "\"host0004\" lid 10", "\"host0004\" lid 12", "has LID 12 here"),
        ("ibnetdiscover.txt", "(2c90300100041) \t\t", "(2c90300100049) \t\t", "has GUID 0x"),
        ("ibnetdiscover.txt", "lid 10 4xEDR", "lid 10 1xEDR", "1xEDR"),
        ("ibnetdiscover.txt", "caguid=0x2c90300100040", "caguid=0x2c90300100050", "to both"),
        ("ibnetdiscover-p.txt", "4x EDR", "4x FDR", "4xFDR"),
        ("opensm-subnet.lst", "LID:0002", "LID:0020", "in another line"),
    ] {
        let files =
            Folder::with_subnet(&fixture(name).replacen(from, to, 1), &fixture("opensm.fdbs"));
        for line in
            ["discover", "routes --tables tables", "trace 1 6 --tables tables", "ports --lid 1"]
        {
            let ran = files.fabric(&format!("{line} --json"));
            assert!(ran.stderr.contains(warning), "{to}: {ran:?}");
            assert_eq!(ran.json(1)["complete"], false);
        }
    }
}

#[test]
fn routes_that_no_host_uses_are_counted_and_are_no_fault() {
    let routes = |changes: &[_], status| {
        let files = Folder::with_tables(&rerouted(changes));
        let report = files.fabric("routes --tables tables --json").json(status);
        ["unreachable", "unused_missing", "longer_than_minimal", "unused_detours"]
            .map(|key| report[key].clone())
    };
    // Hosts reach LID 6 through spine000, and LID 8 through spine001.
    assert_eq!(routes(&[(SPINE1, 6, 255)], 0), [1, 1, 0, 0]);
    assert_eq!(routes(&[(SPINE1, 6, 1)], 0), [0, 0, 1, 1]);
    assert_eq!(routes(&[(SPINE0, 6, 255)], 1)[1], 0);
    // A dead end is never an engine's choice, and hosts must reach the next switch.
    assert_eq!(routes(&[(SPINE1, 6, 5)], 1), [1, 0, 0, 0]);
    assert_eq!(routes(&[(LEAF0, 7, 255)], 1), [1, 0, 0, 0]);
}

#[test]
fn a_node_name_map_renames_nodes_in_every_format() {
    let map = "# rack A\r\n0x0002C90300200000\t\"top, #1\" # moved\r\n 0x2c90300100000 login 1 \r\n\
               0x2c90300200000 \"second thoughts\"\r\n0x99 \"sold\"";
    for name in ["ibnetdiscover.txt", "ibnetdiscover-p.txt", "iblinkinfo.txt", "opensm-subnet.lst"]
    {
        let files = Folder::with_subnet(&fixture(name), &fixture("opensm.fdbs"));
        files.write("map", map);
        let trace = files.fabric("trace 1 4 --tables tables --node-name-map map --json").json(0);
        assert_eq!(
            columns(&trace["path"], &["node"]),
            json!([["login 1"], ["top, #1"], ["host0001"]])
        );
        assert!(files.fabric("ports --lid 2 --node-name-map map").text(0).contains("top, #1"));
        assert!(
            files.fabric("discover --node-name-map net").stderr.contains("expected a node GUID")
        );
    }
}

/// Two hosts, each with one port GUID and LID on two planes.
fn planes(plane_2_sends_lid_12_to: u8) -> Folder {
    let (mut net, mut tables) = (String::new(), String::new());
    for plane in [1, 2] {
        let mut cable = |near: String, far: String, [a, b]: [&str; 2]| {
            net += &format!("{near} 1x XDR - {far} ( '{a}' - '{b}' )\n");
        };
        let (name, switch) =
            (format!("plane{plane}"), |lid, port| format!("SW {lid} {port} 0x{lid}00"));
        cable(switch(plane, 3), switch(3 - plane, 3), [&name, "plane"]);
        for host in [2, 1] {
            cable(switch(plane, host), format!("CA 1{host} {plane} 0x{host}0"), [&name, "host"]);
        }
        for host in [2, 1] {
            cable(format!("CA 1{host} {plane} 0x{host}0"), switch(plane, host), ["host", &name]);
        }
        let last = if plane == 2 { plane_2_sends_lid_12_to } else { 2 };
        tables += &format!("Unicast lids [0x0-0xc] of switch Lid {plane} guid 0x{plane}00 (s):\n");
        tables += &format!("0x0001 3\n0x0002 3\n0x000b 1\n0x000c {last}\n4 valid lids dumped\n");
    }
    Folder::with_subnet(&net, &tables)
}

#[test]
fn the_planes_of_a_port_are_one_owner_and_each_is_checked() {
    let healthy = planes(2);
    let ran = healthy.fabric("routes --tables tables --json");
    assert_eq!(ran.stderr, "");
    assert_eq!(ran.json(0)["host_pairs_by_hops"], json!({ "2": 4 }));
    let trace = healthy.fabric("trace 11 12 --tables tables --json").json(0);
    assert_eq!(columns(&trace["other_planes"], &["hops", "minimal_hops"]), json!([[2, 2], [2, 2]]));
    assert!(!healthy.fabric("routes --tables tables --fdbs").text(0).contains("No "));

    let broken = planes(1);
    assert_eq!(broken.fabric("routes --tables tables --json").json(1)["broken_host_pairs"], 1);
    broken.fabric("trace 11 12 --tables tables").text(1);
}

#[test]
fn no_spelling_of_an_input_is_written_over() {
    let files = one_file_for_each_switch(str::to_owned);
    symlink("net", files.path("soft")).unwrap();
    fs::hard_link(files.path("net"), files.path("hard")).unwrap();
    for line in [
        "discover --svg net",
        "discover --dot each/../net",
        "discover --svg soft",
        "discover --svg hard",
        "discover --svg new --dot ./new",
        "routes --tables each --fdbs each/0",
        "errors --save-baseline net",
        "errors --thresholds tables --save-baseline tables",
    ] {
        files.fabric(line).assert_refusal(2, &["same file"]);
    }
    assert_eq!(files.read("net"), fixture("ibnetdiscover.txt"));
}

#[test]
fn an_output_that_cannot_be_finished_leaves_the_old_file_and_nothing_else() {
    let files = Folder::with_tables("the old picture");
    let ran = files.in_shell(
        "trap '' XFSZ; ulimit -f 1; exec \"$0\" fabric discover --topology net --svg tables",
    );
    assert!(ran.code == Some(1) && ran.stderr.contains("cannot write tables"), "{ran:?}");
    assert_eq!(files.read("tables"), "the old picture");
    assert_eq!(files.as_ref().read_dir().unwrap().count(), 2);
}

#[test]
fn a_bad_m_key_in_the_environment_is_refused_and_not_shown() {
    let ran = Folder::with_tables("").in_shell("EAGERLINK_M_KEY=0xsecret \"$0\" fabric discover");
    assert!(
        ran.code == Some(2)
            && ran.stderr.contains("EAGERLINK_M_KEY")
            && !ran.stderr.contains("secret")
    );
}
