//! The two ends of a run: where they are, their devices, and what a report says of each.

use std::{env, fmt::Display};

use eagerlink::{Result, params::Params, verbs::Device};
use serde::{Deserialize, Serialize};

use super::{PortArgs, Table, device_options, usage};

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

/// What somebody who repeats a run needs to know of one end. It holds no address.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct End {
    pub device: String,
    pub provider: String,
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    pub firmware: String,
    pub link: String,
    pub mtu: u32,
    pub kernel: String,
    pub arch: String,
}

impl End {
    pub fn of(device: &Device) -> Self {
        Self {
            device: device.name().into(),
            provider: device.provider().into(),
            vendor_id: device.vendor_id(),
            vendor_part_id: device.vendor_part_id(),
            firmware: device.firmware().into(),
            link: format!("{:?}", device.link_layer()),
            mtu: device.mtu().bytes(),
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            arch: env::consts::ARCH.into(),
        }
    }

    /// A row for each, after its role.
    pub fn table<'a>(ends: impl IntoIterator<Item = (&'a str, &'a Self)>) -> Table {
        let mut table =
            Table::new(["end", "device", "vendor", "part", "firmware", "MTU", "kernel"]);
        for (role, Self { device, vendor_id, vendor_part_id, firmware, mtu, kernel, .. }) in ends {
            let (vendor, firmware) =
                (format!("{vendor_id:#x}"), if firmware.is_empty() { "-" } else { firmware });
            table.row([
                &role as &dyn Display,
                device,
                &vendor,
                vendor_part_id,
                &firmware,
                mtu,
                kernel,
            ]);
        }
        table
    }
}

/// Opens the devices that the flags name.
pub struct Devices<'a> {
    pub flags: &'a PortArgs,
    pub params: Params,
}

/// The device that the environment names.
pub fn default_name() -> Option<String> {
    let name = env::var_os("EAGERLINK_DEVICE").filter(|name| !name.is_empty())?;
    Some(name.to_string_lossy().into())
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
        match name.or(default_name().as_deref()) {
            Some(name) => options.open(&reseeded(name, seed)),
            None => options.open_adapter()?.map_or_else(|| options.open("shm"), Ok),
        }
    }
}
