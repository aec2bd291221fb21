//! What was measured and where, so that a saved report explains itself.

use serde_json::{Value, json};

use super::{
    crew::Crew,
    flags::{Flags, Layer, word},
    host,
    measurement::Measurement,
};

pub fn describe(measurement: &Measurement, flags: &Flags, crew: &Crew) -> Value {
    let device = crew.device();
    let (round, retry) = (&measurement.round, device.retry());
    let of_verbs = |count: u64| (flags.layer == Layer::Verbs).then_some(count);
    json!({
        "calls": word(round.calls), "op": word(round.op), "layer": word(flags.layer),
        "any_source": round.any_source, "touch": round.touches(),
        "bidirectional": round.bidirectional, "qps": of_verbs(round.qps),
        "inline_bytes": of_verbs(measurement.tallies[0].inline), "signal_every": flags.signal_every,
        "post_list": of_verbs(round.post_list),
        "duration_ns": flags.duration.map(|duration| duration.as_nanos() as u64),
        "sleep_after_ns": flags.sleep_after.map(|after| after.as_nanos() as u64),
        "host": host::name(), "processor": host::processor(),
        "device": device.name(), "firmware": device.firmware(),
        "transport": word(flags.transport), "mtu": device.mtu().bytes().min(crew.peer_mtu),
        "retry_cnt": retry.retry_cnt.get(), "rnr_retry": retry.rnr_retry.get(),
        "ack_timeout": retry.ack_timeout.get(), "min_rnr_timer": retry.min_rnr_timer.get(),
        "version": env!("CARGO_PKG_VERSION"),
    })
}
