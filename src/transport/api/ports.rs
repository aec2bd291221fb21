//! Which of a host's ports an endpoint opens.

use crate::{
    Error, Result,
    transport::{memory::MAX_RAILS, rail::Rail, wire::Place},
    verbs::Device,
};

/// Under a lower locked-memory limit a second port is used sparingly, since its queues count against
/// that, and so does each registration once more.
const AMPLE_LOCKED_MEMORY: u64 = 1 << 30;

/// The devices that an endpoint may use.
pub(super) struct Offer {
    /// `shm`, or the one device that was named.
    pub first: Option<Device>,
    /// Best first.
    pub adapters: Result<Vec<Device>>,
    /// The user has named them, so an adapter must work if one is there.
    pub is_named: bool,
}

impl Offer {
    /// The rails, and why no adapter is among them if there is one.
    pub fn open(self, datagrams_only: bool) -> Result<(Vec<Rail>, Option<Error>)> {
        let mut rails = Vec::with_capacity(MAX_RAILS);
        let mut add = |device: &Device| {
            Rail::open(device.clone(), rails.len(), datagrams_only).map(|rail| rails.push(rail))
        };
        self.first.iter().try_for_each(&mut add)?;
        let mut failure = self.adapters.as_ref().err().cloned();
        let adapters = self.adapters.unwrap_or_default();
        let mut opens = |device: &Device| {
            let warn = |error: &Error| tracing::warn!(%error, "an adapter is unusable");
            add(device).inspect_err(warn).map_err(|error| _ = failure.get_or_insert(error)).is_ok()
        };
        let Some(first) = adapters.iter().position(&mut opens) else {
            return failure.clone().filter(|_| self.is_named).map_or(Ok((rails, failure)), Err);
        };
        seconds_to_open(&adapters[first..], self.is_named).into_iter().any(opens);
        Ok((rails, None))
    }
}

/// Those of an endpoint's devices with which the program's buffers are registered ahead.
pub(super) fn worth_registering(devices: &[Device]) -> &[Device] {
    match devices {
        [rest @ .., last]
            if rest.iter().any(|it| it.attributes().host_id.is_none()) && !is_ample(last) =>
        {
            rest
        }
        all => all,
    }
}

fn is_ample(device: &Device) -> bool {
    device.settings().locked_memory() >= AMPLE_LOCKED_MEMORY
}

/// What to open beside the first of `ranked`, best first. Ports on other networks reach more peers.
/// The one that is first by name among the fastest is every rank's choice, so that ranks whose own
/// ports are on different networks still have one in common.
pub(super) fn seconds_to_open(ranked: &[Device], is_named: bool) -> Vec<&Device> {
    let place = |device: &Device| Some(Place::of(device, device.sources().ok()?.first()?));
    let [first, rest @ ..] = ranked else { return Vec::new() };
    let (fastest, own) =
        (ranked.iter().filter(|it| it.rate_gbit() == first.rate_gbit()), place(first));
    let takes_neighbours = is_named || is_ample(first);
    let common = fastest.map(Device::name).min();
    let is_beside = |device| own.zip(place(device)).is_none_or(|(a, b)| a.is_beside(&b));
    let mut seconds: Vec<_> =
        rest.iter().map(|it| ((is_beside(it), Some(it.name()) != common), it)).collect();
    seconds.retain(|((is_beside, _), _)| takes_neighbours || !is_beside);
    seconds.sort_by_key(|(order, _)| *order);
    seconds.into_iter().map(|(_, device)| device).collect()
}
