//! One turn of an endpoint: poll the rings and the completion queues, then send what is due.

use std::time::Duration;

use super::Engine;
use crate::{
    Error, ErrorKind,
    transport::{
        control::Notice,
        fault::Fault,
        peer::Link,
        work_id::{Queue, peer_of},
    },
    verbs::raw::{NEVER, Time, Wc, status},
};

/// While the rings keep ending operations, one turn in this many still polls the queues.
const QUEUE_POLL_RATIO: u32 = 16;
/// One turn in this many reads the clock.
const HOUSEKEEPING_RATIO: u32 = 4096;

/// How often the timers of reliable UD are looked at.
const TICK: Duration = Duration::from_micros(500);

impl Engine {
    /// Returns whether anything happened.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.turn(true)
    }

    /// Unless `greedy`, messages that no receive waits for stay in their rings.
    pub(super) fn turn(&mut self, greedy: bool) -> bool {
        self.turns = self.turns.wrapping_add(1);
        let ended = self.operations.ended;
        let mut worked = self.poll_rings(greedy) | self.release_held_back();
        if self.operations.ended == ended || self.turns.is_multiple_of(QUEUE_POLL_RATIO) {
            worked |= self.poll_queues();
            if !self.control.shared.notices.is_empty() {
                worked |= self.take_notices();
            }
            if self.turns.is_multiple_of(HOUSEKEEPING_RATIO) {
                self.keep_house(self.scheduler.now());
            }
        }
        if !self.unacknowledged.is_empty() {
            let now = self.scheduler.now();
            if now >= self.next_tick {
                self.tick(now);
            }
        }
        if let Some(slot) = self.loopback.take() {
            self.mark_pending(slot);
            worked |= self.drain_copies(slot).unwrap_or(true);
        }
        while let Some(slot) = self.pending.pop() {
            self.peers[slot].pending = false;
            worked |= self.flush(slot);
        }
        if !self.failing.is_empty() {
            self.bury_failed();
            worked = true;
        }
        worked
    }

    /// Takes a turn if a poll outside one has left something to send or to tear down, since the call
    /// may end without another. Returns whether it did.
    #[inline(always)]
    pub(super) fn follow_up(&mut self) -> bool {
        let needed = !self.pending.is_empty() || !self.failing.is_empty();
        if needed {
            self.turn(false);
        }
        needed
    }

    #[inline(always)]
    fn poll_rings(&mut self, greedy: bool) -> bool {
        let (ended, mut worked) = (self.operations.ended, false);
        let mut at = self.first_ring;
        // Handlers may change the list, which at worst makes a ring wait for the next turn.
        for _ in 0..self.rings.len() {
            at = if at < self.rings.len() { at } else { 0 };
            let Some(&slot) = self.rings.get(at) else { break };
            at += 1;
            let connection = self.peers[slot].connection();
            if connection.is_some_and(|connection| connection.has_arrivals()) {
                let first_to_end = self.operations.ended == ended;
                worked |= self.drain(slot, greedy && first_to_end);
                // Starting after it next time is fair to the others under wildcard receives.
                self.first_ring = if first_to_end { at } else { self.first_ring };
            }
        }
        worked
    }

    #[inline(always)]
    pub(super) fn poll_queues(&mut self) -> bool {
        let mut worked = false;
        for rail in 0..self.rails.len() {
            // SAFETY: the rail keeps the queue alive, and only the owner polls it.
            let count = unsafe { self.rails[rail].poller.poll(&mut self.completions) };
            if count != 0 {
                worked |= self.on_completions(rail, count);
            }
        }
        worked
    }

    fn on_completions(&mut self, rail: usize, count: i32) -> bool {
        let Ok(count) = usize::try_from(count) else {
            self.fail_rail(rail, &Error::new(ErrorKind::Io, "the completion queue failed"), |_| {
                true
            });
            return false;
        };
        for at in 0..count.min(super::POLL_BATCH) {
            let completion = self.completions[at];
            let succeeded = completion.status == status::SUCCESS;
            match Queue::of(completion.wr_id) {
                Queue::SharedReceive | Queue::OwnReceive if succeeded => {
                    self.on_channel_packet(rail, &completion)
                }
                Queue::SharedReceive | Queue::OwnReceive => {
                    self.on_stray_receive(rail, &completion, fault_of(&completion))
                }
                Queue::MessageSend | Queue::LaneSend => self.on_sent(rail, &completion),
                Queue::DatagramReceive if succeeded => self.on_datagram(rail, &completion),
                queue => {
                    if queue == Queue::DatagramSend {
                        let rail = &mut self.rails[rail];
                        rail.datagrams.complete_datagram(&completion, &mut rail.buffers);
                    }
                    if !succeeded {
                        let error = Error::new(
                            ErrorKind::Io,
                            format!("UD: {}", status::describe(completion.status)),
                        );
                        self.fail_rail(rail, &error, |peer| matches!(peer.link, Link::Ud(_)));
                    }
                }
            }
        }
        if !self.rails[rail].starved.is_empty() {
            self.feed_starved(rail);
        }
        true
    }

    #[inline(never)]
    fn on_sent(&mut self, rail: usize, completion: &Wc) {
        let slot = peer_of(completion.wr_id);
        if self.peers.at(slot).is_some_and(|peer| peer.blocked) {
            self.mark_pending(slot);
        }
        loop {
            let Some(peer) = self.peers.at(slot) else { return };
            let queue = match Queue::of(completion.wr_id) {
                Queue::MessageSend => peer.connection().map(|connection| &mut connection.queue),
                _ => peer.lanes[rail].as_deref_mut(),
            };
            let Some(queue) = queue.filter(|queue| queue.number == completion.qp_num) else {
                return;
            };
            queue.complete(completion.wr_id);
            if completion.status != status::SUCCESS {
                // What it holds goes back when the queue pair is destroyed.
                queue.failed = true;
                return self.fail(slot, fault_of(completion));
            }
            queue.ever_succeeded = true;
            let Some((recv, len)) = queue.release(&mut self.rails[rail].buffers) else { return };
            self.on_read(slot, recv, len);
        }
    }

    /// Takes what the control task has found out. Returns whether there was anything.
    #[cold]
    pub(super) fn take_notices(&mut self) -> bool {
        let mut any = false;
        while let Some((id, notice)) = self.control.shared.notices.pop() {
            any = true;
            let Ok(slot) = self.admit(id) else { continue };
            let peer = &mut self.peers[slot];
            match notice {
                Notice::Lost(fault) => self.fail(slot, fault),
                _ if peer.failure.is_some() => {}
                Notice::Linked { link, gate } => {
                    let (device, rc) = (self.rails[peer.rail].device().name(), gate.is_some());
                    tracing::debug!(peer = %id, device, rc, gate = gate.as_ref().map(|gate| gate.reason()), "connected");
                    (peer.link, peer.gate) = (link, gate);
                }
                Notice::Ready => {
                    peer.ready = true;
                    self.mark_pending(slot);
                }
                Notice::Lane { rail, queue } => peer.lanes[rail] = Some(queue),
                Notice::LaneDelayed(error) => peer.lane_obstacle = Some(error),
            }
        }
        any
    }

    /// Gives the buffers and slots that completions have freed to the peers that waited longest.
    #[cold]
    fn feed_starved(&mut self, rail: usize) {
        for _ in 0..self.rails[rail].starved.len().min(super::POLL_BATCH) {
            let Some(slot) = self.rails[rail].starved.pop_front() else { break };
            self.peers[slot].starved = false;
            self.mark_pending(slot);
        }
    }

    /// Lets reliable UD notice losses, and returns when it next needs to.
    pub(super) fn tick(&mut self, now: Time) -> Time {
        self.next_tick = now + TICK;
        let (mut earliest, mut at) = (NEVER, 0);
        while let Some(&slot) = self.unacknowledged.get(at) {
            let peer = &mut self.peers[slot];
            match &mut peer.link {
                Link::Ud(link) if !link.reliable.is_acknowledged() => {
                    let (lost, due) = link.reliable.tick(now);
                    (earliest, at) = (earliest.min(due), at + 1);
                    if lost {
                        self.mark_pending(slot);
                    }
                }
                _ => {
                    peer.timed = false;
                    self.unacknowledged.swap_remove(at);
                }
            }
        }
        earliest
    }
}

fn fault_of(completion: &Wc) -> Fault {
    Fault::Completion { status: completion.status, vendor_error: completion.vendor_err }
}
