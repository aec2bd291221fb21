//! Keeps every node told of all the others, so that any can join, leave or be restarted.
//!
//! Each caller's TCP connection stays open as a sign of life, and the listener sends the whole list
//! of members down it whenever that changes. A caller that loses the listener keeps its last list,
//! and calls again.

use std::{
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::{Duration, SystemTime},
};

use eagerlink::{Error, ErrorKind, Result, link::LinkAddress};
use serde::Serialize;
use serde_json::Value;

use crate::common::{
    HostArgs,
    dialogue::{Dialogue, Listener, PATIENCE, failed, garbled, parse},
};

/// The least that IPv4 works with.
pub const LEAST_MTU: usize = 68;
const COMMAND: &str = "lab ip";
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// How often the listener looks for callers that have gone.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub struct Member {
    pub address: LinkAddress,
    pub mtu: usize,
    /// A restarted node may get its old address again.
    started: u64,
}

impl Member {
    pub fn new(address: LinkAddress, mtu: usize) -> Self {
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        Self { address, mtu, started }
    }
}

fn to_json(members: &[Member]) -> impl Serialize {
    Vec::from_iter(members.iter().map(|it| (it.address.to_bytes(), it.mtu, it.started)))
}

fn from_json(said: &Value) -> Result<Vec<Member>> {
    let nodes: Vec<(Vec<u8>, usize, u64)> = parse(said)?;
    if nodes.is_empty() || nodes.iter().any(|&(_, mtu, _)| mtu < LEAST_MTU) {
        return Err(garbled("nodes"));
    }
    let one = |(address, mtu, started): (Vec<u8>, _, _)| {
        Ok(Member { address: LinkAddress::from_bytes(&address)?, mtu, started })
    };
    nodes.into_iter().map(one).collect()
}

type News = Sender<Result<Vec<Member>>>;

pub enum Rendezvous {
    Listen(Listener),
    Connect(String),
    /// All the nodes are in this process.
    Nowhere,
}

impl Rendezvous {
    pub fn new(hosts: &HostArgs) -> Result<Self> {
        match (&hosts.listen, &hosts.connect) {
            (Some(address), _) => Listener::bind(address, COMMAND).map(Self::Listen),
            (_, Some(address)) => Ok(Self::Connect(address.clone())),
            _ => Ok(Self::Nowhere),
        }
    }

    /// Yields the members, `own` included, whenever they change. A listener admits up to `most`.
    /// Only failing to reach the listener the first time is an error.
    pub fn start(self, own: Vec<Member>, most: usize) -> Result<Receiver<Result<Vec<Member>>>> {
        let (news, lists) = mpsc::channel();
        let _ = news.send(Ok(own.clone()));
        match self {
            Self::Nowhere => {}
            Self::Connect(address) => spawn(move || keep_calling(&address, &own, &news))?,
            Self::Listen(mut listener) => {
                let (arrive, callers) = mpsc::channel();
                spawn(move || {
                    loop {
                        match listener
                            .accept(from_json)
                            .and_then(|(it, line)| Ok((it, line.open()?)))
                        {
                            Ok(caller) => drop(arrive.send(caller)),
                            Err(_) => thread::sleep(RETRY_PAUSE),
                        }
                    }
                })?;
                spawn(move || keep_the_list(&own, most, &callers, &news))?;
            }
        }
        Ok(lists)
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().spawn(work).map(drop).map_err(failed("start a thread"))
}

type Caller = (Vec<Member>, Dialogue);

fn keep_the_list(own: &[Member], most: usize, arrivals: &Receiver<Caller>, news: &News) {
    let mut callers: Vec<Caller> = Vec::new();
    let all = |callers: &[Caller]| -> Vec<Member> {
        own.iter().chain(callers.iter().flat_map(|(members, _)| members)).copied().collect()
    };
    loop {
        let arrival = match arrivals.recv_timeout(POLL_INTERVAL) {
            Err(RecvTimeoutError::Disconnected) => return,
            arrival => arrival.ok(),
        };
        if arrival.as_ref().is_some_and(|(new, _)| all(&callers).len() + new.len() > most) {
            // The news of a node's end may be just behind the call of its successor.
            thread::sleep(2 * POLL_INTERVAL);
        }
        let before = callers.len();
        let same = |old: &[Member]| arrival.as_ref().is_some_and(|(new, _)| new == old);
        callers
            .retain(|(old, dialogue)| !same(old) && dialogue.hear_within(Duration::ZERO).is_ok());
        let mut changed = callers.len() != before;
        match arrival {
            Some((new, dialogue)) if all(&callers).len() + new.len() > most => {
                let message =
                    format!("it has its {most} living nodes; raise its --nodes, or stop one");
                dialogue.fail(&Error::new(ErrorKind::Rejected, message));
            }
            Some(caller) => {
                callers.push(caller);
                changed = true;
            }
            None => {}
        }
        if changed {
            let members = all(&callers);
            // One that cannot be told has gone, which the next round finds.
            callers.iter().for_each(|(_, dialogue)| drop(dialogue.say(&to_json(&members))));
            if news.send(Ok(members)).is_err() {
                return;
            }
        }
    }
}

fn keep_calling(address: &str, own: &[Member], news: &News) {
    let mut admitted = false;
    loop {
        let ended = Dialogue::connect(address, COMMAND, &to_json(own)).and_then(|dialogue| {
            let mut said = Some(dialogue.hear(PATIENCE)?);
            admitted = true;
            while said
                .as_ref()
                .map(from_json)
                .transpose()?
                .is_none_or(|it| news.send(Ok(it)).is_ok())
            {
                said = dialogue.hear_within(PATIENCE)?;
            }
            Ok(())
        });
        match ended {
            Err(_) if admitted => thread::sleep(RETRY_PAUSE),
            Err(error) => return drop(news.send(Err(error))),
            Ok(()) => return,
        }
    }
}
