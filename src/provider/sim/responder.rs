//! The receiving half of a connection: which packet is next, and the replies that are owed.
//!
//! It does no I/O.

use std::collections::VecDeque;

use super::packet::{PSN_MASK, Remote, Response, distance};

/// Reads and atomics that a queue pair can have outstanding in each direction.
pub(super) const MAX_FETCHES: u8 = 16;

#[derive(Debug, PartialEq)]
pub(super) enum Arrival {
    Expected,
    Duplicate,
    /// The first packet past a gap, which draws a NAK.
    Gap,
    /// Another one, which is dropped in silence.
    StillGap,
}

#[derive(Clone, Copy)]
pub(super) enum Reply {
    Plain(Response),
    /// What is left of a read. Memory is read as the packets go out, so a later write that has no
    /// fence can overtake it.
    Read {
        remote: Remote,
        repeated: bool,
    },
    Atomic(u64),
}

pub(super) struct Responder {
    expected: u32,
    nak_sent: bool,
    mtu: u64,
    max_fetches: usize,
    /// In PSN order, because a requester takes a reply that is early for a loss.
    replies: VecDeque<(u32, Reply)>,
    /// The latest results, so that a repeated atomic is answered and not done again.
    atomics: VecDeque<(u32, u64)>,
}

impl Responder {
    pub fn new(psn: u32, mtu: u64, max_fetches: u8) -> Self {
        Self {
            expected: psn & PSN_MASK,
            nak_sent: false,
            mtu,
            max_fetches: max_fetches.max(1).into(),
            replies: VecDeque::new(),
            atomics: VecDeque::new(),
        }
    }

    pub fn classify(&self, psn: u32) -> Arrival {
        match distance(self.expected, psn) {
            0 => Arrival::Expected,
            ..0 => Arrival::Duplicate,
            _ if self.nak_sent => Arrival::StillGap,
            _ => Arrival::Gap,
        }
    }

    /// The request at `psn`, which takes `packets` numbers, was carried out.
    pub fn accept(&mut self, psn: u32, packets: u64) {
        self.expected = (psn + packets as u32) & PSN_MASK;
        self.nak_sent = false;
    }

    /// Acknowledges all that was accepted.
    pub fn acknowledge(&mut self) {
        if let Some((_, Reply::Plain(Response::Ack))) = self.replies.back() {
            self.replies.pop_back();
        }
        let latest = self.expected.wrapping_sub(1) & PSN_MASK;
        self.replies.push_back((latest, Reply::Plain(Response::Ack)));
    }

    /// Turns down the expected packet.
    pub fn refuse(&mut self, nak: Response) {
        self.nak_sent = true;
        self.replies.push_back((self.expected, Reply::Plain(nak)));
    }

    /// Lets the next packet that is out of turn draw a NAK, although one was sent already.
    pub fn allow_another_nak(&mut self) {
        self.nak_sent = false;
    }

    pub fn can_fetch(&self) -> bool {
        let reads = self.replies.iter();
        reads.filter(|(_, reply)| matches!(reply, Reply::Read { repeated: false, .. })).count()
            < self.max_fetches
    }

    pub fn accept_read(&mut self, psn: u32, remote: Remote) {
        self.replies.push_back((psn, Reply::Read { remote, repeated: false }));
        self.accept(psn, self.packets(remote));
    }

    pub fn accept_atomic(&mut self, psn: u32, result: u64) {
        if self.atomics.len() == MAX_FETCHES.into() {
            self.atomics.pop_front();
        }
        self.atomics.push_back((psn, result));
        self.replies.push_back((psn, Reply::Atomic(result)));
        self.accept(psn, 1);
    }

    /// Starts a read again at `psn`, in place of what is left of it.
    pub fn repeat_read(&mut self, psn: u32, remote: Remote) {
        let packets = self.packets(remote) as i32;
        self.replies.retain(|(at, reply)| {
            !matches!(reply, Reply::Read { .. }) || !(0..packets).contains(&distance(psn, *at))
        });
        self.insert(psn, Reply::Read { remote, repeated: true });
    }

    pub fn repeat_atomic(&mut self, psn: u32) {
        if let Some(&(_, result)) = self.atomics.iter().find(|(at, _)| *at == psn) {
            self.insert(psn, Reply::Atomic(result));
        }
    }

    pub fn peek(&self) -> Option<Reply> {
        self.replies.front().map(|&(_, reply)| reply)
    }

    /// The next packet's PSN and content. Of a read, it is the first MTU.
    pub fn pop(&mut self) -> Option<(u32, Reply)> {
        let (psn, mut reply) = self.replies.pop_front()?;
        if let Reply::Read { remote, repeated } = &mut reply
            && remote.len > self.mtu
        {
            let rest = Reply::Read { remote: remote.skip(self.mtu), repeated: *repeated };
            self.replies.push_front(((psn + 1) & PSN_MASK, rest));
            remote.len = self.mtu;
        }
        Some((psn, reply))
    }

    pub fn forget_replies(&mut self) {
        self.replies.clear();
    }

    fn packets(&self, remote: Remote) -> u64 {
        remote.len.div_ceil(self.mtu).max(1)
    }

    fn insert(&mut self, psn: u32, reply: Reply) {
        let later = self.replies.iter().position(|(at, _)| distance(psn, *at) >= 0);
        self.replies.insert(later.unwrap_or(self.replies.len()), (psn, reply));
    }
}
