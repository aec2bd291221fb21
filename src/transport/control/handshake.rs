//! Making one connection.
//!
//! Both ends do the same: make a queue pair, say hello until the other is ready, and connect on
//! hearing its hello. So it does not matter who starts, or whether both do. Nobody sends data
//! before the other end is ready, which keeps `retry_cnt` 0 working.

use super::{
    Notice,
    packet::{Hello, Offer, Purpose},
};
use crate::{
    Error, Result,
    transport::{
        connection::Connection,
        credits::BASE_WINDOW,
        message::PeerId,
        peer::{DatagramLink, Link},
        rail::Port,
        reliable::Reliable,
        send_queue::{Destination, SendQueue},
    },
    units::Retry,
    verbs::{
        PortAddress,
        raw::{RemoteQp, Transition},
    },
};

/// Reads and atomics in flight on one connection, if both devices allow as many.
const MAX_RD_ATOMIC: u8 = 4;

pub(super) struct Handshake {
    pub rail: usize,
    pub hello: Hello,
    /// Ours until it is handed to the endpoint's owner.
    queue: Option<Pending>,
}

enum Pending {
    Messages(Box<Connection>),
    Windows(SendQueue),
}

/// What connecting needs to know of the peer.
pub(super) struct Remote<'a> {
    pub port: PortAddress,
    pub door: &'a Destination,
    pub retry: Retry,
    pub token: u64,
    /// Our slot there.
    pub slot: u32,
}

impl Handshake {
    pub fn start(
        port: &Port,
        rail: usize,
        peer: PeerId,
        purpose: Purpose,
        want_rc: bool,
    ) -> Result<Self> {
        let queue = match purpose {
            Purpose::Windows => Some(Pending::Windows(port.lane_queue(peer.slot())?)),
            Purpose::Messages => {
                port.connections.lease(1).filter(|_| want_rc).and_then(|under_cap| {
                    let made = Connection::new(port, peer.slot(), under_cap);
                    let warn =
                        |error: &Error| tracing::warn!(%peer, %error, "no RC connection; using UD");
                    made.inspect_err(warn).ok().map(Pending::Messages)
                })
            }
        };
        let offer = queue.as_ref().map(|pending| {
            let (qpn, credits) = match pending {
                Pending::Messages(connection) => {
                    (connection.queue.number, connection.credits.window)
                }
                Pending::Windows(queue) => (queue.number, BASE_WINDOW),
            };
            // Stray packets of an earlier user of this queue-pair number must not fit.
            let psn = (peer.to_bits().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u32;
            let max_rd_atomic = port.device.attributes().max_rd_atomic.min(MAX_RD_ATOMIC);
            Offer { qpn, psn, credits, max_rd_atomic }
        });
        let (mtu, datagram_qpn) = (port.device.mtu(), port.datagram_qpn);
        let hello = Hello { purpose, mtu, datagram_qpn, offer, ready: false, established: false };
        Ok(Self { rail, hello, queue })
    }

    /// Acts on the peer's hello, and passes what the owner must know to `tell`.
    pub fn hear(
        &mut self,
        port: &Port,
        theirs: &Hello,
        remote: &Remote<'_>,
        mut tell: impl FnMut(Notice),
    ) -> Result<()> {
        if !self.hello.ready {
            // The owner gets a link before the peer hears that it may send.
            self.connect(port, theirs, remote)?.into_iter().for_each(&mut tell);
            self.hello.ready = true;
        }
        if theirs.ready && !self.hello.established {
            self.hello.established = true;
            tell(match self.queue.take() {
                Some(Pending::Windows(queue)) => {
                    Notice::Lane { rail: self.rail, queue: Box::new(queue) }
                }
                _ => Notice::Ready,
            });
        }
        Ok(())
    }

    fn connect(
        &mut self,
        port: &Port,
        theirs: &Hello,
        remote: &Remote<'_>,
    ) -> Result<Option<Notice>> {
        let mtu = self.hello.mtu.min(theirs.mtu);
        let remote_slot = remote.slot;
        let (Some(pending), Some(mine), Some(offer)) =
            (self.queue.take(), self.hello.offer, theirs.offer)
        else {
            if self.hello.purpose == Purpose::Windows {
                return Err(Error::invalid("it asked for window access without a queue pair"));
            }
            self.hello.offer = None;
            let to = Destination { qpn: theirs.datagram_qpn, ..remote.door.clone() };
            let reliable = Reliable::new(remote.token, mtu.bytes() as usize, remote_slot);
            let link = Link::Ud(Box::new(DatagramLink { reliable, to, remote_slot }));
            return Ok(Some(Notice::Linked { link, gate: None }));
        };
        let qp = match &pending {
            Pending::Messages(connection) => &connection.queue.qp,
            Pending::Windows(queue) => &queue.qp,
        };
        let max_rd_atomic = mine.max_rd_atomic.min(offer.max_rd_atomic);
        qp.modify(&Transition::Rtr(Some(RemoteQp {
            path: port.device.path_to(&remote.port),
            mtu,
            number: offer.qpn,
            psn: offer.psn,
            max_dest_rd_atomic: max_rd_atomic,
            min_rnr_timer: remote.retry.min_rnr_timer,
        })))?;
        qp.modify(&Transition::Rts { psn: mine.psn, retry: remote.retry, max_rd_atomic })?;
        let Pending::Messages(mut connection) = pending else {
            self.queue = Some(pending);
            return Ok(None);
        };
        let gate = port.device.gate_for(&*connection.queue.qp);
        (connection.credits.channel, connection.remote_slot) = (offer.credits, remote_slot);
        connection.may_have_ring = gate.is_open();
        Ok(Some(Notice::Linked { link: Link::Rc(connection), gate: Some(gate) }))
    }
}
