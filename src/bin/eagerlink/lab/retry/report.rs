//! A sweep as JSON, as CSV and as a table.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Sweep, conclusion::Conclusion, trial::Row};
use crate::{
    common::{Table, csv_row},
    lab::record::setup_text,
};

fn fields(row: &Row) -> Value {
    let latency = |index: usize| row.latency_ns.map(|quantiles| quantiles[index]);
    json!({
        "retry_cnt": row.retry.retry_cnt.get(),
        "rnr_retry": row.retry.rnr_retry.get(),
        "ack_timeout": row.retry.ack_timeout.get(),
        "min_rnr_timer": row.retry.min_rnr_timer.get(),
        "sent": row.link.sent,
        "delivered": row.tally.delivered,
        "lost": row.lost(),
        "corrupt": row.tally.corrupt,
        "acknowledged": row.link.completed,
        "retry_exceeded": row.link.retry_exceeded,
        "rnr_retry_exceeded": row.link.rnr_retry_exceeded,
        "other_errors": row.link.other_errors,
        "flushed": row.link.flushed,
        "unreachable": row.link.unreachable,
        "reconnects": row.link.reconnects,
        "abandoned": row.abandoned,
        "bytes_per_s": row.bytes_per_s.round(),
        "p50_ns": latency(0),
        "p99_ns": latency(1),
        "max_ns": latency(2),
    })
}

pub fn json(sweep: &Sweep, conclusion: &Conclusion) -> Value {
    json!({
        "device": sweep.setup["sender"]["device"],
        "simulated": !sweep.setup["seed"].is_null(),
        "setup": sweep.setup,
        "messages": sweep.load.messages,
        "size": sweep.load.size,
        "window": sweep.load.window,
        "receiver_delay_ns": sweep.load.delay.as_nanos() as u64,
        "receiver_depth": sweep.load.depth,
        "results": sweep.rows.iter().map(fields).collect::<Vec<_>>(),
        "cured_by": conclusion.cured_by,
        "not_cured_by": conclusion.not_cured_by,
        "conclusion": conclusion.sentences.join(" "),
    })
}

/// Every line carries the setup, so that the files of several runs can be joined.
pub fn csv(sweep: &Sweep) -> String {
    let cells = |value: &Value, prefix: &str| -> Vec<(String, String)> {
        let entries = value.as_object().into_iter().flatten().filter(|(_, it)| !it.is_object());
        let text = |it: &Value| match it {
            Value::String(text) => text.clone(),
            Value::Null => String::new(),
            other => other.to_string(),
        };
        entries.map(|(key, it)| (format!("{prefix}{key}"), text(it))).collect()
    };
    let setup = &sweep.setup;
    let ends = [cells(&setup["sender"], "sender_"), cells(&setup["receiver"], "receiver_")];
    let setup = [ends.concat(), cells(setup, "")].concat();
    let line = |row: &Row| [cells(&fields(row), ""), setup.clone()].concat().into_iter();
    let headings = csv_row(line(&Row::default()).map(|(heading, _)| heading));
    let lines = sweep.rows.iter().map(|row| csv_row(line(row).map(|(_, cell)| cell)));
    std::iter::once(headings).chain(lines).collect::<Vec<_>>().join("\n")
}

pub fn text(sweep: &Sweep, conclusion: &Conclusion) -> String {
    let counts = [
        ("retry_cnt", "retry_cnt"),
        ("rnr_retry", "rnr_retry"),
        ("ack_timeout", "ack_timeout"),
        ("rnr_timer", "min_rnr_timer"),
        ("sent", "sent"),
        ("delivered", "delivered"),
        ("retry_exc", "retry_exceeded"),
        ("rnr_exc", "rnr_retry_exceeded"),
        ("flushed", "flushed"),
    ];
    let headings = counts.iter().map(|(heading, _)| *heading);
    let mut table = Table::new(headings.chain(["other", "reconnects", "goodput", "p99", ""]));
    for row in &sweep.rows {
        let fields = fields(row);
        table.row(counts.iter().map(|(_, key)| fields[key].to_string()).chain([
            (row.link.other_errors + row.link.unreachable).to_string(),
            row.link.reconnects.to_string(),
            rate(row.bytes_per_s),
            row.latency_ns.map_or("-".into(), |[_, p99, _]| time(Duration::from_nanos(p99))),
            if row.abandoned { "abandoned" } else { "" }.into(),
        ]));
    }
    let sentences = conclusion.sentences.join("\n");
    format!("{}\n{}\n\n{table}\n{sentences}", setup_text(&sweep.setup), load(sweep))
}

pub fn load(sweep: &Sweep) -> String {
    let load = &sweep.load;
    let speed = match load.delay {
        Duration::ZERO => "never pauses".into(),
        delay => format!("takes {} a packet", time(delay)),
    };
    format!(
        "{} packets of {} bytes, {} in flight; the receiver has {} buffers and {speed}.",
        load.messages, load.size, load.window, load.depth
    )
}

pub fn rate(bytes_per_s: f64) -> String {
    scaled(bytes_per_s, &["B/s", "kB/s", "MB/s", "GB/s"])
}

pub fn time(duration: Duration) -> String {
    scaled(duration.as_nanos() as f64, &["ns", "us", "ms", "s"])
}

/// Three significant digits, in units that are each a thousand times the one before.
fn scaled(value: f64, units: &[&str]) -> String {
    match units {
        [_, larger @ ..] if value >= 999.5 && !larger.is_empty() => scaled(value / 1e3, larger),
        _ => {
            let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
            format!("{value:.decimals$} {}", units[0])
        }
    }
}
