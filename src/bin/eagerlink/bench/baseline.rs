//! A saved report, beside whose figures those of this run are shown.

#[path = "../../../text.rs"]
mod text;

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use eagerlink::Result;
use serde::{Deserialize, Deserializer, de};
use serde_json::{Map, Value, json};

use super::round::Pattern;
use crate::common::usage;

const LONGEST_FILE: u64 = 16 << 20;

/// What two runs should have in common, if the ratio is to show a change of something else.
const WORK: [&str; 14] = [
    "layer",
    "op",
    "calls",
    "transport",
    "any_source",
    "touch",
    "bidirectional",
    "qps",
    "inline_bytes",
    "signal_every",
    "post_list",
    "sleep_after_ns",
    "device",
    "mtu",
];

pub struct Baseline {
    pub file: PathBuf,
    saved: Saved,
    /// The first is the one that the ratio is of.
    keys: &'static [&'static str],
}

#[derive(Deserialize)]
#[serde(expecting = "a report")]
struct Saved {
    benchmark: String,
    device: String,
    #[serde(default)]
    simulated: bool,
    setup: Option<Map<String, Value>>,
    memory: Option<Value>,
    ranks: Option<Value>,
    eager_rdma: Option<Value>,
    verified: Option<Value>,
    results: Vec<Row>,
}

#[derive(Deserialize)]
#[serde(expecting = "a result")]
struct Row {
    #[serde(deserialize_with = "whole")]
    size: u64,
    #[serde(flatten)]
    figures: Map<String, Value>,
}

/// A tool that has rewritten the file may have made 8.0 of 8.
fn whole<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    let size = f64::deserialize(from)?;
    let whole = Some(size as u64).filter(|&whole| whole as f64 == size);
    whole.ok_or_else(|| de::Error::custom(format!("{size} is no size")))
}

impl Baseline {
    pub fn open(file: &Path, pattern: Pattern) -> Result<Self> {
        let refuse =
            |why: String| usage(format!("cannot use {} as a baseline: {why}", file.display()));
        let saved = read(file).map_err(refuse)?;
        let keys: &[_] = match pattern.is_latency() {
            true => &["p50_ns", "mean_ns", "p99_ns", "p999_ns"],
            false => &["msgs_per_s", "bytes_per_s"],
        };
        if saved.results.first().is_some_and(|row| !row.figures.contains_key(keys[0])) {
            let name = saved.benchmark;
            return Err(refuse(format!("it is of `bench {name}`, and has no {}", keys[0])));
        }
        if saved.results.is_empty() {
            return Err(refuse("it has no results".into()));
        }
        for (row, key) in saved.results.iter().flat_map(|row| keys.iter().map(move |it| (row, *it)))
        {
            if !row.figures.get(key).and_then(Value::as_f64).is_some_and(|figure| figure >= 0.0) {
                return Err(refuse(format!("{key} of size {} is missing, or no figure", row.size)));
            }
        }
        Ok(Self { file: file.into(), saved, keys })
    }

    pub fn sizes(&self) -> Vec<u64> {
        self.saved.results.iter().map(|row| row.size).collect()
    }

    /// The saved figure under `key`, by size.
    pub fn figures(&self, key: &str) -> impl Iterator<Item = (u64, f64)> {
        self.saved
            .results
            .iter()
            .filter_map(move |row| Some((row.size, row.figures.get(key)?.as_f64()?)))
    }

    /// The keys that `result` gains. They are null at a size that was not saved.
    pub fn beside(&self, result: &Value) -> Value {
        let saved =
            |key| self.figures(key).find(|(size, _)| result["size"] == *size).map(|it| it.1);
        let ratio =
            result[self.keys[0]].as_f64().zip(saved(self.keys[0])).map(|(now, then)| now / then);
        let figures = self.keys.iter().map(|key| (format!("baseline_{key}"), saved(key)));
        figures.chain([("baseline_ratio".into(), ratio)]).collect()
    }

    /// The file, and those of its settings in which it differs from `report`.
    pub fn describe(&self, report: &Value) -> Value {
        let Saved { benchmark, device, simulated, memory, ranks, eager_rdma, verified, .. } =
            &self.saved;
        let setup = self.saved.setup.clone().map_or_else(
            || json!({ "layer": "endpoint", "op": "tag", "calls": "blocking", "device": device }),
            Value::Object,
        );
        let of_setup = WORK.map(|key| (key, setup.get(key), &report["setup"][key]));
        let others = [
            ("memory", memory),
            ("ranks", ranks),
            ("eager_rdma", eager_rdma),
            ("verified", verified),
        ]
        .map(|(key, saved)| (key, saved.as_ref(), &report[key]));
        // The other tests differ only in their default sizes.
        let name = json!(benchmark);
        let is_alltoall = [&name, &report["benchmark"]].contains(&&json!("alltoall"));
        let test = ("benchmark", Some(&name).filter(|_| is_alltoall), &report["benchmark"]);
        let windows = report["results"].as_array().into_iter().flatten().filter_map(|now| {
            let then = self.saved.results.iter().find(|row| now["size"] == row.size)?;
            Some(("window", then.figures.get("window"), now.get("window")?))
        });
        // A tool that has rewritten the file may have made 2.0 of 2.
        let is_same = |then: &Value, now: &Value| {
            then == now || then.is_number() && then.as_f64() == now.as_f64()
        };
        let differences = (of_setup.into_iter().chain(others).chain([test]).chain(windows))
            .filter_map(|(key, then, now)| {
                Some((key, then.filter(|then| !is_same(then, now))?.clone()))
            });
        json!({
            "file": self.file.to_string_lossy(), "benchmark": benchmark, "simulated": simulated,
            "differences": Value::from_iter(differences),
        })
    }
}

fn read(file: &Path) -> Result<Saved, String> {
    let mut json = String::new();
    File::open(if file == Path::new("-") { Path::new("/dev/stdin") } else { file })
        .and_then(|file| text::decode(file).take(LONGEST_FILE + 1).read_to_string(&mut json))
        .map_err(|cause| cause.to_string())?;
    if json.len() as u64 > LONGEST_FILE {
        return Err(format!("it is longer than {} MiB", LONGEST_FILE >> 20));
    }
    let foreign = |why| format!("it is not what `eagerlink bench --json` prints: {why}");
    let report: Value = serde_json::from_str(&json).map_err(foreign)?;
    match report.get("format_version") {
        Some(version) if version.as_f64() != Some(1.0) => {
            Err(format!("its format_version is {version}, and this release reads 1"))
        }
        _ => serde_json::from_str(&json).map_err(foreign),
    }
}
