//! The two ends of an experiment: where they are, their devices, and the record of both.

use std::{env, fs};

use eagerlink::{Error, ErrorKind, Result, params::Params, verbs::Device};
use serde_json::{Value, json};

use crate::common::{PortArgs, Table};

/// For a run between two hosts.
#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct HostArgs {
    /// Be the receiving end, and wait here for the other
    #[arg(long, value_name = "ADDR:PORT", conflicts_with_all = ["connect", "peer_device"])]
    pub listen: Option<String>,
    /// Be the end that sends and reports, and reach the other here
    #[arg(long, value_name = "ADDR:PORT", conflicts_with = "peer_device")]
    pub connect: Option<String>,
}

/// Opens the devices that the flags name.
pub struct Devices<'a> {
    pub flags: &'a PortArgs,
    pub params: Params,
}

impl Devices<'_> {
    pub fn here(&self) -> Result<Device> {
        self.open(self.flags.device.as_deref())
    }

    /// Both ends of a local run.
    pub fn pair(&self) -> Result<(Device, Device)> {
        let here = self.here()?;
        let there =
            self.open(self.flags.peer_device.as_deref().or(self.flags.device.as_deref()))?;
        if here.provider() != there.provider() {
            let message = format!("{} cannot reach {}", here.name(), there.name());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        // The adapters of one simulated fabric have different LIDs.
        if here.is_simulated() && here.lid() == there.lid() {
            let (here, there) = (here.name(), there.name());
            let message = format!(
                "{here} and {there} are on different fabrics: give both the same seed, loss, \
                 duplicate, reorder, delay and clock"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok((here, there))
    }

    /// This end of a run between two processes.
    pub fn for_two_processes(&self) -> Result<Device> {
        let device = self.here()?;
        if device.is_simulated() {
            let message = "a simulated fabric is inside one process, so it cannot be used with \
                           --listen or --connect; use shm or an adapter";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(device)
    }

    fn open(&self, name: Option<&str>) -> Result<Device> {
        let mut options = Device::options().params(self.params.clone());
        if let Some(index) = self.flags.gid_index {
            options = options.gid_index(index.into());
        }
        match name {
            Some(name) => options.open(name),
            None => options.open_adapter()?.map_or_else(|| options.open("shm"), Ok),
        }
    }
}

/// What somebody who repeats the run needs to know of one end.
pub fn describe(device: &Device) -> Value {
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    json!({
        "device": device.name(),
        "provider": device.provider(),
        "vendor_id": device.vendor_id(),
        "vendor_part_id": device.vendor_part_id(),
        "firmware": device.firmware(),
        "mtu": device.mtu().bytes(),
        "kernel": kernel.trim(),
        "arch": env::consts::ARCH,
    })
}

/// The record of a run, from the descriptions of its ends.
pub fn setup(sender: &Value, receiver: &Value) -> Value {
    json!({
        "command": command_line(),
        "version": env!("CARGO_PKG_VERSION"),
        "seed": seed(sender),
        "sender": sender,
        "receiver": receiver,
    })
}

/// The same record, for people.
pub fn setup_text(setup: &Value) -> String {
    let text = |value: &Value| match value {
        Value::String(text) if !text.is_empty() => text.clone(),
        Value::Number(number) => number.to_string(),
        _ => "-".into(),
    };
    let mut table = Table::new(["end", "device", "vendor", "part", "firmware", "MTU", "kernel"]);
    for end in ["sender", "receiver"] {
        let cell = |key| text(&setup[end][key]);
        let vendor = format!("{:#x}", setup[end]["vendor_id"].as_u64().unwrap_or(0));
        let rest = ["vendor_part_id", "firmware", "mtu", "kernel"].map(cell);
        table.row([end.into(), cell("device"), vendor].into_iter().chain(rest));
    }
    let command = crate::common::printable(text(&setup["command"]));
    let simulated = setup["seed"].as_u64().map(|seed| {
        format!("Simulated with seed {seed}: these figures describe a model, not an adapter.\n")
    });
    format!("{command}\n\n{table}{}", simulated.unwrap_or_default())
}

/// Only a simulated run has one.
fn seed(end: &Value) -> Option<u64> {
    let options = end["device"].as_str().filter(|_| end["provider"] == "sim")?.split([':', ',']);
    let given = options.filter_map(|it| it.split_once('=')).rfind(|(key, _)| key.trim() == "seed");
    given.map_or(Some(0), |(_, seed)| eagerlink::units::parse_size(seed).ok())
}

/// This command, quoted for a shell.
fn command_line() -> String {
    let quote = |word: std::ffi::OsString| {
        let word = word.to_string_lossy();
        let plain = |c: char| c.is_ascii_alphanumeric() || "-_=,.:/".contains(c);
        match !word.is_empty() && word.chars().all(plain) {
            true => format!(" {word}"),
            false => format!(" '{}'", word.replace('\'', r"'\''")),
        }
    };
    env::args_os().skip(1).map(quote).fold("eagerlink".into(), |line: String, word| line + &word)
}
