//! The endpoint under test. It outlives wave after wave of peers, and one peer stays throughout.

use std::{mem, process, sync::Arc, time::Duration};

use eagerlink::{Envelope, Error, ErrorKind, Match, PeerId, Result, Status, Transport};

use super::{
    flags::Args,
    holdings::Holdings,
    peer::{Ending, ORDER_TAG, Order, Process},
    problem::Problem,
    report::Board,
    traffic::{Random, Stream, Talker},
};

/// In a round with several peers, each gets this many messages in turn.
const TURN: u64 = 48;

/// A wildcard receive does not end when a peer does, so after this long the peers are named.
const WILDCARD_PATIENCE: Duration = Duration::from_secs(5);

pub struct Hub {
    args: Args,
    talker: Talker,
    /// The first is the one that stays.
    members: Vec<Member>,
    random: Random,
    board: Arc<Board>,
}

struct Member {
    id: PeerId,
    process: Process,
    outbound: Stream,
    inbound: Stream,
    /// It leaves once this many messages of the run are verified.
    leaves_at: u64,
    /// What is left of the round in each direction.
    to_send: u64,
    to_receive: u64,
    /// What befalls it after this many more messages.
    fuse: Option<(Fate, u64)>,
    /// The messages and bytes that the tally has of it.
    counted: (u64, u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Kill,
    Stop,
}

impl Hub {
    /// Opens the endpoint and starts the peer that stays, so that a bad flag is an error at once.
    pub fn assemble(args: Args, board: Arc<Board>) -> Result<Self> {
        let device = args.device.port.device.as_ref();
        let endpoint = args.open(device, args.device.params()?, Transport::Rc)?;
        let (talker, random) =
            (Talker::new(endpoint, args.seed)?, Random(args.seed.reverse_bits()));
        let mut hub = Self { args, talker, members: Vec::new(), random, board };
        hub.admit(u64::MAX)?;
        let device = hub.talker.endpoint.peer_info(hub.members[0].id)?.device;
        hub.board.tally().device = device.name().into();
        Ok(hub)
    }

    pub fn run(mut self) -> Result<(), Problem> {
        if let Err(problem) = self.run_waves() {
            // A peer that found something is the cause of whatever the hub then saw.
            self.members.iter_mut().for_each(|member| member.process.kill());
            let cause = self.members.iter_mut().find_map(|member| member.process.wait().err());
            self.members.clear();
            let _ = self.talker.endpoint.close(Duration::ZERO);
            return Err(cause.unwrap_or(problem));
        }
        Ok(self.talker.endpoint.close(Duration::MAX)?)
    }

    fn run_waves(&mut self) -> Result<(), Problem> {
        let waves = self.args.waves();
        for wave in 1..=waves {
            let share = u128::from(self.args.messages) * u128::from(wave) / u128::from(waves);
            self.run_wave(share as u64)?;
            self.sample()?;
        }
        self.close(0, Ending::Close)
    }

    /// Runs until `goal` messages are verified, and all who joined have left.
    fn run_wave(&mut self, goal: u64) -> Result<(), Problem> {
        let start = self.verified();
        for _ in 0..self.args.peers {
            // Some leave before they have connected.
            let stay = if self.random.below(8) == 0 { 0 } else { goal.saturating_sub(start) };
            let leaves_at = start + self.random.below(stay + 1);
            self.admit(leaves_at)?;
        }
        while self.verified() < goal || self.members.len() > 1 {
            let verified = self.verified();
            let leaving = self.members.iter().position(|member| member.leaves_at <= verified);
            match leaving {
                Some(at) if self.random.below(5) < 3 => match self.random.below(3) {
                    0 => self.close(at, Ending::Close)?,
                    1 => self.close(at, Ending::Exit)?,
                    _ => self.remove(at)?,
                },
                _ => {
                    let most = (goal.saturating_sub(verified) / 2).max(TURN);
                    let count = self.random_count().min(most);
                    self.run_round(count, leaving)?;
                }
            }
        }
        Ok(())
    }

    fn verified(&self) -> u64 {
        self.board.tally().messages
    }

    /// Short rounds let rings be suspended and resumed, and long ones carry most of the traffic.
    fn random_count(&mut self) -> u64 {
        let limit = 8 << self.random.below(13);
        1 + self.random.below(limit)
    }

    fn admit(&mut self, leaves_at: u64) -> Result<()> {
        let number = self.board.tally().joined;
        let (process, address) =
            Process::start(&self.args, number, self.talker.endpoint.address())?;
        let id = self.talker.endpoint.add_peer(&address)?;
        let (outbound, inbound) = Stream::pair(self.args.seed, number);
        self.members.push(Member {
            id,
            process,
            outbound,
            inbound,
            leaves_at,
            to_send: 0,
            to_receive: 0,
            fuse: None,
            counted: (0, 0),
        });
        self.board.tally().joined += 1;
        self.board.beat();
        Ok(())
    }

    /// One round with one peer, or now and then with all. `victim` is killed in the middle of it, and
    /// a peer that has the round to itself may be stopped.
    fn run_round(&mut self, count: u64, victim: Option<usize>) -> Result<(), Problem> {
        let chosen = victim.unwrap_or(self.random.below(self.members.len() as u64) as usize);
        let with_all = self.random.below(8) == 0;
        for at in (0..self.members.len()).filter(|&at| with_all || at == chosen) {
            if Some(at) == victim {
                let fuse = self.random.below(2 * count);
                // One that has not talked yet dies while it connects.
                self.members[at].fuse =
                    Some((Fate::Kill, fuse.min(self.members[at].outbound.count)));
            } else if !with_all && self.members.len() > 1 && self.random.below(2) == 0 {
                self.members[at].fuse = Some((Fate::Stop, self.random.below(2 * count)));
            }
            self.order(at, Order { count, ending: None })?;
        }
        self.send_all()?;
        let by_wildcard = with_all && self.random.below(2) == 0;
        self.receive_all(by_wildcard)
    }

    fn order(&mut self, at: usize, order: Order) -> Result<()> {
        let member = &mut self.members[at];
        (member.to_send, member.to_receive) = (order.count, order.count);
        let dies_first = member.fuse == Some((Fate::Kill, 0));
        if dies_first {
            member.process.kill();
        }
        let envelope = Envelope::new(member.id, ORDER_TAG).data(order.to_bits());
        match self.talker.endpoint.send_with(envelope, &[], None) {
            Err(error) if dies_first && error.kind() == ErrorKind::PeerFailed => Ok(()),
            sent => sent,
        }
    }

    fn send_all(&mut self) -> Result<(), Problem> {
        while self.members.iter().any(|member| member.to_send > 0) {
            // Backwards, since a member may go.
            for at in (0..self.members.len()).rev() {
                for _ in 0..self.members[at].to_send.min(TURN) {
                    if !self.survives(at)? {
                        break;
                    }
                    self.send(at)?;
                }
            }
        }
        Ok(())
    }

    fn send(&mut self, at: usize) -> Result<()> {
        let member = &mut self.members[at];
        member.to_send -= 1;
        self.board.beat();
        self.talker.send(member.id, &mut member.outbound)
    }

    fn receive_all(&mut self, mut by_wildcard: bool) -> Result<(), Problem> {
        while let Some(first) = self.members.iter().find(|member| member.to_receive > 0) {
            let received = match by_wildcard {
                true => self.talker.recv(Match::any(), Some(WILDCARD_PATIENCE)),
                false => self.talker.recv(Match::peer(first.id), None),
            };
            match received {
                Err(error) if by_wildcard && error.kind() == ErrorKind::TimedOut => {
                    by_wildcard = false;
                }
                received => {
                    let at = self.accept(&received?)?;
                    self.survives(at)?;
                }
            }
        }
        (0..self.members.len()).for_each(|at| self.count(at));
        Ok(())
    }

    /// Verifies a message, and returns whose it is.
    fn accept(&mut self, status: &Status) -> Result<usize, Problem> {
        let owes = |member: &Member| member.id == status.peer && member.to_receive > 0;
        let at = self.members.iter().position(owes).ok_or_else(|| {
            Problem::loss(format_args!(
                "message {} of {} came out of turn",
                status.tag, status.peer
            ))
        })?;
        let member = &mut self.members[at];
        member.to_receive -= 1;
        self.board.beat();
        self.talker.verify(status, &mut member.inbound).map(|()| at)
    }

    /// Adds what has been verified. A peer's first answer in a round vouches for what it was sent.
    fn count(&mut self, at: usize) {
        let Member { outbound, inbound, counted, .. } = &mut self.members[at];
        if 2 * inbound.count > counted.0 {
            let now = (outbound.count + inbound.count, outbound.bytes + inbound.bytes);
            let mut tally = self.board.tally();
            tally.messages += now.0 - counted.0;
            tally.bytes += now.1 - counted.1;
            tally.counters = self.talker.endpoint.counters();
            *counted = now;
        }
    }

    /// Counts one message towards a peer's fate. Returns whether it is still there.
    fn survives(&mut self, at: usize) -> Result<bool, Problem> {
        match self.members[at].fuse.take() {
            Some((Fate::Kill, 0)) => return self.kill(at).map(|()| false),
            Some((Fate::Stop, 0)) => self.stop(at)?,
            fuse => self.members[at].fuse = fuse.map(|(fate, left)| (fate, left - 1)),
        }
        Ok(true)
    }

    /// Stops a peer in the middle of its round, for as long as a round with another takes.
    fn stop(&mut self, at: usize) -> Result<(), Problem> {
        let (other, count) = ((at + 1) % self.members.len(), 1 + self.random.below(TURN));
        let member = &mut self.members[at];
        let left = (mem::take(&mut member.to_send), mem::take(&mut member.to_receive));
        member.process.stop()?;
        self.order(other, Order { count, ending: None })?;
        self.send_all().and_then(|()| self.receive_all(false))?;
        let member = &mut self.members[at];
        (member.to_send, member.to_receive) = left;
        self.board.tally().stopped += 1;
        member.process.resume()
    }

    /// Removes a peer straight after a last row of messages, which it must still get.
    fn remove(&mut self, at: usize) -> Result<(), Problem> {
        self.send_last(at, Ending::Removal)?;
        let id = self.members[at].id;
        self.talker.endpoint.remove_peer(id)?;
        let exit = self.members[at].process.wait()?;
        if !exit.success() {
            return Err(Problem::failure(format_args!("{id} was removed, and ended with {exit}")));
        }
        self.members.remove(at);
        self.board.tally().removed += 1;
        Ok(())
    }

    fn send_last(&mut self, at: usize, ending: Ending) -> Result<(), Problem> {
        let count = 1 + self.random.below(2 * TURN);
        self.order(at, Order { count, ending: Some(ending) })?;
        self.send_all()
    }

    /// Kills a peer and goes on with its round, which must stay right until it ends in an error.
    fn kill(&mut self, at: usize) -> Result<(), Problem> {
        self.members[at].process.kill();
        while self.members[at].to_send > 0 {
            match self.send(at) {
                Err(error) if error.kind() == ErrorKind::PeerFailed => break,
                sent => sent?,
            }
        }
        self.dismiss(at, ErrorKind::PeerFailed)?;
        self.board.tally().killed += 1;
        Ok(())
    }

    /// A last round, whose messages the peer's closing or exit must not lose.
    fn close(&mut self, at: usize, ending: Ending) -> Result<(), Problem> {
        self.send_last(at, ending)?;
        self.dismiss(at, ErrorKind::PeerClosed)?;
        self.board.tally().closed += 1;
        Ok(())
    }

    /// Receives from a peer until it ends as `expected`, and then forgets it.
    fn dismiss(&mut self, at: usize, expected: ErrorKind) -> Result<(), Problem> {
        let id = self.members[at].id;
        let end: Error = loop {
            match self.talker.recv(Match::peer(id), None) {
                Ok(status) => self.accept(&status)?,
                Err(error) => break error,
            };
        };
        let (closed, missing) = (expected == ErrorKind::PeerClosed, self.members[at].to_receive);
        if end.kind() != expected {
            return Err(end.into());
        }
        let exit = self.members[at].process.wait()?;
        if closed && missing > 0 {
            return Err(Problem::loss(format_args!("{missing} messages never came before {end}")));
        }
        if closed && !exit.success() {
            return Err(Problem::failure(format_args!("{id} closed, but ended with {exit}")));
        }
        self.count(at);
        self.members.remove(at);
        Ok(self.talker.endpoint.remove_peer(id)?)
    }

    fn sample(&mut self) -> Result<(), Problem> {
        let (endpoint, stayer) = (&mut self.talker.endpoint, &self.members[0]);
        // A late hello of a peer that was removed lists it again.
        for ghost in endpoint.peers().into_iter().filter(|&id| id != stayer.id) {
            endpoint.remove_peer(ghost)?;
        }
        let sample = [Holdings::of(process::id())?, Holdings::of(stayer.process.id())?];
        self.board.tally().samples.push(sample);
        Ok(())
    }
}
