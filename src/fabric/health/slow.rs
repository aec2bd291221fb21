//! Links that run narrower or slower than they could.

use std::collections::HashMap;

use crate::fabric::{Port, Rate, Topology};

/// Why a [`SlowLink`] is slow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SlowCause {
    /// Both ends support and allow more, and the link trained lower. Suspect the cable.
    Training,
    /// Both ends support more, and like links run faster, but an end has that rate disabled.
    Configuration,
    /// Both ends support more, but it is disabled on most such links: a choice, not a fault.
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
        let links: Vec<_> = self.links().filter_map(RatedLink::new).collect();
        let usual = usual_rates(&links);
        let judge = |link: &RatedLink<'_>| {
            let usual = usual.get(&link.supported).copied();
            let cause_if_unusual = if link.supported.is_some() {
                SlowCause::Configuration
            } else {
                SlowCause::Unknown
            };
            [
                (link.allowed, SlowCause::Training),
                (usual, cause_if_unusual),
                (link.supported, SlowCause::Policy),
            ]
            .into_iter()
            .find_map(|(expected, cause)| {
                Some((expected.filter(|&e| link.rate.is_below(e))?, cause))
            })
        };
        let slow = links.iter().filter_map(|link| {
            let (expected, cause) = judge(link)?;
            Some(SlowLink { ends: link.ends, rate: link.rate, expected, cause })
        });
        slow.collect()
    }
}

struct RatedLink<'t> {
    ends: [Port<'t>; 2],
    rate: Rate,
    /// The best that both ends support.
    supported: Option<Rate>,
    /// The best that both ends support and have enabled.
    allowed: Option<Rate>,
}

impl<'t> RatedLink<'t> {
    fn new(ends: [Port<'t>; 2]) -> Option<Self> {
        let [near, far] = ends.map(Port::data);
        let supported = near.supported.shared_with(far.supported);
        let allowed = supported.shared_with(near.enabled).shared_with(far.enabled);
        let rate = near.rate.or(far.rate)?;
        Some(Self { ends, rate, supported: supported.best(), allowed: allowed.best() })
    }
}

/// The commonest rate among the links of each capability. A tie goes to the faster.
fn usual_rates(links: &[RatedLink<'_>]) -> HashMap<Option<Rate>, Rate> {
    let mut counts = HashMap::new();
    for link in links {
        *counts.entry((link.supported, link.rate)).or_insert(0_usize) += 1;
    }
    let mut ranked: Vec<_> = counts.into_iter().collect();
    ranked.sort_by_key(|&((_, rate), count)| (count, rate.speed, rate.lanes));
    ranked.into_iter().map(|(capability_and_rate, _)| capability_and_rate).collect()
}
