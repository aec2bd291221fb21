//! A report, for people.

use std::time::Duration;

use serde_json::Value;

use super::round::Pattern;
use crate::common::{Table, printable};

pub fn title(report: &Value, pattern: Pattern) -> String {
    let [name, device, peer] =
        ["benchmark", "device", "peer_device"].map(|key| plain(&report[key]));
    let op = match plain(&report["setup"]["op"]) {
        op if op == "tag" => String::new(),
        op => op + " ",
    };
    let place = match pattern {
        _ if device == peer => format!("on {device}"),
        Pattern::AllToAll => format!("on {device} and {peer}"),
        _ => format!("from {device} to {peer}"),
    };
    printable(format_args!("{op}{name} {place}{}", simulated(report)))
}

fn simulated(report: &Value) -> &'static str {
    if report["simulated"] == true { " (simulated)" } else { "" }
}

pub fn report(report: &Value, pattern: Pattern) -> String {
    let lines =
        |lines: Vec<String>| lines.iter().map(|it| printable(it) + "\n").collect::<String>();
    let (above, below) = (lines(heading(report, pattern)), lines(notes(report, pattern)));
    format!("{above}\n{}\n{below}", table(report, pattern)).trim_end().into()
}

fn heading(report: &Value, pattern: Pattern) -> Vec<String> {
    let setup = &report["setup"];
    let what = match pattern {
        Pattern::PingPong => "half a round trip".into(),
        Pattern::Fetch => "a whole round trip".into(),
        Pattern::Stream if setup["bidirectional"] == true => "both ways together".into(),
        Pattern::Stream => "one way".into(),
        Pattern::AllToAll => format!("{} ranks together", report["ranks"]),
    };
    let calls = if setup["layer"] == "verbs" {
        let (qps, kind) = (&setup["qps"], plain(&setup["transport"]).to_uppercase());
        let plural = if qps == 1 { "" } else { "s" };
        format!("verbs on {qps} {kind} queue pair{plural}, MTU {}", setup["mtu"])
    } else {
        let source = match &setup["any_source"] {
            _ if setup["op"] != "tag" => "",
            any if any == true => ", any source",
            _ => ", named source",
        };
        let transport = if setup["transport"] == "ud" { " over UD" } else { "" };
        format!("{} calls{transport}{source}", plain(&setup["calls"]))
    };
    let payloads = if setup["touch"] == true { "written and read" } else { "untouched" };
    let sleeps = setup["sleep_after_ns"].as_u64().map(Duration::from_nanos);
    let sleeps = sleeps.map_or(String::new(), |after| format!(", sleeping after {after:?}"));
    let mut lines = vec![
        format!("{}: {what}, {} memory", title(report, pattern), plain(&report["memory"])),
        format!("{calls}, payloads {payloads}{sleeps}"),
    ];

    let [there, back] = [("eager_rdma", "reason"), ("return_eager_rdma", "return_reason")]
        .map(|(is_open, reason)| (report[is_open] == true, plain(&report[reason])));
    let gate = |(is_open, reason)| format!("is {}: {reason}", if is_open { "on" } else { "off" });
    if setup["op"] == "write" && pattern == Pattern::PingPong {
        lines.push(match [back, there].into_iter().zip(["here", "at the peer"]).find(|it| !it.0.0) {
            Some(((_, reason), place)) => format!(
                "each write carries an immediate and its completion is awaited, since memory may \
                 not be polled {place}: {reason}"
            ),
            None => "each end polls the last byte of a write, as the eager gate allows".into(),
        });
    } else if setup["op"] == "tag" && there == back {
        lines.push(format!("eager RDMA {}", gate(there)));
    } else if setup["op"] == "tag" {
        lines.push(format!("eager RDMA to the peer {}", gate(there)));
        lines.push(format!("eager RDMA from the peer {}", gate(back)));
    }
    lines
}

fn notes(report: &Value, pattern: Pattern) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(baseline) = report.get("baseline") {
        let (figure, better) =
            if pattern.is_latency() { ("p50", "below") } else { ("rate", "above") };
        let (file, label) = (plain(&baseline["file"]), simulated(baseline));
        lines.push(format!(
            "The ratio is of this run's {figure} to that in {file}{label}: {better} 1 is better."
        ));
        let setting = |(key, value): (&String, &Value)| match value {
            Value::Null => format!("no {key}"),
            _ => format!("{key} {}", plain(value)),
        };
        let settings = baseline["differences"].as_object().into_iter().flatten();
        let settings: Vec<_> = settings.map(setting).collect();
        lines.extend(
            (!settings.is_empty()).then(|| format!("That run had {}.", settings.join(", "))),
        );
    }
    lines.extend(match report["timer_ns"].as_f64() {
        None => Some("Times are on the simulator's clock, and describe no hardware.".into()),
        Some(cost) => (pattern.is_latency())
            .then(|| format!("Reading the clock costs {cost:.0} ns, once for each round trip.")),
    });
    let (delivered, corrupt) = (&report["delivered"], &report["corrupt"]);
    if pattern == Pattern::AllToAll {
        let peak = report["max_rss_bytes"].as_f64().unwrap_or(0.0) / f64::from(1 << 20);
        lines.push(format!(
            "Delivered {delivered} messages; the largest process took {peak:.1} MiB."
        ));
    }
    let setup = &report["setup"];
    if pattern == Pattern::Stream
        && setup["transport"] == "uc"
        && setup["op"] == "write"
        && report["verified"] != true
    {
        lines.push(
            "These are the writes sent. UC does not tell of a loss; --verify finds one.".into(),
        );
    }
    if report["verified"] == true {
        lines
            .push(format!("Checked every byte, as part of the times: {corrupt} messages corrupt."));
    }
    lines
}

fn table(report: &Value, pattern: Pattern) -> Table {
    // The heading, the key, its unit and the digits after the point.
    let figures: &[_] = match pattern.is_latency() {
        true => &[
            ("mean ns", "mean_ns", 1.0, 0),
            ("p50 ns", "p50_ns", 1.0, 0),
            ("p99 ns", "p99_ns", 1.0, 0),
            ("p99.9 ns", "p999_ns", 1.0, 0),
        ],
        false => &[
            ("messages/s", "msgs_per_s", 1.0, 0),
            ("MB/s", "bytes_per_s", 1e6, 1),
            ("Gb/s", "bytes_per_s", 1e9 / 8.0, 2),
        ],
    };
    let has_baseline = report.get("baseline").is_some();
    let mut columns = Vec::new();
    for &(heading, key, unit, digits) in figures {
        columns.push((heading, key.to_string(), unit, digits));
        columns.extend(has_baseline.then(|| ("baseline", format!("baseline_{key}"), unit, digits)));
    }
    columns.extend(has_baseline.then(|| ("ratio", "baseline_ratio".into(), 1.0, 2)));
    columns.extend((!pattern.is_latency()).then(|| ("window", "window".into(), 1.0, 0)));
    columns.push(("iterations", "iterations".into(), 1.0, 0));

    let mut table = Table::new(["size", "path"].into_iter().chain(columns.iter().map(|it| it.0)));
    for result in report["results"].as_array().into_iter().flatten() {
        let mut path = plain(&result["path"]);
        if let Some(share) = result["path_share"].as_f64().filter(|&share| share < 0.995) {
            path += &format!(" ({:.0}%)", share * 100.0);
        }
        if let Some(back) = result["return_path"].as_str().filter(|&back| result["path"] != back) {
            path += &format!(", back by {back}");
        }
        let figures = columns.iter().map(|(_, key, unit, digits)| {
            result[key].as_f64().map_or("-".into(), |figure| format!("{:.digits$}", figure / unit))
        });
        let size = size_text(result["size"].as_u64().unwrap_or(0));
        table.row([size, path].into_iter().chain(figures));
    }
    table
}

pub fn size_text(size: u64) -> String {
    let units = [(1 << 30, "G"), (1 << 20, "M"), (1 << 10, "K")];
    let exact = units.into_iter().find(|&(unit, _)| size >= unit && size.is_multiple_of(unit));
    exact.map_or_else(|| size.to_string(), |(unit, suffix)| format!("{}{suffix}", size / unit))
}

/// A string without its quotes, and nothing for null.
pub fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        _ => value.to_string(),
    }
}
