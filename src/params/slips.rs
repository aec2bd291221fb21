//! What a name that is no key was meant to be.

use super::{
    Source,
    keys::{Assignment, DEVICE_NAME, FOREIGN_KEYS, KEYS, Key, PART_ID, VENDOR_ID},
};
use crate::units::Quoted;

/// An unknown key.
pub(super) struct Slip {
    pub meant: Option<&'static str>,
    /// It may be an attempt to turn the ring off, and ignoring that could corrupt messages.
    pub shuts_gate: bool,
}

impl Slip {
    pub fn new(name: &str, value: &str) -> Self {
        let name = name.trim().to_ascii_lowercase().replace(['-', '.', ' '], "_");
        // Open MPI's parameters, and some of its keys, have these in front.
        let name = name.trim_start_matches("btl_openib_").trim_start_matches("ib_");
        let keys = KEYS.iter().map(|key| key.name).chain(FOREIGN_KEYS.iter().map(|key| key.0));
        let meant = match name {
            "retry_count" => Some("retry_cnt"),
            "timeout" => Some("ack_timeout"),
            "max_inline" => Some("max_inline_data"),
            "tc" | "tclass" | "tos" => Some("traffic_class"),
            "sl" => Some("service_level"),
            "part_id" => Some(PART_ID),
            "eager_rdma" => Some("use_eager_rdma"),
            name => nearest(name, keys.chain([VENDOR_ID, PART_ID, DEVICE_NAME]))
                .or_else(|| paraphrased(name)),
        };
        let shuts_gate = meant.and_then(Key::find).is_some_and(|key| {
            let as_meant = Assignment::new(key, value, Source::Explicit);
            key.is_of_the_gate() || as_meant.is_ok_and(|it| it.shuts_gate())
        });
        Self { meant, shuts_gate }
    }

    /// Says that `name` is no key, and which one may have been meant.
    pub fn describe(&self, name: &str) -> String {
        let guess = self.meant.map(|meant| format!(" (did you mean {meant}?)"));
        format!("unknown key {}{}", Quoted(name), guess.unwrap_or_default())
    }

    /// Follows [`Slip::describe`].
    pub fn effect(&self, devices: &str) -> String {
        match self.shuts_gate {
            true => format!("turns eager RDMA off for {devices} until it is corrected"),
            false => "is ignored".into(),
        }
    }
}

/// The key of the gate that `name` puts in other words, such as `no_eager` or `placement`.
fn paraphrased(name: &str) -> Option<&'static str> {
    const SWITCH_WORDS: [&str; 11] = [
        "use", "no", "enable", "enabled", "disable", "disabled", "allow", "off", "eager", "rdma",
        "ring",
    ];
    let is_switch = name.split('_').all(|word| SWITCH_WORDS.contains(&word));
    if is_switch && (name.contains("eager") || name.contains("ring")) {
        return Some("use_eager_rdma");
    }
    let is_order = ["in_order", "inorder", "placement"].iter().any(|word| name.contains(word));
    is_order.then_some("in_order_placement")
}

/// The closest of `names`, if `wrong` could be a slip for it. Of two as close, it is the first.
pub(super) fn nearest<'a>(wrong: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let tolerance = |name: &str| name.len().div_ceil(3).min(4);
    names
        .filter(|name| name.len().abs_diff(wrong.len()) <= tolerance(name))
        .map(|name| (strsim::osa_distance(wrong, name), name))
        .filter(|&(distance, name)| distance <= tolerance(name))
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, name)| name)
}
