//! What was measured and where, so that a saved report explains itself.

use clap::ValueEnum;
use eagerlink::verbs::Device;
use serde_json::{Value, json};

use super::{flags::Flags, host, round::Round};

pub fn describe(round: &Round, flags: &Flags, device: &Device) -> Value {
    let retry = device.retry();
    json!({
        "calls": word(round.calls), "op": "tag", "layer": "endpoint",
        "any_source": round.any_source, "touch": round.touches(),
        "host": host::name(), "processor": host::processor(),
        "device": device.name(), "transport": word(flags.transport), "mtu": device.mtu().bytes(),
        "retry_cnt": retry.retry_cnt.get(), "rnr_retry": retry.rnr_retry.get(),
        "ack_timeout": retry.ack_timeout.get(), "min_rnr_timer": retry.min_rnr_timer.get(),
        "version": env!("CARGO_PKG_VERSION"),
    })
}

/// As the flag spells it.
fn word(choice: impl ValueEnum) -> Option<String> {
    Some(choice.to_possible_value()?.get_name().into())
}
