//! Keeps each end told of the other's address, so that either can be restarted.
//!
//! The TCP connection stays open as a sign of life. While it does, the listener turns other
//! callers away; once it closes, the connecting end calls again.

use std::{
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, SystemTime},
};

use eagerlink::{Error, ErrorKind, Result, link::LinkAddress};
use serde_json::{Value, json};

use super::LEAST_MTU;
use crate::{
    common::dialogue::{Dialogue, Listener, PATIENCE, bytes, failed, garbled, number},
    lab::ends::HostArgs,
};

const COMMAND: &str = "lab ip";
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// For the news of a peer's end to arrive, if its successor is already calling.
const GRACE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub struct End {
    pub address: LinkAddress,
    pub mtu: usize,
}

pub enum Rendezvous {
    Listen(Listener),
    Connect(String),
}

/// Another end, and the connection that shows it to be alive.
struct Met {
    said: Value,
    end: End,
    dialogue: Dialogue,
}

impl Rendezvous {
    pub fn new(hosts: &HostArgs) -> Result<Self> {
        match &hosts.listen {
            Some(address) => Listener::bind(address, COMMAND).map(Self::Listen),
            None => Ok(Self::Connect(hosts.connect.clone().unwrap_or_default())),
        }
    }

    /// Yields the other end whenever it is a new one. Only failing to reach it the first time is
    /// an error.
    pub fn start(mut self, own: End) -> Result<Receiver<Result<End>>> {
        let (found, peers) = mpsc::channel();
        // A restarted end may get its old address again.
        let started = format!("{:?}", SystemTime::now());
        let own = json!({ "address": own.address.to_bytes(), "mtu": own.mtu, "started": started });
        let watch = move || {
            let mut peer: Option<Met> = None;
            loop {
                let outcome = match &mut self {
                    Self::Listen(listener) => accept(listener, &own, peer.as_ref()),
                    Self::Connect(address) => call(address, &own, peer.as_ref()),
                };
                let news = match outcome {
                    Ok(met) => {
                        let is_new = peer.as_ref().is_none_or(|old| old.said != met.said);
                        let end = peer.insert(met).end;
                        is_new.then_some(Ok(end))
                    }
                    Err(error) if peer.is_none() && matches!(self, Self::Connect(_)) => {
                        return drop(found.send(Err(error)));
                    }
                    Err(_) => {
                        thread::sleep(RETRY_PAUSE);
                        None
                    }
                };
                if news.is_some_and(|news| found.send(news).is_err()) {
                    return;
                }
            }
        };
        thread::Builder::new().spawn(watch).map_err(failed("start a thread"))?;
        Ok(peers)
    }
}

fn accept(listener: &mut Listener, own: &Value, peer: Option<&Met>) -> Result<Met> {
    let ((said, end), line) = listener.accept(|said| Ok((said.clone(), end_of(said)?)))?;
    let dialogue = line.open()?;
    if peer.is_some_and(|peer| peer.said != said && peer.dialogue.hear_within(GRACE).is_ok()) {
        let message = "its tunnel has a living peer; stop that one, or use another port";
        return dialogue.share(Err(Error::new(ErrorKind::Rejected, message)));
    }
    dialogue.say(own)?;
    Ok(Met { said, end, dialogue })
}

fn call(address: &str, own: &Value, peer: Option<&Met>) -> Result<Met> {
    while peer.is_some_and(|peer| peer.dialogue.hear_within(PATIENCE).is_ok()) {}
    let dialogue = Dialogue::connect(address, COMMAND, own)?;
    let said = dialogue.hear(PATIENCE)?;
    Ok(Met { end: end_of(&said)?, said, dialogue })
}

fn end_of(said: &Value) -> Result<End> {
    let mtu = Some(number(said, "mtu")?).filter(|&mtu| mtu >= LEAST_MTU);
    let address = LinkAddress::from_bytes(&bytes(said, "address")?)?;
    Ok(End { address, mtu: mtu.ok_or_else(|| garbled("mtu"))? })
}
