//! A rank on the public `Endpoint` API.
//!
//! `--verify` and `--touch` run the very code that is timed without them.

mod blocking;
mod one_sided;
mod payloads;
mod posted;
mod requests;
mod windows;

use std::time::Duration;

use eagerlink::{
    Address, Buffer, Config, Endpoint, Error, ErrorKind, Match, Path, PeerId, Result,
    params::Params, verbs::Device,
};
use serde_json::Value;

use super::{
    flags::{Calls, Flags, Op, Transport},
    host,
    laps::Laps,
    partner::nonsense,
    rank::{Rank, Running},
    round::{Pattern, Round, Tally},
};
use crate::common::dialogue::parse;
use payloads::Payloads;
use windows::Windows;

/// The tag of a pair's messages. Among many ranks the tag is the distance, from 1 up.
const DATA: u64 = 1;

/// A wildcard receive outlives a dead peer, so it is interrupted this often to look for one.
const WILDCARD_PATIENCE: Duration = Duration::from_secs(1);

pub struct EndpointRank {
    endpoint: Endpoint,
    number: usize,
    /// By rank; our own place is filled too.
    peers: Vec<PeerId>,
    device: Device,
    /// Those that no request holds.
    buffers: Vec<Buffer>,
    payloads: Payloads,
    /// Those of a one-sided round.
    windows: Option<Windows>,
    any_source: bool,
    /// The timeout of each wait.
    patience: Option<Duration>,
    takes_turns: bool,
    /// On `sim`, when the wait under way began.
    stuck_since: Option<Duration>,
}

pub fn decode(address: &Value) -> Result<Address> {
    Address::from_bytes(&parse::<Vec<u8>>(address)?)
        .map_err(|error| Error::new(ErrorKind::PeerFailed, error.to_string()))
}

impl Rank for EndpointRank {
    fn address(&self) -> Value {
        self.endpoint.address().to_bytes().as_slice().into()
    }

    fn join(&mut self, number: usize, roster: &[Value]) -> Result<()> {
        let add = |address| self.endpoint.add_peer(&decode(address)?);
        (self.number, self.peers) = (number, roster.iter().map(add).collect::<Result<_>>()?);
        self.device = self.endpoint.peer_info(self.next())?.device;
        self.payloads = Payloads::new(number, &self.peers);
        Ok(())
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn idle(&mut self) -> Result<()> {
        self.endpoint.progress();
        let failure = self.endpoint.peer_info(self.next())?.failure;
        // One that closed its endpoint has said why, or that the run is over.
        failure.filter(|error| error.kind() != ErrorKind::PeerClosed).map_or(Ok(()), Err)
    }

    fn prepare(&mut self, round: &Round) -> Result<Value> {
        self.buffers.clear();
        self.windows = None;
        host::check_memory(round.bytes(self.peers.len()))?;
        for _ in 0..round.buffers(self.peers.len()) {
            let size = round.size as usize;
            let mut buffer = match round.registered && size > 0 {
                true => self.endpoint.alloc(size)?,
                false => host::filled(size, 0)?.into(),
            };
            // Untouched memory would all be one page of zeros, which is faster to read.
            buffer.fill(0xa5);
            self.buffers.push(buffer);
        }
        self.payloads.prepare(round);
        self.any_source = round.any_source;
        self.patience = round.any_source.then_some(WILDCARD_PATIENCE);
        if round.op == Op::Tag {
            return Ok(Value::Array(Vec::new()));
        }
        Ok(self.windows.insert(Windows::new(&mut self.endpoint, round)?).key().as_slice().into())
    }

    fn aim(&mut self, keys: &Value) -> Result<bool> {
        if let Some(windows) = &mut self.windows {
            windows.aim(
                self.endpoint.remote_window(&parse::<Vec<u8>>(keys)?).map_err(|_| nonsense())?,
            );
        }
        Ok(false)
    }

    fn run<'a>(&'a mut self, round: Round, laps: Option<&'a mut Laps>) -> Running<'a> {
        Box::pin(self.measure(round, laps))
    }

    fn corrupt(&self) -> u64 {
        self.payloads.corrupt()
    }
}

impl EndpointRank {
    pub fn open(flags: &Flags, params: Params) -> Result<Self> {
        let transport = match flags.transport {
            Transport::Ud => eagerlink::Transport::Ud,
            _ => eagerlink::Transport::Rc,
        };
        let (config, port) =
            (Config::default().params(params).transport(transport), &flags.device.port);
        let config = flags.sleep_after.into_iter().fold(config, Config::sleep_after);
        let config = port.device.iter().fold(config, Config::device);
        let config = port.gid_index.into_iter().map(u32::from).fold(config, Config::gid_index);
        let endpoint = Endpoint::open(config)?;
        let device = endpoint.devices().max_by_key(|device| device.is_simulated());
        let device = device.expect("an endpoint has a device").clone();
        Ok(Self {
            takes_turns: device.is_simulated(),
            endpoint,
            number: 0,
            peers: Vec::new(),
            device,
            buffers: Vec::new(),
            payloads: Payloads::default(),
            windows: None,
            any_source: false,
            patience: None,
            stuck_since: None,
        })
    }

    fn next(&self) -> PeerId {
        self.peers[(self.number + 1) % self.peers.len()]
    }

    async fn measure(&mut self, round: Round, mut laps: Option<&mut Laps>) -> Result<Tally> {
        let mut windows = self.windows.take();
        self.repeat(&round, windows.as_mut(), round.warmup, None).await?;
        if let Some(windows) = &windows {
            self.settle(windows).await?;
            // No access may change the words while the target checks them.
            self.barrier().await?;
        }
        let warm = self.payloads.received();
        let (before, start) = (self.endpoint.counters(), self.device.now());
        laps.iter_mut().for_each(|laps| laps.start());
        self.repeat(&round, windows.as_mut(), round.iterations, laps).await?;
        let (elapsed, after) = (self.device.now() - start, self.endpoint.counters());

        let delivered = self.payloads.received() - warm;
        let sent = if let Some(windows) = &windows {
            self.settle(windows).await?;
            [(windows.path().into(), delivered)].into()
        } else {
            let sent = |path| after.sent(path).messages - before.sent(path).messages;
            Path::ALL.iter().map(|&path| (path.to_string(), sent(path))).collect()
        };
        self.windows = windows;
        let gate = match self.endpoint.peer_info(self.next())?.gate {
            Some(gate) => (gate.is_open(), gate.reason().into()),
            None => (false, "the transport is UD, and a ring needs a reliable connection".into()),
        };
        Ok(Tally {
            elapsed,
            sent,
            work_requests: after.work_requests - before.work_requests,
            doorbells: after.doorbells - before.doorbells,
            gate,
            delivered,
            corrupt: self.payloads.corrupt(),
            ..Tally::default()
        })
    }

    async fn repeat(
        &mut self,
        round: &Round,
        windows: Option<&mut Windows>,
        count: u64,
        laps: Option<&mut Laps>,
    ) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let posted = round.calls == Calls::Posted;
        // A blocking call would stop every simulated rank, so requests stand in, one at a time.
        let blocks = !posted && !self.takes_turns;
        if let Some(windows) = windows {
            return self.access(windows, count, blocks, laps).await;
        }
        match round.pattern {
            Pattern::PingPong if blocks => self.blocking_ping_pong(count, laps),
            Pattern::PingPong | Pattern::Fetch => self.posted_ping_pong(count, laps).await,
            Pattern::Stream if round.bidirectional => self.posted_both_ways(count, laps).await,
            Pattern::Stream if blocks => {
                self.blocking_stream(count, laps)?;
                self.reply().await
            }
            Pattern::Stream if self.number == 0 => self.posted_source(count, posted, laps).await,
            Pattern::Stream => self.posted_sink(count, posted).await,
            Pattern::AllToAll if blocks => self.blocking_all_to_all(count, laps),
            Pattern::AllToAll => self.posted_all_to_all(count, laps).await,
        }
    }

    /// At each distance, a rank hears the one that far behind and sends to the one that far ahead.
    /// The tag keeps a wildcard receive from taking a message of another step.
    fn steps(&self) -> Vec<(Match, PeerId, u64)> {
        let ranks = self.peers.len();
        let at = |distance| self.peers[(self.number + distance) % ranks];
        let step = |distance| {
            let tag = distance as u64;
            (self.wanted(at(ranks - distance), tag), at(distance), tag)
        };
        (1..ranks).map(step).collect()
    }

    fn wanted(&self, peer: PeerId, tag: u64) -> Match {
        if self.any_source { Match::any() } else { Match::peer(peer) }.tag(tag)
    }
}

/// Fails unless `error` is only a timeout, and all `peers` live.
#[cold]
fn keep_waiting(endpoint: &mut Endpoint, peers: &[PeerId], error: Error) -> Result<()> {
    if error.kind() != ErrorKind::TimedOut {
        return Err(error);
    }
    peers.iter().try_for_each(|&peer| endpoint.probe(Match::peer(peer).tag(u64::MAX)).map(drop))
}
