//! The seam between transactions and a device, so that tests can script a fabric.

use std::time::{Duration, Instant};

use super::{
    Outgoing,
    wire::{Class, PERMISSIVE_LID},
};
use crate::{
    Result,
    sys::umad::{Agent, Destination, Received, UmadPort},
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
    directed: Agent,
    lid_routed: Agent,
    performance: Agent,
    m_key: u64,
    opened: Instant,
}

impl UmadTransport {
    pub(in crate::fabric) fn open(device: Option<&str>, port: u8, m_key: u64) -> Result<Self> {
        let mut port = UmadPort::open(device, port)?;
        Ok(Self {
            directed: port.register(Class::DirectedRoute as u8)?,
            lid_routed: port.register(Class::LidRouted as u8)?,
            performance: port.register(Class::Performance as u8)?,
            port,
            m_key,
            opened: Instant::now(),
        })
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
        let (agent, queue_pair, q_key) = match request.query.class() {
            Class::DirectedRoute => (self.directed, 0, 0),
            Class::LidRouted => (self.lid_routed, 0, 0),
            Class::Performance => (self.performance, 1, GENERAL_SERVICES_Q_KEY),
        };
        let lid = request.query.lid().unwrap_or(PERMISSIVE_LID);
        let mad = request.query.encode(request.transaction, self.m_key);
        self.port.send(agent, &Destination { lid, queue_pair, q_key }, &mad, request.timeout)
    }

    fn receive(&mut self, timeout: Duration) -> Result<Option<Received<'_>>> {
        self.port.receive(timeout)
    }
}
