//! One peer that is in use: its life cycle, its lanes, and what waits to be sent to it.

mod counters;
mod directory;
mod event;
mod fault;
mod lanes;
mod process;

use std::{collections::VecDeque, sync::Arc};

pub use self::{
    counters::{Counters, Traffic},
    directory::{Choice, Departure, Directory, Listing},
    event::Event,
    fault::{Ends, Fault},
    process::Process,
};
use super::{
    lane::Lane,
    matching::MessageQueue,
    op::{OpId, Operations, State},
    wire::{Address, PeerId, SEGMENT, Signal, Throttle, Word},
};
use crate::params::GateDecision;

pub enum Life {
    /// Packets may arrive once there is a lane, but none may be sent.
    Connecting,
    Open,
    /// This end has sent its last packet.
    Closed,
    /// It is lost, and its queue pairs are being stopped.
    Failing(Fault),
}

pub struct Peer {
    id: PeerId,
    /// A message shorter than this can go at once. It is 0 while anything stands in the way.
    clear_below: usize,
    /// The throttle of the peer's last packet. No packet is like it before the first.
    heard: Word,
    /// The one that it sends on.
    pub lane: Lane,
    pub counters: Counters,
    life: Life,
    /// Beside a connection, its UD lane. Beside that, a connection that it moves to or from.
    pub standby: Lane,
    reads_standby: bool,
    /// The longest message that goes in one packet, unannounced.
    eager_limit: usize,
    /// A packet other than a message waits for credit or room.
    is_stalled: bool,
    signals: VecDeque<Signal>,
    backlog: MessageQueue<OpId>,
    rail: usize,
    address: Address,
    gate: Option<Arc<GateDecision>>,
    process: Option<Process>,
}

/// A message of this length costs a flooded receiver less than its announcement would.
const TINY: usize = 256;
const UNHEARD: Word = Word(1);
const UNLIKE_ANY: u64 = 2;

impl Peer {
    pub fn new(id: PeerId, address: Address, rail: usize, rendezvous_threshold: usize) -> Self {
        Self {
            id,
            clear_below: 0,
            heard: UNHEARD,
            lane: Lane::None,
            counters: Counters::default(),
            life: Life::Connecting,
            standby: Lane::None,
            reads_standby: false,
            eager_limit: rendezvous_threshold.min(SEGMENT),
            is_stalled: false,
            signals: VecDeque::with_capacity(4),
            backlog: MessageQueue::new(0),
            rail,
            address,
            gate: None,
            process: None,
        }
    }

    #[inline(always)]
    pub fn id(&self) -> PeerId {
        self.id
    }

    #[inline(always)]
    pub fn rail(&self) -> usize {
        self.rail
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn gate(&self) -> Option<&Arc<GateDecision>> {
        self.gate.as_ref()
    }

    pub fn process(&self) -> Option<Process> {
        self.process
    }

    /// Whether a message of this length may go to the lane now, ahead of nothing.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn can_send(&self, len: usize) -> bool {
        // SAFETY: `review` never sets more. Knowing it spares the packet a check.
        unsafe { std::hint::assert_unchecked(self.clear_below <= SEGMENT + 1) };
        len < self.clear_below
    }

    /// Whether a credit or a completion may be what it waits for.
    #[inline(always)]
    pub fn is_blocked(&self) -> bool {
        self.clear_below == 0
    }

    /// Whether the first message of the backlog goes unannounced, if it has this length.
    pub fn takes_eagerly(&self, len: usize) -> bool {
        len < self.eager_below()
    }

    fn eager_below(&self) -> usize {
        match self.throttle() {
            Throttle::Off => self.eager_limit + 1,
            Throttle::Announce => self.eager_limit.min(TINY) + 1,
            Throttle::Hold => 0,
        }
    }

    fn review(&mut self) {
        let is_clear = self.is_open() && !self.is_stalled && self.backlog.is_empty();
        self.clear_below = if is_clear { self.eager_below() } else { 0 };
    }

    pub fn set_stalled(&mut self, is_stalled: bool) {
        self.is_stalled = is_stalled;
        self.review();
    }

    /// What a packet [is like](Word::is_eager_like) if it says nothing new about its sender.
    #[inline(always)]
    pub fn routine(&self) -> Word {
        self.heard
    }

    /// Makes the next packet take the long way, on which the order of lent messages is kept.
    pub fn break_routine(&mut self) {
        self.heard.0 |= UNLIKE_ANY;
    }

    /// What the peer is willing to be sent.
    pub fn throttle(&self) -> Throttle {
        self.heard.throttle()
    }

    /// Takes the throttle of a packet. A peer that sends can also receive.
    pub fn hear(&mut self, throttle: Throttle) {
        self.heard = Word::default().with_throttle(throttle);
        // The short way reads the lane that it sends on.
        self.heard.0 |= u64::from(self.reads_standby) * UNLIKE_ANY;
        self.open();
    }

    pub fn was_heard(&self) -> bool {
        self.heard != UNHEARD
    }

    pub fn life(&self) -> &Life {
        &self.life
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        matches!(self.life, Life::Open)
    }

    pub fn fault(&self) -> Option<&Fault> {
        if let Life::Failing(fault) = &self.life { Some(fault) } else { None }
    }

    /// Before it has a lane.
    pub fn move_to(&mut self, rail: usize, rendezvous_threshold: usize) {
        (self.rail, self.eager_limit) = (rail, rendezvous_threshold.min(SEGMENT));
    }

    pub fn connect(&mut self, [lane, standby]: [Lane; 2], process: Process) {
        (self.lane, self.standby, self.process) = (lane, standby, Some(process));
    }

    pub fn set_gate(&mut self, gate: Option<Arc<GateDecision>>) {
        self.gate = gate;
    }

    pub fn open(&mut self) {
        if let Life::Connecting = self.life {
            self.life = Life::Open;
        }
        self.review();
    }

    pub fn close(&mut self) {
        if self.fault().is_none() {
            self.life = Life::Closed;
        }
        self.review();
    }

    /// Keeps the first fault, unless this one is its cause.
    pub fn fail(&mut self, fault: Fault) {
        if self.fault().is_none_or(|earlier| fault.explains(earlier)) {
            self.life = Life::Failing(fault);
        }
        self.review();
    }

    pub fn signal(&mut self, signal: Signal) {
        self.signals.push_back(signal);
    }

    pub fn signals(&self) -> &VecDeque<Signal> {
        &self.signals
    }

    pub fn pop_signal(&mut self) {
        self.signals.pop_front();
        if self.signals.is_empty() {
            self.signals.shrink_to(256);
        }
    }

    pub fn backlog(&self) -> &MessageQueue<OpId> {
        &self.backlog
    }

    pub fn enqueue(&mut self, ops: &mut Operations, id: OpId) {
        let entry = self.backlog.push(self.id, ops[id].status.tag, id);
        ops[id].enter(State::Queued, entry.into());
        self.review();
    }

    pub fn dequeue(&mut self, entry: u32) -> OpId {
        let id = self.backlog.remove(entry);
        self.review();
        id
    }

    /// Changes the backlog in a way that leaves its length alone, or empties it.
    pub fn with_backlog<T>(&mut self, act: impl FnOnce(&mut MessageQueue<OpId>) -> T) -> T {
        let outcome = act(&mut self.backlog);
        self.review();
        outcome
    }
}
