//! What follows `sim:` in a device name.

use super::agenda::{Nanos, nanos};
use crate::{
    Error, Result,
    units::{Quoted, not_allowed, parse_duration, parse_id, parse_size, parse_unsigned},
};

const FABRIC_KEYS: [&str; 6] = ["seed", "loss", "duplicate", "reorder", "delay", "clock"];
const ADAPTER_KEYS: [&str; 13] = [
    "placement",
    "query",
    "routing",
    "vendor",
    "part",
    "rx_rate",
    "rx_buffer",
    "after_rnr",
    "srq",
    "inline",
    "max_message",
    "locked_memory",
    "ud_errors",
];
const LONGEST_DELAY: Nanos = 3_600_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct FabricOptions {
    pub seed: u64,
    pub loss: f64,
    pub duplicate: f64,
    pub reorder: f64,
    pub delay: Nanos,
    pub paced: bool,
}

impl Default for FabricOptions {
    fn default() -> Self {
        Self { seed: 0, loss: 0.0, duplicate: 0.0, reorder: 0.0, delay: 1_000, paced: false }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct AdapterOptions {
    pub shuffled: bool,
    /// A write can land before the one that was posted before it.
    pub adaptive: bool,
    pub query: bool,
    /// The query says yes even if placement is shuffled.
    pub claims_order: bool,
    pub vendor: u32,
    pub part: u32,
    pub rx_rate: Option<u64>,
    pub rx_buffer: u64,
    /// Takes the packets behind an RNR NAK for a gap, as Soft-RoCE does.
    pub nak_after_rnr: bool,
    pub srq: bool,
    /// Sends only the first element of an inline request, as irdma once did.
    pub first_inline: bool,
    pub max_message: u32,
    pub locked_memory: u64,
    /// The chance that a datagram fails its receive.
    pub ud_errors: f64,
}

impl Default for AdapterOptions {
    fn default() -> Self {
        Self {
            shuffled: false,
            adaptive: false,
            query: true,
            claims_order: false,
            vendor: 0x73_696d,
            part: 0,
            rx_rate: None,
            rx_buffer: u64::MAX,
            nak_after_rnr: false,
            srq: true,
            first_inline: false,
            max_message: 1 << 30,
            locked_memory: u64::MAX,
            ud_errors: 0.0,
        }
    }
}

pub(super) struct Options {
    /// The number of the isolated fabric to join.
    pub join: Option<u64>,
    pub fabric: FabricOptions,
    pub adapter: AdapterOptions,
}

impl Options {
    /// Applies `text` on top of `adapter`. Of two values for one key the later holds.
    pub fn parse(text: &str, adapter: AdapterOptions) -> Result<Self> {
        let mut options = Self { join: None, fabric: FabricOptions::default(), adapter };
        let mut fabric_key = None;
        for item in text.split(',').filter(|item| !item.trim().is_empty()) {
            let (key, value) = item.split_once('=').unwrap_or((item, ""));
            let key = key.trim();
            if FABRIC_KEYS.contains(&key) {
                fabric_key = Some(key);
            }
            let known = options
                .set(key, value.trim())
                .map_err(|error| Error::invalid(format!("sim option `{key}`: {error}")))?;
            if !known {
                let (key, keys) = (Quoted(key), [&FABRIC_KEYS[..], &ADAPTER_KEYS].concat());
                let keys = keys.join(", ");
                return Err(Error::invalid(format!(
                    "{key} is not a sim option: use KEY=VALUE with {keys} or fabric"
                )));
            }
        }
        if let (Some(number), Some(key)) = (options.join, fabric_key) {
            let keys = ADAPTER_KEYS.join(", ");
            return Err(Error::invalid(format!(
                "sim option `{key}` was fixed when fabric {number} was made: an adapter that \
                 joins it takes {keys}"
            )));
        }
        Ok(options)
    }

    /// Returns whether the key is known.
    fn set(&mut self, key: &str, value: &str) -> Result<bool> {
        let Self { join, fabric, adapter } = self;
        match key {
            "fabric" => *join = Some(number(value)?),
            "seed" => fabric.seed = number(value)?,
            "loss" => fabric.loss = probability(value)?,
            "duplicate" => fabric.duplicate = probability(value)?,
            "reorder" => fabric.reorder = probability(value)?,
            "delay" => fabric.delay = delay(value)?,
            "clock" => fabric.paced = either(value, "free", "paced")?,
            "placement" => adapter.shuffled = either(value, "ordered", "shuffled")?,
            "routing" => adapter.adaptive = either(value, "static", "adaptive")?,
            "query" => {
                (adapter.query, adapter.claims_order) = match value {
                    "honest" => (true, false),
                    "absent" => (false, false),
                    "yes" => (true, true),
                    _ => return Err(not_allowed(value, "value", "honest, absent or yes")),
                }
            }
            "vendor" => adapter.vendor = parse_id(value)?,
            "part" => adapter.part = parse_id(value)?,
            "rx_rate" => adapter.rx_rate = Some(size(value, u64::MAX, "1 byte a second or more")?),
            "rx_buffer" => adapter.rx_buffer = parse_size(value)?,
            "after_rnr" => adapter.nak_after_rnr = either(value, "silence", "nak")?,
            "inline" => adapter.first_inline = either(value, "all", "first")?,
            "srq" => adapter.srq = either(value, "no", "yes")?,
            "max_message" => adapter.max_message = size(value, 1 << 31, "1 to 2G")? as u32,
            "locked_memory" => adapter.locked_memory = parse_size(value)?,
            "ud_errors" => adapter.ud_errors = probability(value)?,
            _ => return Ok(false),
        }
        Ok(true)
    }
}

fn number(value: &str) -> Result<u64> {
    parse_unsigned(value).ok_or_else(|| not_allowed(value, "number", "a whole number below 2^64"))
}

fn probability(value: &str) -> Result<f64> {
    let chance = value.parse().ok().filter(|chance| (0.0..=1.0).contains(chance));
    chance.ok_or_else(|| not_allowed(value, "probability", "0 to 1, such as 0.01"))
}

fn delay(value: &str) -> Result<Nanos> {
    match nanos(parse_duration(value)?) {
        delay @ ..=LONGEST_DELAY => Ok(delay),
        _ => Err(not_allowed(value, "delay", "at most 3600s")),
    }
}

fn size(value: &str, most: u64, allowed: &str) -> Result<u64> {
    let size = Some(parse_size(value)?).filter(|size| (1..=most).contains(size));
    size.ok_or_else(|| not_allowed(value, "value", allowed))
}

fn either(value: &str, no: &str, yes: &str) -> Result<bool> {
    if value != no && value != yes {
        return Err(not_allowed(value, "value", &format!("{no} or {yes}")));
    }
    Ok(value == yes)
}
