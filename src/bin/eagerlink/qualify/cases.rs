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

/// How the line for each case that did not fail starts, and how it ends if the case was skipped.
const DONE: &str = "done: ";
const SKIPPED: &str = " (skipped: the device takes too few inline bytes)";

/// Many cases send their few bytes inline, which some adapters cannot.
const ENOUGH_INLINE: usize = 32;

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
        let mut skipped = 0;
        for (case, _) in *cases {
            if failing > TIME_FOR_FAILURES {
                checks.push(Check::fail("conformance", "the remaining cases were not run"));
                return checks;
            }
            progress(case);
            let started = Instant::now();
            let start = || Process::start(&format!("qualify --case {}", left.join(",")), flags);
            let running = process.take().map_or_else(start, Ok);
            match running.and_then(|mut it| Ok((it.wait_for(DONE)?, it))) {
                Ok((line, running)) => {
                    skipped += usize::from(line.ends_with(SKIPPED));
                    process = Some(running);
                }
                Err(why) => {
                    checks.push(Check::fail(&name, format_args!("--case {case}: {why}")));
                    failing += started.elapsed();
                }
            }
            left = &left[1..];
        }
        if checks.len() == before {
            let rest =
                if skipped == 0 { String::new() } else { format!(", and {skipped} more{SKIPPED}") };
            checks.push(Check::new(
                name,
                true,
                format_args!("{} cases{rest}", cases.len() - skipped),
            ));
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
    let open = || Rig::open(&options, &here, port.peer_device.as_ref().unwrap_or(&here));
    let lacks_inline =
        open().map(|rig| rig.a.max_inline_data().min(rig.b.max_inline_data()))? < ENOUGH_INLINE;
    let is_excused = move |why: &str| lacks_inline && why.contains("`max_inline_data`");
    panic::set_hook(Box::new(move |panic| {
        let place = panic.location().map(|it| (it.file().rsplit('/').next(), it.line()));
        let ((file, line), why) = (place.unwrap_or_default(), panic.payload_as_str().unwrap_or(""));
        if !is_excused(why) {
            let why = why.split_whitespace().collect::<Vec<_>>().join(" ");
            note(format_args!("error: {why} ({}:{line})", file.unwrap_or("")));
        }
    }));
    for (name, case) in chosen {
        let rig = open()?;
        match panic::catch_unwind(AssertUnwindSafe(move || case(&rig))) {
            Ok(()) => note(format_args!("{DONE}{name}")),
            Err(why) if why.downcast_ref::<String>().is_some_and(|why| is_excused(why)) => {
                note(format_args!("{DONE}{name}{SKIPPED}"))
            }
            Err(_) => return Ok(Outcome::Problem),
        }
    }
    out.report(&json!({ "cases": names }), "No case failed.").map(|()| Outcome::Fine)
}
