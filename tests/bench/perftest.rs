//! The manual's tables, run beside perftest itself.

use std::{
    fs,
    net::TcpListener,
    panic,
    process::{Command, Stdio},
};

use crate::{Run, eventually};

const MANUAL: &str = include_str!("../../docs/bench.md");

/// The rows that begin with `start` and have no placeholder: perftest's words, and ours.
fn rows(start: &str) -> Vec<(&'static str, &'static str)> {
    let row = |line: &'static str| {
        let (theirs, rest) = line.strip_prefix("| `")?.split_once("` | `")?;
        Some((theirs, rest.split_once('`')?.0))
    };
    let rows = MANUAL.split_once("## From perftest").unwrap().1.lines().filter_map(row);
    let is_whole =
        |ours: &str| !["PORT", "INDEX", "FILE", "--json"].iter().any(|it| ours.contains(it));
    rows.filter(|(theirs, ours)| theirs.starts_with(start) && is_whole(ours)).collect()
}

/// Runs every command, and `ib_send_bw` with every flag, from the first device to the second.
pub fn agrees_with_the_manual(devices: [&str; 2], gid_index: Option<u8>, left_out: &[&str]) {
    let (commands, mut flags) = (rows("ib_"), rows("-"));
    flags.retain(|(theirs, _)| !left_out.contains(theirs));
    let mut failed = Vec::new();
    assert!(commands.len() >= 10 && flags.len() >= 10, "the tables have changed their form");
    let stream = *commands.iter().find(|(theirs, _)| *theirs == "ib_send_bw").unwrap();
    let cases = commands.iter().map(|&command| (command, ("", "")));
    for (command, flag) in cases.chain(flags.into_iter().map(|flag| (stream, flag))) {
        let (mut theirs, mut ours) = (
            format!("{} {} -F", command.0, flag.0),
            format!("{} {} --warmup 0", command.1, flag.1),
        );
        let mut add = |is_wanted: bool, their_flag: String, our_flag: String| {
            if is_wanted {
                (theirs, ours) = (format!("{theirs} {their_flag}"), format!("{ours} {our_flag}"));
            }
        };
        let has_size = flag.1.contains("--sizes") || command.0.contains("atomic");
        add(!has_size, "-s 64".into(), "--sizes 64".into());
        let count = if flag.0 == "-a" { 5 } else { 20 };
        let has_count = flag.1.contains("--iters") || flag.1.contains("--duration");
        add(!has_count, format!("-n {count}"), format!("--iters {count}"));
        let index = gid_index.unwrap_or(0);
        add(gid_index.is_some(), format!("-x {index}"), format!("--gid-index {index}"));
        if panic::catch_unwind(|| compare(&theirs, &ours, devices)).is_err() {
            failed.push(theirs);
        }
    }
    assert!(failed.is_empty(), "{failed:#?}");
}

/// Both must say that they measured the same.
fn compare(theirs: &str, ours: &str, [here, there]: [&str; 2]) {
    let printed = perftest(theirs, [here, there]);
    let listener = Run::start(&format!("{ours} --device {there} --listen 127.0.0.1:0"));
    let address = listener.address();
    let report = Run::start(&format!("{ours} --device {here} --connect {address} --json")).report();
    listener.exits(0);

    let (setup, results) = (&report["setup"], report["results"].as_array().unwrap());
    let context = format!("`{theirs}` printed\n{printed}\n`{ours}` printed\n{report:#}");
    let setting = |label: &str| {
        let (_, rest) = printed.split_once(label).expect(&context).1.split_once(':').unwrap();
        rest.split_whitespace().next().unwrap().trim_end_matches("[B]").to_lowercase()
    };
    assert_eq!(setting("Connection type"), setup["transport"], "{context}");
    assert_eq!(setting("Number of qps"), setup["qps"].to_string(), "{context}");
    assert_eq!(setting("Mtu"), setup["mtu"].to_string(), "{context}");
    assert_eq!(printed.contains("Bidirectional"), setup["bidirectional"], "{context}");
    assert_eq!(printed.contains("Latency Test"), report["benchmark"] == "latency", "{context}");
    let title = match setup["op"].as_str().unwrap() {
        "send" => "Send",
        "write" => "RDMA_Write",
        "read" => "RDMA_Read",
        "fetch-add" => "FETCH_AND_ADD",
        _ => "CMP_AND_SWAP",
    };
    assert!(printed.contains(title), "{context}");
    if theirs.starts_with("ib_send_bw") || theirs.starts_with("ib_write_bw") {
        assert_eq!(setting("Max inline data"), setup["inline_bytes"].to_string(), "{context}");
    }
    if theirs.contains(" -t ") {
        assert_eq!(setting("TX depth"), results[0]["window"].to_string(), "{context}");
    }

    let row = |line: &str| {
        let mut numbers = line.split_whitespace().map(|word| word.parse::<u64>().ok());
        numbers.next()?.zip(numbers.next()?)
    };
    let rows: Vec<_> = printed.lines().filter_map(row).collect();
    assert_eq!(rows.len(), results.len(), "{context}");
    for ((size, iterations), result) in rows.into_iter().zip(results) {
        assert_eq!(result["size"], size, "{context}");
        let ours = result["iterations"].as_u64().unwrap() * setup["qps"].as_u64().unwrap();
        assert!(ours == iterations || !setup["duration_ns"].is_null(), "{context}");
    }
}

/// What the connecting end prints.
fn perftest(line: &str, [here, there]: [&str; 2]) -> String {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let command = |rest: String| {
        let mut command = Command::new("timeout");
        command
            .args(format!("120 {line} -p {port} {rest}").split_whitespace())
            .stdin(Stdio::null());
        command
    };
    let mut server = command(format!("-d {there}")).stdout(Stdio::null()).spawn().unwrap();
    // Connecting to find out would use up its only accept.
    eventually(|| {
        assert_eq!(server.try_wait().unwrap(), None, "`{line}` has ended; is perftest installed?");
        let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
        sockets.contains(&format!(":{port:04X} 00000000:0000 0A")).then_some(())
    });
    let output = command(format!("-d {here} 127.0.0.1")).output().unwrap();
    assert!(server.wait().unwrap().success() && output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}
