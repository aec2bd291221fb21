//! What a soak has seen, and how it is printed.

use std::{
    fmt::Display,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use eagerlink::{Counters, Path, Result};
use serde_json::{Map, json};

use super::{
    flags::Args,
    holdings::{Holdings, RESOURCES, Trend},
    problem::Problem,
};
use crate::common::{Outcome, Output, Table, printable};

/// The processes that last the whole run.
const PROCESSES: [&str; 2] = ["hub", "peer"];

/// Written by the hub, and read by the thread that watches it.
pub struct Board {
    /// Changes with every message.
    pub pulse: AtomicU64,
    tally: Mutex<Tally>,
    seed: u64,
}

#[derive(Default)]
pub struct Tally {
    pub device: String,
    pub messages: u64,
    pub bytes: u64,
    pub joined: u64,
    pub closed: u64,
    pub killed: u64,
    pub removed: u64,
    /// Times that a peer was stopped and resumed.
    pub stopped: u64,
    /// The hub's.
    pub counters: Counters,
    /// For each wave, in the order of [`PROCESSES`].
    pub samples: Vec<[Holdings; 2]>,
}

impl Board {
    pub fn new(args: &Args) -> Self {
        // Filled now, so that the samples do not show themselves as growth.
        let mut samples = vec![[Holdings([u64::MAX; 3]); 2]; args.waves() as usize];
        samples.clear();
        let tally = Mutex::new(Tally { samples, ..Tally::default() });
        Self { pulse: AtomicU64::new(0), tally, seed: args.seed }
    }

    pub fn beat(&self) {
        self.pulse.store(self.pulse.load(Relaxed) + 1, Relaxed);
    }

    pub fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn publish(
        &self,
        mut problem: Option<Problem>,
        elapsed: Duration,
        out: &Output,
    ) -> Result<Outcome> {
        let tally = self.tally();
        let (mut by_path, mut paths) = (Table::new(["path", "messages"]), Map::new());
        for &path in Path::ALL.iter().filter(|&&path| path != Path::Loopback) {
            let count = tally.counters.sent(path).messages + tally.counters.received(path).messages;
            by_path.row([&path as &dyn Display, &count]);
            paths.insert(path.to_string(), count.into());
        }
        let mut by_resource = Table::new(["process", "resource", "early", "late", "verdict"]);
        let mut resources = Vec::new();
        for (which, process) in PROCESSES.into_iter().enumerate() {
            for (at, (name, slack)) in RESOURCES.into_iter().enumerate() {
                let samples: Vec<_> = tally.samples.iter().map(|both| both[which].0[at]).collect();
                let Some(Trend { early, late, grew }) = Trend::of(&samples, slack) else {
                    continue;
                };
                let verdict = if grew { "grew" } else { "flat" };
                by_resource.row([&process as &dyn Display, &name, &early, &late, &verdict]);
                resources.push(json!({
                    "process": process, "resource": name, "early": early, "late": late,
                    "grew": grew, "samples": samples,
                }));
                let growth = format_args!("the {process}'s {name} grew from {early} to {late}");
                problem = problem.or_else(|| grew.then(|| Problem::new("growth", growth)));
            }
        }
        let Tally { device, messages, bytes, joined, closed, killed, removed, stopped, .. } =
            &*tally;
        let (seed, seconds) = (self.seed, elapsed.as_secs_f64());
        let json = json!({
            "device": device, "seed": seed, "seconds": seconds, "messages": messages, "bytes": bytes,
            "joined": joined, "closed": closed, "killed": killed,
            "removed": removed, "stopped": stopped, "paths": paths,
            "zero_copy_receives": tally.counters.zero_copy_receives, "resources": resources,
            "problem": problem,
        });
        let verdict = problem.as_ref().map_or_else(
            || "No corruption, loss, hang or growth.".into(),
            |Problem { kind, text }| printable(format_args!("Found a problem ({kind}): {text}")),
        );
        let by_resource =
            if resources.is_empty() { String::new() } else { format!("{by_resource}\n") };
        let text = format_args!(
            "{messages} messages of {bytes} bytes verified on {} in {seconds:.1} s, with seed {seed}\n\
             {joined} peers joined, {closed} closed or exited, {removed} were removed and {killed} killed; \
             one was stopped {stopped} times\n\n\
             {by_path}\n{by_resource}{verdict}",
            printable(device)
        );
        out.report(&json, text)?;
        Ok(if problem.is_some() { Outcome::Problem } else { Outcome::Fine })
    }
}
