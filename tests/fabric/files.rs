//! Topology and table files: whole, untidy, cut short and foreign.

use eagerlink::{
    Error, ErrorKind,
    fabric::{Baseline, Counter, NodeKind, Tables, Thresholds, Topology},
    units::Lid,
};
use proptest::prelude::*;

use crate::{fixture, links, tree};

const TOPOLOGIES: [&str; 5] = [
    "ibnetdiscover.txt",
    "ibnetdiscover-p.txt",
    "opensm-subnet.lst",
    "iblinkinfo.txt",
    "iblinkinfo-line.txt",
];
const TABLES: [&str; 3] = ["opensm.fdbs", "opensm-lfts.dump", "dump_fts.txt"];

fn as_fdbs(topology: &Topology, text: &str) -> Result<String, Error> {
    let mut written = Vec::new();
    Tables::parse(topology, text)?.write_fdbs(&mut written)?;
    Ok(String::from_utf8(written).unwrap())
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, parts: &[&str]) {
    crate::common::assert_fails(result, ErrorKind::InvalidInput, parts);
}

fn untidy(text: &str) -> Vec<String> {
    let warnings = "\nibwarn: [4711] mad_rpc: _do_madrpc failed; dport (Lid 9)\n\
                    src/query_smp.c:197; umad (DR path slid 0; dlid 0; 0,1,3 Attr 0x11:0) bad status 110\n";
    let (head, tail) = text.split_at(text.len() / 2);
    vec![
        text.to_owned(),
        text.replace('\n', "\r\n"),
        text.replace('\n', "\r"),
        text.replace('\t', ""),
        format!("=~= log =~=\r\n{text}\rswitch [standalone] (config) # "),
        format!("\x1b]0;root\x07\x1b[?2004h[root@a ~]# lz\x08s\n{text}[root@a ~]# exit\nlogout\n"),
        text.replace('\n', "\n\n \t\n"),
        text.replace('\n', warnings),
        text.replace('\t', "    ").replace('\n', "  \n  "),
        text.trim_end().to_owned(),
        text.replace(' ', "\u{a0}"),
        text.replace("0x", "\x1b[01;31m\x1b[K0x\x1b[m\x1b[K"),
        format!("\u{feff}{text}"),
        format!("[root@login1 ~]# ./collect\nTaken before the upgrade\n{text}"),
        format!("{head}ibwarn: [4711] _do_madrpc: recv failed: Connection timed out\n{tail}"),
    ]
}

/// Every cut at the end of a line, every cut in the last line, and a sample of the others.
fn cuts(text: &str) -> impl Iterator<Item = &str> {
    let is_tried =
        |&end: &usize| end % 23 == 0 || text[..end].ends_with('\n') || end + 90 > text.len();
    (0..text.len()).filter(is_tried).map(|end| &text[..end])
}

#[test]
fn every_topology_format_gives_the_same_links_however_untidy() {
    let expected = links(&tree());
    assert_eq!(expected.len(), 12);
    assert!(expected[0].starts_with("host0000 port 1 2c90300100001 Some(Lid(1))"));
    for name in TOPOLOGIES {
        for text in untidy(&fixture(name)) {
            let topology: Topology = text.parse().unwrap();
            assert_eq!(
                (topology.nodes().len(), links(&topology)),
                (11, expected.clone()),
                "{text}"
            );
            assert!(topology.is_complete() && topology.warnings().is_empty());
        }
    }
}

#[test]
fn every_table_format_gives_opensms_own_dump_however_untidy() {
    for topology in TOPOLOGIES.map(|name| fixture(name).parse().unwrap()) {
        for text in TABLES.iter().flat_map(|name| untidy(&fixture(name))) {
            assert_eq!(as_fdbs(&topology, &text).unwrap(), fixture("opensm.fdbs"), "{text}");
        }
    }
}

#[test]
fn encoding_and_letter_case_make_no_difference() {
    type Save = fn(&str) -> Vec<u8>;
    fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
        format!("\u{feff}{}", text.replace('\n', "\r\n")).encode_utf16().flat_map(unit).collect()
    }
    let ways: [Save; 5] = [
        |text| utf16(text, u16::to_le_bytes),
        |text| utf16(text, u16::to_be_bytes),
        |text| [b"# Z\xfcrich\n", text.as_bytes()].concat(),
        |text| text.to_uppercase().into(),
        |text| text.to_lowercase().into(),
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    for way in ways {
        let saved = |text: &str| std::fs::write(&file, way(text)).map(|()| file.path()).unwrap();
        for name in TOPOLOGIES {
            let topology = Topology::read(saved(&fixture(name))).unwrap();
            assert_eq!(
                links(&topology).concat().to_lowercase(),
                links(&tree()).concat().to_lowercase()
            );
            assert!(topology.is_complete());
        }
        for name in TABLES {
            let fdbs =
                Tables::read(&tree(), [saved(&fixture(name))]).unwrap().fdbs().unwrap().to_string();
            assert_eq!(fdbs, fixture("opensm.fdbs"));
        }
        let baseline = fixture("baseline-1.txt");
        assert_eq!(Baseline::read(saved(&baseline)).unwrap().to_string(), baseline);
        let thresholds = Thresholds::read(saved("VL15Dropped=0x7\n")).unwrap();
        assert_eq!(thresholds.get(Counter::VL15Dropped), Some(7));
    }
}

#[test]
fn iblinkinfo_may_list_only_switches_and_tells_of_a_neighbour_that_was_silent() {
    let text = fixture("iblinkinfo.txt");
    let is_switchs = |line: &&str| !line.starts_with("CA:") && !line.trim().starts_with("0x");
    let switches: Topology =
        text.split_inclusive('\n').filter(is_switchs).collect::<String>().parse().unwrap();
    assert_eq!(
        (switches.nodes().len(), switches.links().count(), switches.is_complete()),
        (11, 12, false)
    );

    let down = "               Down/ Polling)==>             [  ] \"\" ( )";
    let silent = "4X 25.78125 Gbps Active/  LinkUp)==>      \"Port not available\"";
    let topology: Topology = text.replacen(down, silent, 1).parse().unwrap();
    assert_eq!(topology.failures().next().unwrap().port().unwrap().number(), 5);
}

#[test]
fn a_topology_is_written_as_ibnetdiscover_writes_it() {
    let original = fixture("ibnetdiscover.txt");
    let from_origin = |text: &str| text[text.find("# Initiated").unwrap()..].to_owned();
    assert_eq!(from_origin(&tree().to_string()), from_origin(&original));
}

#[test]
fn a_topology_that_is_cut_short_never_looks_whole() {
    let whole = links(&tree());
    for name in TOPOLOGIES {
        for cut in cuts(&fixture(name)) {
            match cut.parse::<Topology>() {
                Ok(read) => assert!(links(&read) == whole || !read.warnings().is_empty(), "{cut}"),
                refused => assert_refused(refused, &["line "]),
            }
        }
    }
}

#[test]
fn a_subnet_list_that_is_cut_where_its_links_close_does_not_pass_for_whole() {
    let text = fixture("opensm-subnet.lst");
    let lines: Vec<_> = text.lines().collect();
    let read = |numbers: &[usize]| -> Topology {
        numbers
            .iter()
            .map(|&number| format!("{}\n", lines[number - 1]))
            .collect::<String>()
            .parse()
            .unwrap()
    };
    let one_link = read(&[1, 2]);
    assert!(!one_link.is_complete() && one_link.warnings()[0].contains("cut short"));
    // Two hosts, and then their switch up to port 2 of 5.
    assert!(read(&[1, 6, 2, 3]).warnings()[0].contains("port 2 of its only switch"));
    // Nothing can follow here: the switch's lines are all in the file.
    assert_eq!(read(&[1, 2, 3, 6]).warnings(), [""; 0]);
}

#[test]
fn a_table_is_not_looked_up_by_a_node_of_another_topology() {
    let (ours, theirs) = (tree(), tree());
    let tables = Tables::parse(&ours, &fixture("opensm.fdbs")).unwrap();
    let port_for = |it: &Topology| tables.port_for(it.nodes().next().unwrap(), Lid::new(1));
    assert!(port_for(&ours).is_some() && port_for(&theirs).is_none());
}

#[test]
fn tables_that_are_cut_short_never_look_whole() {
    let topology = tree();
    for name in TABLES {
        let text = fixture(name);
        for cut in cuts(&text).filter(|cut| cut.trim_end() != text.trim_end()) {
            assert_refused(Tables::parse(&topology, cut), &["line "]);
        }
    }
}

#[test]
fn a_lost_line_is_noticed() {
    let without = |name, number: usize| {
        let mut lines: Vec<_> = fixture(name).lines().map(str::to_owned).collect();
        lines.remove(number - 1);
        lines.join("\n")
    };
    for (name, line) in TOPOLOGIES.into_iter().zip([12, 7, 7]) {
        assert_refused(without(name, line).parse::<Topology>(), &["which no line confirms"]);
    }
    let topology = tree();
    assert_refused(Tables::parse(&topology, &without("opensm.fdbs", 5)), &["line 5", "0x0003"]);
    assert_refused(Tables::parse(&topology, &without("dump_fts.txt", 5)), &["line 14", "count 10"]);
}

#[test]
fn a_foreign_file_is_refused_at_its_line() {
    let topology = tree();
    for name in TABLES {
        assert_refused(fixture(name).parse::<Topology>(), &["line 1: expected ibnetdiscover"]);
    }
    for name in TOPOLOGIES {
        assert_refused(
            Tables::parse(&topology, &fixture(name)),
            &["line ", "expected opensm.fdbs"],
        );
    }
    assert_refused("".parse::<Topology>(), &["no data"]);
    assert_refused("v\0e\0n\0".parse::<Topology>(), &["line 1", "UTF-16"]);
    assert_refused("x".repeat(100_000).parse::<Topology>(), &["line 1", "longer than"]);
    assert_refused(Topology::read("no-such-file"), &["cannot read no-such-file"]);
    let stray = fixture("opensm.fdbs").replacen("0x0004", "hello\n0x0004", 1);
    assert_refused(Tables::parse(&topology, &stray), &["line 6", "\"hello\""]);
    let other_subnet = fixture("opensm.fdbs").replace("200010", "999999");
    assert_refused(
        Tables::parse(&topology, &other_subnet),
        &["line 14", "no switch 0x0002c90300999999"],
    );
    assert_refused(
        Tables::parse(&topology, &fixture("opensm.fdbs").repeat(2)),
        &["line 66", "already"],
    );
}

#[test]
fn a_topology_that_contradicts_itself_is_refused() {
    let changed = |from, to| fixture("ibnetdiscover.txt").replacen(from, to, 1).parse::<Topology>();
    assert_refused(changed("30\"[3]", "30\"[2]"), &["another line contradicts"]);
    assert_refused(changed("[4]\t", "[6]\t"), &["line 14", "no port 6"]);
    assert_refused(changed("lmc 0", "lmc 8"), &["line 10"]);
    assert_refused(changed("lid 5 lmc", "lid 70000 lmc"), &["line 10"]);
}

#[test]
fn a_refusal_does_not_grow_with_a_description() {
    let name = "n".repeat(5000);
    for cables in ["[9] \"a\"[1]\n", "[1] \"a\"[1]\n\nHca 2 \"a\"\n"] {
        let text = format!("Switch 8 \"s\" # \"{name}\"\n{cables}");
        let error = text.parse::<Topology>().unwrap_err().to_string();
        assert!(error.contains("nnn") && error.len() < 400, "{error}");
    }
}

#[test]
fn ibroute_may_cover_some_switches_and_some_lids() {
    let topology = tree();
    let leaf = topology.port_with_lid(Lid::new(2)).unwrap().node();
    let tables = Tables::parse(&topology, &fixture("ibroute.txt")).unwrap();
    assert_eq!((tables.missing().count(), tables.port_for(leaf, Lid::new(8))), (4, Some(4)));
    let report = tables.check();
    // Five switches reach themselves, and leaf000 reaches its four neighbours.
    assert_eq!((report.unreachable, report.unchecked), (0, 55 - 5 - 4));

    let range = "Unicast lids [0x4-0x4] of switch Lid 2 guid 0x0002c90300200000 (leaf000):\n\
                 0x0004 002\n1 valid lids dumped";
    let report = Tables::parse(&topology, range).unwrap().check();
    assert_eq!((report.unreachable, report.unchecked), (0, 55 - 5 - 1));
}

#[test]
fn lines_picked_from_a_port_list_are_read_and_called_incomplete() {
    let text = fixture("ibnetdiscover-p.txt");
    let picked: Vec<_> = text.lines().filter(|line| line.contains("- 'spine001'")).collect();
    let topology: Topology = picked.join("\n").parse().unwrap();
    assert_eq!((topology.links().count(), topology.is_complete()), (3, false));
    assert!(topology.warnings()[0].contains("excerpt"));
}

#[test]
fn adapters_with_one_name_and_neighbouring_guids_stay_apart() {
    let (mut listed, mut linkinfo) = (String::new(), String::new());
    for (lid, port) in [(1, 2), (2, 1), (3, 2), (4, 1)] {
        let (adapter, switch) =
            (format!("CA {lid} {port} 0x1{lid}"), format!("SW 9 {} 0x20", 5 - lid));
        listed = format!("{listed}{adapter} 4x HDR - {switch} ( 'card' - 'leaf' )\n");
        let link = "==( 4X 53.125 Gbps Active/  LinkUp)==>";
        linkinfo = format!(
            "CA: card:\n0x1{lid} {lid} {port}[ ] {link} 9 {lid}[ ] \"leaf\" ( )\n{linkinfo}"
        );
    }
    for (lid, port) in [(1, 2), (2, 1), (3, 2), (4, 1)] {
        listed += &format!(
            "SW 9 {} 0x20 4x HDR - CA {lid} {port} 0x1{lid} ( 'leaf' - 'card' )\n",
            5 - lid
        );
    }
    for text in [listed, linkinfo] {
        let topology: Topology = text.parse().unwrap();
        assert_eq!((topology.nodes().len(), topology.links().count()), (3, 4), "{text}");
    }
}

#[test]
fn chassis_headings_routers_and_odd_names_are_read() {
    let text = r#"Chassis 1 (guid 0x20)
sysimgguid=0x20		# Chassis 1
switchguid=0x20(20)	# ISR9096 Line 2 Chip 1
Switch	24 "S-0000000000000020"		# " rack "7" lid 9 " enhanced port 0 lid 2 lmc 0
[13][ext 6]	"R-0000000000000010"[2](12) 		# "gw" lid 4 4xFDR10 s=4 w=2 v=4
Non-Chassis Nodes
rtguid=0x10
Rt	2 "R-0000000000000010"		# "gw"
[2](12) 	"S-0000000000000020"[13][ext 6]		# lid 4 lmc 2 " rack "7" lid 9 " lid 2 4xFDR10
"#;
    let topology: Topology = text.parse().unwrap();
    let router = topology.port_with_lid(Lid::new(7)).unwrap();
    let switch = router.peer().unwrap();
    assert_eq!((router.node().kind(), router.number(), router.guid()), (NodeKind::Router, 2, 0x12));
    assert_eq!(
        (switch.node().description(), switch.lid()),
        (r#" rack "7" lid 9 "#, Some(Lid::new(2)))
    );
    assert_eq!(switch.rate().unwrap().to_string(), "4xFDR10");
}

#[test]
fn an_old_subnet_list_without_speeds_is_read() {
    let old =
        fixture("opensm-subnet.lst").replace(" SPD=25", "").replace("DevID:0000", "DevID:A87C0000");
    let topology: Topology = old.parse().unwrap();
    let port = topology.port_with_lid(Lid::new(1)).unwrap();
    assert_eq!((port.rate().unwrap().to_string(), port.node().device_id()), ("4x".into(), 0xa87c));
    assert_eq!(links(&topology.to_string().parse().unwrap()), links(&topology));
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_file_is_read_or_refused_with_a_line(
        formats in (0..TABLES.len(), 0..TOPOLOGIES.len()),
        place in any::<prop::sample::Index>(),
        length in 0..4_usize,
        damage in r#"[0-9fx]{0,5}|[\]\[(){}"'#=\n é]"#,
        in_topology in any::<bool>(),
    ) {
        let mut texts = [fixture(TABLES[formats.0]), fixture(TOPOLOGIES[formats.1])];
        let text = &mut texts[usize::from(in_topology)];
        let start = place.index(text.len() - length);
        text.replace_range(start..start + length, &damage);
        let checked = texts[1].parse().and_then(|topology: Topology| {
            topology.to_string();
            Ok(Tables::parse(&topology, &texts[0])?.check().routes)
        });
        if checked.is_err() {
            assert_refused(checked, &["line "]);
        }
    }
}
