//! A peer's two lanes. It sends on one and reads one, which differ only while it
//! moves between UD and a connection.

use std::mem;

use super::Peer;
use crate::transport::{
    lane::{Lane, Path, RcLane, UdLane},
    rail::Rail,
    wire::Throttle,
};

impl Peer {
    /// Its RC connection, whether or not it sends on that.
    #[inline(always)]
    pub fn connection(&self) -> Option<&RcLane> {
        self.lane.as_rc().or_else(|| self.standby.as_rc())
    }

    #[inline(always)]
    pub fn connection_mut(&mut self) -> Option<&mut RcLane> {
        self.lane.rc().or_else(|| self.standby.rc())
    }

    /// Its UD lane, likewise.
    pub fn datagrams(&self) -> Option<&UdLane> {
        self.lane.as_ud().or_else(|| self.standby.as_ud())
    }

    pub fn datagrams_mut(&mut self) -> Option<&mut UdLane> {
        self.lane.ud().or_else(|| self.standby.ud())
    }

    /// Whether it sends or reads by UD.
    pub fn uses_datagrams(&self) -> bool {
        self.lane.as_ud().is_some() || self.reads_standby
    }

    /// The lane of its next packet.
    #[inline(always)]
    pub fn inbound(&mut self) -> &mut Lane {
        if self.reads_standby { &mut self.standby } else { &mut self.lane }
    }

    #[inline(always)]
    pub fn needs_polling(&self) -> bool {
        if self.reads_standby { &self.standby } else { &self.lane }.needs_polling()
    }

    /// The lane that a packet came by.
    #[inline(always)]
    pub fn lane_of(&mut self, path: Path) -> &mut Lane {
        match (path == Path::Datagram) == matches!(self.lane, Lane::Ud(_)) {
            true => &mut self.lane,
            false => &mut self.standby,
        }
    }

    /// Whether every message is known to have arrived.
    pub fn is_confirmed(&self) -> bool {
        self.lane.is_confirmed() && self.standby.is_confirmed()
    }

    /// Sets what every later packet tells the peer.
    pub fn set_throttle(&mut self, throttle: Throttle) {
        self.lane.set_throttle(throttle);
        self.standby.set_throttle(throttle);
    }

    pub fn send_on_other_lane(&mut self) {
        mem::swap(&mut self.lane, &mut self.standby);
        self.signals.retain(|signal| !signal.concerns_the_connection());
        self.read_other_lane();
    }

    pub fn read_other_lane(&mut self) {
        self.reads_standby ^= true;
        self.break_routine();
    }

    /// Destroys a connection that nothing is under way on, and keeps its counts.
    pub fn drop_standby(&mut self, rail: &mut Rail) {
        self.standby.count(&mut self.counters.work_requests, &mut self.counters.doorbells);
        self.standby.destroy(rail);
        self.gate = None;
    }
}
