//! What the owner keeps for a peer that is in use.

use std::{
    collections::VecDeque,
    ops::{Index, IndexMut},
};

use super::{
    address::Address,
    connection::Connection,
    counters::{Counters, Path},
    fault::Fault,
    fork::ParentsOnly,
    message::PeerId,
    rail::{MAX_RAILS, Rail},
    reliable::Reliable,
    send_queue::{Destination, PostFailed, SendQueue},
    wire::{Outgoing, Signal},
};
use crate::{Error, params::GateDecision};

/// Packets that an endpoint may have in flight to itself.
const LOOPBACK_WINDOW: usize = 32;

pub(super) struct Peer {
    pub id: PeerId,
    pub link: Link,
    /// The link may carry packets to the peer.
    pub ready: bool,
    /// It wants announcements in place of eager messages.
    pub flooded: bool,
    /// Its eager messages that were kept in the present flood although the cap was reached.
    pub past_cap: u8,
    /// The last flush left something unsent.
    pub blocked: bool,
    /// Which of the engine's and the rail's lists it is on.
    pub pending: bool,
    pub starved: bool,
    pub timed: bool,
    pub rail: usize,
    pub counters: Counters,
    /// What waits to be sent, in this order of priority.
    pub signals: VecDeque<Signal>,
    pub backlog: VecDeque<u32>,
    pub streams: VecDeque<u32>,
    /// Receives with reads left to post.
    pub reads: VecDeque<u32>,
    pub lanes: [Option<Box<SendQueue>>; MAX_RAILS],
    pub lane_obstacle: Option<Error>,
    pub gate: Option<GateDecision>,
    pub address: Address,
    /// Set when it is found lost; `failure` follows once its queues are torn down.
    pub fault: Option<Fault>,
    pub failure: Option<Error>,
    /// Messages to it that may not have arrived.
    pub shortfall: bool,
    /// A queue pair of it could not be destroyed.
    pub leaked: bool,
    /// Something was put to one of its windows.
    pub was_put_to: bool,
}

pub(super) enum Link {
    Rc(Box<Connection>),
    Ud(Box<DatagramLink>),
    Loopback(Box<Loopback>),
    /// Not connected yet, or not any more.
    None,
}

pub(super) struct DatagramLink {
    pub reliable: Reliable,
    pub to: Destination,
    pub remote_slot: u32,
}

#[derive(Default)]
pub(super) struct Loopback {
    pub packets: VecDeque<Vec<u8>>,
    pub spare: Vec<Vec<u8>>,
}

impl Link {
    /// Takes a packet, if there is credit and room, and returns its path.
    ///
    /// # Safety
    /// As for [`Connection::stage`], with [`Link::transmit`] as the doorbell.
    #[allow(unsafe_code)]
    pub unsafe fn stage(
        &mut self,
        rail: &mut Rail,
        packet: Outgoing<'_>,
    ) -> Result<Option<Path>, PostFailed> {
        match self {
            // SAFETY: the caller's contract.
            Self::Rc(connection) => unsafe { connection.stage(rail, packet) },
            Self::Ud(link) => {
                // What is taken goes out at once, since its send is about to be called complete.
                let fragments = link.reliable.fragments(packet.wire_len());
                if !rail.datagrams.has_room_for(fragments) || !rail.buffers.has(fragments) {
                    rail.ran_dry = true;
                    return Ok(None);
                }
                let taken =
                    link.reliable.push([packet.payload, packet.header().bytes(packet.word)]);
                self.transmit(rail, packet.word.flooded())?;
                Ok(taken.then_some(Path::Datagram))
            }
            Self::Loopback(link) if link.packets.len() < LOOPBACK_WINDOW => {
                let mut bytes = link.spare.pop().unwrap_or_default();
                bytes.clear();
                bytes.extend_from_slice(packet.payload);
                bytes.extend_from_slice(packet.header().bytes(packet.word));
                link.packets.push_back(bytes);
                Ok(Some(Path::Loopback))
            }
            Self::Loopback(_) | Self::None => Ok(None),
        }
    }

    /// Hands what was staged to the device, with any credits or acknowledgements that are due.
    pub fn transmit(&mut self, rail: &mut Rail, flooded: bool) -> Result<(), PostFailed> {
        match self {
            Self::Rc(connection) => {
                connection.ring_doorbell(rail)?;
                if connection.credits.is_due() {
                    connection.return_credits(rail, flooded)?;
                }
            }
            Self::Ud(link) => link.reliable.transmit(flooded, |header, fragment| {
                let parts = [&header.encode()[..], fragment];
                let sent = rail.datagrams.send_datagram(
                    &mut rail.buffers,
                    &link.to,
                    link.remote_slot,
                    &parts,
                );
                // A refused datagram is a lost one, and is sent again like any other.
                let taken = sent.unwrap_or(true);
                rail.ran_dry |= !taken;
                taken
            }),
            Self::Loopback(_) | Self::None => {}
        }
        Ok(())
    }
}

impl Peer {
    pub fn new(id: PeerId, address: Address, rail: usize) -> Self {
        Self {
            id,
            link: Link::None,
            ready: false,
            flooded: false,
            past_cap: 0,
            blocked: false,
            pending: false,
            starved: false,
            timed: false,
            rail,
            counters: Counters::default(),
            signals: VecDeque::with_capacity(4),
            backlog: VecDeque::with_capacity(4),
            streams: VecDeque::new(),
            reads: VecDeque::new(),
            lanes: Default::default(),
            lane_obstacle: None,
            gate: None,
            address,
            fault: None,
            failure: None,
            shortfall: false,
            leaked: false,
            was_put_to: false,
        }
    }

    #[inline(always)]
    pub fn connection(&mut self) -> Option<&mut Connection> {
        match &mut self.link {
            Link::Rc(connection) => Some(connection),
            _ => None,
        }
    }

    pub fn has_queued(&self) -> bool {
        !(self.signals.is_empty()
            && self.backlog.is_empty()
            && self.streams.is_empty()
            && self.reads.is_empty())
    }

    /// Whether something was sent that is not known to have arrived.
    pub fn has_unconfirmed(&mut self) -> bool {
        let in_flight = match &self.link {
            Link::Ud(link) => !link.reliable.is_acknowledged(),
            _ => false,
        };
        in_flight || self.queues().any(|(_, queue)| queue.failed || !queue.is_drained())
    }

    /// Its RC queue pairs, each with its rail.
    pub fn queues(&mut self) -> impl Iterator<Item = (usize, &mut SendQueue)> {
        let messages = match &mut self.link {
            Link::Rc(connection) => Some((self.rail, &mut connection.queue)),
            _ => None,
        };
        let lanes = self.lanes.iter_mut().enumerate();
        messages
            .into_iter()
            .chain(lanes.filter_map(|(rail, lane)| Some((rail, lane.as_deref_mut()?))))
    }

    /// Its counters, with those that its link and lanes keep.
    pub fn current_counters(&self) -> Counters {
        let mut counters = self.counters;
        let mut messages = None;
        match &self.link {
            Link::Rc(connection) => messages = Some(&connection.queue),
            Link::Ud(link) => counters.retransmissions += link.reliable.retransmissions,
            Link::Loopback(_) | Link::None => {}
        }
        for queue in self.lanes.iter().flatten().map(|lane| &**lane).chain(messages) {
            counters.work_requests += queue.work_requests();
            counters.doorbells += queue.doorbells();
        }
        counters
    }
}

/// The peers in use, by slot. A forked child finds none, so it never takes a fast path.
#[derive(Default)]
pub(super) struct Peers(ParentsOnly<Peer>);

impl Peers {
    #[inline(always)]
    pub fn at(&mut self, slot: u32) -> Option<&mut Peer> {
        self.0.get_mut(slot as usize)?.as_deref_mut()
    }

    #[inline(always)]
    pub fn get(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.at(id.slot()).filter(|peer| peer.id == id)
    }

    pub fn find(&self, id: PeerId) -> Option<&Peer> {
        self.0.get(id.index())?.as_deref().filter(|peer| peer.id == id)
    }

    pub fn insert(&mut self, peer: Peer) {
        let index = peer.id.index();
        self.0.grow_to(index + 1);
        self.0[index] = Some(Box::new(peer));
    }

    pub fn remove(&mut self, slot: u32) {
        self.0[slot as usize] = None;
    }

    pub fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.0.iter().flatten().map(|peer| &**peer)
    }

    /// Every slot that may be in use.
    pub fn slots(&self) -> std::ops::Range<u32> {
        0..self.0.len() as u32
    }
}

impl Index<u32> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, slot: u32) -> &Peer {
        self.0[slot as usize].as_deref().expect("a peer in use")
    }
}

impl IndexMut<u32> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, slot: u32) -> &mut Peer {
        self.at(slot).expect("a peer in use")
    }
}
