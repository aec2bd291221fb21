//! The checks that send from one end to the other.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::{
    check::{Check, Progress},
    hosts::Hosts,
    process::Ran,
    side::Side,
};

/// About how long each end is watched for torn writes.
const WATCH_FOR: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Traffic {
    pub checks: Vec<Check>,
    pub latency_ns: Option<f64>,
    pub bytes_per_s: Option<f64>,
}

/// Whether a check passed, and its detail.
type Verdict = Ran<(bool, String)>;

/// `sides` are this end and, unless it is the same device, the other.
pub fn run(hosts: &Hosts, sides: &mut [Side], progress: Progress<'_>) -> Traffic {
    let mut leader_first: Vec<_> = sides.iter_mut().collect();
    if hosts.is_listener() {
        leader_first.reverse();
    }
    for (side, direction) in leader_first.into_iter().zip(["--reverse", ""]) {
        progress("torn writes");
        let verdict = torn_writes(hosts, side, direction);
        side.checks.push(Check::of("torn writes", verdict));
    }
    let (mut checks, mut latency_ns, mut bytes_per_s) = (Vec::new(), None, None);
    let mut check = |name, verdict: &mut dyn FnMut() -> Verdict| {
        progress(name);
        checks.push(Check::of(name, verdict()));
    };
    check("retries", &mut || retries(hosts));
    check("receiver not ready", &mut || receiver_not_ready(hosts));
    check("verified stream", &mut || stream(hosts, "rc", "8,200,4K,8K,64K,1M"));
    check("verified stream on UD", &mut || stream(hosts, "ud", "8,4K,64K"));
    check("latency", &mut || {
        let (median, path) = measure(hosts, "latency", "8", "p50_ns")?;
        latency_ns = Some(median);
        Ok((true, format!("{median:.0} ns for 8 bytes by {path}, the median half round trip")))
    });
    check("bandwidth", &mut || {
        let (rate, path) = measure(hosts, "bandwidth", "1M", "bytes_per_s")?;
        bytes_per_s = Some(rate);
        Ok((true, format!("{:.1} MB/s for 1 MiB by {path}", rate / 1e6)))
    });
    Traffic { checks, latency_ns, bytes_per_s }
}

fn count(object: &Value, key: &str) -> Ran<u64> {
    object[key].as_u64().ok_or_else(|| format!("the run reported no `{key}`"))
}

/// A device may tear writes, as long as nothing says that it does not.
fn torn_writes(hosts: &Hosts, side: &mut Side, direction: &str) -> Verdict {
    const TRIAL: u64 = 10;
    (side.torn, side.writes) = (0, 0);
    let mut watch = |iters: u64| -> Ran<Duration> {
        let started = Instant::now();
        let report = hosts.run("lab order", &format!("--iters {iters} {direction}"))?;
        side.torn = side.torn.saturating_add(count(&report, "torn")?);
        side.writes = side.writes.saturating_add(count(&report, "messages")?);
        Ok(started.elapsed())
    };
    let trials = WATCH_FOR.div_duration_f64(watch(TRIAL)?) as u64;
    watch(TRIAL * trials.clamp(1, 200))?;
    let Side { torn, writes, claims_order, .. } = *side;
    let meaning = match (torn, claims_order) {
        (0, _) => "which is no proof of order",
        (_, false) => "so the eager ring must stay off",
        (_, true) => {
            "though the device or its params claim order: the eager ring corrupts messages"
        }
    };
    Ok((torn == 0 || !claims_order, format!("{torn} of {writes}, {meaning}")))
}

/// Whether every packet of one row of `lab retry` arrived, and the words for that.
fn delivery(row: &Value) -> Verdict {
    let (sent, delivered) = (count(row, "sent")?, count(row, "delivered")?);
    let (corrupt, failed) = (count(row, "corrupt")?, count(row, "failed")?);
    let mut words = format!("{delivered} of {sent} packets arrived");
    for key in ["corrupt", "failed", "retransmissions", "naks", "timeouts"] {
        words.extend(count(row, key).ok().filter(|&it| it > 0).map(|it| format!(", {key} {it}")));
    }
    for status in row["errors"].as_object().into_iter().flat_map(|errors| errors.keys()) {
        words += &format!(", {status}");
    }
    Ok((delivered == sent && corrupt == 0 && failed == 0 && row["abandoned"] == false, words))
}

/// A stream without flow control loses nothing.
fn retries(hosts: &Hosts) -> Verdict {
    let report = hosts.run("lab retry", "--retry-cnt 6 --rnr-retry 7 --messages 500")?;
    delivery(&report["results"][0])
}

/// A slow receiver costs packets only without RNR retries. Whether it does then is up to timing.
fn receiver_not_ready(hosts: &Hosts) -> Verdict {
    let plan = "--retry-cnt 6 --rnr-retry 7,0 --messages 40 --size 1K --receiver-depth 2 \
                --receiver-delay 5ms";
    let rows = &hosts.run("lab retry", plan)?["results"];
    let ((is_whole, waiting), (_, failing)) = (delivery(&rows[0])?, delivery(&rows[1])?);
    let detail = format!("with rnr_retry 7, {waiting}; with 0, {failing}");
    Ok((is_whole && count(&rows[1], "corrupt")? == 0, detail))
}

fn stream(hosts: &Hosts, transport: &str, sizes: &str) -> Verdict {
    let command = format!("bench bandwidth --transport {transport}");
    let report = hosts.run(&command, &format!("--verify --sizes {sizes}"))?;
    let (delivered, corrupt) = (count(&report, "delivered")?, count(&report, "corrupt")?);
    let rows = report["results"].as_array().into_iter().flatten();
    let mut paths: Vec<_> = rows.filter_map(|row| row["path"].as_str()).collect();
    paths.dedup();
    let detail = format!("{corrupt} of {delivered} messages corrupt, by {}", paths.join(", "));
    Ok((corrupt == 0, detail))
}

/// One figure of a benchmark, and the path that its messages took.
fn measure(hosts: &Hosts, test: &str, size: &str, key: &str) -> Ran<(f64, String)> {
    let row = &hosts.run(&format!("bench {test}"), &format!("--sizes {size}"))?["results"][0];
    let figure = row[key].as_f64().zip(row["path"].as_str().map(String::from));
    match count(row, "corrupt")? {
        0 => figure.ok_or_else(|| format!("the run reported no `{key}`")),
        corrupt => Err(format!("{corrupt} messages were corrupt")),
    }
}
