//! The commands as scripts use them. Variables are tested here, where each run has its own.

use std::{fs, process::Command};

use serde_json::{Value, json};

use crate::{
    assert_mentions,
    common::{EAGERLINK, Ended, Folder},
    default_section, own_section,
};

const EXPLAIN: &str = "params explain --vendor 0xabc --part 5";

/// `eagerlink`, run in the folder.
impl Folder {
    /// `line` is the arguments, after any `NAME=value` words as in a shell.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(EAGERLINK);
        command.env_clear().current_dir(self);
        let mut words = line.split_whitespace().peekable();
        while let Some(variable) = words.next_if(|word| word.contains('=')) {
            command.envs(variable.split_once('='));
        }
        command.args(words);
        command
    }

    pub fn run(&self, line: &str) -> Ended {
        Ended::of(&mut self.command(line))
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        self.run(&format!("{line} --json")).json(0)
    }
}

#[test]
fn check_reports_counts_and_warnings() {
    let text = default_section("") + &own_section("") + &own_section("mut = 256");
    let folder = Folder::with(&[("a.ini", &text), ("empty.ini", "")]);
    let warning = "a.ini:12: unknown key \"mut\" (did you mean mtu?) is ignored";
    let files = json!([
        { "path": "a.ini", "sections": 3, "id_pairs": 2, "warnings": [warning] },
        { "path": "empty.ini", "sections": 0, "id_pairs": 0, "warnings": [] },
    ]);
    assert_eq!(folder.json("params check a.ini empty.ini")["files"], files);
    assert_mentions(folder.run("params check --strict a.ini").expect(1).stderr, &[warning]);
}

#[test]
fn bad_input_exits_with_2_and_prints_no_result() {
    let folder = Folder::with(&[("bad.ini", &own_section("mtu = 9000"))]);
    let cases: [(String, &[&str]); 10] = [
        ("params check bad.ini gone.ini".into(), &["bad.ini:4:", "gone.ini"]),
        (format!("{EXPLAIN} --params gone.ini"), &["gone.ini"]),
        (format!("EAGERLINK_PARAMS=gone.ini {EXPLAIN}"), &["gone.ini", "EAGERLINK_PARAMS"]),
        (format!("EAGERLINK_RETRY_CNT=8 {EXPLAIN}"), &["EAGERLINK_RETRY_CNT", "0 to 7"]),
        (format!("{EXPLAIN} --retry-cnt -1"), &["0 to 7"]),
        (format!("{EXPLAIN} --host-arch vax"), &["x86_64"]),
        (format!("{EXPLAIN} --set in_order_placement=guaranteed"), &["params file"]),
        ("params explain".into(), &["--device"]),
        ("params explain --device shm --device-says-in-order".into(), &["cannot be used with"]),
        ("params explain --vendor 1".into(), &["--part"]),
    ];
    for (line, causes) in cases {
        folder.run(&format!("{line} --json")).assert_refusal(2, causes);
    }
}

#[test]
fn each_layer_beats_the_ones_below() {
    let [a, b, c] = [1, 2, 3].map(|count| own_section(&format!("retry_cnt = {count}")));
    let folder = Folder::with(&[("a", &a), ("b", &b), ("c", &c)]);
    let files = "EAGERLINK_PARAMS=a::b:";
    let cases = [
        (format!("EAGERLINK_RETRY_CNT= {EXPLAIN}"), 7, "built-in"),
        (format!("{files} {EXPLAIN}"), 2, "b:4"),
        (format!("{files} {EXPLAIN} --params a --params c"), 3, "c:4"),
        (format!("{files} EAGERLINK_RETRY_CNT=4 {EXPLAIN} --params c"), 4, "EAGERLINK_RETRY_CNT"),
        (format!("EAGERLINK_RETRY_CNT=4 {EXPLAIN} --retry-cnt 5"), 5, "a flag or API call"),
    ];
    for (line, value, source) in cases {
        let setting = &folder.json(&line)["settings"]["retry_cnt"];
        assert_eq!((&setting["value"], &setting["source"]), (&json!(value), &json!(source)));
    }
}

#[test]
fn explain_gives_the_numbers_that_the_device_gets() {
    let flags = "--ack-timeout 67ms --min-rnr-timer 1ms --rnr-retry infinite --set linger=1ms";
    let report = Folder::with(&[]).json(&format!("EAGERLINK_MAX_UNEXPECTED=1K {EXPLAIN} {flags}"));
    let keys = ["ack_timeout", "min_rnr_timer", "rnr_retry", "linger", "max_unexpected", "mtu"];
    let values = keys.map(|key| &report["settings"][key]["value"]);
    assert_eq!(json!(values), json!([14, 14, 7, 1_000_000, 1024, null]));
}

#[test]
fn variables_and_flags_shut_the_gate_and_never_open_it() {
    let folder = Folder::with(&[]);
    let connectx_6 = "params explain --vendor 0x2c9 --part 4123 --device-says-in-order";
    assert_eq!(folder.json(connectx_6)["eager_rdma"], true);
    let cases = [
        (format!("EAGERLINK_USE_EAGER_RDMA=0 {connectx_6}"), "EAGERLINK_USE_EAGER_RDMA"),
        (format!("MLX5_RELAXED_PACKET_ORDERING_ON=all {connectx_6}"), "MLX5_RELAXED_PACKET"),
        (format!("{connectx_6} --no-eager"), "turned off"),
        (format!("{connectx_6} --set in_order_placement=never"), "never (a flag"),
        (format!("EAGERLINK_IN_ORDER_PLACEMENT=never {connectx_6}"), "never (EAGERLINK_IN_ORDER"),
        (format!("EAGERLINK_USE_EAGER_RMDA=0 {connectx_6}"), "EAGERLINK_USE_EAGER_RMDA"),
        (format!("eagerlink_use_eager_rdma=0 {connectx_6}"), "eagerlink_use_eager_rdma"),
        (format!("EAGERLINK_NO_EAGER=1 {connectx_6}"), "EAGERLINK_NO_EAGER"),
        (format!("EAGERLINK_USE_EAGER_RDMA=1 {EXPLAIN} --device-says-in-order"), "not permitted"),
        ("EAGERLINK_IN_ORDER_PLACEMENT=guaranteed params explain --vendor 0x2c9 --part 4123 --host-arch x86_64".into(), "query"),
    ];
    for (line, reason) in cases {
        let report = folder.json(&line);
        assert_eq!(report["eager_rdma"], false, "{line}");
        assert_mentions(&report["reason"], &[reason]);
    }
}

#[test]
fn a_variable_that_does_nothing_warns() {
    let warnings = |variable: &str| Folder::with(&[]).run(&format!("{variable} {EXPLAIN}")).stderr;
    assert_mentions(warnings("EAGERLINK_USE_EAGER_RDMA=1"), &["can only turn eager RDMA off"]);
    assert_mentions(warnings("EAGERLINK_IN_ORDER_HOSTS=aarch64"), &["is ignored"]);
    assert_mentions(warnings("EAGERLINK_RETRY_COUNT=1"), &["did you mean EAGERLINK_RETRY_CNT?"]);
    assert_mentions(warnings("EAGERLINK_DEVCIE=shm"), &["did you mean EAGERLINK_DEVICE?"]);
    assert_mentions(warnings("EAGERLINK_COLOUR=red"), &["unknown variable EAGERLINK_COLOUR is"]);
    let manual = include_str!("../../docs/command-line.md");
    let documented = manual.split('`').filter(|it| it.starts_with("EAGERLINK_") && it.len() > 10);
    for name in documented.filter(|name| !name.contains(['<', '='])) {
        assert_eq!(warnings(&format!("{name}=/dev/null")), "");
    }
}

#[test]
fn check_says_which_sections_match_a_device_here() {
    let text = own_section("") + "[memory]\nvendor_id = 0x73686d\nvendor_part_id = 0";
    let folder = Folder::with(&[("a.ini", &text)]);
    let sections = json!([
        { "path": "a.ini", "line": 1, "name": "own", "default": false, "devices": [] },
        { "path": "a.ini", "line": 5, "name": "memory", "default": false, "devices": ["shm"] },
    ]);
    assert_eq!(folder.json("params check a.ini")["sections"], sections);
    let table = folder.run("params check a.ini").text(0);
    assert_mentions(table, &["a.ini:1  own     nothing", "a.ini:5  memory  shm"]);
}

#[test]
fn explain_wants_a_yes_from_mlx5_only_where_it_can_be_asked() {
    let text = "[x]\nvendor_id = 0x2c9\nvendor_part_id = 4099, 4123\nuse_eager_rdma = 1\n\
                in_order_placement = guaranteed\nin_order_hosts = x86_64, aarch64";
    let folder = Folder::with(&[("a", text)]);
    let opens = |(part, host)| {
        let line =
            format!("params explain --params a --vendor 713 --part {part} --host-arch {host}");
        folder.json(&line)["eager_rdma"] == true
    };
    let cases = [(4123, "x86_64"), (4123, "aarch64"), (4099, "x86_64"), (4099, "ia64")];
    assert_eq!(cases.map(opens), [false, true, true, false]);

    let absent = folder.json("params explain --vendor 713 --part 4123 --host-arch x86_64");
    assert_mentions(&absent["reason"], &["mellanox.ini:", "--device-says-in-order"]);
    assert!(!absent.to_string().contains("answers no"), "{absent}");
}

#[test]
fn a_file_name_cannot_steer_the_terminal() {
    let name = "\x1b[2J\".ini";
    let folder = Folder::with(&[(name, &own_section("use_eager_rdma = 1\ncolour = red"))]);
    for line in [format!("params check {name}"), format!("{EXPLAIN} --params {name}")] {
        let Ended { stdout, stderr, .. } = folder.run(&line).expect(0);
        assert!(!(stdout + &stderr).contains('\x1b'));
    }
    assert_eq!(folder.json(&format!("params check {name}"))["files"][0]["path"], name);
}

#[test]
fn a_closed_pipe_is_fine_and_a_full_disk_is_not() {
    let folder = Folder::with(&[]);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(Ended::of(folder.command(EXPLAIN).stdout(writer)).expect(0).stderr, "");
    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    let full = Ended::of(folder.command(EXPLAIN).stdout(full));
    full.assert_refusal(1, &["cannot write to standard output"]);
}

#[test]
fn params_from_a_pipe_are_refused_where_another_process_would_miss_them() {
    let run = |line: &str| Ended::shell(&format!("echo '{}' | {line}", default_section("")));
    run(&format!("'{EAGERLINK}' {EXPLAIN} --params /dev/stdin")).expect(0);
    for line in [
        format!("'{EAGERLINK}' bench latency --device shm --params /dev/stdin"),
        format!("'{EAGERLINK}' qualify --device shm --params /dev/stdin"),
        format!("EAGERLINK_PARAMS=/dev/fd/3 '{EAGERLINK}' soak --messages 1 --device shm 3<&0"),
    ] {
        run(&line).assert_refusal(2, &["read only once"]);
    }
}

#[test]
fn completions_know_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = Folder::with(&[]).run(&format!("completions {shell}")).text(0);
        assert_mentions(&script, &["device-says-in-order", "alltoall", "version"]);
        assert!(
            !script.contains("takes its orders") && !script.contains("bench__follow"),
            "{shell}"
        );
    }
}
