//! The seam between transactions and a device, so that tests can script a fabric.

use std::time::{Duration, Instant};

use super::{Outgoing, wire::Class};
use crate::{
    Result,
    provider::process::above_stdio,
    sys::umad::{Agent, Destination, PERMISSIVE_LID, Received, UmadPort},
};

/// The Q_Key of every port's queue pair 1.
const GENERAL_SERVICES_Q_KEY: u32 = 0x8001_0000;

pub(in crate::fabric) trait Transport: Send {
    /// The local device and port.
    fn name(&self) -> &str;

    /// The time since some fixed moment.
    fn now(&self) -> Duration;

    fn send(&mut self, request: &Outgoing<'_>) -> Result<()>;

    fn receive(&mut self, timeout: Duration) -> Result<Option<Received<'_>>>;
}

pub(in crate::fabric) struct UmadTransport {
    port: UmadPort,
    /// The port for subnet management, where that is another.
    subnet_port: Option<UmadPort>,
    /// The class of the latest request. The requests of one batch all use one port.
    latest: Class,
    directed: Agent,
    lid_routed: Agent,
    performance: Agent,
    m_key: u64,
    opened: Instant,
}

impl UmadTransport {
    pub(in crate::fabric) fn open(device: Option<&str>, port: u8, m_key: u64) -> Result<Self> {
        let (mut port, mut subnet_port) = above_stdio(|| UmadPort::open(device, port))?;
        let subnet = subnet_port.as_mut().unwrap_or(&mut port);
        Ok(Self {
            directed: subnet.register(Class::DirectedRoute as u8)?,
            lid_routed: subnet.register(Class::LidRouted as u8)?,
            performance: port.register(Class::Performance as u8)?,
            port,
            subnet_port,
            latest: Class::DirectedRoute,
            m_key,
            opened: Instant::now(),
        })
    }

    fn port_in_use(&mut self) -> &mut UmadPort {
        let for_subnet = self.latest != Class::Performance;
        self.subnet_port.as_mut().filter(|_| for_subnet).unwrap_or(&mut self.port)
    }
}

impl Transport for UmadTransport {
    fn name(&self) -> &str {
        self.port.name()
    }

    fn now(&self) -> Duration {
        self.opened.elapsed()
    }

    fn send(&mut self, request: &Outgoing<'_>) -> Result<()> {
        self.latest = request.query.class();
        let (agent, queue_pair, q_key) = match self.latest {
            Class::DirectedRoute => (self.directed, 0, 0),
            Class::LidRouted => (self.lid_routed, 0, 0),
            Class::Performance => (self.performance, 1, GENERAL_SERVICES_Q_KEY),
        };
        let lid = request.query.lid().unwrap_or(PERMISSIVE_LID);
        let mad = request.query.encode(request.transaction, self.m_key);
        self.port_in_use().send(
            agent,
            &Destination { lid, queue_pair, q_key },
            &mad,
            request.timeout,
        )
    }

    fn receive(&mut self, timeout: Duration) -> Result<Option<Received<'_>>> {
        self.port_in_use().receive(timeout)
    }
}
