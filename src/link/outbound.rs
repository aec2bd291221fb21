//! Connections that this link sends on. Each carries one direction, so two links that connect to
//! each other at once do not collide.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use super::{
    Link, LinkAddress, Mode,
    port::{Pool, Port, Purpose, Queue, Ticket},
    wire::{ConnectionId, Control, Offer},
};
use crate::{
    Result,
    verbs::raw::{NEVER, Time, Wc, status},
};

/// Packets that may wait for one connection, so that a dead peer cannot take every buffer.
const MAX_WAITING: usize = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

enum Stage {
    Asking { give_up_at: Time, pause: Duration },
    Open { mtu: usize },
}

struct Connection {
    queue: Queue,
    id: ConnectionId,
    offer: Offer,
    stage: Stage,
    /// Buffers and lengths: waiting while it asks, and posted once it is open.
    packets: VecDeque<(u16, usize)>,
    used_at: Time,
    /// When to repeat the request, or to probe.
    speak_at: Time,
}

pub(super) struct Outbound {
    connections: BTreeMap<LinkAddress, Connection>,
    pool: Option<Pool>,
    free: Vec<u16>,
    /// The peer that each buffer was last used for.
    peers: BTreeMap<u16, LinkAddress>,
    /// Peers whose connection a send error has ended.
    pub broken: Vec<LinkAddress>,
    incarnation: u64,
}

impl Outbound {
    pub fn new(port: &Port) -> Result<Self> {
        let settings = &port.settings;
        let connected = settings.mode != Mode::Ud;
        let pool = connected.then(|| port.pool(settings.send_depth, settings.mtu)).transpose()?;
        Ok(Self {
            connections: BTreeMap::new(),
            free: pool.iter().flat_map(Pool::indices).collect(),
            pool,
            peers: BTreeMap::new(),
            broken: Vec::new(),
            incarnation: RandomState::new().hash_one(0),
        })
    }

    pub fn negotiated_mtu(&self, peer: &LinkAddress) -> Option<usize> {
        match self.connections.get(peer)?.stage {
            Stage::Open { mtu } => Some(mtu),
            Stage::Asking { .. } => None,
        }
    }

    pub fn has_room(&self, peer: &LinkAddress) -> bool {
        let crowded = |it: &Connection| {
            matches!(it.stage, Stage::Asking { .. }) && it.packets.len() >= MAX_WAITING
        };
        !self.free.is_empty() && !self.connections.get(peer).is_some_and(crowded)
    }

    pub fn peers(&self) -> Vec<LinkAddress> {
        self.connections.keys().copied().collect()
    }

    /// Destroys the queue pair, and returns how many packets went with it.
    fn remove(&mut self, peer: &LinkAddress) -> u64 {
        let Some(Connection { queue, packets, .. }) = self.connections.remove(peer) else {
            return 0;
        };
        drop(queue);
        self.free.extend(packets.iter().map(|&(buffer, _)| buffer));
        packets.len() as u64
    }
}

impl Link {
    /// The caller has checked for room.
    pub(super) fn send_connected(&mut self, peer: &LinkAddress, packet: &[u8]) -> Result<()> {
        self.connect(peer)?;
        if let (Some(pool), Some(buffer)) = (&mut self.outbound.pool, self.outbound.free.pop()) {
            pool.write(buffer, packet);
            self.counters.sent += 1;
            self.outbound.peers.insert(buffer, *peer);
            self.enqueue(peer, buffer, packet.len());
        }
        Ok(())
    }

    fn enqueue(&mut self, peer: &LinkAddress, buffer: u16, len: usize) {
        let Outbound { connections, pool, free, .. } = &mut self.outbound;
        let taken =
            connections.get_mut(peer).zip(pool.as_mut()).is_some_and(|(connection, pool)| {
                let ticket = Ticket { purpose: Purpose::Send, epoch: connection.id.serial, buffer };
                let taken = match connection.stage {
                    Stage::Asking { .. } => true,
                    Stage::Open { mtu } => {
                        len <= mtu && pool.send(&connection.queue, ticket, len, None).is_ok()
                    }
                };
                connection.packets.extend(taken.then_some((buffer, len)));
                taken
            });
        if !taken {
            free.push(buffer);
            self.counters.other_errors += 1;
        }
    }

    /// Asks for a connection, unless there is one.
    pub(super) fn connect(&mut self, peer: &LinkAddress) -> Result<()> {
        if self.outbound.connections.contains_key(peer) {
            return Ok(());
        }
        let (serial, now) = (self.port.new_epoch(), self.port.device.now());
        let settings = &self.port.settings;
        let queue = self.port.queue(settings.mode, settings.send_depth, 1, None)?;
        let give_up_at = now.saturating_add(settings.connect_timeout);
        let connection = Connection {
            id: ConnectionId { incarnation: self.outbound.incarnation, serial },
            offer: self.port.offer(&queue, serial),
            queue,
            stage: Stage::Asking { give_up_at, pause: FIRST_PAUSE },
            packets: VecDeque::new(),
            used_at: now,
            speak_at: now + FIRST_PAUSE,
        };
        self.datagrams.control(&self.port, peer, connection.id, Control::Request(connection.offer));
        self.next_timer = self.next_timer.min(connection.speak_at);
        self.outbound.connections.insert(*peer, connection);
        Ok(())
    }

    /// Handles a receiver's message about a connection.
    pub(super) fn on_answer(&mut self, peer: &LinkAddress, id: ConnectionId, answer: Control) {
        let Some(connection) = self.outbound.connections.get_mut(peer).filter(|it| it.id == id)
        else {
            return;
        };
        match (answer, &connection.stage) {
            (Control::Accept(theirs), Stage::Asking { .. }) => {
                if let Err(error) =
                    self.port.connect(&connection.queue, connection.offer, peer, theirs)
                {
                    tracing::warn!(%peer, %error, "a link could not connect");
                    self.counters.unreachable += self.outbound.remove(peer);
                    return;
                }
                connection.stage =
                    Stage::Open { mtu: theirs.mtu.min(connection.offer.mtu) as usize };
                connection.used_at = self.port.device.now();
                connection.speak_at = connection.used_at + PROBE_INTERVAL;
                self.counters.connects += 1;
                for (buffer, len) in std::mem::take(&mut connection.packets) {
                    self.enqueue(peer, buffer, len);
                }
            }
            (Control::Refuse, Stage::Asking { .. }) => {
                self.counters.unreachable += self.outbound.remove(peer);
            }
            (Control::ReceiverClosed, _) => self.counters.flushed += self.outbound.remove(peer),
            _ => {}
        }
    }

    pub(super) fn on_send_completion(&mut self, ticket: Ticket, completion: &Wc, now: Time) {
        let Outbound { connections, peers, free, broken, .. } = &mut self.outbound;
        let Some(&peer) = peers.get(&ticket.buffer) else { return };
        let Some(connection) = connections.get_mut(&peer).filter(|it| it.id.serial == ticket.epoch)
        else {
            return;
        };
        free.extend(connection.packets.pop_front().map(|(buffer, _)| buffer));
        connection.used_at = now;
        *match completion.status {
            status::SUCCESS => &mut self.counters.completed,
            status::RETRY_EXCEEDED => &mut self.counters.retry_exceeded,
            status::RNR_RETRY_EXCEEDED => &mut self.counters.rnr_retry_exceeded,
            _ => &mut self.counters.other_errors,
        } += 1;
        if completion.status != status::SUCCESS {
            tracing::debug!(%peer, error = status::describe(completion.status), "a link's send failed");
            broken.push(peer);
            self.counters.flushed += self.outbound.remove(&peer);
        }
    }

    pub(super) fn close_outbound(&mut self, peer: &LinkAddress) {
        if let Some(connection) = self.outbound.connections.get(peer) {
            self.datagrams.control(&self.port, peer, connection.id, Control::SenderClosed);
            self.counters.flushed += self.outbound.remove(peer);
        }
    }

    /// Repeats requests, probes and reaps. Returns when to do so next.
    pub(super) fn tend_outbound(&mut self, now: Time) -> Time {
        let (mut next, mut silent, mut idle) = (NEVER, Vec::new(), Vec::new());
        let settings = &self.port.settings;
        for (peer, connection) in &mut self.outbound.connections {
            let (ends_at, ending, message, pause) = match &mut connection.stage {
                Stage::Asking { give_up_at, pause } => {
                    if now >= connection.speak_at {
                        *pause = LONGEST_PAUSE.min(*pause * 2);
                    }
                    (*give_up_at, &mut silent, Some(Control::Request(connection.offer)), *pause)
                }
                Stage::Open { .. } => {
                    let probe = (settings.mode == Mode::Uc).then_some(Control::Probe);
                    let idle_at = match connection.packets.is_empty() {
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
                    self.datagrams.control(&self.port, peer, connection.id, message);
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
