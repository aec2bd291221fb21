//! Links that run narrower or slower than they could.

use std::collections::HashMap;

use crate::fabric::{Port, Rate, Topology};

/// Why a [`SlowLink`] is slow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SlowCause {
    /// Both ends support and allow more, and the link trained lower. Suspect the cable.
    Training,
    /// Both ends support more, and most links run faster, but an end has that rate disabled.
    Configuration,
    /// Both ends support more, which is disabled, and most links run no faster: a choice, not a fault.
    Policy,
    /// It is slower than most links. Files do not say what its ends support.
    Unknown,
}

/// A link below the width or speed that it could have.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SlowLink<'t> {
    /// Its two ends.
    pub ends: [Port<'t>; 2],
    /// What it runs at.
    pub rate: Rate,
    /// What it could run at.
    pub expected: Rate,
    /// What holds it back.
    pub cause: SlowCause,
}

impl Topology {
    /// The links below the width or speed that both of their ends support.
    pub fn slow_links(&self) -> Vec<SlowLink<'_>> {
        let rated = self.links().filter_map(|[a, b]| Some(([a, b], a.rate().or(b.rate())?)));
        let mut counts = HashMap::new();
        rated.clone().for_each(|(_, rate)| *counts.entry(rate).or_insert(0_usize) += 1);
        let commonest = counts.into_iter().max_by_key(|&(rate, n)| (n, rate.speed, rate.lanes));
        let Some((usual, _)) = commonest else { return Vec::new() };
        rated.filter_map(|(ends, rate)| judge(ends, rate, usual)).collect()
    }
}

fn judge<'t>(ends: [Port<'t>; 2], rate: Rate, usual: Rate) -> Option<SlowLink<'t>> {
    let [near, far] = ends.map(Port::data);
    let below = |expected: Option<Rate>, cause| {
        let expected = expected.filter(|&expected| rate.is_below(expected))?;
        Some(SlowLink { ends, rate, expected, cause })
    };
    let supported = near.supported.shared_with(far.supported);
    if supported.best().is_none() {
        return below(Some(usual), SlowCause::Unknown);
    }
    let enabled = supported.shared_with(near.enabled).shared_with(far.enabled);
    below(enabled.best(), SlowCause::Training)
        .or_else(|| below(supported.best_within(usual), SlowCause::Configuration))
        .or_else(|| below(supported.best(), SlowCause::Policy))
}
