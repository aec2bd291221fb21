//! Making one connection.
//!
//! Both ends do the same: make a queue pair, say hello until the other is ready, and connect on
//! hearing its hello. So it does not matter who starts, or whether both do. Nobody sends data
//! before the other end is ready, which keeps `retry_cnt` 0 working.

use std::sync::Arc;

use super::{
    News,
    packet::{Hello, Offer, Purpose},
    routes::Route,
};
use crate::{
    Error, ErrorKind, Result,
    params::GateDecision,
    transport::{
        lane::{BASE_WINDOW, Lane, RcLane, Share, UdLane},
        peer::Process,
        rail::{Destination, Port, SendQueue},
        wire::PeerId,
    },
    units::Retry,
    verbs::raw::{Path, QpState, QueuePair, RemoteQp, Transition},
};

pub(super) struct Handshake {
    pub route: Route,
    pub hello: Hello,
    /// The peer's hello, while the device is not ready to act on it.
    pub deferred: Option<Hello>,
    queue: Option<End>,
    /// The peer's queue pair that ours is connected to.
    their_qpn: Option<u32>,
}

/// Ours until it is handed to the worker. A target stays here, since its owner need not make calls.
enum End {
    Messages(Box<RcLane>),
    Access(Box<SendQueue>),
    Target(Box<dyn QueuePair>),
}

/// What connecting needs to know of the peer.
pub(super) struct Remote<'a> {
    pub path: Path,
    pub contact: &'a Destination,
    pub retry: Retry,
    pub token: u64,
    /// Our slot there.
    pub slot: u32,
}

impl End {
    fn qp(&self) -> &dyn QueuePair {
        match self {
            Self::Messages(lane) => lane.queue().qp(),
            Self::Access(queue) => queue.qp(),
            Self::Target(qp) => &**qp,
        }
    }
}

impl Handshake {
    pub fn start(
        (port, route): (&Port, Route),
        peer: PeerId,
        (purpose, generation): (Purpose, u32),
        process: Process,
        wants_rc: bool,
    ) -> Result<Self> {
        let queue = match purpose {
            Purpose::Access => Some(End::Access(Box::new(port.access_queue(peer.slot())?))),
            Purpose::Target => Some(End::Target(port.target_queue_pair()?)),
            Purpose::Messages => {
                port.connections.lease(1).filter(|_| wants_rc).and_then(|under_cap| {
                    let warn =
                        |error: &Error| tracing::warn!(%peer, %error, "no RC connection; using UD");
                    RcLane::new(port, peer.slot(), under_cap)
                        .inspect_err(warn)
                        .ok()
                        .map(End::Messages)
                })
            }
        };
        let offer = queue.as_ref().map(|end| {
            let credits = if let End::Messages(lane) = end { lane.window() } else { BASE_WINDOW };
            // Stray packets of an earlier user of this queue-pair number must not fit.
            let seed = peer.to_bits().wrapping_add(u64::from(generation) << 24);
            let psn = (seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u32;
            let max_rd_atomic = port.device.attributes().max_rd_atomic;
            Offer { qpn: end.qp().number(), psn, credits, max_rd_atomic }
        });
        let (mtu, datagram_qpn, ready, established) =
            (port.device.mtu(), port.datagram_qpn, false, false);
        let share = Share::default();
        let hello = Hello {
            purpose,
            generation,
            process,
            mtu,
            datagram_qpn,
            offer,
            share,
            ready,
            established,
        };
        Ok(Self { route, hello, deferred: None, queue, their_qpn: None })
    }

    /// Whether it is for a connection to a peer that has been using UD.
    fn is_upgrade(&self) -> bool {
        self.hello.purpose == Purpose::Messages && self.hello.generation != 0
    }

    /// Whether the worker has been given a lane, by this handshake or an earlier one.
    pub fn is_linked(&self) -> bool {
        self.hello.purpose == Purpose::Messages && self.hello.ready || self.is_upgrade()
    }

    /// Whether the device has failed a queue pair that is still here.
    pub fn has_failed(&self) -> bool {
        self.queue.as_ref().is_some_and(|end| end.qp().state().is_ok_and(|it| it == QpState::Error))
    }

    /// Whether hearing a hello has failed for a passing cause, and left everything as it was.
    pub fn can_retry(&self) -> bool {
        !self.hello.ready && self.queue.is_some()
    }

    /// Whether the peer has started over, after we had connected to its first queue pair.
    pub fn is_outdated_by(&self, theirs: &Hello) -> bool {
        // Only an upgrade has a lane to fall back on.
        self.their_qpn
            .is_some_and(|known| theirs.offer.map_or(!self.is_upgrade(), |it| it.qpn != known))
    }

    /// The peer's queue pair that must be resolved before its hello is heard.
    pub fn needs(&self, theirs: &Hello) -> Option<u32> {
        let offer = theirs.offer.filter(|_| self.hello.offer.is_some());
        (!self.hello.ready).then(|| offer.map_or(theirs.datagram_qpn, |offer| offer.qpn))
    }

    /// Acts on the peer's hello, and passes what the worker must know to `tell`. `gates` has each
    /// decision that was made so far.
    pub fn hear(
        &mut self,
        port: &Port,
        theirs: &Hello,
        remote: &Remote<'_>,
        gates: &mut Vec<Arc<GateDecision>>,
        mut tell: impl FnMut(News),
    ) -> Result<()> {
        if !self.hello.ready {
            let lane = match self.connect(port, theirs, remote) {
                Err(error) if self.is_upgrade() && !self.can_retry() => {
                    tracing::warn!(%error, "no RC connection; staying on UD");
                    self.hello.offer = None;
                    None
                }
                connected => connected?,
            };
            // The worker gets a lane before the peer hears that it may send.
            if self.hello.purpose == Purpose::Messages {
                let gate = lane.as_ref().map(|lane| port.device.gate_for(lane.queue().qp()));
                let gate = gate.map(|gate| match gates.iter().find(|known| ***known == gate) {
                    Some(known) => known.clone(),
                    None => gates.push_mut(Arc::new(gate)).clone(),
                });
                tell(match self.hello.generation {
                    0 => {
                        let lanes = self.first_lanes(port, theirs, remote, lane);
                        News::Linked { lanes, gate, process: theirs.process }
                    }
                    generation => News::Offered { generation, lane, gate },
                });
            }
            self.hello.ready = true;
        }
        if theirs.ready && !self.hello.established {
            self.hello.established = true;
            match self.queue.take_if(|end| !matches!(end, End::Target(_))) {
                Some(End::Access(queue)) => {
                    tell(News::Access { rail: port.rail, queue: Ok(queue) })
                }
                _ if self.hello.purpose == Purpose::Messages => {
                    tell(News::Ready { is_connected: theirs.offer.is_some(), share: theirs.share })
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Every peer has a UD lane, which stands by while there is a connection.
    fn first_lanes(
        &mut self,
        port: &Port,
        theirs: &Hello,
        remote: &Remote<'_>,
        connection: Option<Box<RcLane>>,
    ) -> [Lane; 2] {
        let to = Destination { qpn: theirs.datagram_qpn, ..remote.contact.clone() };
        let mtu = self.hello.mtu.min(theirs.mtu).bytes() as usize;
        let mut datagrams = UdLane::new(port.rail, to, remote.slot, remote.token, mtu);
        match connection {
            Some(_) => datagrams.lay_down(port),
            None => datagrams.take_up(port),
        }
        self.hello.share = datagrams.reliable().share();
        match connection {
            Some(connection) => [Lane::Rc(connection), Lane::Ud(datagrams)],
            None => [Lane::Ud(datagrams), Lane::None],
        }
    }

    /// Returns the lane, if both ends have offered a connection for messages.
    fn connect(
        &mut self,
        port: &Port,
        theirs: &Hello,
        remote: &Remote<'_>,
    ) -> Result<Option<Box<RcLane>>> {
        let mtu = self.hello.mtu.min(theirs.mtu);
        let (Some(end), Some(mine), Some(offer)) =
            (self.queue.take(), self.hello.offer, theirs.offer)
        else {
            if self.hello.purpose != Purpose::Messages {
                return Err(Error::invalid("it asked for window access without a queue pair"));
            }
            self.hello.offer = None;
            return Ok(None);
        };
        let max_rd_atomic = mine.max_rd_atomic.min(offer.max_rd_atomic);
        let moved = end.qp().modify(&Transition::Rtr(Some(RemoteQp {
            path: remote.path,
            mtu,
            number: offer.qpn,
            psn: offer.psn,
            max_dest_rd_atomic: max_rd_atomic,
            min_rnr_timer: remote.retry.min_rnr_timer,
        })));
        // On RoCE that asks for the peer's MAC address again, which an outage can leave unanswered.
        let is_passing =
            |it: &Error| matches!(it.kind(), ErrorKind::PeerFailed | ErrorKind::Unavailable);
        if moved.as_ref().is_err_and(is_passing) && !port.is_mapped() {
            self.queue = Some(end);
            return moved.map(|()| None);
        }
        moved?;
        self.their_qpn = Some(offer.qpn);
        end.qp().modify(&Transition::Rts { psn: mine.psn, retry: remote.retry, max_rd_atomic })?;
        let End::Messages(mut lane) = end else {
            self.queue = Some(end);
            return Ok(None);
        };
        lane.open(offer.credits, remote.slot).map_err(Error::invalid)?;
        Ok(Some(lane))
    }
}
