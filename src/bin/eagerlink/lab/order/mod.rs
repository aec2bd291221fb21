//! `eagerlink lab order`.

mod plan;
mod probe;
mod report;
mod run;

use eagerlink::Result;

use crate::common::{DeviceArgs, Devices, HostArgs, Outcome, Output};

/// Test whether the last byte of an RDMA write can arrive before the rest; exit 1 if it does
///
/// The device under test is the one that receives: --peer-device, or the end with --listen.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    hosts: HostArgs,
    #[command(flatten)]
    plan: plan::Plan,
}

pub fn run(args: &Args, out: &Output) -> Result<Outcome> {
    let plan = args.plan.check().map(|()| args.plan.clone())?;
    let devices = Devices { flags: &args.device.port, params: args.device.params()? };
    let found = match (&args.hosts.listen, &args.hosts.connect) {
        (Some(address), _) => run::listen(&devices.for_two_processes()?, address)?,
        (_, Some(address)) => run::connect(&devices.for_two_processes()?, address, plan)?,
        _ => run::local(&devices.pair()?, plan)?,
    };
    found.publish(out)
}
