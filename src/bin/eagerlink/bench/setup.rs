//! What was measured and where, so that a saved report explains itself.

use eagerlink::verbs::Device;
use serde_json::{Value, json};

use super::{
    flags::{Flags, word},
    host,
    round::Round,
};

pub fn describe(round: &Round, flags: &Flags, device: &Device) -> Value {
    let retry = device.retry();
    json!({
        "calls": word(round.calls), "op": word(round.op), "layer": "endpoint",
        "any_source": round.any_source, "touch": round.touches(),
        "bidirectional": round.bidirectional,
        "host": host::name(), "processor": host::processor(),
        "device": device.name(), "transport": word(flags.transport), "mtu": device.mtu().bytes(),
        "retry_cnt": retry.retry_cnt.get(), "rnr_retry": retry.rnr_retry.get(),
        "ack_timeout": retry.ack_timeout.get(), "min_rnr_timer": retry.min_rnr_timer.get(),
        "version": env!("CARGO_PKG_VERSION"),
    })
}
