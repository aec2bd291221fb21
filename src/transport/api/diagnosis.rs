//! What `doctor` says of the endpoint that a configuration would open.

use super::{Config, Transport, ports::seconds_to_open};
use crate::{
    Result,
    transport::{control, lane::dimensions, rail::Pinning},
    verbs::{Check, Device},
};

impl Config {
    /// The findings of [`DeviceOptions::diagnose`](crate::verbs::DeviceOptions::diagnose) for the
    /// device or the list that was set, or else for all. They also tell which ports an endpoint would
    /// use, and how much locked memory it would take there.
    pub fn diagnose(&self) -> Result<Vec<Check>> {
        let (options, list) = (self.device_options()?, self.device.as_deref());
        let mut checks = options.diagnose(list)?;
        let Some(at) = checks.iter().position(|check| check.name() == Check::LOCKED_MEMORY) else {
            return Ok(checks);
        };
        let mut ranked = options.rank(list).unwrap_or_default();
        ranked.retain(|port| !port.device.attributes().iwarp);
        let devices: Vec<_> = ranked.iter().map(|port| port.device.clone()).collect();
        let Some(first) = ranked.first() else { return Ok(checks) };
        let second = seconds_to_open(&devices, list.is_some()).first().copied();
        let second = second.filter(|_| list.is_none_or(|list| list.contains(',')));

        let pinning = |device: &Device| {
            let datagrams_only = self.transport == Transport::Ud || device.check_rc().is_err();
            let ring = dimensions(device.settings().eager_rdma_num()).1;
            let has_rings = device.eager_gate().is_ok_and(|gate| gate.is_open());
            Pinning::of(device, datagrams_only, control::SOCKET_POOL, ring * usize::from(has_rings))
        };
        let all: Vec<_> = [&first.device].into_iter().chain(second).map(pinning).collect();
        let mib = |part: fn(&Pinning) -> usize| {
            all.iter().map(part).sum::<usize>() as f64 / f64::from(1 << 20)
        };
        let need = format!(
            "an endpoint takes {:.1} MiB at first and up to {:.1} MiB, of which {:.1} MiB are the driver's queues",
            mib(|it| it.at_first),
            mib(|it| it.buffers + it.queues),
            mib(|it| it.queues),
        );
        let limit = first.device.context().locked_memory();
        checks[at].add_need(&need, all[0].at_first as u64 > limit);
        let also = second.map(|it| format!("; then {}", it.name())).unwrap_or_default();
        let ports = format!("{}, since {}{also}", first.device.name(), first.reason);
        checks.push(Check::passed("endpoint ports", ports));
        Ok(checks)
    }
}
