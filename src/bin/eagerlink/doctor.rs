//! `eagerlink doctor`.

use eagerlink::{Result, verbs::Check};
use serde_json::json;

use crate::common::{Outcome, Output, ParamsArgs, Table, device_options, load, printable};

/// Find what keeps RDMA from working here, and say how to mend it
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Check only what this device needs [default: every adapter, and shm]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// The entry of each port's GID table to check [default: chosen by type and address]
    #[arg(long, value_name = "N")]
    gid_index: Option<u8>,
    #[command(flatten)]
    params: ParamsArgs,
}

pub fn run(args: Args, out: &Output) -> Result<Outcome> {
    let options = device_options(&load(args.params.builder())?, args.gid_index);
    let checks = options.diagnose(args.device.as_deref())?;
    let as_json = |check: &Check| {
        let advice = check.advice().unwrap_or_default();
        json!({"name": check.name(), "ok": check.is_ok(), "finding": check.finding(), "advice": advice})
    };
    out.report(&json!({"checks": checks.iter().map(as_json).collect::<Vec<_>>()}), text(&checks))?;
    Ok(if checks.iter().all(Check::is_ok) { Outcome::Fine } else { Outcome::Problem })
}

fn text(checks: &[Check]) -> String {
    let mut table = Table::new(["check", "result", "finding"]);
    let mut remedies = String::new();
    for check in checks {
        table.row([check.name(), if check.is_ok() { "ok" } else { "PROBLEM" }, check.finding()]);
        if let Some(advice) = check.advice() {
            remedies += &format!("\n{}: {}.", printable(check.name()), printable(advice));
        }
    }
    format!("{table}{remedies}")
}
