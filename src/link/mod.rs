//! A packet link in the style of IPoIB connected mode, though not compatible with it on the wire.
//!
//! Packets of up to 65,520 bytes go over RC or UC connections, which are made on first use and
//! closed when idle. UD carries multicast, and packets for peers without a connected mode. The
//! link has no flow control and resends nothing: the retry settings decide what a slow receiver
//! or a lossy fabric costs. After a send error it counts the loss and connects again.

mod address;
mod builder;
mod counters;
mod datagram;
#[cfg(any(fuzzing, test))]
pub(crate) mod fuzz;
mod inbound;
mod outbound;
mod port;
mod ring;
#[cfg(test)]
mod tests;
mod wire;

use std::{collections::VecDeque, fmt, os::fd::BorrowedFd, time::Duration};

pub use address::{LinkAddress, Mode};
pub use builder::LinkBuilder;
pub use counters::Counters;

use crate::{
    Error, Result,
    units::Mtu,
    verbs::{Buffer, CompletionChannel, Device, Status},
};
use datagram::Datagrams;
use inbound::Inbound;
use outbound::Outbound;
use port::{Port, Ticket};
use wire::{Control, Datagram};

/// The longest packet of a link, as in IPoIB connected mode.
pub const MAX_MTU: usize = 65_520;

/// Datagrams that may wait for the application.
const DATAGRAM_BACKLOG: usize = 256;

/// A packet that waits for the application.
enum Arrival {
    InRing(inbound::Owner, Buffer),
    Datagram(Vec<u8>),
}

/// One end of a packet link. It does its work, handshakes included, only when it is called.
///
/// ```
/// use std::time::Duration;
///
/// use eagerlink::{link::Link, sim::Fabric, verbs::Device};
///
/// let fabric = Fabric::new("")?;
/// let mut here = Link::builder().open(&Device::open(&fabric.device_name())?)?;
/// let mut there = Link::builder().open(&Device::open(&fabric.device_name())?)?;
///
/// assert!(here.try_send(&there.address(), &[7; 60_000])?);
/// let mut packet = Vec::new();
/// while there.try_recv(&mut packet)?.is_none() {
///     Link::wait_any(&mut [&mut here, &mut there], Duration::from_secs(1))?;
/// }
/// assert_eq!(packet, [7; 60_000]);
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub struct Link {
    outbound: Outbound,
    inbound: Inbound,
    datagrams: Datagrams,
    arrivals: VecDeque<(LinkAddress, Arrival)>,
    waiting_datagrams: usize,
    counters: Counters,
    errors: Vec<(Status, u64)>,
    next_timer: Duration,
    /// Something has happened since the last wait.
    news: bool,
    port: Port,
}

impl Link {
    /// The default settings, to change and then open.
    pub fn builder() -> LinkBuilder {
        LinkBuilder::default()
    }

    fn new(device: &Device, settings: LinkBuilder) -> Result<Self> {
        let mut port = Port::new(device, settings)?;
        Ok(Self {
            outbound: Outbound::new(&port)?,
            inbound: Inbound::default(),
            datagrams: Datagrams::new(&mut port)?,
            arrivals: VecDeque::new(),
            waiting_datagrams: 0,
            counters: Counters::default(),
            errors: Vec::new(),
            next_timer: Duration::MAX,
            news: false,
            port,
        })
    }

    /// What peers send to.
    pub fn address(&self) -> LinkAddress {
        self.datagrams.address
    }

    /// The counters, as of the last call that made progress.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Each status that sends have failed with, and how often. Packets that were only queued behind
    /// such a send are not among them.
    pub fn send_errors(&self) -> &[(Status, u64)] {
        &self.errors
    }

    /// Whether packets for `peer` wait for a connection that has been asked for.
    pub fn is_connecting(&self, peer: &LinkAddress) -> bool {
        self.outbound.is_asking(peer)
    }

    /// The longest packet for `peer`. Until a connection is made it is this end's limit, which
    /// the peer may then lower.
    pub fn mtu_to(&self, peer: &LinkAddress) -> usize {
        match self.is_connected_mode(peer) {
            true => self.outbound.negotiated_mtu(peer).unwrap_or(self.port.settings.mtu),
            false => self.datagram_mtu(peer.port_mtu),
        }
    }

    /// Sends a copy of `packet`, connecting first if need be. Returns `false`, and takes nothing,
    /// if the send queue is full or three packets are already waiting for the connection.
    ///
    /// What becomes of the packet shows only in the [`Counters`].
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it is longer than [`Link::mtu_to`].
    pub fn try_send(&mut self, to: &LinkAddress, packet: &[u8]) -> Result<bool> {
        check_length(packet, self.mtu_to(to), to)?;
        if !self.is_connected_mode(to) {
            return self.send_datagram(Some(to), &Datagram::Data(packet));
        }
        let mut buffer = self.outbound.buffer_for(to);
        if buffer.is_none() {
            self.progress()?;
            buffer = self.outbound.buffer_for(to);
        }
        let Some(mut buffer) = buffer else { return Ok(false) };
        buffer.extend_from_slice(packet)?;
        self.send_connected(to, buffer).map(|()| true)
    }

    /// As [`Link::try_send`], in one datagram to the other members of the
    /// [group](LinkBuilder::multicast_group).
    pub fn try_multicast(&mut self, packet: &[u8]) -> Result<bool> {
        let group = self.port.settings.group.ok_or_else(|| {
            Error::invalid("this link has no multicast group; give its builder one")
        })?;
        check_length(packet, self.datagram_mtu(Mtu::MAX), &group)?;
        self.send_datagram(None, &Datagram::Multicast(packet))
    }

    /// Puts the next packet into `packet` and returns its sender, or returns `None` at once.
    ///
    /// Only this call frees a receive buffer, so calling it too seldom makes senders meet RNR.
    pub fn try_recv(&mut self, packet: &mut Vec<u8>) -> Result<Option<LinkAddress>> {
        if self.arrivals.is_empty() {
            self.progress()?;
        }
        let Some((from, arrival)) = self.arrivals.pop_front() else { return Ok(None) };
        match arrival {
            Arrival::InRing(owner, buffer) => {
                buffer[..].clone_into(packet);
                drop(buffer);
                self.refill(owner);
            }
            Arrival::Datagram(bytes) => {
                self.waiting_datagrams -= 1;
                *packet = bytes;
            }
        }
        self.counters.received += 1;
        Ok(Some(from))
    }

    /// Closes the connections to and from `peer`. Packets in flight count as flushed; those that
    /// have arrived can still be received.
    pub fn disconnect(&mut self, peer: &LinkAddress) -> Result<()> {
        self.close_outbound(peer);
        self.close_inbound(peer)
    }

    /// Handles completions, handshakes and timers, without blocking.
    pub fn progress(&mut self) -> Result<()> {
        self.drain()?;
        for bytes in self.datagrams.take_arrived() {
            self.on_datagram(&bytes)?;
        }
        if self.datagrams.failed {
            self.restart_datagrams()?;
        }
        while let Some(peer) = self.inbound.broken.pop() {
            self.close_inbound(&peer)?;
        }
        while let Some(peer) = self.outbound.broken.pop() {
            self.counters.reconnects += 1;
            self.connect(&peer)?;
        }
        let now = self.port.device.now();
        if now >= self.next_timer {
            self.news = true;
            self.next_timer = self.tend_outbound(now).min(self.tend_inbound(now)?);
        }
        Ok(())
    }

    /// Makes progress, and sleeps for at most `timeout` unless something has happened since the
    /// previous wait. It may return early. Take all the packets that you want before you wait.
    pub fn wait(&mut self, timeout: Duration) -> Result<()> {
        Self::wait_any(&mut [self], timeout)
    }

    /// As [`Link::wait`], for several links that one thread drives. They are all on one simulated
    /// fabric, or all on other devices.
    pub fn wait_any(links: &mut [&mut Self], mut timeout: Duration) -> Result<()> {
        for link in links.iter_mut() {
            timeout = timeout.min(link.prepare_to_wait()?);
        }
        if !timeout.is_zero() {
            let mut channels: Vec<_> = links.iter_mut().map(|it| &mut it.port.channel).collect();
            CompletionChannel::wait_any(&mut channels, timeout)?;
        }
        Ok(())
    }

    /// For an event loop: makes progress, and returns how long the loop may now sleep on
    /// [`Link::event_fd`]. That is zero if something has happened since the previous call.
    pub fn prepare_to_wait(&mut self) -> Result<Duration> {
        if !self.news {
            self.port.arm()?;
        }
        self.progress()?;
        Ok(match std::mem::take(&mut self.news) {
            true => Duration::ZERO,
            false => self.next_timer.saturating_sub(self.port.device.now()),
        })
    }

    /// Becomes readable when the link has work, after [`Link::prepare_to_wait`].
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.port.channel.event_fd()
    }

    fn is_connected_mode(&self, peer: &LinkAddress) -> bool {
        self.port.settings.mode != Mode::Ud && peer.mode() != Mode::Ud
    }

    fn datagram_mtu(&self, theirs: Mtu) -> usize {
        let on_the_wire = self.port.device.mtu().min(theirs).bytes() as usize;
        self.port.settings.mtu.min(on_the_wire - wire::HEADER_BYTES)
    }

    fn send_datagram(&mut self, to: Option<&LinkAddress>, datagram: &Datagram<'_>) -> Result<bool> {
        if !self.datagrams.has_room_for_data() {
            self.progress()?;
        }
        let room = self.datagrams.has_room_for_data();
        if room {
            self.counters.sent += 1;
            let posted = self.datagrams.send(to, datagram);
            self.counters.unreachable += u64::from(!posted);
        }
        Ok(room)
    }

    /// Empties the completion queues. It only takes note, so any handler may call it.
    fn drain(&mut self) -> Result<()> {
        while let Some(completion) = self.port.poll()? {
            self.news = true;
            match (Ticket::of(&completion), completion.status()) {
                (Ticket::Send(serial), status) => self.on_send_completion(serial, status),
                (Ticket::Receive(place), _) => self.on_receive_completion(place, completion),
                (ticket, status) => {
                    self.datagrams.complete(&completion, &mut self.counters);
                    let failed = !matches!(status, Status::Success | Status::Flushed);
                    if failed && ticket == (Ticket::DatagramSend { is_data: true }) {
                        self.note_error(status);
                    }
                }
            }
        }
        Ok(())
    }

    fn note_error(&mut self, status: Status) {
        match self.errors.iter_mut().find(|(known, _)| *known == status) {
            Some((_, count)) => *count += 1,
            None => self.errors.push((status, 1)),
        }
    }

    fn on_datagram(&mut self, bytes: &[u8]) -> Result<()> {
        let Some((from, datagram)) = Datagram::decode(bytes) else {
            self.counters.malformed += 1;
            return Ok(());
        };
        match datagram {
            // Adapters loop multicast back to its sender.
            Datagram::Multicast(_) if from == self.address() => {}
            Datagram::Data(_) | Datagram::Multicast(_)
                if self.waiting_datagrams == DATAGRAM_BACKLOG =>
            {
                self.counters.overflowed += 1;
            }
            Datagram::Data(packet) | Datagram::Multicast(packet) => {
                self.waiting_datagrams += 1;
                self.arrivals.push_back((from, Arrival::Datagram(packet.into())));
            }
            Datagram::Control(id, Control::Request(offer)) => self.on_request(&from, id, offer)?,
            Datagram::Control(id, notice @ (Control::SenderClosed | Control::Probe)) => {
                self.on_notice(&from, id, notice)?;
            }
            Datagram::Control(id, answer) => self.on_answer(&from, id, answer),
        }
        Ok(())
    }
}

fn check_length(packet: &[u8], mtu: usize, to: &dyn fmt::Display) -> Result<()> {
    match packet.len() {
        len if len > mtu => Err(Error::invalid(format!(
            "cannot send {len} bytes to {to}: the MTU is {mtu}; that takes a connected mode, with an \
                 `mtu` of {len} at both ends"
        ))),
        _ => Ok(()),
    }
}

/// Tells its peers, without waiting. Packets in flight are lost.
impl Drop for Link {
    fn drop(&mut self) {
        for peer in [self.outbound.peers(), self.inbound.peers()].concat() {
            // The queue pairs are destroyed either way.
            let _ = self.disconnect(&peer);
        }
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").field("address", &self.address()).finish_non_exhaustive()
    }
}
