//! Messages that wait for a receive.

use super::{Class, MAX_CLASSES, Table};
use crate::transport::{
    lists::Lists,
    message::{Match, Status},
    slab::Slab,
    wire::{Announcement, Incoming},
};

/// Up to this many messages are searched without a table.
const SHORT_QUEUE: usize = 8;
/// What a queued message costs besides its payload, so that empty ones count towards the cap.
const OVERHEAD: usize = 128;
/// How much buffer capacity is kept for the next messages.
const SPARE_BYTES: usize = 2 << 20;

pub(in crate::transport) struct Arrival {
    pub status: Status,
    pub body: Body,
}

pub(in crate::transport) enum Body {
    Eager(Vec<u8>),
    Announced(Announcement),
    /// Its sender gave it up after a matched probe had claimed it.
    Withdrawn,
    /// The operation with this id is pulling it, or has done so.
    Stalled(u64),
}

struct Entry {
    arrival: Arrival,
    claimed: bool,
    place: u64,
}

pub(in crate::transport) struct Unexpected {
    entries: Slab<Entry>,
    /// The unclaimed entries, in the order of arrival.
    order: Lists,
    len: usize,
    next_place: u64,
    /// One for each class that has searched a long queue.
    tables: Vec<Table>,
    bytes: usize,
    spare: Vec<Vec<u8>>,
    spare_bytes: usize,
}

impl Unexpected {
    pub fn new(salt: u32) -> Self {
        Self {
            entries: Slab::new(salt),
            order: Lists::new(1),
            len: 0,
            next_place: 0,
            tables: Vec::new(),
            bytes: 0,
            spare: Vec::new(),
            spare_bytes: 0,
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The memory that eager messages hold.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Copies a payload, into a buffer that was used before if one is about the right size.
    pub fn keep(&mut self, packet: &Incoming<'_>) -> Body {
        let mut bytes = self.spare.pop().unwrap_or_default();
        self.spare_bytes = self.spare_bytes.saturating_sub(bytes.capacity() + OVERHEAD);
        bytes.clear();
        // While the queue is short, slack costs little and saves an allocation.
        if self.bytes > SPARE_BYTES {
            bytes.shrink_to(packet.len());
        }
        packet.append_to(&mut bytes);
        Body::Eager(bytes)
    }

    pub fn recycle(&mut self, bytes: Vec<u8>) {
        if self.spare_bytes < SPARE_BYTES {
            self.spare_bytes += bytes.capacity() + OVERHEAD;
            self.spare.push(bytes);
        }
    }

    /// The place in the order of arrival of a message that comes now.
    #[inline]
    pub fn new_place(&mut self) -> u64 {
        self.next_place += 1;
        self.next_place
    }

    pub fn place_of(&self, entry: u32) -> u64 {
        self.entries[entry].place
    }

    /// Queues a message that was matched, ahead of those that came after it.
    #[cold]
    pub fn put_back(&mut self, arrival: Arrival, place: u64) {
        let later: Vec<_> = self.order.iter(0).filter(|&at| self.place_of(at) > place).collect();
        self.tables.clear();
        self.push_at(arrival, place);
        for entry in later {
            self.order.remove(0, entry);
            self.order.push(0, entry);
        }
    }

    pub fn push(&mut self, arrival: Arrival) {
        let place = self.new_place();
        self.push_at(arrival, place);
    }

    #[inline]
    fn push_at(&mut self, arrival: Arrival, place: u64) {
        let Status { peer, tag, .. } = arrival.status;
        self.bytes += arrival.cost();
        let entry = self.entries.insert(Entry { arrival, claimed: false, place });
        self.order.push(0, entry);
        self.len += 1;
        for at in 0..self.tables.len() {
            if self.tables[at].is_crowded(self.len) {
                self.tables[at] = self.table_for(self.tables[at].class);
            } else {
                self.tables[at].insert(peer, tag, entry);
            }
        }
    }

    /// The earliest message that `wanted` takes.
    #[inline(always)]
    pub fn find(&mut self, wanted: &Match) -> Option<u32> {
        if self.len == 0 { None } else { self.search(wanted) }
    }

    fn search(&mut self, wanted: &Match) -> Option<u32> {
        let class = Class::of(wanted);
        let mut table = self.tables.iter().position(|table| table.class == class);
        if table.is_none() && self.len > SHORT_QUEUE && self.tables.len() < MAX_CLASSES {
            table = Some(self.tables.len());
            self.tables.push(self.table_for(class));
        }
        let fits = |&entry: &u32| {
            let status = self.status(entry);
            wanted.accepts(status.peer, status.tag)
        };
        match table {
            Some(at) => self.tables[at].candidates(wanted.peer, wanted.tag).find(fits),
            None => self.order.iter(0).find(fits),
        }
    }

    #[cold]
    fn table_for(&self, class: Class) -> Table {
        let mut table = Table::new(class, self.len);
        for entry in self.order.iter(0) {
            let status = self.status(entry);
            table.insert(status.peer, status.tag, entry);
        }
        table
    }

    pub fn status(&self, entry: u32) -> Status {
        self.entries[entry].arrival.status
    }

    /// Hides a message from every search, and returns the id by which to take it.
    pub fn claim(&mut self, entry: u32) -> u64 {
        if !std::mem::replace(&mut self.entries[entry].claimed, true) {
            let Status { peer, tag, .. } = self.status(entry);
            self.order.remove(0, entry);
            self.tables.iter_mut().for_each(|table| table.remove(peer, tag, entry));
            self.len -= 1;
        }
        self.entries.id_of(entry)
    }

    pub fn claimed(&self, id: u64) -> Option<u32> {
        self.entries.find(id).filter(|&entry| self.entries[entry].claimed)
    }

    pub fn take(&mut self, entry: u32) -> Arrival {
        self.claim(entry);
        let arrival = self.entries.remove(entry).arrival;
        self.bytes -= arrival.cost();
        arrival
    }

    /// Forgets the messages that `gone` picks. A claimed one stays, and fails when it is received.
    pub fn withdraw(&mut self, gone: impl Fn(&Arrival) -> bool) {
        for entry in self.entries.indices_where(|entry| gone(&entry.arrival)) {
            let Entry { arrival, claimed, .. } = &mut self.entries[entry];
            if !*claimed {
                self.take(entry);
            } else if let Body::Announced(_) = arrival.body {
                arrival.body = Body::Withdrawn;
            }
        }
    }
}

impl Arrival {
    fn cost(&self) -> usize {
        match &self.body {
            Body::Eager(bytes) => bytes.len() + OVERHEAD,
            Body::Announced(_) | Body::Withdrawn | Body::Stalled(_) => 0,
        }
    }
}
