//! Results as JSON, CSV, raw samples and a plot.

use std::io::{self, Write};

use eagerlink::Result;
use serde_json::{Value, json};

use super::{
    baseline::Baseline,
    crew::Crew,
    flags::Flags,
    measurement::{Measurement, merged, rounded},
    plot::{Plot, Series},
    round::{Pattern, Round, total},
    setup,
    text::{self, plain},
};
use crate::common::{Output, csv_row, usage};

/// The columns of `setup` that each row of CSV ends with.
const CSV_SETUP: [&str; 8] =
    ["calls", "any_source", "touch", "layer", "op", "transport", "bidirectional", "qps"];

pub struct Report {
    pattern: Pattern,
    json: Value,
    measurements: Vec<Measurement>,
    baseline: Option<Baseline>,
}

impl Report {
    pub fn new(
        name: &str,
        flags: &Flags,
        crew: &Crew,
        measurements: Vec<Measurement>,
        baseline: Option<Baseline>,
    ) -> Self {
        let (device, last) = (crew.device(), measurements.last().expect("there is always a size"));
        let (here, there) = (&last.tallies[0].gate, &last.tallies[1].gate);
        let total = |count: fn(&Measurement) -> u64| total(measurements.iter().map(count));
        let result = |measurement: &Measurement| {
            let result = measurement.to_json();
            let beside = baseline.as_ref().map(|baseline| baseline.beside(&result));
            merged([result].into_iter().chain(beside))
        };

        let mut json = json!({
            "benchmark": name,
            "setup": setup::describe(last, flags, crew),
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
            "warnings": crew.warnings.all(),
            "results": Value::from_iter(measurements.iter().map(result)),
        });
        if let Some(baseline) = &baseline {
            json["baseline"] = baseline.describe(&json);
        }
        Self { pattern: last.round.pattern, json, measurements, baseline }
    }

    pub fn corrupt(&self) -> u64 {
        total(self.measurements.iter().map(Measurement::corrupt))
    }

    pub fn publish(&self, flags: &Flags, out: &Output) -> Result<()> {
        let text = if flags.csv { self.csv() } else { text::report(&self.json, self.pattern) };
        out.report(&self.json, text)?;
        if let Some(path) = &flags.samples {
            path.write(|file| self.write_samples(file))?;
        }
        if let Some(path) = &flags.plot {
            let svg = self.plot().to_svg().map_err(|cause| io::Error::other(cause.to_string()));
            path.write(|file| file.write_all(svg?.as_bytes()))?;
        }
        Ok(())
    }

    fn results(&self) -> impl Iterator<Item = &Value> {
        self.json["results"].as_array().into_iter().flatten()
    }

    fn csv(&self) -> String {
        let origin = json!({ "device": self.json["device"], "simulated": self.json["simulated"] });
        let work = Value::from_iter(CSV_SETUP.map(|key| (key, self.json["setup"][key].clone())));
        let row = |result: &Value| merged([origin.clone(), result.clone(), work.clone()]);
        let rows: Vec<_> = self.results().map(row).collect();
        let rows = rows.iter().filter_map(Value::as_object);
        let headings = rows.clone().take(1).map(|row| csv_row(row.keys()));
        let lines = headings.chain(rows.map(|row| csv_row(row.values().map(plain))));
        lines.collect::<Vec<_>>().join("\n")
    }

    fn write_samples(&self, file: &mut dyn Write) -> io::Result<()> {
        writeln!(file, "size,ns")?;
        for Measurement { round: Round { size, pattern, .. }, laps, .. } in &self.measurements {
            laps.samples_ns()
                .try_for_each(|lap| writeln!(file, "{size},{}", lap * pattern.share()))?;
        }
        Ok(())
    }

    fn plot(&self) -> Plot {
        let quantiles = &[("median", "p50_ns"), ("99th percentile", "p99_ns")];
        let (axis, unit, keys): (_, _, &[_]) = match self.pattern {
            Pattern::PingPong => ("half a round trip (µs)", 1e3, quantiles),
            Pattern::Fetch => ("round trip (µs)", 1e3, quantiles),
            _ if self.json["benchmark"] == "rate" => {
                ("million messages a second", 1e6, &[("rate", "msgs_per_s")])
            }
            _ => ("GB a second", 1e9, &[("bandwidth", "bytes_per_s")]),
        };
        let scaled = |(size, figure): (u64, f64)| (size, figure / unit);
        let series = |&(name, key): &(&'static str, &str)| {
            let point = |result: &Value| result["size"].as_u64().zip(result[key].as_f64());
            let saved = self.baseline.iter().flat_map(|baseline| baseline.figures(key));
            let points = self.results().filter_map(point).map(scaled).collect();
            Series { name, points, baseline: saved.map(scaled).collect() }
        };
        let ratio = |result: &Value| result["baseline_ratio"].as_f64();
        let ratios = self.results().map(ratio).collect();
        let title = text::title(&self.json, self.pattern);
        Plot { title, axis, series: keys.iter().map(series).collect(), ratios }
    }
}

/// Finds a file that cannot be written before the run, and leaves its content alone until after.
pub fn check_files(flags: &Flags) -> Result<()> {
    let mut files = flags.samples.iter().chain(&flags.plot);
    files.try_for_each(|file| file.check().map_err(|error| usage(error.to_string())))
}
