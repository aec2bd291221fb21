//! A queue pair of the kind that `--transport` names.

use eagerlink::{
    Result,
    verbs::{
        Buffer, CompletionQueue, Destination, Device, Init, Kind, PostError, QpAddress, QueuePair,
        Rc, RemoteMemory, Request, Sink, Source, Uc, Ud, op,
    },
};

use crate::{
    bench::{
        flags::{Op, Transport},
        partner::nonsense,
        round::Round,
    },
    common::usage,
};

/// Of one queue pair.
#[derive(Clone, Copy)]
pub struct Depths {
    pub send: u32,
    pub receive: u32,
}

pub enum Unconnected {
    Rc(QueuePair<Rc, Init>),
    Uc(QueuePair<Uc, Init>),
    Ud(QueuePair<Ud, Init>),
}

impl Unconnected {
    pub fn new(
        device: &Device,
        round: &Round,
        depths: Depths,
        cqs: [&CompletionQueue; 2],
    ) -> Result<Self> {
        fn build<K: Kind>(
            device: &Device,
            inline: Option<u64>,
            depths: Depths,
            cqs: [&CompletionQueue; 2],
        ) -> Result<QueuePair<K, Init>> {
            let builder = device.queue_pair().send_depth(depths.send).receive_depth(depths.receive);
            inline
                .into_iter()
                .fold(builder, |it, bytes| it.max_inline_data(bytes as usize))
                .build_split(cqs[0], cqs[1])
                .map_err(|error| match error.to_string().split_once("set `max_inline_data`") {
                    Some((cause, rest)) => usage(format!("{cause}lower --inline{rest}")),
                    None => error,
                })
        }
        match round.transport {
            _ if round.op.fetches() => build(device, round.inline, depths, cqs).map(Self::Rc),
            Transport::Rc => build(device, round.inline, depths, cqs).map(Self::Rc),
            Transport::Uc => build(device, round.inline, depths, cqs).map(Self::Uc),
            Transport::Ud => build(device, round.inline, depths, cqs).map(Self::Ud),
        }
    }

    pub fn address(&self) -> QpAddress {
        match self {
            Self::Rc(qp) => qp.address(),
            Self::Uc(qp) => qp.address(),
            Self::Ud(qp) => qp.address(),
        }
    }

    /// For messages of `size` bytes.
    pub fn connect(self, peer: &[u8], size: u64) -> Result<Queue> {
        let peer = &QpAddress::from_bytes(peer).map_err(|_| nonsense())?;
        Ok(match self {
            Self::Rc(qp) => Queue::Rc(qp.connect(peer)?),
            Self::Uc(qp) => Queue::Uc(qp.connect(peer)?),
            Self::Ud(_) if size > peer.mtu().bytes().into() => {
                let mtu = peer.mtu().bytes();
                return Err(usage(format!(
                    "{size} bytes are more than the other end's MTU: {mtu}"
                )));
            }
            Self::Ud(qp) => Queue::Ud(qp.destination(peer)?, qp.activate()?),
        })
    }
}

/// A byte of its own tells the kinds apart in one comparison.
#[repr(u8)]
pub enum Queue {
    Rc(QueuePair<Rc>),
    Uc(QueuePair<Uc>),
    Ud(Destination, QueuePair<Ud>),
}

/// All of a request but its payload.
#[derive(Clone, Copy)]
pub struct How {
    pub op: Op,
    pub id: u64,
    pub remote: RemoteMemory,
    /// An atomic is to find this, and leave one more.
    pub old: u64,
    pub immediate: Option<u32>,
    pub is_signalled: bool,
}

impl How {
    /// For request `number`, if it is the only one under way.
    #[inline(always)]
    pub fn alone(op: Op, remote: RemoteMemory, number: u64) -> Self {
        Self { op, id: 0, remote, old: number, immediate: None, is_signalled: true }
    }

    #[inline(always)]
    fn mark<O: op::Any, P>(self, request: Request<O, P>) -> Request<O, P> {
        if self.is_signalled { request.id(self.id) } else { request.id(self.id).unsignalled() }
    }

    #[inline(always)]
    fn dress<O: op::Outgoing, P>(self, request: Request<O, P>) -> Request<O, P> {
        match self.immediate {
            Some(word) => self.mark(request.immediate(word)),
            None => self.mark(request),
        }
    }
}

// Queue pairs and batches share no trait, and each kind of request has a type of its own.
macro_rules! post_connected {
    ($to:expr, $payload:expr, $how:expr) => {
        match $how.op {
            Op::Write => $to.post($how.dress(Request::write($payload, $how.remote))),
            _ => $to.post($how.dress(Request::send($payload))),
        }
    };
}

macro_rules! post_fetch {
    ($to:expr, $into:expr, $how:expr) => {{
        let how @ How { op, remote, old, .. } = $how;
        match op {
            Op::FetchAdd => $to.post(how.mark(Request::fetch_add($into, remote, 1))),
            Op::CompareSwap => {
                $to.post(how.mark(Request::compare_swap($into, remote, old, old + 1)))
            }
            _ => $to.post(how.mark(Request::read($into, remote))),
        }
    }};
}

#[inline(always)]
pub fn fetch(qp: &mut QueuePair<Rc>, into: Buffer, how: How) -> Result<(), PostError> {
    post_fetch!(qp, into, how)
}

impl Queue {
    pub fn max_inline_data(&self) -> u64 {
        (match self {
            Self::Rc(qp) => qp.max_inline_data(),
            Self::Uc(qp) => qp.max_inline_data(),
            Self::Ud(_, qp) => qp.max_inline_data(),
        }) as u64
    }

    /// Whether the last byte of a write that arrives here lands last, and why.
    pub fn gate(&self) -> (bool, String) {
        let Self::Rc(qp) = self else {
            return (false, "only a reliable connection keeps a write's bytes in order".into());
        };
        let gate = qp.eager_gate();
        (gate.is_open(), gate.reason().into())
    }

    #[inline(always)]
    pub fn receive(&mut self, id: u64, into: impl Sink) -> Result<(), PostError> {
        match self {
            Self::Rc(qp) => qp.receive(id, into),
            Self::Uc(qp) => qp.receive(id, into),
            Self::Ud(_, qp) => qp.receive(id, into),
        }
    }

    #[inline(always)]
    pub fn post(&mut self, payload: impl Source, how: How) -> Result<()> {
        match self {
            Self::Rc(qp) => post_connected!(qp, payload, how)?,
            Self::Uc(qp) => post_connected!(qp, payload, how)?,
            Self::Ud(peer, qp) => qp.post(how.dress(Request::send_to(payload, peer)))?,
        }
        Ok(())
    }

    pub fn post_list(
        &mut self,
        mut list: impl Iterator<Item = (impl Source, How)>,
    ) -> Result<(), PostError> {
        match self {
            Self::Rc(qp) => {
                let mut batch = qp.batch();
                list.try_for_each(|(payload, how)| post_connected!(batch, payload, how))?;
                batch.submit()
            }
            Self::Uc(qp) => {
                let mut batch = qp.batch();
                list.try_for_each(|(payload, how)| post_connected!(batch, payload, how))?;
                batch.submit()
            }
            Self::Ud(peer, qp) => {
                let mut batch = qp.batch();
                list.try_for_each(|(it, how)| batch.post(how.dress(Request::send_to(it, peer))))?;
                batch.submit()
            }
        }
    }

    #[inline(always)]
    pub fn reliable(&mut self) -> &mut QueuePair<Rc> {
        let Self::Rc(qp) = self else { unreachable!("only RC is built for a round that fetches") };
        qp
    }

    pub fn fetch_list(
        &mut self,
        mut list: impl Iterator<Item = (Buffer, How)>,
    ) -> Result<(), PostError> {
        let mut batch = self.reliable().batch();
        list.try_for_each(|(into, how)| post_fetch!(batch, into, how))?;
        batch.submit()
    }
}
