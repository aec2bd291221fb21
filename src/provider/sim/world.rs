//! All the state of one fabric, and its adapters.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::{Index, IndexMut, Range},
};

use super::{
    agenda::{Agenda, Happening, Nanos},
    memory::Memory,
    options::{AdapterOptions, FabricOptions},
    packet::Packet,
    queues::{Cq, Qp, Srq},
    random::Random,
    table::{Id, Table},
    wakeups::{Notice, Wakeups},
};
use crate::{
    Error, ErrorKind, Result,
    provider::attributes::Event,
    units::{Gid, Lid},
};

const LAST_UNICAST_LID: usize = 0xbfff;

pub(super) fn guid(lid: Lid) -> u64 {
    0x0273_696d << 32 | u64::from(lid.get())
}

pub(super) fn gid(lid: Lid) -> Gid {
    Gid::from_bytes((0xfe80 << 112 | u128::from(guid(lid))).to_be_bytes())
}

pub(super) struct Adapter {
    pub options: AdapterOptions,
    pub link_up: bool,
    pub held: Resources,
    /// The mailbox of its asynchronous events.
    pub events: Id,
    /// Queue pairs with something to transmit, which take turns packet by packet.
    pub senders: VecDeque<Id>,
    pub transmit_scheduled: bool,
    pub link_free_at: Nanos,
    pub inbox: Inbox,
    pub tally: Tally,
}

/// What the users of one adapter hold just now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resources {
    /// The whole pages of registered memory, which `locked_memory` limits.
    pub locked_bytes: u64,
    /// Queue pairs of every kind.
    pub queue_pairs: u64,
}

/// An adapter's own share of what the fabric counts.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub retransmitted: u64,
    pub naks_received: u64,
    pub ack_timeouts: u64,
    pub overflowed: u64,
}

/// What has happened to the packets of a fabric, acknowledgements included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Packets that adapters sent. A multicast packet counts once for each member.
    pub sent: u64,
    /// Packets that an adapter took from its buffer and acted on or discarded.
    pub delivered: u64,
    /// Packets dropped by `loss`.
    pub lost: u64,
    /// Packets dropped because a link was down or no adapter had the LID.
    pub unreachable: u64,
    /// Packets dropped because `rx_buffer` was full.
    pub overflowed: u64,
    /// Copies made by `duplicate`.
    pub duplicated: u64,
    /// Packets held back by `reorder`.
    pub reordered: u64,
    /// Delivered packets that found no queue pair ready for them, had a wrong key or address, or
    /// on UC and UD found no receive or belonged to a broken message.
    pub discarded: u64,
    /// RC request packets that were sent again.
    pub retransmitted: u64,
    /// Times that an acknowledgement was overdue.
    pub ack_timeouts: u64,
    /// NAKs sent for a gap in the sequence numbers.
    pub sequence_naks: u64,
    /// NAKs sent because no receive was posted.
    pub rnr_naks: u64,
}

/// Packets that have reached an adapter and wait for it.
#[derive(Default)]
pub(super) struct Inbox {
    pub packets: VecDeque<(Box<Packet>, Stage)>,
    pub bytes: u64,
    /// The pieces of the oldest packet that are not yet in memory, once it has been cut.
    pub unplaced: Vec<Range<usize>>,
}

/// What adaptive routing has done with a packet of a write.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Arrived,
    /// It ends its write, and waits for the next write to arrive.
    Held,
    /// Its turn to be overtaken is over.
    Due,
    /// It has overtaken, so its bytes are in memory.
    Placed,
}

/// Adapters by LID, from 1.
#[derive(Default)]
pub(super) struct Adapters(Vec<Option<Adapter>>);

impl Adapters {
    pub fn get_mut(&mut self, lid: Lid) -> Option<&mut Adapter> {
        self.0.get_mut(usize::from(lid.get()).checked_sub(1)?)?.as_mut()
    }

    /// A LID is reused only when no new one is left.
    fn vacancy(&mut self) -> Option<usize> {
        if self.0.len() < LAST_UNICAST_LID {
            self.0.push(None);
            return Some(self.0.len() - 1);
        }
        self.0.iter().position(Option::is_none)
    }
}

impl Index<Lid> for Adapters {
    type Output = Adapter;

    fn index(&self, lid: Lid) -> &Adapter {
        self.0[usize::from(lid.get()) - 1].as_ref().expect("a handle keeps its adapter open")
    }
}

impl IndexMut<Lid> for Adapters {
    fn index_mut(&mut self, lid: Lid) -> &mut Adapter {
        self.get_mut(lid).expect("a handle keeps its adapter open")
    }
}

#[derive(Default)]
pub(super) struct World {
    pub options: FabricOptions,
    pub agenda: Agenda,
    pub random: Random,
    pub counters: Counters,
    /// When a packet last moved.
    pub last_activity: Nanos,
    pub adapters: Adapters,
    pub domains_made: u64,
    pub memory: Memory,
    pub qps: Table<Qp>,
    pub cqs: Table<Cq>,
    pub srqs: Table<Srq>,
    /// The members of each multicast group.
    pub groups: BTreeMap<(Gid, Lid), Vec<Id>>,
    pub wakeups: Wakeups,
}

impl World {
    pub fn new(options: FabricOptions) -> Self {
        Self { options, random: Random::new(options.seed), ..Self::default() }
    }

    /// Does all that is due, except tasks.
    pub fn run_due(&mut self) {
        while let Some(happening) = self.agenda.pop_due() {
            match happening {
                Happening::Transmit(lid) => self.transmit(lid),
                Happening::Arrive(lid, packet) => self.arrive(lid, packet),
                Happening::Process(lid) => self.process(lid),
                Happening::QpTimer(qp) => self.qp_timer(qp),
                Happening::QpFatal(qp) => self.qp_fatal(qp),
                Happening::TaskTimer(task) => self.wakeups.task_timer(&mut self.agenda, task),
                Happening::Alarm(waiter) => self.wakeups.alarm(&mut self.agenda, waiter),
            }
        }
    }

    pub fn add_adapter(&mut self, options: AdapterOptions) -> Result<Lid> {
        let slot = self.adapters.vacancy().ok_or_else(|| {
            let message = format!("a simulated fabric holds {LAST_UNICAST_LID} adapters");
            Error::new(ErrorKind::Exhausted, message)
        })?;
        self.adapters.0[slot] = Some(Adapter {
            options,
            link_up: true,
            held: Resources::default(),
            events: self.wakeups.add_mailbox()?,
            senders: VecDeque::new(),
            transmit_scheduled: false,
            link_free_at: 0,
            inbox: Inbox::default(),
            tally: Tally::default(),
        });
        Ok(Lid::new(slot as u16 + 1))
    }

    pub fn remove_adapter(&mut self, lid: Lid) {
        if let Some(adapter) = self.adapters.0[usize::from(lid.get()) - 1].take() {
            self.wakeups.remove_mailbox(adapter.events);
        }
    }

    pub fn adapter(&mut self, lid: Lid) -> Result<&mut Adapter> {
        self.adapters.get_mut(lid).ok_or_else(|| {
            Error::invalid(format!("no open adapter of this simulated fabric has LID {lid}"))
        })
    }

    pub fn set_link(&mut self, lid: Lid, up: bool) -> Result<()> {
        if std::mem::replace(&mut self.adapter(lid)?.link_up, up) != up {
            self.raise(lid, if up { Event::PortActive(1) } else { Event::PortDown(1) });
        }
        Ok(())
    }

    pub fn raise(&mut self, lid: Lid, event: Event) {
        self.wakeups.post(self.adapters[lid].events, Notice::Async(event));
    }
}
