//! The UD queue pair: handshakes, multicast, and peers without a connected mode.

use std::{collections::HashMap, iter, mem};

use super::{
    Counters, Link, LinkAddress,
    port::{Port, Ticket},
    wire::{ConnectionId, Control, Datagram},
};
use crate::{
    ErrorKind, Result,
    units::Mtu,
    verbs::{
        BufferPool, Completion, Destination, LinkLayer, PortAddress, QpAddress, QueuePair, Request,
        Status, Ud,
    },
};

const SENDS: u32 = 32;
const RECEIVES: u32 = 96;
/// Send buffers that data leaves to handshakes.
const KEPT_FOR_CONTROL: usize = 8;
const CACHED_DESTINATIONS: usize = 1024;
/// Any value without the top bit, which is privileged.
const QKEY: u32 = 0x4c49_4e4b;

pub(super) struct Datagrams {
    queue: QueuePair<Ud>,
    send_pool: BufferPool,
    receive_pool: BufferPool,
    pub address: LinkAddress,
    pub group: Option<Destination>,
    destinations: HashMap<LinkAddress, Destination>,
    arrived: Vec<Vec<u8>>,
    pub failed: bool,
}

impl Datagrams {
    pub fn new(port: &mut Port) -> Result<Self> {
        let mut queue = port.build::<Ud>((SENDS, RECEIVES), |it| it.qkey(QKEY))?.activate()?;
        let device = &port.device;
        let mut datagrams = Self {
            address: LinkAddress::new(
                device.address(),
                queue.number(),
                port.settings.mode,
                device.mtu(),
            ),
            group: port.settings.group.map(|group| join(&mut queue, group, port)).transpose()?,
            queue,
            send_pool: device.buffer_pool(SENDS as usize, device.mtu().bytes() as usize)?,
            receive_pool: device.buffer_pool(RECEIVES as usize, Mtu::MAX.bytes() as usize)?,
            destinations: HashMap::new(),
            arrived: Vec::new(),
            failed: false,
        };
        datagrams.fill()?;
        Ok(datagrams)
    }

    fn fill(&mut self) -> Result<()> {
        let mut idle = iter::from_fn(|| self.receive_pool.take());
        Ok(idle.try_for_each(|buffer| self.queue.receive(Ticket::DatagramReceive.id(), buffer))?)
    }

    pub fn has_room_for_data(&self) -> bool {
        self.send_pool.available() > KEPT_FOR_CONTROL
    }

    /// Best effort: whoever needs an answer asks again.
    pub fn control(&mut self, to: &LinkAddress, id: ConnectionId, control: Control) {
        if !self.send(Some(to), &Datagram::Control(id, control)) {
            tracing::debug!(%to, ?control, "a link could not send a control message");
        }
    }

    /// Sends to a peer, or else to the group. Returns whether it was posted.
    pub fn send(&mut self, to: Option<&LinkAddress>, datagram: &Datagram<'_>) -> bool {
        let destination = to.map_or(self.group.clone(), |to| self.destination(to));
        let (Some(destination), Some(mut buffer)) = (destination, self.send_pool.take()) else {
            return false;
        };
        let ticket = Ticket::DatagramSend { is_data: !matches!(datagram, Datagram::Control(..)) };
        let posted = buffer.extend_from_slice(&datagram.encode(&self.address)).and_then(|()| {
            Ok(self.queue.post(Request::send_to(buffer, &destination).id(ticket.id()))?)
        });
        self.failed |= posted.is_err();
        posted.is_ok()
    }

    fn destination(&mut self, to: &LinkAddress) -> Option<Destination> {
        if !self.destinations.contains_key(to) {
            if self.destinations.len() == CACHED_DESTINATIONS {
                self.destinations.clear();
            }
            let made = QpAddress::new(to.port(), to.qp, 0)
                .and_then(|address| self.queue.destination(&address.with_qkey(QKEY)));
            let made = made.inspect_err(|error| tracing::debug!(%to, %error, "no route")).ok()?;
            self.destinations.insert(*to, made);
        }
        self.destinations.get(to).cloned()
    }

    /// A datagram is copied out, so that a slow application does not hold up handshakes.
    pub fn complete(&mut self, completion: &Completion, counters: &mut Counters) {
        let status = completion.status();
        self.failed |= status != Status::Success;
        match (Ticket::of(completion), status) {
            (Ticket::DatagramReceive, Status::Success) => {
                self.arrived.extend(completion.buffer().map(|bytes| bytes.to_vec()));
            }
            (Ticket::DatagramSend { is_data: true }, Status::Success) => counters.completed += 1,
            (Ticket::DatagramSend { is_data: true }, Status::Flushed) => counters.flushed += 1,
            (Ticket::DatagramSend { is_data: true }, _) => counters.other_errors += 1,
            _ => {}
        }
    }

    /// The datagrams that have arrived. Their buffers are posted again.
    pub fn take_arrived(&mut self) -> Vec<Vec<u8>> {
        self.failed = self.failed || self.fill().is_err();
        mem::take(&mut self.arrived)
    }
}

fn join(queue: &mut QueuePair<Ud>, group: PortAddress, port: &Port) -> Result<Destination> {
    let addressable = group.lid().get() != 0 || port.device.link_layer() != LinkLayer::InfiniBand;
    match queue.join_multicast(group.gid(), port.settings.connect_timeout) {
        Err(error) if error.kind() == ErrorKind::Unavailable && addressable => {
            tracing::warn!(%error, "a link hears its group only if the fabric routes that already");
            queue.attach_multicast(group.gid(), group.lid())?;
            queue.multicast_destination(group.gid(), group.lid())
        }
        joined => joined,
    }
}

impl Link {
    /// Resets the failed queue pair, which keeps its number and so the link's address. Soft-RoCE
    /// fails it for as little as a send while the port is down.
    pub(super) fn restart_datagrams(&mut self) -> Result<()> {
        // With requests in flight there may be room for new queues only after their flushes.
        let first_try = self.datagrams.queue.reset_in_place();
        self.drain()?;
        first_try.or_else(|_| self.datagrams.queue.reset_in_place())?;
        self.datagrams.fill()?;
        self.datagrams.queue.reactivate()?;
        self.datagrams.failed = false;
        Ok(())
    }
}
