//! `eagerlink devices`.

use eagerlink::{
    Result,
    verbs::{Device, LinkLayer},
};
use serde_json::{Value, json};

use crate::common::{Outcome, Output, ParamsArgs, Table, device_options, load, printable};

/// List this machine's devices, and say which get the eager ring and why
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Show only this device or port [default: each adapter at its first active port, and shm]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// The entry of the port's GID table to use [default: chosen by type and address]
    #[arg(long, value_name = "N")]
    gid_index: Option<u8>,
    #[command(flatten)]
    files: ParamsArgs,
}

pub fn run(args: Args, out: &Output) -> Result<Outcome> {
    let options = device_options(&load(args.files.builder())?, args.gid_index);
    let devices = match &args.device {
        Some(name) => vec![describe(&options.open(name)?)],
        // One adapter that is down must not hide the others.
        None => Device::list()
            .iter()
            .map(|name| match options.open(name) {
                Ok(device) => describe(&device),
                Err(error) => unusable(name, &error),
            })
            .collect(),
    };
    out.report(&json!({ "devices": devices }), text(&devices))?;
    Ok(Outcome::Fine)
}

fn describe(device: &Device) -> Value {
    let (eager_rdma, reason) = match device.eager_gate() {
        Ok(gate) => (gate.is_open(), gate.reason().to_owned()),
        Err(error) => (false, format!("cannot put the in-order query: {error}")),
    };
    let (direct, direct_reason) = match device.direct_verbs() {
        Ok(()) => (true, "every kind of request passed the self-test".into()),
        Err(error) => (false, error.to_string()),
    };
    let link = match device.link_layer() {
        LinkLayer::InfiniBand => "InfiniBand",
        LinkLayer::Ethernet if device.capabilities().iwarp => "iWARP",
        LinkLayer::Ethernet => "RoCE",
        LinkLayer::Memory => "memory",
        _ => "other",
    };
    json!({
        "name": device.name(),
        "provider": device.provider(),
        "vendor_id": device.vendor_id(),
        "vendor_part_id": device.vendor_part_id(),
        "eager_rdma": eager_rdma,
        "reason": reason,
        "direct": direct,
        "direct_reason": direct_reason,
        "usable": true,
        "ignored": device.settings().ignore_device(),
        "firmware": device.firmware(),
        "link": link,
        "mtu": device.mtu().bytes(),
        "lid": device.lid().get(),
        "gid": device.gid().to_string(),
        "gid_index": device.gid_index(),
    })
}

fn unusable(name: &str, error: &eagerlink::Error) -> Value {
    json!({
        "name": name,
        "provider": if name == "shm" { "shm" } else { "ibverbs" },
        "vendor_id": null,
        "vendor_part_id": null,
        "eager_rdma": false,
        "reason": error.to_string(),
        "direct": false,
        "direct_reason": "the device cannot be opened",
        "usable": false,
    })
}

fn text(devices: &[Value]) -> String {
    let mut table = Table::new([
        "device",
        "provider",
        "vendor",
        "part",
        "link",
        "mtu",
        "address",
        "eager RDMA",
    ]);
    let mut reasons = String::new();
    for device in devices {
        let cell = |key| match &device[key] {
            Value::Null => "-".into(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let vendor = device["vendor_id"].as_u64().map_or("-".into(), |id| format!("{id:#x}"));
        let address = match device["link"].as_str() {
            Some("InfiniBand") => format!("LID {}", cell("lid")),
            Some("RoCE") => format!("{} (GID {})", cell("gid"), cell("gid_index")),
            _ => "-".into(),
        };
        let eager = if device["eager_rdma"] == true { "on" } else { "off" };
        table.row([
            cell("name"),
            cell("provider"),
            vendor,
            cell("vendor_part_id"),
            cell("link"),
            cell("mtu"),
            address,
            eager.into(),
        ]);
        let ignored =
            if device["ignored"] == true { " (ignore_device: used only by name)" } else { "" };
        reasons += &printable(format_args!("{}{ignored}: {}", cell("name"), cell("reason")));
        reasons.push('\n');
        if device["provider"] == "ibverbs" && device["usable"] == true {
            let (name, state) = (cell("name"), if device["direct"] == true { "on" } else { "off" });
            let reason = cell("direct_reason");
            reasons += &printable(format_args!("{name}: direct verbs are {state}: {reason}"));
            reasons.push('\n');
        }
    }
    format!("{table}\n{reasons}")
}
