//! Setting up and giving back a connection's two rings.

use super::{Offered, RcLane, Route};
use crate::{
    Result,
    transport::{
        lane::ring::{self, Reader, Writer},
        rail::{Lease, Port, Rail},
        wire::{RemoteMemory, Signal, Violation},
    },
    verbs::raw::{Access, Block, Pages, RdmaTarget},
};

/// The peer's ring.
impl RcLane {
    /// Takes an offer, if there are receives for the ring's credits to come back to.
    pub fn adopt_ring(
        &mut self,
        memory: RemoteMemory,
        cells: u64,
        patience: u64,
    ) -> Result<bool, Violation> {
        let (cells, len) = Writer::check(cells)?;
        if self.offered.is_some() {
            return Err("a second ring");
        }
        if self.reserve(0).is_ok() {
            self.ring_key = memory.rkey;
            self.offered =
                Some(Offered { memory, cells, len, resume_in: 0, patience, mapped: None });
            self.writer = if self.maps { Writer::none() } else { Writer::new(memory.addr, cells) };
        }
        Ok(self.offered.is_some())
    }

    /// Goes back to the ring once enough packets have taken the channel, or `packets` more cannot.
    pub(super) fn resume_if_busy(&mut self, rail: &mut Rail, packets: usize) {
        let Some(offered) = &mut self.offered else { return };
        if offered.resume_in != 0 && packets <= self.credits.channel().into() {
            offered.resume_in -= u64::from(packets != 0);
            return;
        }
        if self.maps && offered.mapped.is_none() {
            let RemoteMemory { addr, rkey } = offered.memory;
            let mapped =
                self.queue.qp().map(RdmaTarget { remote_addr: addr, rkey }, Access::REMOTE_WRITE);
            let Some(mapped) = mapped.filter(|mapped| {
                mapped.covers(addr, offered.len as u64)
                    && mapped.locate(addr).cast::<u64>().is_aligned()
            }) else {
                return;
            };
            self.writer =
                Writer::new(mapped.locate(addr).expose_provenance() as u64, offered.cells);
            offered.mapped = Some(mapped);
        }
        if self.send_reserved(rail, Signal::RingResume) {
            self.route = if self.maps { Route::Store } else { Route::Write };
        }
    }

    /// Whether the peer's ring will serve once the device has mapped it.
    pub fn awaits_mapping(&self) -> bool {
        self.maps && self.offered.as_ref().is_some_and(|offered| offered.mapped.is_none())
    }

    pub fn sends_by_ring(&self) -> bool {
        self.route != Route::Channel
    }

    pub fn suspend_writing(&mut self) {
        self.route = Route::Channel;
        self.offered.iter_mut().for_each(|offered| offered.resume_in = offered.patience);
    }

    /// Returns whether there was one.
    pub fn release_ring(&mut self) -> bool {
        (self.route, self.writer) = (Route::Channel, Writer::none());
        self.offered.take().is_some()
    }
}

/// Our ring.
impl RcLane {
    /// Lets the peer earn a ring with at most that many more channel packets.
    pub fn offer_ring_after(&mut self, packets: usize) {
        self.until_ring = self.until_ring.min(packets.max(1).try_into().unwrap_or(i64::MAX));
    }

    /// Whether it has just done so.
    pub fn take_earned_ring(&mut self) -> bool {
        let has_earned = self.until_ring <= 0;
        self.until_ring = if has_earned { i64::MAX } else { self.until_ring };
        has_earned && self.granted.is_none()
    }

    /// Makes a suspended ring, and returns its offer.
    pub fn create_ring(&mut self, port: &Port, under_cap: Lease) -> Result<Signal> {
        self.reserve(1)?;
        let settings = port.device.settings();
        let (cells, len) = ring::dimensions(settings.eager_rdma_num());
        let pages = if self.maps { Pages::shareable(len) } else { Pages::private(len) }?;
        // Never with relaxed ordering, which would let the flag overtake the payload.
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        let mut block = Block::new(port.device.domain(), pages, len, access)?;
        block.share_once();
        let ring = RemoteMemory { addr: block.start() as u64, rkey: block.rkey };
        // SAFETY: the block is new, and stays with the reader.
        self.reader = unsafe { Reader::new(block.start(), cells) };
        (self.granted, self.is_written) = (Some((block, under_cap)), false);
        self.credits.set_ring(Some(cells));
        let patience = settings.eager_rdma_threshold().max(1) as u64;
        Ok(Signal::RingOffer { ring, cells: cells.into(), patience })
    }

    pub fn ring_cells(&self) -> usize {
        self.reader.cells() as usize
    }

    pub fn has_ring(&self) -> bool {
        self.granted.is_some()
    }

    #[inline(always)]
    pub fn ring_is_written(&self) -> bool {
        self.is_written
    }

    pub fn set_ring_written(&mut self, is_written: bool) -> Result<(), Violation> {
        self.granted.as_ref().ok_or("news of a ring that it does not have")?;
        self.is_written = is_written;
        Ok(())
    }

    /// # Safety
    /// No packet from [`Lane::peek`](crate::transport::lane::Lane::peek) is in use.
    pub unsafe fn free_ring(&mut self) {
        (self.reader, self.is_written, self.granted) = (Reader::none(), false, None);
        self.credits.set_ring(None);
    }
}
