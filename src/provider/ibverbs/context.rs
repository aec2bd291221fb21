//! An adapter as the seam sees it.

use std::{ffi::c_void, fs, os::fd::BorrowedFd, sync::Arc};

use super::{
    adapter::Adapter,
    completion::{CompChannel, Cq},
    convert::count,
    locked_memory, multicast,
    pd::Pd,
};
use crate::{
    Result,
    provider::{
        Channel, CompletionQueue, Context, Domain, Join, Membership, Scheduler,
        attributes::{DeviceAttributes, Event, GidEntry, PortAttributes, PortCounters},
        real_time::RealTime,
    },
};

impl Context for Adapter {
    fn attributes(&self) -> &DeviceAttributes {
        &self.attributes
    }

    fn port(&self, port: u8) -> Result<PortAttributes> {
        self.port_attributes(port)
    }

    fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.gid_table(port)
    }

    fn pkeys(&self, port: u8) -> Result<Vec<u16>> {
        self.pkey_table(port)
    }

    fn create_domain(self: Arc<Self>) -> Result<Arc<dyn Domain>> {
        Ok(Arc::new(Pd::new(&self)?))
    }

    fn create_channel(self: Arc<Self>) -> Result<Arc<dyn Channel>> {
        // Drivers bind their vectors to processors in turn, so the ranks of a host get different ones.
        let vector = rustix::thread::sched_getcpu() as u32 % self.completion_vectors();
        self.create_channel_on(vector)
    }

    fn completion_vectors(&self) -> u32 {
        // SAFETY: the context is open, and the field is fixed.
        count(unsafe { (*self.raw()).num_comp_vectors }).max(1)
    }

    fn create_channel_on(self: Arc<Self>, vector: u32) -> Result<Arc<dyn Channel>> {
        Ok(Arc::new(CompChannel::new(&self, vector)?))
    }

    fn create_cq(
        self: Arc<Self>,
        entries: u32,
        channel: Option<&Arc<dyn Channel>>,
    ) -> Result<Arc<dyn CompletionQueue>> {
        Ok(Arc::new(Cq::new(&self, entries, channel)?))
    }

    fn next_event(&self) -> Option<Event> {
        self.take_event()
    }

    fn has_failed(&self) -> bool {
        *self.reading_event.lock()
    }

    fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        // SAFETY: it stays open as long as the context.
        Ok(unsafe { BorrowedFd::borrow_raw(self.async_fd()) })
    }

    fn scheduler(&self) -> Arc<dyn Scheduler> {
        Arc::new(RealTime)
    }

    fn flushes_shared_receives(&self) -> bool {
        !self.attributes.is_soft_roce()
    }

    fn locked_memory(&self) -> u64 {
        locked_memory::limit().filter(|_| !locked_memory::may_exceed_limit()).unwrap_or(u64::MAX)
    }

    fn has_windows(&self) -> bool {
        self.window_ops.is_some()
    }

    fn counters(&self, port: u8) -> PortCounters {
        self.port_counters(port)
    }

    fn rate_gbit(&self, port: u8) -> Option<f64> {
        // As in "100 Gb/sec (4X EDR)".
        let text = fs::read_to_string(self.sysfs.join(format!("ports/{port}/rate"))).ok()?;
        text.split_whitespace().next()?.parse().ok().filter(|&rate| rate > 0.0)
    }

    fn numa_node(&self) -> Option<u32> {
        // It is -1 where unknown.
        fs::read_to_string(self.sysfs.join("device/numa_node")).ok()?.trim().parse().ok()
    }

    fn guid(&self) -> u64 {
        u64::from_be(self.limits.node_guid)
    }

    fn join(&self, request: &Join) -> Result<Membership> {
        multicast::join(self, request)
    }

    fn handle(&self) -> *mut c_void {
        self.raw().cast()
    }
}
