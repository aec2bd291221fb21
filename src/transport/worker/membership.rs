//! How a peer comes into use, and how it goes: failure belongs to that peer alone.

use std::{mem, time::Duration};

use super::{Worker, peers::Entry};
use crate::{
    Error, ErrorKind, Result,
    transport::{
        control::{Command, Counts, News, Notice},
        lane::Lane,
        peer::{Counters, Departure, Ends, Event, Fault, Listing, Peer},
        proto::{Remote, RingGrant, close, close::Close},
        wire::{Address, Match, PeerId},
    },
    verbs::Device,
};

/// How long a stopped queue pair gets to flush before it is destroyed anyway.
const FLUSH_LIMIT: Duration = Duration::from_millis(100);
/// How long to wait for the event that some devices never raise.
const LAST_RECEIVE_LIMIT: Duration = Duration::from_millis(10);
/// Polls that empty any completion queue of what was in it when the peer was lost.
const SALVAGE_POLLS: usize = 4096;

impl Worker {
    /// Fails, with the reason, if no device here can reach `address`.
    pub fn check_reach(&self, address: &Address) -> Result<()> {
        let has_adapter = self.rails.iter().any(|rail| !rail.port().is_mapped());
        let why = match (&self.no_adapter, address.network().next()) {
            _ if self.control.is_on_host(address) => return Ok(()),
            (_, None) => "it has only shm, which reaches endpoints on shm of the same host and \
                          network namespace"
                .to_owned(),
            (Some(error), _) => format!("the adapter here is unusable: {error}"),
            _ if !has_adapter => {
                "it is reached by an adapter, and this endpoint has none".to_owned()
            }
            _ => match self.control.check_adapters(address) {
                Ok(()) => return Ok(()),
                Err(error) => error.to_string(),
            },
        };
        Err(Error::new(ErrorKind::Unavailable, format!("cannot reach that address: {why}")))
    }

    /// A peer that is in use.
    pub fn remote(&self, id: PeerId) -> Option<&Remote> {
        self.peers.find(id)
    }

    pub fn remotes(&self) -> impl Iterator<Item = &Remote> {
        self.peers.iter()
    }

    /// Starts to connect to a listed peer at its first use. Gives its error if it is lost.
    pub(super) fn connect_if_needed(&mut self, id: PeerId) -> Result<&mut Entry> {
        if self.peers.find(id).is_none() {
            let (own, mut directory) = (self.control.address(), self.control.directory());
            let listing = directory.get(id)?;
            if let Some(error) = self.report_failure(id, listing) {
                return Err(error);
            }
            let (address, rail) = (listing.address, self.control.first_rail(&listing.address));
            let threshold = self.rails[rail].device().settings().rendezvous_threshold();
            let mut peer = Peer::new(id, address, rail, threshold);
            if address.is_same_endpoint(&own) {
                peer.lane = Lane::Loopback(Box::default());
                peer.open();
            } else {
                self.control.command(id, &address, Command::Connect);
            }
            self.peers.insert(Remote::new(peer, own.key < address.key));
        }
        Ok(self.peers.get(id).expect("a peer in use"))
    }

    /// The same for no call of the program, so a lost peer's error does not count as reported.
    fn connect_quietly(&mut self, id: PeerId) {
        if self.control.directory().get(id).is_ok_and(|listing| listing.departure.is_none()) {
            let _ = self.connect_if_needed(id);
        }
    }

    /// Why a listed peer is lost, if it is.
    pub fn failure(&self, id: PeerId, listing: &Listing) -> Option<Error> {
        let departure = listing.departure.as_ref()?;
        departure.parting.error.clone().or_else(|| {
            let device = self.rails[departure.parting.rail].device();
            let ends = Ends { process: departure.unpack().1, ..ends(id, listing, device) };
            Some(Fault::Closed { sent: 0, received: 0, asks: false }.error(&ends))
        })
    }

    /// As [`Worker::failure`], for the program.
    pub fn report_failure(&self, id: PeerId, listing: &mut Listing) -> Option<Error> {
        listing.is_reported = listing.departure.is_some();
        self.failure(id, listing)
    }

    /// Takes what the control task has found out. Returns whether there was anything.
    #[cold]
    pub fn take_notices(&mut self) -> bool {
        let mut any = false;
        while let Some(notice) = self.control.next_notice() {
            any = true;
            match notice {
                Notice::RailFailed { rail, error } => self.lose_rail(rail, &error),
                Notice::Census => self.report_awaited(),
                Notice::Repartitioned { rail } => {
                    self.rails[rail].fail_datagrams();
                    self.mend_datagrams(rail);
                }
                Notice::Peer(id, news) => self.take_news(id, news),
            }
        }
        any
    }

    fn take_news(&mut self, id: PeerId, news: News) {
        self.connect_quietly(id);
        let Some(Entry { remote, .. }) = self.peers.get(id) else { return };
        let rail = &mut self.rails[remote.peer.rail()];
        match news {
            News::Linked { lanes, gate, process } => {
                let reason = gate.as_ref().map(|gate| gate.reason().to_owned());
                remote.peer.connect(lanes, process);
                remote.peer.set_gate(gate);
                RingGrant::allow(&mut remote.peer, rail.port());
                let unrouted = mem::take(&mut remote.unrouted);
                unrouted.into_iter().for_each(|access| self.route(access));
                self.tell(Event::Joined(id));
                tracing::debug!(peer = %id, %process, rc = reason.is_some(), gate = reason, "connected");
            }
            News::Moved { rail } => {
                let threshold = self.rails[rail].device().settings().rendezvous_threshold();
                remote.peer.move_to(rail, threshold);
                self.polled_rails = self.polled_rails.max(rail + 1);
            }
            News::Offered { generation, lane, gate } => {
                let Remote { peer, migration, limiter, .. } = remote;
                match migration.on_offer(peer, rail, generation, lane) {
                    Ok(()) => {
                        peer.set_gate(gate);
                        peer.set_throttle(limiter.throttle());
                        RingGrant::allow(peer, rail.port());
                    }
                    Err(violation) => self.fail(id.slot(), violation.into()),
                }
            }
            News::Ready { is_connected, share } => {
                let Remote { peer, migration, .. } = remote;
                peer.datagrams_mut().into_iter().for_each(|it| it.reliable_mut().start_with(share));
                peer.open();
                migration.on_ready(peer, rail, is_connected);
            }
            News::Access { rail, queue } => remote.rma(rail).connect(&mut self.matching.ops, queue),
            News::Windows(way) => {
                self.polled_rails = self.polled_rails.max(way.as_ref().map_or(0, |it| it.rail + 1));
                self.take_way(id, way);
            }
            News::Lost(fault) => remote.peer.fail(fault),
        }
        self.peers.wake(id.slot());
    }

    /// Leaves out those about peers that have been removed since.
    pub fn next_event(&mut self) -> Result<Option<Event>> {
        let events = self.events.as_mut().ok_or_else(|| {
            Error::invalid("this endpoint keeps no events; open it with `peer_events`")
        })?;
        let is_listed = |event: &Event| self.control.directory().get(event.peer()).is_ok();
        let event = std::iter::from_fn(|| events.pop_front()).find(is_listed);
        if events.is_empty() {
            events.shrink_to(64);
        }
        Ok(event)
    }

    /// Connects at once, since only then is there an event for a peer that leaves without a word.
    pub fn watch_for_events(&mut self, id: PeerId) {
        if self.events.is_some() {
            self.connect_quietly(id);
        }
    }

    fn tell(&mut self, event: Event) {
        if let Some(events) = &mut self.events {
            let _ = self.control.directory().get(event.peer()).map(|it| it.is_known = true);
            events.push_back(event);
            self.changes += 1;
        }
    }

    /// Marks a peer as lost. It is torn down when it is next run, while no packet is in use.
    #[cold]
    pub(super) fn fail(&mut self, slot: u32, fault: Fault) {
        if fault.ends_reading() {
            self.peers.stop_polling(slot);
        }
        self.peers.at(slot).into_iter().for_each(|entry| entry.remote.peer.fail(fault.clone()));
        self.peers.wake(slot);
    }

    #[cold]
    pub(super) fn fail_rail(
        &mut self,
        rail: usize,
        error: &Error,
        is_affected: impl Fn(&Remote) -> bool,
    ) {
        for slot in self.peers.slots() {
            if self.peers.at(slot).is_some_and(|it| it.remote.uses(rail) && is_affected(&it.remote))
            {
                self.fail(slot, Fault::Local(error.clone()));
            }
        }
    }

    /// For a device that is gone.
    fn lose_rail(&mut self, rail: usize, error: &Error) {
        self.control.owner().forget(self.rails[rail].channel(), None);
        self.fail_rail(rail, error, |remote| {
            !matches!(remote.peer.lane, Lane::None | Lane::Loopback(_))
        });
        self.rail_failures.push(error.clone());
    }

    /// Stops a failed peer's queue pair, and once that has flushed, so that the shared receives that
    /// it took are back, tears the peer down. Returns whether it has.
    #[cold]
    pub(super) fn reap(&mut self, slot: u32) -> bool {
        let now = self.scheduler.now();
        self.salvage(slot);
        let Some(Entry { remote, stopped_at, .. }) = self.peers.at(slot) else { return false };
        let (is_orderly, rail) =
            (remote.peer.fault().is_some_and(Fault::is_orderly), remote.peer.rail());
        if let Some(lane) = remote.peer.connection_mut() {
            let is_first = stopped_at.is_none();
            let waited = now.saturating_sub(*stopped_at.get_or_insert(now));
            if is_first && lane.queue_mut().stop() {
                return self.reap(slot);
            }
            // A peer that died may have left a receive half filled, whose flush the marker does not cover.
            let has_let_go = is_orderly
                || !lane.shares_receives()
                || self.control.has_flushed(rail, lane.queue().number())
                || waited >= LAST_RECEIVE_LIMIT;
            if !is_first && waited < FLUSH_LIMIT && !(lane.queue().is_drained() && has_let_go) {
                self.peers.tick_at(slot, now + LAST_RECEIVE_LIMIT / 20);
                return false;
            }
            self.salvage(slot);
        }
        self.tear_down(slot);
        true
    }

    /// Takes in what a lost peer had sent, so that it can still be received.
    fn salvage(&mut self, slot: u32) {
        (0..SALVAGE_POLLS).any(|_| !self.poll_queues());
        self.drain_all(slot);
    }

    /// Destroys a failed peer's queue pairs, ends its operations, and leaves a record of it.
    #[cold]
    pub(super) fn tear_down(&mut self, slot: u32) {
        self.take_notices();
        self.throttled.retain(|&throttled| throttled != slot);
        let Some(remote) = self.peers.remove(slot) else { return };
        let (peer, counters) = (&remote.peer, remote.counters());
        let (id, address, rail) = (peer.id(), *peer.address(), peer.rail());
        let seen = peer.fault().cloned().unwrap_or(Fault::Dismissed);
        let is_short = close::is_short(peer, &seen);
        let fault = match remote.close {
            Close::NotAsked => close::verdict(peer, seen.clone(), remote.receiver.cut_short()),
            Close::Asking if seen.is_orderly() => Fault::Dismissed,
            _ if seen.is_orderly() && !is_short && remote.has_said_goodbye() => Fault::Dismissed,
            _ => seen.clone(),
        };
        let (sent, received) = close::counts(peer);
        // A message that is only announced may be one whose send has completed.
        let is_asked = matches!(seen, Fault::Closed { asks: true, .. });
        let whole = received - if is_asked { remote.receiver.len() as u64 } else { 0 };
        let counts = seen.is_orderly().then_some(Counts { sent, received: whole, asks: false });
        let error = {
            let (mut directory, lane) = (self.control.directory(), peer.connection());
            let Ok(listing) = directory.get(id) else { return };
            fault.error(&Ends {
                process: peer.process(),
                ever_heard: match (lane, &fault) {
                    (Some(lane), Fault::Completion { .. }) => lane.has_carried_packets(),
                    _ => peer.process().is_some() || peer.was_heard(),
                },
                has_ring: lane.is_some_and(|lane| lane.has_ring()),
                ..ends(id, listing, self.rails[rail].device())
            })
        };
        let failure = Some(error.clone()).filter(|_| !matches!(fault, Fault::Closed { .. }));
        let departure =
            Departure::new(failure.clone(), peer.gate().cloned(), rail, (counters, peer.process()));
        let (ended, was_asked) = (self.matching.ops.ended(), remote.close != Close::NotAsked);
        let is_short = remote.destroy(&mut self.rails, &mut self.matching, &error) | is_short;
        self.resume_matching(id);
        self.cancel_receives(id, &error);
        let is_reported = !was_asked && self.matching.ops.ended() != ended;
        self.departed.add(counters);
        if !was_asked {
            self.tell(failure.map_or(Event::Closed(id), |it| Event::Failed(id, it)));
        }
        self.control.command(id, &address, Command::Leave(counts));
        let mut directory = self.control.directory();
        // If the program has never heard of it, it would never remove it.
        if received == 0 && !directory.get(id).is_ok_and(|listing| listing.is_known) {
            let _ = directory.remove(id);
        } else if let Ok(listing) = directory.depart(id, departure) {
            (listing.is_short, listing.is_reported) = (is_short, is_reported);
        }
        drop(directory);
        match fault.is_orderly() {
            true => tracing::debug!(%error, "disconnected"),
            false => tracing::warn!(%error, "lost a peer"),
        }
    }

    /// Ends the posted receives that name `peer`.
    pub fn cancel_receives(&mut self, peer: PeerId, error: &Error) {
        self.matching.fail_receives(peer, error);
    }

    pub fn cancel_all_receives(&mut self, error: &Error) {
        for id in self.matching.posted.all(&self.matching.ops) {
            self.cancel(id, || error.clone());
        }
    }

    /// Ends or holds back every operation, so that no later turn reaches memory that was lent.
    pub fn disown_memory(&mut self, error: &Error) {
        self.cancel_all_receives(error);
        for slot in self.peers.slots() {
            self.peers.at(slot).into_iter().for_each(|entry| {
                entry.remote.disown_memory(&mut self.rails, &mut self.matching, error)
            });
        }
    }

    /// Starts to leave a peer. With `cancel`, its sends that have not left end with that error, and
    /// only what has completed is waited for.
    pub fn leave(&mut self, id: PeerId, cancel: Option<&Error>) {
        let Some(Entry { remote, .. }) = self.peers.get(id) else { return };
        remote.close = if cancel.is_some() { Close::Abandoning } else { Close::Finishing };
        cancel.inspect(|error| remote.cancel_sends(&mut self.matching.ops, error));
        self.peers.wake(id.slot());
    }

    /// Stops sending to a peer, and has the control task say goodbye.
    pub fn say_goodbye(&mut self, id: PeerId) {
        if self.peers.find(id).is_some_and(|remote| remote.peer.fault().is_none()) {
            self.salvage(id.slot());
        }
        if let Some(Entry { remote: Remote { peer, close, .. }, .. }) =
            self.peers.get(id).filter(|it| it.remote.peer.fault().is_none())
        {
            let ((sent, received), asks) = (close::counts(peer), !peer.is_confirmed());
            if asks {
                *close = Close::Asking;
            }
            peer.close();
            self.control.command(
                id,
                peer.address(),
                Command::Leave(Some(Counts { sent, received, asks })),
            );
        }
    }

    /// Starts to tear down a peer that was told goodbye.
    pub fn dismiss(&mut self, id: PeerId) {
        if self.peers.find(id).is_some() {
            self.fail(id.slot(), Fault::Dismissed);
        }
    }

    /// Forgets a peer that is not in use, with its messages that nobody has claimed.
    pub fn forget(&mut self, id: PeerId) -> Result<Listing> {
        let listing = self.control.directory().remove(id)?;
        while let Some(entry) = self.matching.unexpected.find(&Match::peer(id)) {
            self.matching.unexpected.remove(entry);
        }
        self.review_throttles(None);
        self.control.command(id, &listing.address, Command::Leave(Some(Counts::NONE)));
        Ok(listing)
    }

    /// The counts of all peers together.
    pub fn counters(&self) -> Counters {
        let mut total = self.departed;
        self.peers.iter().for_each(|remote| total.add(remote.counters()));
        for rail in &self.rails {
            total.work_requests += rail.datagrams().work_requests();
            total.doorbells += rail.datagrams().doorbells();
        }
        total.rejected_packets = self.control.rejected_packets();
        total
    }
}

fn ends<'a>(peer: PeerId, listing: &Listing, device: &'a Device) -> Ends<'a> {
    let first = match device.attributes().host_id {
        Some(_) => listing.address.local(),
        None => listing.address.network().next(),
    };
    let first = (device.address(), first.map_or(device.address(), |it| it.place.port(device)));
    let (local, remote) = listing.choice.as_ref().map_or(first, |it| (it.local, it.remote));
    Ends {
        peer,
        process: None,
        device,
        local,
        remote,
        retry: listing.retry.unwrap_or(device.retry()),
        ever_heard: true,
        has_ring: false,
    }
}
