//! Connections that this link sends on. Each carries one direction, so two links that connect to
//! each other at once do not collide.

use std::{
    collections::{BTreeMap, HashMap},
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use super::{
    Link, LinkAddress, LinkBuilder, Mode,
    port::{Port, Queue, Ticket},
    wire::{ConnectionId, Control, Offer},
};
use crate::{
    Result,
    verbs::{Buffer, BufferPool, Init, Status},
};

/// Packets that may wait for one connection, so that a dead peer cannot take every buffer.
const MAX_WAITING: u64 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

enum Stage {
    Asking { queue: Queue<Init>, waiting: Vec<Buffer>, give_up_at: Duration, pause: Duration },
    Open { queue: Queue, mtu: usize },
}

struct Connection {
    id: ConnectionId,
    offer: Offer,
    stage: Stage,
    /// Waiting while it asks, and posted once it is open.
    packets: u64,
    used_at: Duration,
    /// When to repeat the request, or to probe.
    speak_at: Duration,
}

pub(super) struct Outbound {
    connections: BTreeMap<LinkAddress, Connection>,
    by_serial: HashMap<u64, LinkAddress>,
    pool: Option<BufferPool>,
    /// Peers whose connection a send error has ended.
    pub broken: Vec<LinkAddress>,
    incarnation: u64,
}

impl Outbound {
    pub fn new(port: &Port) -> Result<Self> {
        let settings = &port.settings;
        let pool = || port.device.buffer_pool(settings.send_depth as usize, settings.mtu);
        Ok(Self {
            connections: BTreeMap::new(),
            by_serial: HashMap::new(),
            pool: (settings.mode != Mode::Ud).then(pool).transpose()?,
            broken: Vec::new(),
            incarnation: RandomState::new().hash_one(0),
        })
    }

    pub fn negotiated_mtu(&self, peer: &LinkAddress) -> Option<usize> {
        match self.connections.get(peer)?.stage {
            Stage::Open { mtu, .. } => Some(mtu),
            Stage::Asking { .. } => None,
        }
    }

    pub fn is_asking(&self, peer: &LinkAddress) -> bool {
        self.connections.get(peer).is_some_and(|it| matches!(it.stage, Stage::Asking { .. }))
    }

    /// A buffer for a packet to `peer`, if there is room for one.
    pub fn buffer_for(&self, peer: &LinkAddress) -> Option<Buffer> {
        let crowded = self.is_asking(peer) && self.connections[peer].packets >= MAX_WAITING;
        self.pool.as_ref().filter(|_| !crowded)?.take()
    }

    pub fn peers(&self) -> Vec<LinkAddress> {
        self.connections.keys().copied().collect()
    }

    /// Destroys the queue pair, and returns how many packets went with it.
    fn remove(&mut self, peer: &LinkAddress) -> u64 {
        let Some(connection) = self.connections.remove(peer) else { return 0 };
        self.by_serial.remove(&connection.id.serial);
        connection.packets
    }
}

impl Link {
    pub(super) fn send_connected(&mut self, peer: &LinkAddress, packet: Buffer) -> Result<()> {
        self.connect(peer)?;
        self.counters.sent += 1;
        self.enqueue(peer, packet);
        Ok(())
    }

    fn enqueue(&mut self, peer: &LinkAddress, packet: Buffer) {
        let taken = self.outbound.connections.get_mut(peer).is_some_and(|connection| {
            let id = Ticket::Send(connection.id.serial).id();
            let taken = match &mut connection.stage {
                Stage::Asking { waiting, .. } => {
                    waiting.push(packet);
                    true
                }
                Stage::Open { queue, mtu } => {
                    packet.len() <= *mtu && queue.send(id, packet).is_ok()
                }
            };
            connection.packets += u64::from(taken);
            taken
        });
        self.counters.other_errors += u64::from(!taken);
    }

    /// Asks for a connection, unless there is one.
    pub(super) fn connect(&mut self, peer: &LinkAddress) -> Result<()> {
        if self.outbound.connections.contains_key(peer) {
            return Ok(());
        }
        let (serial, now) = (self.port.new_serial(), self.port.device.now());
        let LinkBuilder { mode, send_depth, connect_timeout, .. } = self.port.settings;
        let queue = self.port.queue(mode, (send_depth, 1), None)?;
        let give_up_at = now.saturating_add(connect_timeout);
        let connection = Connection {
            id: ConnectionId { incarnation: self.outbound.incarnation, serial },
            offer: self.port.offer(&queue),
            stage: Stage::Asking { queue, waiting: Vec::new(), give_up_at, pause: FIRST_PAUSE },
            packets: 0,
            used_at: now,
            speak_at: now + FIRST_PAUSE,
        };
        self.datagrams.control(peer, connection.id, Control::Request(connection.offer));
        self.next_timer = self.next_timer.min(connection.speak_at);
        self.outbound.by_serial.insert(serial, *peer);
        self.outbound.connections.insert(*peer, connection);
        Ok(())
    }

    /// Handles a receiver's message about a connection.
    pub(super) fn on_answer(&mut self, peer: &LinkAddress, id: ConnectionId, answer: Control) {
        if !self.outbound.connections.get(peer).is_some_and(|it| it.id == id) {
            return;
        }
        match (answer, self.outbound.is_asking(peer)) {
            (Control::Accept(theirs), true) => self.open(peer, theirs),
            (Control::Refuse, true) => self.counters.unreachable += self.outbound.remove(peer),
            (Control::ReceiverClosed, _) => self.counters.flushed += self.outbound.remove(peer),
            _ => {}
        }
    }

    /// Completes a connection that is being asked for, and sends what has waited.
    fn open(&mut self, peer: &LinkAddress, theirs: Offer) {
        let Some(Connection { id, offer, stage: Stage::Asking { queue, waiting, .. }, .. }) =
            self.outbound.connections.remove(peer)
        else {
            return;
        };
        match queue.connect(peer, theirs) {
            Ok(queue) => {
                let stage = Stage::Open { queue, mtu: theirs.mtu.min(offer.mtu) as usize };
                let used_at = self.port.device.now();
                let speak_at = used_at + PROBE_INTERVAL;
                let connection = Connection { id, offer, stage, packets: 0, used_at, speak_at };
                self.outbound.connections.insert(*peer, connection);
                self.counters.connects += 1;
                waiting.into_iter().for_each(|packet| self.enqueue(peer, packet));
            }
            Err(error) => {
                tracing::warn!(%peer, %error, "a link could not connect");
                self.outbound.by_serial.remove(&id.serial);
                self.counters.unreachable += waiting.len() as u64;
            }
        }
    }

    /// Those of a connection that is gone were counted when it went.
    pub(super) fn on_send_completion(&mut self, serial: u64, status: Status) {
        let Outbound { connections, by_serial, broken, .. } = &mut self.outbound;
        let Some(&peer) = by_serial.get(&serial) else { return };
        let Some(connection) = connections.get_mut(&peer) else { return };
        connection.packets -= 1;
        connection.used_at = self.port.device.now();
        *match status {
            Status::Success => &mut self.counters.completed,
            Status::RetryExceeded => &mut self.counters.retry_exceeded,
            Status::RnrRetryExceeded => &mut self.counters.rnr_retry_exceeded,
            _ => &mut self.counters.other_errors,
        } += 1;
        if status != Status::Success {
            tracing::debug!(%peer, %status, "a link's send failed");
            broken.push(peer);
            self.counters.flushed += self.outbound.remove(&peer);
            self.note_error(status);
        }
    }

    pub(super) fn close_outbound(&mut self, peer: &LinkAddress) {
        if let Some(connection) = self.outbound.connections.get(peer) {
            self.datagrams.control(peer, connection.id, Control::SenderClosed);
            self.counters.flushed += self.outbound.remove(peer);
        }
    }

    /// Repeats requests, probes and reaps. Returns when to do so next.
    pub(super) fn tend_outbound(&mut self, now: Duration) -> Duration {
        let (mut next, mut silent, mut idle) = (Duration::MAX, Vec::new(), Vec::new());
        let settings = &self.port.settings;
        for (peer, connection) in &mut self.outbound.connections {
            let (ends_at, ending, message, pause) = match &mut connection.stage {
                Stage::Asking { give_up_at, pause, .. } => {
                    if now >= connection.speak_at {
                        *pause = LONGEST_PAUSE.min(*pause * 2);
                    }
                    (*give_up_at, &mut silent, Some(Control::Request(connection.offer)), *pause)
                }
                Stage::Open { .. } => {
                    let probe = (settings.mode == Mode::Uc).then_some(Control::Probe);
                    let idle_at = match connection.packets == 0 {
                        true => connection.used_at.saturating_add(settings.idle_timeout),
                        false => now.saturating_add(settings.idle_timeout.max(FIRST_PAUSE)),
                    };
                    (idle_at, &mut idle, probe, PROBE_INTERVAL)
                }
            };
            if now >= ends_at {
                ending.push(*peer);
                continue;
            }
            if let Some(message) = message {
                if now >= connection.speak_at {
                    self.datagrams.control(peer, connection.id, message);
                    connection.speak_at = now + pause;
                }
                next = next.min(connection.speak_at);
            }
            next = next.min(ends_at);
        }
        for peer in silent {
            self.counters.unreachable += self.outbound.remove(&peer);
        }
        for peer in idle {
            self.counters.reaped += 1;
            self.close_outbound(&peer);
        }
        next
    }
}
