//! The conformance suite, in a process that is replaced whenever a case fails.

use std::{
    panic::{self, AssertUnwindSafe},
    time::{Duration, Instant},
};

use eagerlink::{Result, units::Retry};
use serde_json::json;

use super::{
    check::{Check, Progress},
    conformance::{self, rig::Rig, with_cases},
    process::Process,
};
use crate::common::{
    DeviceArgs, Devices, Outcome, Output, ParamsArgs, PortArgs, device_options, note, usage,
};

/// On a device that is broken, each case would wait out its deadline.
const TIME_FOR_FAILURES: Duration = Duration::from_secs(30);

const PASSED: &str = "passed ";

type Case = (&'static str, fn(&Rig));

macro_rules! groups {
    ([$($group:ident::{$($case:ident),* $(,)?},)*]) => {
        const GROUPS: &[(&str, &[Case])] =
            &[$((stringify!($group), &[$((stringify!($case), conformance::$group::$case)),*])),*];
    };
}
with_cases!(groups!());

/// A check for each case that fails, and one for each group that passes whole.
pub fn run_all(flags: &DeviceArgs, progress: Progress<'_>) -> Vec<Check> {
    let names: Vec<_> = cases().map(|(name, _)| *name).collect();
    let (mut left, mut process) = (&names[..], None);
    let (mut checks, mut failing) = (Vec::new(), Duration::ZERO);
    for (group, cases) in GROUPS {
        let (name, before) = (format!("conformance: {}", group.replace('_', " ")), checks.len());
        for (case, _) in *cases {
            if failing > TIME_FOR_FAILURES {
                checks.push(Check::fail("conformance", "the remaining cases were not run"));
                return checks;
            }
            progress(case);
            let started = Instant::now();
            let start = || Process::start(&format!("qualify --case {}", left.join(",")), flags);
            let running = process.take().map_or_else(start, Ok);
            match running.and_then(|mut it| it.wait_for(PASSED).map(|_| it)) {
                Ok(running) => process = Some(running),
                Err(why) => {
                    checks.push(Check::fail(&name, format_args!("--case {case}: {why}")));
                    failing += started.elapsed();
                }
            }
            left = &left[1..];
        }
        if checks.len() == before {
            checks.push(Check::new(name, true, format_args!("{} cases", cases.len())));
        }
    }
    checks
}

fn cases() -> impl Iterator<Item = &'static Case> {
    GROUPS.iter().flat_map(|(_, cases)| *cases)
}

pub fn run_here(
    names: &[String],
    port: &PortArgs,
    files: &ParamsArgs,
    out: &Output,
) -> Result<Outcome> {
    let find = |name: &String| {
        cases().find(|(known, _)| known == name).ok_or_else(|| {
            usage(format!("there is no case {name:?}; a run without --case names those that fail"))
        })
    };
    let chosen = names.iter().map(find).collect::<Result<Vec<_>>>()?;
    // The cases set the retries that they test, and otherwise count on the usual ones.
    let Retry { retry_cnt, rnr_retry, ack_timeout, min_rnr_timer, .. } = Retry::default();
    let params = files.builder().retry_cnt(retry_cnt).rnr_retry(rnr_retry);
    let params = params.ack_timeout(ack_timeout).min_rnr_timer(min_rnr_timer).load()?;
    let options = device_options(&params, port.gid_index);
    let here = match &port.device {
        Some(name) => name.clone(),
        None => Devices { flags: port, params }.here()?.name().into(),
    };
    panic::set_hook(Box::new(|panic| {
        let place = panic.location().map(|it| (it.file().rsplit('/').next(), it.line()));
        let (file, line) = place.unwrap_or_default();
        let words: Vec<_> = panic.payload_as_str().unwrap_or("").split_whitespace().collect();
        note(format_args!("error: {} ({}:{line})", words.join(" "), file.unwrap_or("")));
    }));
    for (name, case) in chosen {
        let rig = Rig::open(&options, &here, port.peer_device.as_ref().unwrap_or(&here))?;
        if panic::catch_unwind(AssertUnwindSafe(move || case(&rig))).is_err() {
            return Ok(Outcome::Problem);
        }
        note(format_args!("{PASSED}{name}"));
    }
    out.report(&json!({ "passed": names }), "No case failed.").map(|()| Outcome::Fine)
}
