//! Connections that this link receives on.

use std::{
    collections::{BTreeMap, HashMap, btree_map::Entry},
    time::Duration,
};

use super::{
    Arrival, Link, LinkAddress, Mode,
    port::Queue,
    ring::Ring,
    wire::{ConnectionId, Control, Offer},
};
use crate::{
    Error, ErrorKind, Result,
    verbs::{Completion, Status},
};

/// Whose a ring is; `None` is the shared one. A peer that reconnects gets its old ring back, so
/// that failing gives it no more buffers than it had.
pub(super) type Owner = Option<LinkAddress>;

struct Connection {
    queue: Queue,
    id: ConnectionId,
    offer: Offer,
    ring: Owner,
    used_at: Duration,
}

#[derive(Default)]
pub(super) struct Inbound {
    connections: BTreeMap<LinkAddress, Connection>,
    rings: BTreeMap<Owner, Ring>,
    by_queue_pair: HashMap<u32, LinkAddress>,
    /// Peers whose connection a receive error has ended.
    pub broken: Vec<LinkAddress>,
}

impl Inbound {
    pub fn peers(&self) -> Vec<LinkAddress> {
        self.connections.keys().copied().collect()
    }

    /// Frees a peer's ring once it has neither a connection nor packets.
    fn release(&mut self, owner: Owner) {
        let connected = |peer| self.connections.get(&peer).is_some_and(|it| it.ring == owner);
        if !owner.is_none_or(connected) && self.rings.get(&owner).is_some_and(|it| it.held == 0) {
            self.rings.remove(&owner);
        }
    }

    fn sharing(&self) -> Vec<LinkAddress> {
        self.connections.iter().filter(|(_, it)| it.ring.is_none()).map(|(peer, _)| *peer).collect()
    }
}

impl Link {
    /// Posts a buffer again whose packet the application has taken.
    pub(super) fn refill(&mut self, owner: Owner) {
        let Inbound { connections, rings, broken, .. } = &mut self.inbound;
        let Some(ring) = rings.get_mut(&owner) else { return };
        let connection = owner.and_then(|peer| connections.get_mut(&peer));
        let own = connection.filter(|it| it.ring == owner).map(|it| &mut it.queue);
        ring.held -= 1;
        if let Err(error) = ring.fill(&mut self.port, own) {
            tracing::warn!(%error, "a link could not post a receive");
            broken.extend(owner);
        }
        self.inbound.release(owner);
    }

    pub(super) fn on_request(
        &mut self,
        peer: &LinkAddress,
        id: ConnectionId,
        theirs: Offer,
    ) -> Result<()> {
        if let Some(old) = self.inbound.connections.get(peer) {
            if old.id == id {
                self.datagrams.control(peer, id, Control::Accept(old.offer));
            }
            if old.id.incarnation == id.incarnation && old.id.serial >= id.serial {
                return Ok(());
            }
            if let Some(ring) = self.inbound.rings.get_mut(&old.ring) {
                ring.failures += 1;
            }
            self.remove_inbound(peer)?;
        }
        let answer = self.accept(peer, id, theirs).map(Control::Accept).unwrap_or_else(|error| {
            tracing::warn!(%peer, %error, "a link refused a connection");
            self.counters.refused += 1;
            self.inbound.release(Some(*peer));
            Control::Refuse
        });
        self.datagrams.control(peer, id, answer);
        Ok(())
    }

    fn accept(&mut self, peer: &LinkAddress, id: ConnectionId, theirs: Offer) -> Result<Offer> {
        let (port, rings) = (&mut self.port, &mut self.inbound.rings);
        let (depth, mode) = (port.settings.recv_depth, peer.mode());
        if mode == Mode::Ud || port.settings.mode == Mode::Ud {
            return Err(Error::new(ErrorKind::Rejected, "one end has no connected mode"));
        }
        let shared = mode == Mode::Rc && port.device.capabilities().max_shared_queue_depth >= depth;
        let owner = (!shared).then_some(*peer);
        let private_rings = rings.len() - usize::from(rings.contains_key(&None));
        let ring = match rings.entry(owner) {
            Entry::Occupied(ring) => ring.into_mut(),
            _ if !shared && private_rings >= port.settings.max_connections as usize => {
                return Err(Error::new(ErrorKind::Exhausted, "it is at its cap on connections"));
            }
            Entry::Vacant(place) => place.insert(Ring::new(port)?),
        };
        if shared && ring.srq.is_none() {
            ring.srq = Some(port.device.shared_receive_queue(depth, 1)?);
        }
        let mut queue = port.queue(mode, (1, depth), ring.srq.as_ref())?;
        let offer = port.offer(&queue);
        ring.fill(port, Some(&mut queue))?;
        let queue = queue.connect(peer, theirs)?;
        self.counters.accepted += 1;
        self.inbound.by_queue_pair.insert(offer.qp, *peer);
        let connection = Connection { queue, id, offer, ring: owner, used_at: port.device.now() };
        self.next_timer = self.next_timer.min(self.idle_at(&connection));
        self.inbound.connections.insert(*peer, connection);
        Ok(offer)
    }

    /// Handles a sender's message about a connection that it has been given.
    pub(super) fn on_notice(
        &mut self,
        peer: &LinkAddress,
        id: ConnectionId,
        notice: Control,
    ) -> Result<()> {
        let known = self.inbound.connections.get(peer).is_some_and(|it| it.id == id);
        match notice {
            Control::SenderClosed if known => self.remove_inbound(peer)?,
            Control::Probe if !known => {
                self.datagrams.control(peer, id, Control::ReceiverClosed);
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn on_receive_completion(&mut self, place: u64, completion: Completion) {
        let Inbound { connections, rings, by_queue_pair, broken } = &mut self.inbound;
        let peer = by_queue_pair.get(&completion.qp_number()).copied();
        let shared = rings.get_mut(&None).is_some_and(|ring| ring.complete(place));
        let whole = completion.status() == Status::Success;
        if let Some((from, packet)) = peer.zip(completion.into_buffer()).filter(|_| whole) {
            let owner = (!shared).then_some(from);
            if let Some(connection) = connections.get_mut(&from) {
                connection.used_at = self.port.device.now();
            }
            if let Some(ring) = rings.get_mut(&owner) {
                ring.held += 1;
                self.arrivals.push_back((from, Arrival::InRing(owner, packet)));
            }
            return;
        }
        broken.extend(peer.filter(|peer| !broken.contains(peer)));
        if let Some(ring) = rings.get_mut(&None).filter(|_| shared)
            && let Err(error) = ring.fill(&mut self.port, None::<&mut Queue>)
        {
            tracing::warn!(%error, "a link could not post a receive");
        }
    }

    /// Tells the sender, so that it does not find out by losing packets.
    pub(super) fn close_inbound(&mut self, peer: &LinkAddress) -> Result<()> {
        if let Some(connection) = self.inbound.connections.get(peer) {
            self.datagrams.control(peer, connection.id, Control::ReceiverClosed);
        }
        self.remove_inbound(peer)
    }

    fn remove_inbound(&mut self, peer: &LinkAddress) -> Result<()> {
        // Closing a queue pair may discard its completions, and with them acknowledged packets.
        self.drain()?;
        if self.inbound.connections.get_mut(peer).is_some_and(|it| it.queue.fail().is_ok()) {
            self.drain()?;
        }
        let Some(Connection { queue, offer, ring: owner, .. }) =
            self.inbound.connections.remove(peer)
        else {
            return Ok(());
        };
        queue.close();
        self.drain()?;
        self.inbound.by_queue_pair.remove(&offer.qp);
        self.inbound.broken.retain(|broken| broken != peer);
        let others = if owner.is_none() { self.inbound.sharing() } else { Vec::new() };
        let Some(ring) = self.inbound.rings.get_mut(&owner) else { return Ok(()) };
        if others.is_empty() {
            ring.reclaim();
            self.inbound.release(owner);
        } else if ring.is_starved(others.len(), self.port.settings.recv_depth) {
            // The buffers come back when the last of these is closed.
            self.inbound.broken.extend(others);
        }
        Ok(())
    }

    fn idle_at(&self, connection: &Connection) -> Duration {
        connection.used_at.saturating_add(self.port.settings.idle_timeout.saturating_mul(2))
    }

    /// Reaps idle connections. Returns when to do so next.
    pub(super) fn tend_inbound(&mut self, now: Duration) -> Result<Duration> {
        let times = self.inbound.connections.iter().map(|(peer, it)| (*peer, self.idle_at(it)));
        let (idle, busy): (Vec<_>, Vec<_>) = times.partition(|&(_, at)| at <= now);
        for (peer, _) in idle {
            self.counters.reaped += 1;
            self.close_inbound(&peer)?;
        }
        Ok(busy.into_iter().map(|(_, at)| at).min().unwrap_or(Duration::MAX))
    }
}
