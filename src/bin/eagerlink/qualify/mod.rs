//! `eagerlink qualify`.
//!
//! Whatever moves data runs as another command of this program, so that a check which hangs or
//! crashes is a finding, and the report is still made.

mod cases;
mod check;
mod conformance;
mod hosts;
mod process;
mod redact;
mod report;
mod side;
mod traffic;

use eagerlink::{ErrorKind, Result, verbs::Device};
use serde_json::json;

use crate::common::{
    self, DeviceArgs, Devices, HostArgs, Outcome, Output, OutputFile, ParamsArgs, PortArgs, note,
};
use check::Check;
use hosts::Hosts;
use report::Report;
use side::Side;

/// Run every check of a device, in about a minute, and print a verdict and a params section
#[derive(Debug, clap::Args)]
#[command(mut_arg("listen", |flag| flag.help("Wait here for a second host")))]
#[command(mut_arg("connect", |flag| flag.help("Reach a second host here")))]
pub struct Args {
    #[command(flatten)]
    port: PortArgs,
    #[command(flatten)]
    files: ParamsArgs,
    #[command(flatten)]
    hosts: HostArgs,
    /// Save the report as JSON; it holds no addresses or keys
    #[arg(long, value_name = "FILE")]
    out: Option<OutputFile>,
    /// Run only these conformance cases, up to the first failure, and show that with its addresses
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["listen", "connect", "out"])]
    case: Vec<String>,
}

pub fn run(args: Args, out: &Output) -> Result<Outcome> {
    let devices = Devices { flags: &args.port, params: common::load(args.files.builder())? };
    if !args.case.is_empty() {
        return cases::run_here(&args.case, &args.port, &args.files, out);
    }
    args.out.iter().try_for_each(OutputFile::check).map_err(|it| common::usage(it.to_string()))?;
    common::refuse_piped_params(&args.files.to_argv())?;
    let port = PortArgs { device: Some(choose(&devices, &args.hosts)?), ..args.port.clone() };
    let flags = DeviceArgs { port, files: args.files.clone(), ..DeviceArgs::default() };
    let hosts = Hosts::meet(&args.hosts, flags.clone(), &devices.params)?;

    let bar = common::progress("qualify", None);
    let progress = |what: &str| {
        bar.set_message(what.to_owned());
        bar.inc(1);
    };
    let mut own = Side::examine(&flags, &devices.params, &progress);
    let peer = args.port.peer_device.clone().map(|name| {
        let port = PortArgs { device: Some(name), ..args.port.clone() };
        Side::examine(&DeviceArgs { port, ..flags.clone() }, &devices.params, &progress)
    });
    if own.is_usable && peer.as_ref().is_none_or(|peer| peer.is_usable) {
        own.checks.extend(cases::run_all(&flags, &progress));
    }
    progress("the other host");
    let peer = hosts
        .swap(&own)
        .map(|other| other.unwrap_or_else(|error| Side::unusable(vec![Check::fail("host", error)])))
        .or(peer);
    let mut sides = Vec::from_iter([own].into_iter().chain(peer));
    let usable = sides.iter().all(|side| side.is_usable);
    let traffic = usable.then(|| traffic::run(&hosts, &mut sides, &progress));
    drop(bar);

    let report = Report::new(sides, traffic);
    if !args.out.as_ref().is_some_and(OutputFile::is_stdout) {
        out.report(&report, &report)?;
    }
    if let Some(path) = &args.out {
        path.write(|file| common::write_report(file, &json!(report), &[]))?;
    }
    Ok(if report.ok { Outcome::Fine } else { Outcome::Problem })
}

/// The name of the device to check. One that does not open is for `doctor` to explain.
fn choose(devices: &Devices<'_>, hosts: &HostArgs) -> Result<String> {
    let opened = match hosts.listen.is_some() || hosts.connect.is_some() {
        true => devices.for_two_processes(),
        false => devices.pair().map(|(here, _)| here),
    };
    let opened = match opened {
        Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
        opened => opened.or_else(|_| devices.here()).ok(),
    };
    // Of a list, one port is checked. An adapter that is down must not pass for shm.
    let named = devices.flags.device.clone().or_else(common::default_name);
    let working = opened.filter(|it| named.is_some() || it.provider() != "shm");
    if let Some(name) = working.map(|it| it.name().into()).or(named) {
        return Ok(name);
    }
    let name = Device::list().swap_remove(0);
    if name == "shm" {
        note("found no adapter, so this checks shm; `eagerlink doctor` says what is missing");
    }
    Ok(name)
}
