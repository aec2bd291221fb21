//! The UD queue pair on which a control task talks.
#![allow(unsafe_code)]

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use super::packet::{MAX_LEN, Packet};
use crate::{
    Error, Result,
    transport::{
        address::Door,
        rail::{Port, datagram_queue},
        receives::{Receives, RecvBuffer},
        send_buffers::SendBuffers,
        send_queue::{Destination, SendQueue},
        work_id::Queue,
    },
    verbs::{
        PortAddress,
        raw::{Channel, CompletionQueue, GRH_BYTES, Time, Wc, status},
    },
};

const RECEIVES: usize = 256;
const SENDS: usize = 64;
/// Past this many waiting packets, new ones are dropped as the fabric might drop them.
const OUTBOX: usize = 1 << 14;

pub(super) struct Socket {
    queue: SendQueue,
    receives: Receives,
    buffers: SendBuffers,
    outbox: VecDeque<(Destination, Vec<u8>)>,
    unresolved: HashMap<PortAddress, (Time, Error)>,
    cq: Arc<dyn CompletionQueue>,
    pub channel: Arc<dyn Channel>,
    pub port: Arc<Port>,
}

impl Socket {
    pub fn open(port: Arc<Port>) -> Result<Self> {
        let context = port.device.context();
        let channel = context.clone().create_channel()?;
        let cq = context.clone().create_cq((RECEIVES + SENDS) as u32, Some(&channel))?;
        let (queue, receives) = datagram_queue(&port.device, &cq, RECEIVES, GRH_BYTES + MAX_LEN)?;
        let buffers = SendBuffers::new(port.device.domain(), MAX_LEN, SENDS)?;
        Ok(Self {
            queue,
            receives,
            buffers,
            outbox: VecDeque::new(),
            unresolved: HashMap::new(),
            cq,
            channel,
            port,
        })
    }

    pub fn door(&self) -> Door {
        Door { port: self.port.device.address(), qpn: self.queue.number }
    }

    /// On RoCE this blocks until the host is resolved, which takes long for one that is down. So a
    /// failure stands, for every endpoint at that port, for several times as long as it took.
    pub fn destination(&mut self, door: Door) -> Result<Destination> {
        let (device, start) = (&self.port.device, self.port.device.now());
        self.unresolved.retain(|_, (until, _)| *until > start);
        if let Some((_, error)) = self.unresolved.get(&door.port) {
            return Err(error.clone());
        }
        let handle = device.domain().clone().create_ah(&device.path_to(&door.port));
        let handle = handle.inspect_err(|error| {
            let until = start + (device.now() - start) * 8;
            self.unresolved.insert(door.port, (until, error.clone()));
        })?;
        Ok(Destination { handle, qpn: door.qpn })
    }

    pub fn send(&mut self, to: Destination, packet: &Packet) {
        if self.outbox.len() < OUTBOX {
            self.outbox.push_back((to, packet.encode()));
        }
        self.flush();
    }

    fn flush(&mut self) {
        while let Some((to, bytes)) = self.outbox.front() {
            // A refused datagram is a lost one, and is sent again like any other.
            if let Ok(false) = self.queue.send_datagram(&mut self.buffers, to, 0, &[bytes]) {
                return;
            }
            self.outbox.pop_front();
        }
    }

    /// Asks the channel to report the next completion.
    pub fn arm(&self) {
        while self.channel.next_event().is_some() {}
        if let Err(error) = self.cq.arm(false) {
            tracing::warn!(%error, "cannot arm the control queue");
        }
    }

    /// The next datagram: `Some(None)` if it is not a packet of this wire version.
    pub fn receive(&mut self) -> Option<Option<Packet>> {
        let mut completion = [Wc::default()];
        // SAFETY: `self` keeps the queue alive, and is its only poller.
        while unsafe { self.cq.poller().poll(&mut completion) } == 1 {
            let [Wc { wr_id, status, byte_len, .. }] = completion;
            if Queue::of(wr_id) == Queue::DatagramSend {
                self.queue.complete_datagram(&completion[0], &mut self.buffers);
                self.flush();
            } else if status != status::FLUSHED {
                let buffer = RecvBuffer(wr_id);
                let len = if status == status::SUCCESS { byte_len as usize } else { 0 };
                // SAFETY: the completion gave the buffer back, and it is posted after decoding.
                let bytes = unsafe { self.receives.bytes(buffer) };
                let packet = bytes.get(GRH_BYTES..len).and_then(Packet::decode);
                // SAFETY: the buffer is this queue's, and the packet is a copy.
                if let Err(error) = unsafe { self.receives.post(&[buffer]) } {
                    tracing::warn!(%error, "lost a control receive");
                }
                return Some(packet);
            }
        }
        None
    }
}
