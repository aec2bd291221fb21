//! `eagerlink params explain`.

use eagerlink::{
    Result,
    params::{GateDecision, GateFacts, HostArch, InOrderAnswer, Params, Setting, Settings},
    units::parse_id,
};
use serde_json::{Map, Value, json};

use crate::common::{Outcome, Output, ParamsArgs, RetryArgs, Table, load, printable};

/// Show whether a device gets the eager ring and why, and each setting with its source
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The vendor id of a device that need not be present
    #[arg(long, value_name = "ID", value_parser = parse_id)]
    vendor: u32,
    /// Its part id
    #[arg(long, value_name = "ID", value_parser = parse_id)]
    part: u32,
    /// Suppose that it answers yes to the in-order query
    #[arg(long)]
    device_says_in_order: bool,
    /// Suppose that its host has this architecture [default: this host's]
    #[arg(long, value_name = "ARCH")]
    host_arch: Option<HostArch>,
    #[command(flatten)]
    files: ParamsArgs,
    #[command(flatten)]
    retry: RetryArgs,
}

/// A real or a supposed device.
struct Subject {
    vendor_id: u32,
    part_id: u32,
    settings: Settings,
    gate: GateDecision,
}

pub fn run(args: &Args, out: &Output) -> Result<Outcome> {
    let params = load(args.retry.apply(args.files.builder()))?;
    let subject = suppose(args, &params, args.vendor, args.part);
    out.report(&subject.json(), subject.text())?;
    Ok(Outcome::Fine)
}

fn suppose(args: &Args, params: &Params, vendor_id: u32, part_id: u32) -> Subject {
    let host = args.host_arch.unwrap_or(HostArch::CURRENT);
    let answer = if args.device_says_in_order {
        InOrderAnswer::Yes
    } else if host.is_x86() && driver_has_the_query(vendor_id, part_id) {
        InOrderAnswer::No
    } else {
        InOrderAnswer::CannotAsk
    };
    let settings = params.settings(vendor_id, part_id);
    let gate = settings.eager_gate(&GateFacts::new(answer).with_host_arch(host));
    Subject { vendor_id, part_id, settings, gate }
}

/// Whether the ids are those of mlx5 or EFA, the drivers that answer the in-order query.
fn driver_has_the_query(vendor_id: u32, part_id: u32) -> bool {
    matches!(
        (vendor_id, part_id),
        (0x2c9 | 0x3ba | 0x5ad | 0x66a | 0x8f1 | 0x119f | 0x15b3 | 0x1708, 0x1011..=0x10ff | 0xa2d2..=0xa2ff)
            | (0x1d0f, 0xefa0..=0xefaf)
    )
}

impl Subject {
    fn json(&self) -> Value {
        let setting = |setting: Setting| {
            let value = match setting.number() {
                Some(number) => json!(number),
                None if setting.key().starts_with("in_order_") => json!(setting.text()),
                None => Value::Null,
            };
            let source = setting.source().to_string();
            (
                setting.key().to_owned(),
                json!({ "value": value, "text": setting.text(), "source": source }),
            )
        };
        let unapplied = self.settings.unapplied().iter().map(|line| {
            json!({ "key": line.key(), "source": line.source().to_string(), "reason": line.reason() })
        });
        json!({
            "vendor_id": self.vendor_id,
            "vendor_part_id": self.part_id,
            "eager_rdma": self.gate.is_open(),
            "reason": self.gate.reason(),
            "settings": self.settings.iter().map(setting).collect::<Map<_, _>>(),
            "not_applied": unapplied.collect::<Vec<_>>(),
        })
    }

    fn text(&self) -> String {
        let mut table = Table::new(["key", "value", "source"]);
        for setting in self.settings.iter() {
            table.row([setting.key(), setting.text(), &setting.source().to_string()]);
        }
        let gate = printable(&self.gate);
        let mut text =
            format!("vendor {:#x}, part {}\n{gate}\n\n{table}", self.vendor_id, self.part_id);
        if !self.settings.unapplied().is_empty() {
            let mut table = Table::new(["not applied", "source", "why"]);
            for line in self.settings.unapplied() {
                table.row([line.key(), &line.source().to_string(), line.reason()]);
            }
            text += &format!("\n{table}");
        }
        text
    }
}
