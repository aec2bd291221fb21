//! `eagerlink devices`.

use eagerlink::{
    Result,
    verbs::{Device, LinkLayer, RankedPort},
};
use serde_json::{Value, json};

use crate::common::{Outcome, Output, ParamsArgs, Table, device_options, load, printable};

/// List this machine's devices, best first, and say which get the eager ring and why
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Show only this device or port, or these with commas between [default: each active port, and shm]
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
    let list = args.device.as_deref();
    let names: Vec<_> = match list {
        Some(list) if list.trim_start().starts_with("sim") => vec![list.to_owned()],
        Some(list) => list.split(',').map(|name| name.trim().to_owned()).collect(),
        None => Device::list(),
    };
    // One adapter keeps its rank among all. If none is usable, each says why below.
    let among = list.filter(|_| names.len() > 1);
    let has_adapters = names.iter().any(|name| name != "shm" && !name.starts_with("sim"));
    let ranking = has_adapters.then(|| options.rank(among).ok()).flatten().unwrap_or_default();
    let mut devices = Vec::new();
    for name in names.iter().filter(|name| !name.is_empty() || names.len() == 1) {
        let is_its = |port: &&RankedPort| port.device.name().split(':').next() == Some(name);
        let ports: Vec<_> = ranking.iter().filter(is_its).map(|it| it.device.clone()).collect();
        let ports =
            if ports.is_empty() { options.open(name).map(|it| vec![it]) } else { Ok(ports) };
        match ports {
            Ok(ports) => devices.extend(ports.iter().map(|port| describe(port, &ranking))),
            Err(error) if list.is_some() && among.is_none() => return Err(error),
            // One adapter that is down must not hide the others.
            Err(error) => devices.push(unusable(name, &error)),
        }
    }
    devices.sort_by_key(|device| device["rank"].as_u64().unwrap_or(u64::MAX));
    out.report(&json!({ "devices": devices }), text(&devices))?;
    Ok(Outcome::Fine)
}

fn describe(device: &Device, ranking: &[RankedPort]) -> Value {
    let ranked = (1..).zip(ranking).find(|(_, port)| port.device.name() == device.name());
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
        "rank": ranked.map(|(rank, _)| rank),
        "rank_reason": ranked.map(|(_, port)| &port.reason),
        "rate_gbit": device.rate_gbit(),
        "numa_node": device.numa_node(),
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
        "rank": null,
        "rank_reason": null,
        "rate_gbit": null,
        "numa_node": null,
    })
}

fn text(devices: &[Value]) -> String {
    let mut table = Table::new([
        "device",
        "rank",
        "provider",
        "vendor",
        "part",
        "link",
        "Gbit/s",
        "NUMA",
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
            cell("rank"),
            cell("provider"),
            vendor,
            cell("vendor_part_id"),
            cell("link"),
            device["rate_gbit"].as_f64().map_or("-".into(), |rate| rate.to_string()),
            cell("numa_node"),
            cell("mtu"),
            address,
            eager.into(),
        ]);
        let ignored =
            if device["ignored"] == true { " (ignore_device: used only by name)" } else { "" };
        reasons += &printable(format_args!("{}{ignored}: {}", cell("name"), cell("reason")));
        reasons.push('\n');
        if !device["rank"].is_null() {
            let (name, rank, reason) = (cell("name"), cell("rank"), cell("rank_reason"));
            reasons += &printable(format_args!("{name}: rank {rank}: {reason}"));
            reasons.push('\n');
        }
        if device["provider"] == "ibverbs" && device["usable"] == true {
            let (name, state) = (cell("name"), if device["direct"] == true { "on" } else { "off" });
            let reason = cell("direct_reason");
            reasons += &printable(format_args!("{name}: direct verbs are {state}: {reason}"));
            reasons.push('\n');
        }
    }
    format!("{table}\n{reasons}")
}
