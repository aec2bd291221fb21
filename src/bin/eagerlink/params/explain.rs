//! `eagerlink params explain`.

use eagerlink::{
    Result,
    params::{GateFacts, HostArch, InOrderAnswer, Params, Setting, Settings},
    units::parse_id,
    verbs::Device,
};
use serde_json::{Map, Value, json};

use crate::common::{
    Outcome, Output, ParamsArgs, RetryArgs, Table, device_options, load, printable,
};

/// Show whether a device gets the eager ring and why, and each setting with its source
#[derive(Debug, clap::Args)]
#[command(
    override_usage = "eagerlink params explain [OPTIONS] <--device <NAME>|--vendor <ID> --part <ID>>"
)]
pub struct Args {
    /// A device of this machine: shm, sim[:OPTIONS], or an adapter such as mlx5_0[:PORT]
    #[arg(
        long,
        value_name = "NAME",
        conflicts_with = "supposed",
        required_unless_present = "supposed"
    )]
    device: Option<String>,
    /// The entry of that port's GID table to use [default: chosen by type and address]
    #[arg(long, value_name = "N", conflicts_with = "supposed")]
    gid_index: Option<u8>,
    #[command(flatten)]
    supposed: Option<Supposed>,
    #[command(flatten)]
    files: ParamsArgs,
    #[command(flatten)]
    retry: RetryArgs,
}

/// A device that need not be present.
#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
#[group(id = "supposed", requires_all = ["vendor", "part"])]
struct Supposed {
    /// The vendor id of a device that need not be present
    #[arg(long, value_name = "ID", value_parser = parse_id, required = false)]
    vendor: u32,
    /// Its part id
    #[arg(long, value_name = "ID", value_parser = parse_id, required = false)]
    part: u32,
    /// Suppose that it answers yes to the in-order query
    #[arg(long)]
    device_says_in_order: bool,
    /// Suppose that its host has this architecture [default: this host's]
    #[arg(long, value_name = "ARCH")]
    host_arch: Option<HostArch>,
}

/// A real or a supposed device.
struct Subject {
    device: Option<Device>,
    vendor_id: u32,
    part_id: u32,
    settings: Settings,
    is_open: bool,
    reason: String,
}

/// One setting, as the device gets it.
struct Row {
    key: String,
    value: Value,
    text: String,
    source: String,
}

pub fn run(args: &Args, out: &Output) -> Result<Outcome> {
    let params = load(args.retry.apply(args.files.builder()))?;
    let subject = match (&args.device, &args.supposed) {
        (Some(name), _) => ask(device_options(&params, args.gid_index).open(name)?)?,
        (None, Some(supposed)) => suppose(supposed, &params),
        (None, None) => unreachable!("clap requires --device or --vendor"),
    };
    out.report(&subject.json(), subject.text())?;
    Ok(Outcome::Fine)
}

fn ask(device: Device) -> Result<Subject> {
    let gate = device.eager_gate()?;
    Ok(Subject {
        vendor_id: device.vendor_id(),
        part_id: device.vendor_part_id(),
        settings: device.settings().clone(),
        is_open: gate.is_open(),
        reason: gate.reason().into(),
        device: Some(device),
    })
}

fn suppose(supposed: &Supposed, params: &Params) -> Subject {
    let (vendor_id, part_id) = (supposed.vendor, supposed.part);
    let host = supposed.host_arch.unwrap_or(HostArch::CURRENT);
    let (says_yes, has_query) =
        (supposed.device_says_in_order, can_be_asked(vendor_id, part_id, host));
    let answer = if says_yes || has_query { InOrderAnswer::Yes } else { InOrderAnswer::CannotAsk };
    let settings = params.settings(vendor_id, part_id);
    let gate = settings.eager_gate(&GateFacts::new(answer).with_host_arch(host));
    let (mut is_open, mut reason) = (gate.is_open(), gate.reason().to_owned());
    if is_open && has_query && !says_yes {
        let rule = settings.get("in_order_placement").expect("it is a key");
        is_open = false;
        reason = format!(
            "with in_order_placement = {} ({}) it takes a yes to the in-order query, and only a \
             device that is present can be asked; --device-says-in-order supposes a yes",
            rule.text(),
            rule.source()
        );
    }
    Subject { device: None, vendor_id, part_id, settings, is_open, reason }
}

/// The in-order query is answered by the mlx5 and EFA drivers, and reaches them only on x86.
fn can_be_asked(vendor_id: u32, part_id: u32, host: HostArch) -> bool {
    matches!(&*host.to_string(), "x86_64" | "x86")
        && matches!(
            (vendor_id, part_id),
            (0x2c9 | 0x3ba | 0x5ad | 0x66a | 0x8f1 | 0x119f | 0x15b3 | 0x1708, 0x1011..=0x10ff | 0xa2d2..=0xa2ff)
                | (0x1d0f, 0xefa0..=0xefaf)
        )
}

impl Subject {
    fn row(&self, setting: &Setting) -> Row {
        let (key, source) = (setting.key().to_owned(), setting.source());
        // These two settings are only caps.
        let granted = match (&self.device, setting.key()) {
            (Some(device), "mtu") => Some((device.mtu().bytes(), "the port")),
            (Some(device), "max_inline_data") => Some((device.max_inline_data() as u32, "a probe")),
            _ => None,
        };
        if let Some((bytes, origin)) = granted
            && setting.number() != Some(bytes.into())
        {
            let source = match setting.number() {
                Some(cap) => format!("{origin}, under the cap of {cap} ({source})"),
                None => origin.into(),
            };
            return Row { key, value: json!(bytes), text: bytes.to_string(), source };
        }
        let value = match setting.number() {
            None if key.starts_with("in_order_") => json!(setting.text()),
            number => json!(number),
        };
        Row { key, value, text: setting.text().into(), source: source.to_string() }
    }

    fn rows(&self) -> impl Iterator<Item = Row> {
        self.settings.iter().map(|setting| self.row(&setting))
    }

    fn json(&self) -> Value {
        let settings = self.rows().map(|row| {
            (row.key, json!({ "value": row.value, "text": row.text, "source": row.source }))
        });
        let unapplied = self.settings.unapplied().iter().map(|line| {
            json!({ "key": line.key(), "source": line.source().to_string(), "reason": line.reason() })
        });
        json!({
            "device": self.device.as_ref().map(Device::name),
            "vendor_id": self.vendor_id,
            "vendor_part_id": self.part_id,
            "eager_rdma": self.is_open,
            "reason": self.reason,
            "settings": settings.collect::<Map<_, _>>(),
            "not_applied": unapplied.collect::<Vec<_>>(),
        })
    }

    fn text(&self) -> String {
        let mut table = Table::new(["key", "value", "source"]);
        for row in self.rows() {
            table.row([row.key, row.text, row.source]);
        }
        let name = self.device.as_ref().map(|device| printable(device.name()) + ": ");
        let ids = format!("vendor {:#x}, part {}", self.vendor_id, self.part_id);
        let state = if self.is_open { "on" } else { "off" };
        let gate = printable(format_args!("eager RDMA is {state}: {}", self.reason));
        let mut text = format!("{}{ids}\n{gate}\n\n{table}", name.unwrap_or_default());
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
