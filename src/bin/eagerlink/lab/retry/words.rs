//! Loads, rates and times in words.

use std::time::Duration;

use super::row::{Load, Row, Sweep};

/// A row's load in words.
pub fn load(row: &Row) -> String {
    let Load { senders, messages, size, window, delay, depth, .. } = row.load;
    let speed = match delay {
        Duration::ZERO => "never pauses".into(),
        delay => format!("takes {} a packet", time(delay)),
    };
    let senders = if senders == 1 { String::new() } else { format!("{senders} senders, each of ") };
    let runs = match row.runs.len() {
        1 => String::new(),
        runs => format!(" Counts are the sums of {runs} runs."),
    };
    format!(
        "{senders}{messages} packets of {size} bytes, {window} in flight; the receiver has {depth} \
         buffers and {speed}.{runs}"
    )
}

/// The parts of `load` that the sweep varies, in words; empty if it varies none.
pub fn varied(sweep: &Sweep, load: &Load) -> String {
    let noun = if load.senders == 1 { "sender" } else { "senders" };
    let parts = [
        sweep.fixed(|it| it.senders).is_none().then(|| format!("{} {noun}", load.senders)),
        sweep.fixed(|it| it.size).is_none().then(|| format!("{} bytes", load.size)),
        sweep.fixed(|it| it.window).is_none().then(|| format!("window {}", load.window)),
        sweep.fixed(|it| it.delay).is_none().then(|| format!("delay {}", time(load.delay))),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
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
