//! Keeps each end told of the other's address, so that either can be restarted.
//!
//! The connecting end asks again every second, over a new TCP connection.

use std::{
    net::TcpListener,
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, SystemTime},
};

use eagerlink::{Result, link::LinkAddress};
use serde_json::{Value, json};

use crate::lab::{
    dialogue::{self, Dialogue, bytes, failed, number},
    ends::HostArgs,
};

const COMMAND: &str = "lab ip";
const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct End {
    pub address: LinkAddress,
    pub mtu: usize,
}

pub enum Rendezvous {
    Listen(TcpListener),
    Connect(String),
}

impl Rendezvous {
    pub fn new(hosts: &HostArgs) -> Result<Self> {
        let address = hosts.connect.clone().unwrap_or_default();
        match &hosts.listen {
            Some(address) => dialogue::listen(address).map(Self::Listen),
            None => dialogue::resolve(&address).map(|_| Self::Connect(address)),
        }
    }

    /// Yields the other end whenever it is a new one. Only failing to reach it the first time is
    /// an error.
    pub fn start(self, own: End) -> Result<Receiver<Result<End>>> {
        let (found, peers) = mpsc::channel();
        // A restarted end may get its old address again.
        let started = format!("{:?}", SystemTime::now());
        let own = json!({ "address": own.address.to_bytes(), "mtu": own.mtu, "started": started });
        let connects = matches!(self, Self::Connect(_));
        let watch = move || {
            let mut known = Value::Null;
            loop {
                let outcome = self.swap(&own);
                let pause = if connects { INTERVAL } else { INTERVAL / 100 };
                let news = match outcome {
                    Ok((said, end)) if said != known => {
                        known = said;
                        Some(Ok(end))
                    }
                    Err(error) if connects && known.is_null() => Some(Err(error)),
                    _ => None,
                };
                if news.is_some_and(|news| found.send(news).is_err()) {
                    return;
                }
                thread::sleep(pause);
            }
        };
        thread::Builder::new().spawn(watch).map_err(failed("start a thread"))?;
        Ok(peers)
    }

    fn swap(&self, own: &Value) -> Result<(Value, End)> {
        let dialogue = match self {
            Self::Listen(listener) => Dialogue::accept(listener, COMMAND)?,
            Self::Connect(address) => Dialogue::connect(address, COMMAND)?,
        };
        let said = dialogue.ask(own)?;
        let address = LinkAddress::from_bytes(&bytes(&said, "address")?)?;
        let mtu = number(&said, "mtu")?;
        Ok((said, End { address, mtu }))
    }
}
