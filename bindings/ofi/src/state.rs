//! Everything that belongs to one domain, and its progress.

use std::{
    cell::Cell,
    mem::{self, MaybeUninit},
    ptr::NonNull,
    sync::Arc,
    time::Duration,
};

use crate::{
    access::Region,
    endpoint::Endpoint,
    errno::{Errno, Result, require},
    owned::Owned,
    port::Port,
    resources::Resources,
    sys::fi_cq_tagged_entry,
};

/// One read of a queue in this many polls even if it has entries, and looks for first requests.
const FULL_POLL: u8 = 64;
/// Polls that find nothing before the first yield, about 20 µs. From then on each full poll yields.
const SPINS_BEFORE_YIELD: u32 = 512;

thread_local! {
    /// Over all domains: Open MPI 5 polls one for its windows, which is idle while the other works.
    static IDLE_POLLS: Cell<u32> = const { Cell::new(0) };
}

#[derive(Default)]
pub struct State {
    pub endpoints: Vec<Owned<Endpoint>>,
    pub resources: Resources,
    /// Until the next full poll.
    reads_left: u8,
    /// Since the last full poll.
    has_worked: bool,
}

impl State {
    pub fn add_endpoint(&mut self, endpoint: Endpoint) -> NonNull<Endpoint> {
        self.endpoints.push_mut(Owned::new(endpoint)).pointer()
    }

    pub fn remove_endpoint(&mut self, endpoint: NonNull<Endpoint>) -> Endpoint {
        let at = self.endpoints.iter().position(|listed| listed.pointer() == endpoint);
        self.endpoints.swap_remove(at.expect("an open endpoint is listed")).into_inner()
    }

    /// Counts a read. Returns false if it must [`poll`](State::poll).
    #[inline(always)]
    pub fn admit_read(&mut self) -> bool {
        self.reads_left.checked_sub(1).map(|left| self.reads_left = left).is_some()
    }

    /// Gives each endpoint a turn, in which receives for `queue`, which is empty, go straight to
    /// `entries`. Returns how many did. If there are none, the queue may have some now.
    #[inline(always)]
    pub fn progress_into(
        &mut self,
        queue: usize,
        entries: &mut [MaybeUninit<fi_cq_tagged_entry>],
    ) -> usize {
        let [endpoint] = &mut self.endpoints[..] else {
            std::hint::cold_path();
            self.has_worked |= self.progress();
            return 0;
        };
        endpoint.progress_into(queue, entries, &mut self.resources, &mut self.has_worked)
    }

    /// Gives each endpoint a turn, unless the caller `has_news` to take first. Returns whether the
    /// caller, who is spinning, should yield: the rank that it waits for may need this core.
    pub fn poll(&mut self, has_news: bool) -> bool {
        self.has_worked |= has_news;
        if self.admit_read() {
            self.has_worked |= !has_news && self.progress();
            return false;
        }
        self.reads_left = FULL_POLL;
        let has_worked = self.poll_fully() | mem::take(&mut self.has_worked);
        let idle = if has_worked { 0 } else { IDLE_POLLS.get().saturating_add(FULL_POLL.into()) };
        IDLE_POLLS.set(idle);
        idle >= SPINS_BEFORE_YIELD
    }

    /// Returns whether anything happened.
    pub fn poll_fully(&mut self) -> bool {
        self.watch();
        self.progress()
    }

    /// After a region was registered or an endpoint enabled, the very next poll must serve.
    pub fn watch(&mut self) {
        self.endpoints.iter_mut().for_each(|endpoint| endpoint.watch(&self.resources));
    }

    #[inline(never)]
    fn progress(&mut self) -> bool {
        let mut worked = false;
        for endpoint in &mut self.endpoints {
            worked |= endpoint.progress(&mut self.resources);
        }
        worked
    }

    fn require_unused(&self, uses: impl Fn(&Port) -> bool) -> Result {
        require(!self.endpoints.iter().any(|endpoint| uses(&endpoint.port)), Errno::BUSY)
    }

    pub fn close_queue(&mut self, queue: usize) -> Result {
        self.require_unused(|port| port.outputs.has_queue(queue))?;
        self.resources.queues.remove(queue);
        Ok(())
    }

    pub fn close_counter(&mut self, counter: usize) -> Result {
        self.require_unused(|port| port.outputs.has_counter(counter))?;
        self.resources.counters.remove(counter);
        Ok(())
    }

    pub fn close_vector(&mut self, vector: usize) -> Result {
        self.require_unused(|port| port.peers.vector == Some(vector))?;
        self.resources.vectors.remove(vector);
        Ok(())
    }

    pub fn remove_address(&mut self, vector: usize, address: u64) -> Result {
        self.resources.vectors[vector].remove(address)?;
        let ports = self.endpoints.iter_mut().map(|endpoint| &mut endpoint.port);
        for port in ports.filter(|port| port.peers.vector == Some(vector)) {
            port.peers.forget(address, &mut port.transport);
        }
        Ok(())
    }

    /// Refuses further accesses to a region. Returns how long to wait for those that have begun.
    pub fn withdraw_region(&mut self, key: u64, region: &Arc<Region>) -> Duration {
        self.resources.regions.remove(key, region);
        self.endpoints.iter_mut().for_each(|endpoint| endpoint.let_go(region));
        self.endpoints.iter().map(|endpoint| endpoint.port.linger()).max().unwrap_or_default()
    }
}
