//! `eagerlink doctor`.

use eagerlink::{Config, Result, verbs::Check};
use serde_json::json;

use crate::common::{Outcome, Output, ParamsArgs, Table, load, printable};

/// Find what keeps RDMA from working here, and say how to mend it
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Check only what this device, or these with commas between, need [default: every adapter, and shm]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// The entry of each port's GID table to check [default: chosen by type and address]
    #[arg(long, value_name = "N")]
    gid_index: Option<u8>,
    #[command(flatten)]
    params: ParamsArgs,
}

pub fn run(args: Args, out: &Output) -> Result<Outcome> {
    let config = Config::default().params(load(args.params.builder())?);
    let config = args.gid_index.map(u32::from).into_iter().fold(config, Config::gid_index);
    let checks = args.device.into_iter().fold(config, Config::device).diagnose()?;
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
