//! The timed loops on verbs.
//!
//! Each gives `true` at its end, and `false` when it has long polled in vain. All its state is in
//! [`Traffic`], so it goes on where it was when it is called again.

use eagerlink::{Result, verbs::RemoteMemory};

use super::{
    lane::{Lane, Notice, sent},
    memory::{CONTROLS, Memory},
    mode::{Any, COMPARE_SWAP, FETCH_ADD, Mode, Plain, READ, SEND, WRITE},
    queue::{self, How, Queue},
};
use crate::bench::{
    flags::Op,
    laps::{Laps, tick},
    round::{Pattern, Round},
    wait::Wait,
};

/// Completions that a stream takes before it posts again.
const BURST: u32 = 64;

pub type Loop = fn(&mut Traffic, &mut Wait, Option<&mut Laps>) -> Result<bool>;

/// Polls until `$poll` gives something, or leaves the loop for a pause.
macro_rules! until {
    ($wait:expr, $poll:expr) => {
        loop {
            match $poll {
                Some(found) => break found,
                None if $wait.is_due() => return Ok(false),
                None => {}
            }
        }
    };
}

pub struct Traffic {
    /// Dropped first, which stops the device.
    lanes: Vec<Lane>,
    memory: Memory,
    /// Each lane's iterations before this run, and at its end.
    start: u64,
    goal: u64,
    barriers: u64,
}

/// Since the round began.
pub struct Counts {
    pub sent: u64,
    pub work_requests: u64,
    pub doorbells: u64,
    pub delivered: u64,
}

impl Traffic {
    pub fn new(mut memory: Memory, queues: Vec<Queue>, remote: RemoteMemory) -> Result<Self> {
        memory.round.inline.get_or_insert(queues[0].max_inline_data());
        let lane = |(index, queue)| Lane::new(index, queue, &memory, remote);
        let lanes = (0..).zip(queues).map(lane).collect::<Result<_>>()?;
        Ok(Self { lanes, memory, start: 0, goal: 0, barriers: 0 })
    }

    /// Says whether the gates of both ranks are open.
    pub fn allow_polling(&mut self, is_allowed: bool) {
        let round = &mut self.memory.round;
        let is_write_ping_pong = (round.op, round.pattern) == (Op::Write, Pattern::PingPong);
        round.polls = is_allowed && is_write_ping_pong && round.size > 0;
        self.memory.has_immediates = match round.op {
            Op::Send => round.verify,
            _ => is_write_ping_pong && !round.polls,
        };
    }

    pub fn polls_memory(&self) -> bool {
        self.memory.round.polls
    }

    pub fn path(&self) -> &'static str {
        let round = &self.memory.round;
        match (round.op, round.pattern) {
            _ if round.polls => "polled",
            (Op::Write, Pattern::PingPong) => "immediate",
            _ if Any::is_inline(round) && !round.op.fetches() => "inline",
            _ => "buffer",
        }
    }

    pub fn inline_limit(&self) -> u64 {
        self.memory.round.inline.unwrap_or(0)
    }

    pub fn corrupt(&self) -> u64 {
        self.memory.corrupt
    }

    pub fn counts(&self) -> Counts {
        let sum = |count: fn(&Lane) -> u64| self.lanes.iter().map(count).sum::<u64>();
        let round = &self.memory.round;
        let arrives = round.op == Op::Send || round.pattern == Pattern::PingPong;
        Counts {
            sent: sum(|lane| lane.posted),
            work_requests: sum(|lane| lane.posted + lane.credits_sent),
            doorbells: sum(|lane| lane.posted + lane.credits_sent - lane.doorbells_spared),
            delivered: sum(if arrives { |lane| lane.received } else { |lane| lane.completed }),
        }
    }

    /// It grows with whatever happens.
    pub fn progress(&self) -> u64 {
        let of = |lane: &Lane| lane.completed + lane.received + lane.credited + lane.barriers_heard;
        self.lanes.iter().map(of).fold(0, u64::wrapping_add)
    }

    /// Whether this rank sees nothing of the other's requests, however long they go on.
    pub fn is_bystander(&self) -> bool {
        !self.memory.initiates && self.memory.round.op != Op::Send
    }

    /// Whether a target stops a stream of writes after each window, to read them.
    pub fn reads_writes(&self) -> bool {
        let round = &self.memory.round;
        (round.op, round.pattern) == (Op::Write, Pattern::Stream) && round.touches()
    }

    /// Reads what the last run has written here.
    pub fn read_writes(&mut self) -> Result<()> {
        let lanes = if self.memory.is_target { self.memory.round.qps } else { 0 };
        for lane in 0..lanes {
            (self.start..self.goal).try_for_each(|number| self.memory.read_write(lane, number))?;
        }
        Ok(())
    }

    /// Begins a run of `count` iterations on each lane.
    pub fn extend_by(&mut self, count: u64) {
        (self.start, self.goal) = (self.goal, self.goal + count);
    }

    /// The loop of this round.
    pub fn timed_loop(&self) -> Loop {
        use Pattern::{Fetch, PingPong};
        macro_rules! either {
            ($latency:ident, $mode:ty) => {
                match self.memory.round.pattern {
                    PingPong | Fetch => Self::$latency::<$mode> as Loop,
                    _ => Self::stream::<$mode>,
                }
            };
        }
        let round = &self.memory.round;
        let is_plain = !round.touches() && !self.memory.has_immediates;
        match (round.op, Any::is_inline(round)) {
            (op, _) if !is_plain && op.fetches() => either!(fetch, Any),
            _ if !is_plain => either!(ping_pong, Any),
            (Op::Send, false) => either!(ping_pong, Plain<SEND>),
            (Op::Send, true) => either!(ping_pong, Plain<SEND, true>),
            (Op::Write, false) => either!(ping_pong, Plain<WRITE>),
            (Op::Write, true) => either!(ping_pong, Plain<WRITE, true>),
            (Op::FetchAdd, _) => either!(fetch, Plain<FETCH_ADD>),
            (Op::CompareSwap, _) => either!(fetch, Plain<COMPARE_SWAP>),
            _ => either!(fetch, Plain<READ>),
        }
    }

    /// Each end waits for its own completion, and then for the other's message.
    fn ping_pong<M: Mode>(&mut self, wait: &mut Wait, mut laps: Option<&mut Laps>) -> Result<bool> {
        let (lane, memory) = (&mut self.lanes[0], &mut self.memory);
        let (goal, lead) = (self.goal, u64::from(memory.rank == 0));
        let polls =
            if M::IS_PLAIN { M::op(&memory.round) == Op::Write } else { memory.round.polls };
        macro_rules! complete {
            () => {
                let completion = until!(wait, memory.send_cq.poll_one()?);
                completion.result()?;
                if let Some(buffer) = completion.into_buffer() {
                    memory.give_back::<M>(buffer, 0, lane.completed);
                }
                lane.completed += 1;
            };
        }
        macro_rules! hear {
            () => {
                if polls {
                    until!(wait, memory.has_landed::<M>(lane.received)?.then_some(()));
                    lane.received += 1;
                }
                // The receive may hold a notice instead.
                while !polls && lane.received + lead == lane.posted {
                    let completion = until!(wait, memory.receive_cq.poll_one()?);
                    lane.arrived::<M>(completion, memory)?;
                }
                tick(&mut laps);
            };
        }
        if lane.completed != lane.posted {
            complete!();
        }
        if lane.received + lead == lane.posted && lane.received != goal {
            hear!();
        }
        while lane.posted != goal {
            let how = lane.next_alone::<M>(memory);
            lane.post::<M>(memory, how, polls)?;
            complete!();
            if lane.received != goal {
                hear!();
            }
        }
        Ok(true)
    }

    fn fetch<M: Mode>(&mut self, wait: &mut Wait, mut laps: Option<&mut Laps>) -> Result<bool> {
        let (lane, memory, goal) = (&mut self.lanes[0], &mut self.memory, self.goal);
        if !memory.initiates {
            return Ok(true);
        }
        let (op, remote, qp) = (M::op(&memory.round), lane.remote, lane.queue.reliable());
        if lane.completed == lane.posted {
            queue::fetch(qp, memory.sink::<M>(), How::alone(op, remote, lane.posted))?;
        }
        let mut completed = lane.completed;
        loop {
            let Some(completion) = memory.send_cq.poll_one()? else {
                if wait.is_due() {
                    (lane.completed, lane.posted) = (completed, completed + 1);
                    return Ok(false);
                }
                continue;
            };
            completion.result()?;
            let mut buffer = completion.into_buffer().expect("it had one");
            tick(&mut laps);
            completed += 1;
            if !M::IS_PLAIN || completed == goal {
                memory.give_back::<M>(buffer, 0, completed - 1);
                if completed == goal {
                    (lane.completed, lane.posted) = (goal, goal);
                    return Ok(true);
                }
                buffer = memory.sink::<M>();
            }
            queue::fetch(qp, buffer, How::alone(op, remote, completed))?;
        }
    }

    /// Keeps each lane's window full. A send also waits for a credit, so it never lacks a receive.
    fn stream<M: Mode>(&mut self, wait: &mut Wait, mut laps: Option<&mut Laps>) -> Result<bool> {
        let (lanes, memory) = (&mut self.lanes[..], &mut self.memory);
        let Round { window, post_list, .. } = memory.round;
        let sends = M::op(&memory.round) == Op::Send;
        let to_post = if memory.initiates { self.goal } else { 0 };
        let to_receive = if sends && memory.is_target { self.goal } else { 0 };
        loop {
            let mut is_over = true;
            for lane in &mut *lanes {
                let credit = if sends { lane.credited + 2 * window } else { u64::MAX };
                let (first, limit) =
                    (lane.posted, to_post.min(lane.completed + window).min(credit));
                if post_list == 1 {
                    // The last one is a list of its own, and so is signalled.
                    for _ in first..limit.min(to_post.saturating_sub(1)) {
                        lane.post_next::<M>(memory)?;
                    }
                }
                while let count @ 1.. = post_list.min(to_post - lane.posted)
                    && lane.posted + count <= limit
                {
                    lane.post_list(memory, count)?;
                }
                if lane.received - lane.granted >= window.div_ceil(2) && lane.notices < CONTROLS {
                    lane.notify(Notice::Credit)?;
                }
                is_over &= lane.completed == to_post && lane.received >= to_receive;
            }
            if is_over {
                return Ok(true);
            }
            let completed = |lanes: &[Lane]| lanes.iter().map(|lane| lane.completed).sum::<u64>();
            let (mut is_idle, before) = (true, if laps.is_some() { completed(lanes) } else { 0 });
            for _ in 0..BURST {
                let Some(completion) = memory.send_cq.poll()? else { break };
                sent::<M>(lanes, completion, memory)?;
                is_idle = false;
            }
            if let Some(laps) = laps.as_mut().filter(|_| !is_idle) {
                laps.tick_for(completed(lanes) - before);
            }
            for _ in 0..if sends { BURST } else { 0 } {
                let Some(completion) = memory.receive_cq.poll()? else { break };
                lanes[completion.id() as usize].arrived::<M>(completion, memory)?;
                is_idle = false;
            }
            if is_idle && wait.is_due() {
                return Ok(false);
            }
        }
    }

    pub fn enter_barrier(&mut self) {
        self.barriers += 1;
    }

    /// Each lane carries a notice, which follows its other requests. A bystander's is an answer, so
    /// that the loss of either is seen by the rank whose patience has an end.
    pub fn barrier(&mut self, wait: &mut Wait) -> Result<bool> {
        let answers = self.is_bystander();
        loop {
            let mut is_over = true;
            for lane in &mut self.lanes {
                let due =
                    if answers { lane.barriers_heard.min(self.barriers) } else { self.barriers };
                if lane.barriers_said < due && lane.notices < CONTROLS {
                    lane.notify(Notice::Barrier)?;
                }
                is_over &= lane.barriers_heard.min(lane.barriers_said) >= self.barriers
                    && lane.notices == 0;
            }
            if is_over {
                return Ok(true);
            }
            if let Some(completion) = self.memory.send_cq.poll()? {
                sent::<Any>(&mut self.lanes, completion, &mut self.memory)?;
            } else if self.lanes.iter().any(|lane| lane.barriers_heard < self.barriers)
                && let Some(completion) = self.memory.receive_cq.poll()?
            {
                self.lanes[completion.id() as usize]
                    .arrived::<Any>(completion, &mut self.memory)?;
            } else if wait.is_due() {
                return Ok(false);
            }
        }
    }

    pub fn arm(&self) -> Result<()> {
        self.memory.send_cq.arm().and_then(|()| self.memory.receive_cq.arm())
    }
}
