//! One way to one peer. Every kind carries the same packets, reliably and in order.
#![allow(unsafe_code)]

mod credits;

mod jitter;
mod path;
mod rc;
mod reliable;
mod ring;
mod ud;

use std::{collections::VecDeque, mem, time::Duration};

#[cfg(any(fuzzing, test))]
pub use self::{
    credits::FIRST_WINDOW,
    ring::{Cursor, cells_of},
};
pub use self::{
    credits::{BASE_WINDOW, MAX_WINDOW},
    jitter::Jitter,
    path::Path,
    rc::RcLane,
    reliable::{DatagramHeader, Reliable, Share},
    ring::dimensions,
    ud::UdLane,
};
use super::{
    rail::Rail,
    wire::{Header, Incoming, Kind, Outgoing, Throttle, Violation},
};
use crate::{
    Error,
    verbs::raw::{NEVER, Time},
};

/// Packets that an endpoint may have in flight to itself.
const LOOPBACK_WINDOW: usize = 32;
/// Between two looks at whether a ring has been mapped.
const MAPPING_PAUSE: Duration = Duration::from_millis(2);

type Peeked<'a> = Result<Option<(Incoming<'a>, Path)>, Violation>;

pub enum Lane {
    Rc(Box<RcLane>),
    Ud(Box<UdLane>),
    Loopback(Box<Loopback>),
    /// Not connected yet, or not any more.
    None,
}

#[derive(Default)]
pub struct Loopback {
    packets: VecDeque<Vec<u8>>,
    spare: Vec<Vec<u8>>,
    throttle: Throttle,
}

/// When a packet reaches the device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Doorbell {
    Now,
    /// With those that follow, by [`Lane::flush`] at the latest.
    Later,
}

impl Lane {
    #[inline(always)]
    pub fn rc(&mut self) -> Option<&mut RcLane> {
        if let Self::Rc(lane) = self { Some(lane) } else { None }
    }

    #[inline(always)]
    pub fn as_rc(&self) -> Option<&RcLane> {
        if let Self::Rc(lane) = self { Some(lane) } else { None }
    }

    pub fn ud(&mut self) -> Option<&mut UdLane> {
        if let Self::Ud(lane) = self { Some(lane) } else { None }
    }

    pub fn as_ud(&self) -> Option<&UdLane> {
        if let Self::Ud(lane) = self { Some(lane) } else { None }
    }

    /// Takes a packet, if there is credit and room, and returns its path.
    ///
    /// # Safety
    /// With [`Doorbell::Later`] the payload stays readable until [`Lane::flush`].
    #[inline(never)]
    pub unsafe fn send(
        &mut self,
        rails: &mut [Rail],
        packet: Outgoing<'_>,
        doorbell: Doorbell,
    ) -> Option<Path> {
        match self {
            // SAFETY: the caller's contract.
            Self::Rc(lane) => unsafe { lane.send::<false>(rails, packet, doorbell) },

            Self::Ud(lane) => lane.send(rails, packet).then_some(Path::Datagram),
            Self::Loopback(lane) => lane.send(packet).then_some(Path::Loopback),
            Self::None => None,
        }
    }

    /// Whether that many of the longest packets can go at once.
    pub fn has_room_for(&mut self, rail: &mut Rail, packets: usize) -> bool {
        match self {
            Self::Rc(lane) => lane.has_room_for(rail, packets),
            Self::Ud(lane) => lane.has_room_for(rail, packets),
            Self::Loopback(lane) => lane.packets.len() + packets <= LOOPBACK_WINDOW,
            Self::None => false,
        }
    }

    /// Hands the device what is staged, with any credits or acknowledgements that are due. Returns
    /// false if credits are left for want of room.
    pub fn flush(&mut self, rail: &mut Rail) -> bool {
        match self {
            Self::Rc(lane) => return lane.flush(rail),
            Self::Ud(lane) => lane.flush(rail),
            Self::Loopback(_) | Self::None => {}
        }
        true
    }

    /// The packet whose turn it is, if it has come.
    ///
    /// # Safety
    /// The packet is not used once it has been consumed, or the lane or its ring is gone.
    #[inline(always)]
    pub unsafe fn peek<'a>(&mut self) -> Peeked<'a> {
        match self {
            // SAFETY: the caller's contract.
            Self::Rc(lane) => unsafe { lane.peek() },
            // SAFETY: the bytes are on the heap, and stay as they are until they are consumed.
            _ => unsafe { mem::transmute::<Peeked<'_>, Peeked<'a>>(self.peek_copy()) },
        }
    }

    #[inline(never)]
    fn peek_copy(&mut self) -> Peeked<'_> {
        Ok(match self {
            Self::Ud(lane) => lane.peek()?.map(|packet| (packet, Path::Datagram)),
            Self::Loopback(lane) => match lane.packets.front() {
                Some(bytes) => {
                    Some((Incoming::parse(bytes)?.with_throttle(lane.throttle), Path::Loopback))
                }
                None => None,
            },
            Self::Rc(_) | Self::None => None,
        })
    }

    /// Takes the packet's credits and frees its place, after which the lane may need a flush.
    ///
    /// # Safety
    /// The packet and the path are what [`Lane::peek`] gave last.
    #[inline(always)]
    pub unsafe fn consume(
        &mut self,
        rail: &mut Rail,
        packet: &Incoming<'_>,
        path: Path,
    ) -> Result<(), Violation> {
        match self {
            Self::Rc(lane) if path == Path::EagerRdma => _ = lane.consume_cells(packet)?,
            Self::Rc(lane) => {
                if let Some((buffer, _)) = lane.pop_early() {
                    let took_credit = packet.word.kind() != Kind::Reserved;
                    // SAFETY: the caller's contract.
                    unsafe { lane.consume_buffer(rail, buffer, packet.word, took_credit) }?;
                }
            }
            Self::Ud(lane) => lane.consume(),
            Self::Loopback(lane) => lane.spare.extend(lane.packets.pop_front()),
            Self::None => {}
        }
        Ok(())
    }

    /// Whether a packet may turn up without a completion to say so.
    #[inline(always)]
    pub fn needs_polling(&self) -> bool {
        match self {
            Self::Rc(lane) => lane.needs_polling(),
            Self::Loopback(lane) => !lane.packets.is_empty(),
            Self::Ud(lane) => lane.has_packet(),
            Self::None => false,
        }
    }

    /// Sets what every later packet tells the peer.
    pub fn set_throttle(&mut self, throttle: Throttle) {
        match self {
            Self::Rc(lane) => lane.set_throttle(throttle),
            Self::Ud(lane) => lane.reliable_mut().set_throttle(throttle),
            Self::Loopback(lane) => lane.throttle = throttle,
            Self::None => {}
        }
    }

    /// Whether every message is known to have arrived.
    pub fn is_confirmed(&self) -> bool {
        match self {
            Self::Rc(lane) => lane.queue().is_confirmed(),
            Self::Ud(lane) => lane.reliable().is_acknowledged(),
            Self::Loopback(_) | Self::None => true,
        }
    }

    /// Why the lane cannot go on, if the fault is at this end.
    pub fn mishap(&self) -> Option<Error> {
        self.as_rc().and_then(RcLane::mishap)
    }

    /// Whether it waits for something that no completion will tell of.
    pub fn is_timed(&self) -> bool {
        match self {
            Self::Rc(lane) => lane.awaits_mapping(),
            Self::Ud(lane) => !lane.reliable().is_acknowledged(),
            Self::Loopback(_) | Self::None => false,
        }
    }

    /// Notices losses. Returns when to call again.
    pub fn tick(&mut self, now: Time) -> Time {
        match self {
            Self::Ud(lane) => lane.tick(now),
            _ if self.is_timed() => now + MAPPING_PAUSE,
            _ => NEVER,
        }
    }

    /// Adds what its own queue has posted.
    pub fn count(&self, work_requests: &mut u64, doorbells: &mut u64) {
        if let Self::Rc(lane) = self {
            *work_requests += lane.queue().work_requests() + lane.stores();
            *doorbells += lane.queue().doorbells();
        }
    }

    /// Frees the buffers that a burst left behind.
    pub fn trim(&mut self) {
        if let Self::Ud(lane) = self {
            lane.reliable_mut().trim();
        }
    }

    /// Returns false if the device may still be using memory.
    pub fn destroy(&mut self, rail: &mut Rail) -> bool {
        if let Self::Rc(lane) = mem::replace(self, Self::None) { lane.destroy(rail) } else { true }
    }
}

impl Loopback {
    fn send(&mut self, packet: Outgoing<'_>) -> bool {
        let has_room = self.packets.len() < LOOPBACK_WINDOW;
        if has_room {
            let mut bytes = self.spare.pop().unwrap_or_default();
            bytes.clear();
            bytes.extend_from_slice(packet.payload());
            bytes.extend_from_slice(Header::default().fill(&packet, packet.word()));
            self.packets.push_back(bytes);
        }
        has_room
    }
}
