//! What came of the rounds at one size.

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    laps::Laps,
    round::{Pattern, Round, Tally, total},
};
use crate::common::{Outcome, note};

pub struct Measurement {
    /// With the iterations of all the rounds.
    pub round: Round,
    /// By rank.
    pub tallies: Vec<Tally>,
    pub laps: Laps,
}

impl Measurement {
    pub fn new(round: Round, laps: Laps) -> Self {
        Self { round: Round { iterations: 0, ..round }, tallies: Vec::new(), laps }
    }

    pub fn add(&mut self, iterations: u64, tallies: Vec<Tally>) {
        self.round.iterations += iterations;
        self.laps.sort_in();
        self.tallies.resize_with(tallies.len(), Tally::default);
        self.tallies.iter_mut().zip(tallies).for_each(|(sum, tally)| sum.add(tally));
    }

    /// The ranks whose messages are the ones measured.
    fn senders(&self) -> &[Tally] {
        let all = self.round.pattern == Pattern::AllToAll || self.round.bidirectional;
        if all { &self.tallies } else { &self.tallies[..1] }
    }

    pub fn elapsed(&self) -> Duration {
        let slowest = self.senders().iter().map(|tally| tally.elapsed).max();
        slowest.unwrap_or_default().max(Duration::from_nanos(1))
    }

    pub fn corrupt(&self) -> u64 {
        total(self.tallies.iter().map(|tally| tally.corrupt))
    }

    pub fn delivered(&self) -> u64 {
        total(self.tallies.iter().map(|tally| tally.delivered))
    }

    pub fn to_json(&self) -> Value {
        let Round { pattern, size, iterations, window, .. } = self.round;
        let (path, share, sent) = main_path(self.senders());
        let seconds = self.elapsed().as_secs_f64();
        let rate = self.delivered() as f64 / seconds;
        let figures = if pattern.is_latency() {
            let at = |quantile| self.laps.quantile_ns(quantile) * pattern.share();
            let answers = &self.tallies[usize::from(pattern == Pattern::PingPong)..];
            json!({
                "return_path": main_path(answers).0,
                "mean_ns": rounded(seconds * 1e9 / iterations as f64 * pattern.share()),
                "p50_ns": at(0.5), "p99_ns": at(0.99), "p999_ns": at(0.999),
            })
        } else {
            json!({
                "msgs_per_s": rounded(rate), "bytes_per_s": rounded(rate * size as f64),
                "window": window,
            })
        };
        let each = |count: fn(&Tally) -> u64| {
            rounded(total(self.senders().iter().map(count)) as f64 / sent.max(1) as f64)
        };
        let rest = json!({
            "iterations": iterations, "corrupt": self.corrupt(), "path_share": rounded(share),
            "work_requests_per_msg": each(|tally| tally.work_requests),
            "doorbells_per_msg": each(|tally| tally.doorbells),
        });
        // These came later, and so follow the others in CSV.
        let more = match pattern.is_latency() {
            true => json!({
                "min_ns": self.laps.quantile_ns(0.0) * pattern.share(),
                "max_ns": self.laps.quantile_ns(1.0) * pattern.share(),
            }),
            false => json!({ "gbit_per_s": rounded(rate * size as f64) * 8.0 / 1e9 }),
        };
        let time = json!({ "elapsed_ns": self.elapsed().as_nanos() as u64 });
        merged([json!({ "size": size, "path": path }), figures, rest, more, time])
    }
}

/// The path that most messages of `senders` took, its share of them, and their number.
fn main_path(senders: &[Tally]) -> (&str, f64, u64) {
    let on = |path: &str| total(senders.iter().filter_map(|tally| tally.sent.get(path).copied()));
    let paths = || senders[0].sent.keys().map(String::as_str);
    let (main, all) = (paths().max_by_key(|path| on(path)).unwrap_or("-"), total(paths().map(on)));
    (main, on(main) as f64 / all.max(1) as f64, all)
}

pub fn verdict(corrupt: u64) -> Outcome {
    if corrupt == 0 {
        return Outcome::Fine;
    }
    note(format_args!(
        "error: {corrupt} messages were corrupt; if a params file vouches for this device's \
         placement order, check it with `eagerlink lab order`"
    ));
    Outcome::Problem
}

pub fn rounded(figure: f64) -> f64 {
    (figure * 1e3).round() / 1e3
}

pub fn merged(objects: impl IntoIterator<Item = Value>) -> Value {
    let fields = objects.into_iter().filter_map(|object| object.as_object().cloned());
    Value::Object(fields.flatten().collect())
}
