use eagerlink::params::{
    GateDecision, GateFacts,
    InOrderAnswer::{self, CannotAsk, No, Yes},
    Settings,
};

use crate::{PART, VENDOR, assert_mentions, own_section, settings_from, with_files};

const VOUCHED: &str = "use_eager_rdma = 1\nin_order_placement = guaranteed";

fn facts(answer: InOrderAnswer, host: &str) -> GateFacts {
    GateFacts::new(answer).with_host_arch(host.parse().unwrap()).with_out_of_order_placement(false)
}

fn on_x86(settings: &Settings, answer: InOrderAnswer) -> GateDecision {
    settings.eager_gate(&facts(answer, "x86_64"))
}

/// Whether the gate opens on a yes, on a no, and where the device cannot be asked.
fn opens(settings: &Settings) -> [bool; 3] {
    [Yes, No, CannotAsk].map(|answer| on_x86(settings, answer).is_open())
}

#[test]
fn of_all_combinations_only_these_open_the_gate() {
    let mut open = Vec::new();
    for permitted in [0, 1] {
        for placement in ["query", "guaranteed", "never"] {
            let settings = settings_from(&format!(
                "use_eager_rdma = {permitted}\nin_order_placement = {placement}"
            ));
            for (answer, host) in [Yes, No, CannotAsk]
                .into_iter()
                .flat_map(|answer| [(answer, "x86_64"), (answer, "aarch64")])
            {
                for vetoes in 0..8 {
                    let facts = facts(answer, host)
                        .with_reliable_connection(vetoes & 1 == 0)
                        .with_relaxed_ordering(vetoes & 2 != 0)
                        .with_out_of_order_placement(vetoes & 4 != 0);
                    if settings.eager_gate(&facts).is_open() {
                        open.push((permitted, placement, answer, host, vetoes));
                    }
                }
            }
        }
    }
    let expected = [
        (1, "query", Yes, "x86_64", 0),
        (1, "query", Yes, "aarch64", 0),
        (1, "guaranteed", Yes, "x86_64", 0),
        (1, "guaranteed", CannotAsk, "x86_64", 0),
    ];
    assert_eq!(open, expected);
}

#[test]
fn a_reason_names_the_lines_behind_it() {
    let vouched = settings_from(VOUCHED);
    assert_mentions(on_x86(&vouched, CannotAsk), &["is on", "1.ini:4", "guaranteed (1.ini:5)"]);
    assert_mentions(on_x86(&vouched, No), &["is off", "answers no", "1.ini:5"]);
    assert_mentions(vouched.eager_gate(&facts(CannotAsk, "arm64")), &["in_order_hosts", "aarch64"]);
    let permitted = settings_from("use_eager_rdma = 1");
    assert_mentions(on_x86(&permitted, CannotAsk), &["(1.ini:4) is no guarantee", "query"]);
    assert_mentions(on_x86(&settings_from(""), Yes), &["not permitted", "vendor 0xabc, part 5"]);
}

#[test]
fn a_guarantee_holds_on_the_listed_hosts_alone() {
    let settings = settings_from(&format!("{VOUCHED}\nin_order_hosts = ARM64, ppc64le"));
    let opens_on = |host| settings.eager_gate(&facts(CannotAsk, host)).is_open();
    assert_eq!(["aarch64", "powerpc64", "x86_64"].map(opens_on), [true, true, false]);
}

#[test]
fn a_call_can_turn_the_ring_off_and_never_on() {
    let off = with_files(&[&own_section(VOUCHED)]).disable_eager_rdma();
    for builder in [off, with_files(&[])] {
        let params = builder.set("use_eager_rdma", "1").load().unwrap();
        assert_mentions(&params.warnings()[0], &["can only turn eager RDMA off"]);
        assert_eq!(opens(&params.settings(VENDOR, PART)), [false; 3]);
    }
}

#[test]
fn shipped_files_give_each_family_its_verdict() {
    let params = with_files(&[]).load().unwrap();
    let expect = |vendor, parts: &[u32], verdicts| {
        for &part in parts {
            let settings = params.settings(vendor, part);
            assert_eq!(opens(&settings), verdicts, "{vendor:#x}, {part}");
            assert_mentions(on_x86(&settings, CannotAsk), &["hca-params/"]);
        }
    };
    let (vouched, asked, shut) = ([true, false, true], [true, false, false], [false; 3]);
    for vendor in [0x2c9, 0x5ad, 0x66a, 0x8f1, 0x1708, 0x3ba] {
        expect(vendor, &[23108, 25208, 25218, 25204, 24204], vouched);
    }
    expect(0x2c9, &[4099, 4100, 4103, 26428], shut);
    expect(0x2c9, &Vec::from_iter(4113..=4127), asked);
    expect(0x2c9, &[4129, 4131, 4133, 41682, 41683, 41686, 41692, 41695], asked);
    expect(0x73686d, &[0], asked);
    expect(0x73696d, &[0], asked);
    let others = [
        (0x14e4, 0x1750),
        (0x8086, 0x1592),
        (0x1175, 9456),
        (0x1175, 29474),
        (0x1425, 0x6407),
        (0x5076, 0),
        (0x1ded, 4223),
        (0x19e5, 0xa222),
    ];
    for (vendor, part) in others {
        expect(vendor, &[part], shut);
    }
}

#[test]
fn permission_alone_opens_nothing_on_rxe_siw_or_efa() {
    for (vendor, part) in [(0xffffff, 0), (0x626d74, 1), (0x626d74, 907), (0x1d0f, 0xefa1)] {
        let ids = format!("[x]\nvendor_id = {vendor}\nvendor_part_id = {part}\n");
        let settings =
            |keys| with_files(&[&format!("{ids}{keys}")]).load().unwrap().settings(vendor, part);
        let permitted = settings("use_eager_rdma = 1");
        assert_eq!(opens(&permitted), [false; 3]);
        assert_mentions(on_x86(&permitted, CannotAsk), &["never (hca-params/"]);
        assert_eq!(opens(&settings(VOUCHED)), [true, false, true]);
    }
}
