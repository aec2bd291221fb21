//! A peer process: what it does, and the hub's handle on it.
//!
//! The two swap addresses through pipes, since other users can read a command line. After that the
//! peer writes only the problem that ends it, if there is one.

use std::{
    io::{self, Read, Write},
    process::{self, ChildStdout, ExitStatus},
    time::Duration,
};

use eagerlink::{Address, Error, ErrorKind, Match, Result, Status, Transport};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::{
    flags::Args,
    problem::Problem,
    traffic::{Stream, Talker},
};
use crate::common::{Child, Outcome, dialogue::failed};

/// No stream gets this far.
pub const ORDER_TAG: u64 = u64::MAX;

/// The first byte that a peer writes, if its address follows.
const OPENED: u8 = 0;

/// One round, as the hub tells it to a peer.
#[derive(Clone, Copy)]
pub struct Order {
    /// The peer receives this many messages, and then sends as many.
    pub count: u64,
    /// How it leaves straight after the last, if it does.
    pub ending: Option<Ending>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Close = 1,
    /// Its process ends with the endpoint open.
    Exit = 2,
    /// It sends nothing, and the hub removes it.
    Removal = 3,
}

impl Order {
    pub fn to_bits(self) -> u64 {
        self.count << 2 | self.ending.map_or(0, |ending| ending as u64)
    }

    fn from_bits(bits: u64) -> Self {
        let endings = [None, Some(Ending::Close), Some(Ending::Exit), Some(Ending::Removal)];
        Self { count: bits >> 2, ending: endings[bits as usize & 3] }
    }
}

pub fn serve(args: &Args, number: u64) -> Outcome {
    let Err(Problem { kind, text }) = follow_orders(args, number) else { return Outcome::Fine };
    // If this fails, the hub is gone.
    let _ = writeln!(io::stdout(), "{kind} {text}");
    Outcome::Problem
}

fn follow_orders(args: &Args, number: u64) -> Result<(), Problem> {
    // Some peers keep the paths busy that the ring would otherwise spare.
    let (params, transport) = match number % 8 {
        3 | 6 => (args.device.builder().disable_eager_rdma(), Transport::Rc),
        5 => (args.device.builder(), Transport::Ud),
        _ => (args.device.builder(), Transport::Rc),
    };
    let port = &args.device.port;
    let opened = params.load().and_then(|params| {
        let device = port.peer_device.as_ref().or(port.device.as_ref());
        Talker::new(args.open(device, params, transport)?, args.seed)
    });
    let mut talker = opened.map_err(|error| match error.kind() {
        ErrorKind::InvalidInput => Problem::new("usage", error),
        _ => error.into(),
    })?;
    let address = meet_hub(talker.endpoint.address()).map_err(Problem::failure)?;
    let hub = talker.endpoint.add_peer(&Address::from_bytes(&address)?)?;
    let (mut inbound, mut outbound) = Stream::pair(args.seed, number);
    loop {
        let status = talker.recv(Match::peer(hub), None)?;
        let order = status.data.filter(|_| status.tag == ORDER_TAG).map(Order::from_bits);
        let Order { count, ending } = order.ok_or_else(|| surplus(status))?;
        for _ in 0..count {
            let status = talker.recv(Match::peer(hub), None)?;
            talker.verify(&status, &mut inbound)?;
        }
        if ending == Some(Ending::Removal) {
            return match talker.recv(Match::peer(hub), None) {
                Err(error) if error.kind() == ErrorKind::PeerClosed => Ok(()),
                Err(error) => Err(error.into()),
                Ok(status) => Err(surplus(status)),
            };
        }
        (0..count).try_for_each(|_| talker.send(hub, &mut outbound))?;
        match ending {
            Some(Ending::Exit) => process::exit(0),
            Some(_) => return Ok(talker.endpoint.close(Duration::MAX)?),
            None => {}
        }
    }
}

fn surplus(status: Status) -> Problem {
    Problem::loss(format_args!("message {} came out of turn", status.tag))
}

fn meet_hub(own: Address) -> io::Result<[u8; Address::ENCODED_LEN]> {
    let mut output = io::stdout();
    output.write_all(&[&[OPENED], &own.to_bytes()[..]].concat()).and_then(|()| output.flush())?;
    let mut address = [0; Address::ENCODED_LEN];
    io::stdin().read_exact(&mut address)?;
    Ok(address)
}

/// A running peer. Dropping it kills it.
pub struct Process {
    child: Child,
    output: ChildStdout,
    number: u64,
}

impl Process {
    /// Starts the peer with this number, and returns its address.
    pub fn start(args: &Args, number: u64, hub: Address) -> Result<(Self, Address)> {
        let role = ["soak".into(), format!("--serve={number}"), format!("--seed={}", args.seed)];
        let arguments = [role.map(Into::into).into(), args.device.to_argv()].concat();
        let (child, output, mut input) = Child::with_pipes("a peer process", &arguments)?;
        let (mut process, failed) = (Self { child, output, number }, failed("meet a peer process"));
        let (mut first, mut address) = ([0], [0; Address::ENCODED_LEN]);
        process.output.read_exact(&mut first).map_err(&failed)?;
        if first != [OPENED] {
            let Problem { kind, text } = process.last_words(first.into()).expect("one byte");
            let kind = if kind == "usage" { ErrorKind::InvalidInput } else { ErrorKind::Io };
            return Err(Error::new(kind, text));
        }
        process.output.read_exact(&mut address).map_err(&failed)?;
        input.write_all(&hub.to_bytes()).map_err(failed)?;
        Ok((process, Address::from_bytes(&address)?))
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends `SIGKILL`, and does not wait.
    pub fn kill(&mut self) {
        // It fails only for a child that has ended.
        let _ = self.child.kill();
    }

    /// Returns once it has stopped, or ended.
    pub fn stop(&self) -> Result<(), Problem> {
        let id = Pid::from_child(&self.child);
        let either = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let stopped = kill_process(id, Signal::STOP).and_then(|()| waitid(WaitId::Pid(id), either));
        stopped.map(drop).map_err(Problem::failure)
    }

    pub fn resume(&self) -> Result<(), Problem> {
        kill_process(Pid::from_child(&self.child), Signal::CONT).map_err(Problem::failure)
    }

    /// Waits for its end. The error is a problem that it found.
    pub fn wait(&mut self) -> Result<ExitStatus, Problem> {
        self.last_words(Vec::new()).map_or(Ok(()), Err)?;
        self.child.wait().map_err(Problem::failure)
    }

    fn last_words(&mut self, mut words: Vec<u8>) -> Option<Problem> {
        let _ = self.output.read_to_end(&mut words);
        let words = Some(String::from_utf8_lossy(&words)).filter(|words| !words.is_empty())?;
        let (kind, text) = words.trim_end().split_once(' ').unwrap_or(("failure", &words));
        Some(Problem::new(kind, format_args!("at peer process {}: {text}", self.number)))
    }
}
