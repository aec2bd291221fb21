//! The link's hold on its device: completion queues, and queue pairs of either connected kind.

use super::{LinkAddress, LinkBuilder, Mode, wire::Offer};
use crate::{
    Result,
    units::Retry,
    verbs::{
        Buffer, Completion, CompletionChannel, CompletionQueue, Connected, Device, Init, Kind,
        QpAddress, QueuePair, QueuePairBuilder, Rc, RemoteAccess, Request, Rts, SharedReceiveQueue,
        Uc,
    },
};

/// Enough for the datagrams, and for a few connections of the default size.
const FIRST_QUEUE: u32 = 512;

/// What a request was for. It travels as the request's id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ticket {
    /// On the connection with this serial number.
    Send(u64),
    /// With its place in the link's order of posting.
    Receive(u64),
    DatagramSend {
        is_data: bool,
    },
    DatagramReceive,
}

impl Ticket {
    pub fn id(self) -> u64 {
        match self {
            Self::Send(serial) => serial << 2,
            Self::Receive(place) => place << 2 | 1,
            Self::DatagramSend { is_data } => u64::from(is_data) << 2 | 2,
            Self::DatagramReceive => 3,
        }
    }

    pub fn of(completion: &Completion) -> Self {
        match (completion.id() & 3, completion.id() >> 2) {
            (0, serial) => Self::Send(serial),
            (1, place) => Self::Receive(place),
            (2, flag) => Self::DatagramSend { is_data: flag != 0 },
            _ => Self::DatagramReceive,
        }
    }
}

pub(super) struct Port {
    pub device: Device,
    pub settings: LinkBuilder,
    pub channel: CompletionChannel,
    /// Each queue pair reserves entries, so more and larger queues are added as peers come.
    queues: Vec<CompletionQueue>,
    retry: Retry,
    serials: u64,
}

impl Port {
    pub fn new(device: &Device, settings: LinkBuilder) -> Result<Self> {
        Ok(Self {
            channel: device.completion_channel()?,
            queues: Vec::new(),
            retry: settings.retry.unwrap_or(device.retry()),
            settings,
            device: device.clone(),
            serials: 0,
        })
    }

    /// A number above all that this link has used before.
    pub fn new_serial(&mut self) -> u64 {
        self.serials += 1;
        self.serials
    }

    pub fn poll(&mut self) -> Result<Option<Completion>> {
        self.queues.iter_mut().find_map(|queue| queue.poll().transpose()).transpose()
    }

    pub fn arm(&self) -> Result<()> {
        while self.channel.next_event().is_some() {}
        self.queues.iter().try_for_each(CompletionQueue::arm)
    }

    /// A queue pair with these depths and `options`, on a completion queue that has room for it.
    pub fn build<K: Kind>(
        &mut self,
        (sends, receives): (u32, u32),
        options: impl Fn(QueuePairBuilder<'_, K>) -> QueuePairBuilder<'_, K>,
    ) -> Result<QueuePair<K, Init>> {
        let needed = sends + receives;
        let place = self.queues.iter().position(|queue| queue.available() >= needed);
        let place = match place {
            Some(place) => place,
            None => {
                let doubled = self.queues.last().map_or(FIRST_QUEUE, |it| it.capacity() * 2);
                let entries =
                    doubled.max(2 * needed).min(self.device.capabilities().max_completions);
                let queue = self.channel.completion_queue(entries)?;
                queue.arm()?;
                self.queues.push(queue);
                self.queues.len() - 1
            }
        };
        let builder = self.device.queue_pair().send_depth(sends).receive_depth(receives);
        options(builder.max_inline_data(0)).build(&self.queues[place])
    }

    /// One end of a connection, which takes its receives from `shared` if there is one.
    pub fn queue(
        &mut self,
        mode: Mode,
        depths: (u32, u32),
        shared: Option<&SharedReceiveQueue<Rc>>,
    ) -> Result<Queue<Init>> {
        fn sends_only<K: Connected>(builder: QueuePairBuilder<'_, K>) -> QueuePairBuilder<'_, K> {
            builder.remote_access(RemoteAccess::NONE)
        }
        if mode == Mode::Uc {
            return self.build(depths, sends_only).map(Queue::Uc);
        }
        let retry = self.retry;
        let built = self.build(depths, |builder| {
            let builder = sends_only(builder).retry(retry).max_outstanding_reads(0);
            shared.into_iter().fold(builder, QueuePairBuilder::shared_receives)
        });
        built.map(Queue::Rc)
    }

    /// This end of a new connection.
    pub fn offer(&self, queue: &Queue<Init>) -> Offer {
        let address = queue.address();
        Offer { qp: address.number(), psn: address.psn(), mtu: self.settings.mtu as u32 }
    }
}

/// The queue pair of a connection.
pub(super) enum Queue<S = Rts> {
    Rc(QueuePair<Rc, S>),
    Uc(QueuePair<Uc, S>),
}

macro_rules! either {
    ($queue:expr, $qp:ident => $work:expr) => {
        match $queue {
            Queue::Rc($qp) => $work,
            Queue::Uc($qp) => $work,
        }
    };
}

impl<S> Queue<S> {
    pub fn address(&self) -> QpAddress {
        either!(self, qp => qp.address())
    }

    pub fn receive(&mut self, id: u64, buffer: Buffer) -> Result<()> {
        Ok(either!(self, qp => qp.receive(id, buffer))?)
    }

    pub fn fail(&mut self) -> Result<()> {
        either!(self, qp => qp.fail())
    }

    /// Unlike a drop, it lets go of a shared receive queue at once.
    pub fn close(self) {
        either!(self, qp => drop(qp.reset()));
    }
}

impl Queue<Init> {
    pub fn connect(self, peer: &LinkAddress, theirs: Offer) -> Result<Queue> {
        let address = QpAddress::new(peer.port(), theirs.qp, theirs.psn)?.with_mtu(peer.port_mtu);
        match self {
            Self::Rc(qp) => qp.connect(&address).map(Queue::Rc),
            Self::Uc(qp) => qp.connect(&address).map(Queue::Uc),
        }
    }
}

impl Queue {
    pub fn send(&mut self, id: u64, packet: Buffer) -> Result<()> {
        Ok(either!(self, qp => qp.post(Request::send(packet).id(id)))?)
    }
}
