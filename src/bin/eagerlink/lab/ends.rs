//! The two ends of an experiment: where they are, and their devices.

use std::env;

use eagerlink::{Result, params::Params, verbs::Device};

use crate::common::{PortArgs, device_options, usage};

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

/// `name`, with another seed if it is a simulated device.
fn reseeded(name: &str, seed: Option<u64>) -> String {
    match (seed, name) {
        (Some(seed), "sim") => format!("sim:seed={seed}"),
        (Some(seed), _) if name.starts_with("sim:") => format!("{name},seed={seed}"),
        _ => name.into(),
    }
}

impl Devices<'_> {
    pub fn here(&self) -> Result<Device> {
        self.here_with_seed(None)
    }

    pub fn here_with_seed(&self, seed: Option<u64>) -> Result<Device> {
        self.open(self.flags.device.as_deref(), seed)
    }

    /// Both ends of a local run.
    pub fn pair(&self) -> Result<(Device, Device)> {
        self.pair_with_seed(None)
    }

    /// The other end of a local run. Each opening of `sim` is another adapter.
    pub fn there(&self, seed: Option<u64>) -> Result<Device> {
        self.open(self.flags.peer_device.as_deref().or(self.flags.device.as_deref()), seed)
    }

    pub fn pair_with_seed(&self, seed: Option<u64>) -> Result<(Device, Device)> {
        let (here, there) = (self.here_with_seed(seed)?, self.there(seed)?);
        if here.provider() != there.provider() {
            let message = format!("{} cannot reach {}", here.name(), there.name());
            return Err(usage(message));
        }
        // The adapters of one simulated fabric have different LIDs.
        if here.is_simulated() && here.lid() == there.lid() {
            let (here, there) = (here.name(), there.name());
            let message = format!(
                "{here} and {there} are on different fabrics: give both the same seed, loss, \
                 duplicate, reorder, delay and clock"
            );
            return Err(usage(message));
        }
        Ok((here, there))
    }

    /// This end of a run between two processes.
    pub fn for_two_processes(&self) -> Result<Device> {
        let device = self.here()?;
        if device.is_simulated() {
            let message = "a simulated fabric is inside one process, so it cannot be used with \
                           --listen or --connect; use shm or an adapter";
            return Err(usage(message));
        }
        Ok(device)
    }

    fn open(&self, name: Option<&str>, seed: Option<u64>) -> Result<Device> {
        let options = device_options(&self.params, self.flags.gid_index);
        let variable = env::var_os("EAGERLINK_DEVICE").filter(|name| !name.is_empty());
        match name.or(variable.as_deref().map(|name| name.to_string_lossy()).as_deref()) {
            Some(name) => options.open(&reseeded(name, seed)),
            None => options.open_adapter()?.map_or_else(|| options.open("shm"), Ok),
        }
    }
}
