//! Results as a table, JSON, CSV, raw samples and a plot.

use std::{
    fmt::Write as _,
    io::{self, Write},
    time::Duration,
};

use eagerlink::Result;
use serde_json::{Value, json};

use super::{
    crew::Crew,
    flags::Flags,
    laps::Laps,
    plot::Plot,
    round::{Pattern, Round, Tally, total},
    setup,
};
use crate::common::{Output, Table, csv_row, printable, usage};

/// What came of one round.
pub struct Measurement {
    pub round: Round,
    /// By rank.
    pub tallies: Vec<Tally>,
    pub laps: Laps,
}

impl Measurement {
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

    fn delivered(&self) -> u64 {
        total(self.tallies.iter().map(|tally| tally.delivered))
    }

    fn to_json(&self) -> Value {
        let Round { pattern, size, iterations, window, .. } = self.round;
        let (path, share, sent) = main_path(self.senders());
        let seconds = self.elapsed().as_secs_f64();
        let figures = if pattern.is_latency() {
            let at = |quantile| self.laps.quantile_ns(quantile) * pattern.share();
            let back =
                if pattern == Pattern::Fetch { path } else { main_path(&self.tallies[1..]).0 };
            json!({
                "return_path": back,
                "mean_ns": rounded(seconds * 1e9 / iterations as f64 * pattern.share()),
                "p50_ns": at(0.5), "p99_ns": at(0.99), "p999_ns": at(0.999),
            })
        } else {
            let rate = self.delivered() as f64 / seconds;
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
        merged([json!({ "size": size, "path": path }), figures, rest])
    }
}

/// The path that most messages of `senders` took, its share of them, and their number.
fn main_path(senders: &[Tally]) -> (&str, f64, u64) {
    let on = |path: &str| total(senders.iter().filter_map(|tally| tally.sent.get(path).copied()));
    let paths = || senders[0].sent.keys().map(String::as_str);
    let (main, all) = (paths().max_by_key(|path| on(path)).unwrap_or("-"), total(paths().map(on)));
    (main, on(main) as f64 / all.max(1) as f64, all)
}

pub struct Report {
    name: &'static str,
    pattern: Pattern,
    /// All but the results.
    summary: Value,
    results: Vec<Value>,
    measurements: Vec<Measurement>,
}

impl Report {
    pub fn new(
        name: &'static str,
        flags: &Flags,
        crew: &Crew,
        measurements: Vec<Measurement>,
    ) -> Self {
        let (device, last) = (crew.device(), measurements.last().expect("there is always a size"));
        let (here, there) = (&last.tallies[0].gate, &last.tallies[1].gate);
        let total = |count: fn(&Measurement) -> u64| total(measurements.iter().map(count));
        let summary = json!({
            "benchmark": name,
            "setup": setup::describe(&last.round, flags, device),
            "device": device.name(),
            "peer_device": crew.peer_device,
            "simulated": device.is_simulated(),
            "memory": if last.round.registered { "registered" } else { "heap" },
            "eager_rdma": there.0, "reason": there.1,
            "return_eager_rdma": here.0, "return_reason": here.1,
            "timer_ns": last.laps.cost_ns().map(rounded),
            "ranks": crew.ranks(),
            "verified": last.round.verify,
            "delivered": total(Measurement::delivered),
            "corrupt": total(Measurement::corrupt),
            "max_rss_bytes": last.tallies.iter().map(|tally| tally.peak_resident_bytes).max(),
        });
        let results = measurements.iter().map(Measurement::to_json).collect();
        Self { name, pattern: last.round.pattern, summary, results, measurements }
    }

    pub fn corrupt(&self) -> u64 {
        total(self.measurements.iter().map(Measurement::corrupt))
    }

    pub fn publish(&self, flags: &Flags, out: &Output) -> Result<()> {
        let json = merged([self.summary.clone(), json!({ "results": self.results })]);
        out.report(&json, if flags.csv { self.csv() } else { self.text() })?;
        if let Some(path) = &flags.samples {
            path.write(|file| self.write_samples(file))?;
        }
        if let Some(path) = &flags.plot {
            let svg = self.plot().to_svg().map_err(|cause| io::Error::other(cause.to_string()));
            path.write(|file| file.write_all(svg?.as_bytes()))?;
        }
        Ok(())
    }

    fn title(&self) -> String {
        let [device, peer] = ["device", "peer_device"].map(|key| plain(&self.summary[key]));
        let place = match self.pattern {
            _ if device == peer => format!("on {device}"),
            Pattern::AllToAll => format!("on {device} and {peer}"),
            _ => format!("from {device} to {peer}"),
        };
        let label = if self.summary["simulated"] == true { " (simulated)" } else { "" };
        printable(format_args!("{} {place}{label}", self.name))
    }

    fn text(&self) -> String {
        let summary = &self.summary;
        let what = match self.pattern {
            Pattern::PingPong => "half a round trip".into(),
            Pattern::Fetch => "a whole round trip".into(),
            Pattern::Stream if summary["setup"]["bidirectional"] == true => {
                "both ways together".into()
            }
            Pattern::Stream => "one way".into(),
            Pattern::AllToAll => format!("{} ranks together", summary["ranks"]),
        };
        let (setup, memory) = (&summary["setup"], plain(&summary["memory"]));
        let mut text = format!(
            "{}: {what}, {memory} memory\n{} calls, {}, payloads {}\n",
            self.title(),
            plain(&setup["calls"]),
            match &setup["op"] {
                op if op != "tag" => plain(op),
                _ if setup["any_source"] == true => "any source".into(),
                _ => "named source".into(),
            },
            if setup["touch"] == true { "written and read" } else { "untouched" },
        );
        let gate = |open: &str, reason: &str| {
            let state = if summary[open] == true { "on" } else { "off" };
            printable(format_args!("is {state}: {}", plain(&summary[reason])))
        };
        let (there, back) =
            (gate("eager_rdma", "reason"), gate("return_eager_rdma", "return_reason"));
        let _ = match there == back {
            _ if setup["op"] != "tag" => Ok(()),
            true => writeln!(text, "eager RDMA {there}"),
            false => {
                writeln!(text, "eager RDMA to the peer {there}\neager RDMA from the peer {back}")
            }
        };
        let _ = writeln!(text, "\n{}", self.table());
        let _ = match summary["timer_ns"].as_f64() {
            None => writeln!(text, "Times are on the simulator's clock, and describe no hardware."),
            Some(cost) if self.pattern.is_latency() => {
                writeln!(text, "Reading the clock costs {cost:.0} ns, once for each round trip.")
            }
            Some(_) => Ok(()),
        };
        let (delivered, corrupt) = (&summary["delivered"], &summary["corrupt"]);
        if self.pattern == Pattern::AllToAll {
            let peak = summary["max_rss_bytes"].as_f64().unwrap_or(0.0) / f64::from(1 << 20);
            let _ = writeln!(
                text,
                "Delivered {delivered} messages; the largest process took {peak:.1} MiB."
            );
        }
        if summary["verified"] == true {
            let _ = writeln!(
                text,
                "Checked every byte, as part of the times: {corrupt} messages corrupt."
            );
        }
        text.trim_end().into()
    }

    fn table(&self) -> Table {
        // The heading, the key, its unit and the digits after the point.
        let columns: &[_] = match self.pattern {
            Pattern::PingPong | Pattern::Fetch => &[
                ("mean ns", "mean_ns", 1.0, 0),
                ("p50 ns", "p50_ns", 1.0, 0),
                ("p99 ns", "p99_ns", 1.0, 0),
                ("p99.9 ns", "p999_ns", 1.0, 0),
                ("iterations", "iterations", 1.0, 0),
            ],
            _ => &[
                ("messages/s", "msgs_per_s", 1.0, 0),
                ("MB/s", "bytes_per_s", 1e6, 1),
                ("window", "window", 1.0, 0),
                ("iterations", "iterations", 1.0, 0),
            ],
        };
        let mut table =
            Table::new(["size", "path"].into_iter().chain(columns.iter().map(|it| it.0)));
        for (result, measurement) in self.results.iter().zip(&self.measurements) {
            let mut path = plain(&result["path"]);
            if let Some(share) = result["path_share"].as_f64().filter(|&share| share < 0.995) {
                path += &format!(" ({:.0}%)", share * 100.0);
            }
            if let Some(back) =
                result["return_path"].as_str().filter(|&back| result["path"] != back)
            {
                path += &format!(", back by {back}");
            }
            let figures = columns.iter().map(|&(_, key, unit, digits)| {
                format!("{:.digits$}", result[key].as_f64().unwrap_or(0.0) / unit)
            });
            table.row([size_text(measurement.round.size), path].into_iter().chain(figures));
        }
        table
    }

    fn csv(&self) -> String {
        let origin =
            json!({ "device": self.summary["device"], "simulated": self.summary["simulated"] });
        let setup = &self.summary["setup"];
        let work =
            Value::from_iter(["calls", "any_source", "touch"].map(|key| (key, setup[key].clone())));
        let row = |result: &Value| merged([origin.clone(), result.clone(), work.clone()]);
        let rows: Vec<_> = self.results.iter().map(row).collect();
        let rows = rows.iter().filter_map(Value::as_object);
        let headings = rows.clone().take(1).map(|row| csv_row(row.keys()));
        let lines = headings.chain(rows.map(|row| csv_row(row.values().map(plain))));
        lines.collect::<Vec<_>>().join("\n")
    }

    fn write_samples(&self, file: &mut dyn Write) -> io::Result<()> {
        let share = self.pattern.share();
        writeln!(file, "size,ns")?;
        for Measurement { round, laps, .. } in &self.measurements {
            for lap in laps.samples_ns() {
                writeln!(file, "{},{}", round.size, lap * share)?;
            }
        }
        Ok(())
    }

    fn plot(&self) -> Plot {
        let (axis, unit, keys): (_, _, &[_]) = match self.name {
            "latency" => (
                if self.pattern == Pattern::Fetch {
                    "round trip (µs)"
                } else {
                    "half a round trip (µs)"
                },
                1e3,
                &[("median", "p50_ns"), ("99th percentile", "p99_ns")],
            ),
            "rate" => ("million messages a second", 1e6, &[("rate", "msgs_per_s")]),
            _ => ("GB a second", 1e9, &[("bandwidth", "bytes_per_s")]),
        };
        let points = |key: &str| {
            let point =
                |result: &Value| Some((result["size"].as_u64()?, result[key].as_f64()? / unit));
            self.results.iter().filter_map(point).collect()
        };
        let series = keys.iter().map(|&(name, key)| (name, points(key))).collect();
        Plot { title: self.title(), axis, series }
    }
}

/// Finds a file that cannot be written before the run, and leaves its content alone until after.
pub fn check_files(flags: &Flags) -> Result<()> {
    let mut files = flags.samples.iter().chain(&flags.plot);
    files.try_for_each(|file| file.check().map_err(|error| usage(error.to_string())))
}

pub fn size_text(size: u64) -> String {
    let units = [(1 << 30, "G"), (1 << 20, "M"), (1 << 10, "K")];
    let exact = units.into_iter().find(|&(unit, _)| size >= unit && size.is_multiple_of(unit));
    exact.map_or_else(|| size.to_string(), |(unit, suffix)| format!("{}{suffix}", size / unit))
}

fn rounded(figure: f64) -> f64 {
    (figure * 1e3).round() / 1e3
}

/// A string without its quotes.
fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

fn merged(objects: impl IntoIterator<Item = Value>) -> Value {
    let fields = objects.into_iter().filter_map(|object| object.as_object().cloned());
    Value::Object(fields.flatten().collect())
}
