//! The UD queue pair on which a control task talks.
#![allow(unsafe_code)]

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Weak},
};

use super::packet::{MAX_LEN, Packet};
use crate::{
    Error, Result,
    transport::{
        rail::{Completions, Datagrams, Destination, Pool, Port, Queue, SendBuffers, Size},
        wire::Contact,
    },
    verbs::{
        PortAddress,
        raw::{AddressHandle, Channel, GRH_BYTES, Time, Wc},
    },
};

const RECEIVES: usize = 256;
const SENDS: usize = 64;
/// Past this many waiting packets, new ones are dropped as the fabric might drop them.
const OUTBOX: usize = 1 << 14;

pub(super) struct Socket {
    datagrams: Datagrams,
    buffers: SendBuffers,
    outbox: VecDeque<(Destination, Vec<u8>)>,
    unresolved: HashMap<PortAddress, (Time, Error)>,
    /// One for each remote port, while any of its endpoints is a peer.
    handles: HashMap<PortAddress, Weak<dyn AddressHandle>>,
    completions: Completions,
    pub channel: Arc<dyn Channel>,
    pub port: Arc<Port>,
}

impl Socket {
    pub fn open(port: Arc<Port>) -> Result<Self> {
        // Never direct: this task has a thread of its own, and the worker's doorbell is for one.
        let mut completions = Completions::new(&port.device, 2 * (RECEIVES + SENDS), false)?;
        let pool = Pool { first: RECEIVES, most: RECEIVES, room: GRH_BYTES + MAX_LEN };
        let datagrams = Datagrams::open(&port.device, &mut completions, pool)?;
        let buffers = SendBuffers::new(
            port.device.domain(),
            &[Size { room: MAX_LEN, chunk: SENDS, limit: SENDS }],
        )?;
        Ok(Self {
            datagrams,
            buffers,
            outbox: VecDeque::new(),
            unresolved: HashMap::new(),
            handles: HashMap::new(),
            channel: completions.channel().clone(),
            completions,
            port,
        })
    }

    pub fn contact(&self) -> Contact {
        Contact { port: self.port.device.address(), qpn: self.datagrams.queue.number() }
    }

    /// Whether the queue pair with this number at that port can be reached without waiting for its
    /// process. If not, the task is woken when it can.
    pub fn resolve(&self, port: &PortAddress, qpn: u32) -> Result<bool> {
        self.port.device.context().resolve(&self.port.device.path_to(port), qpn)
    }

    /// `None` as long as the contact is not resolved.
    ///
    /// On RoCE this blocks until the host is resolved, which takes long for one that is down. So a
    /// failure stands, for every endpoint at that port, for several times as long as it took.
    pub fn destination(&mut self, contact: Contact) -> Result<Option<Destination>> {
        if !self.resolve(&contact.port, contact.qpn)? {
            return Ok(None);
        }
        if let Some(handle) = self.handles.get(&contact.port).and_then(Weak::upgrade) {
            return Ok(Some(Destination { handle, qpn: contact.qpn }));
        }
        let (device, start) = (&self.port.device, self.port.device.now());
        self.unresolved.retain(|_, (until, _)| *until > start);
        if let Some((_, error)) = self.unresolved.get(&contact.port) {
            return Err(error.clone());
        }
        let handle = device.domain().clone().create_ah(&device.path_to(&contact.port));
        let handle = handle.inspect_err(|error| {
            let until = start + (device.now() - start) * 8;
            self.unresolved.insert(contact.port, (until, error.clone()));
        })?;
        if self.handles.len() == self.handles.capacity() {
            self.handles.retain(|_, handle| handle.strong_count() != 0);
            self.handles.reserve(self.handles.len());
        }
        self.handles.insert(contact.port, Arc::downgrade(&handle));
        Ok(Some(Destination { handle, qpn: contact.qpn }))
    }

    pub fn send(&mut self, to: Destination, packet: &Packet) {
        if self.outbox.len() < OUTBOX {
            self.outbox.push_back((to, packet.encode()));
        }
        self.flush();
    }

    /// Restarts the queue pair if it has failed, and sends what waits.
    fn flush(&mut self) {
        let Self { datagrams, port, completions, buffers, .. } = self;
        if datagrams.has_failed()
            && let Err(error) = datagrams.restart(&port.device, completions, buffers)
        {
            tracing::warn!(%error, "cannot restart the control queue pair");
            return self.outbox.clear();
        }
        while let Some((to, bytes)) = self.outbox.front() {
            if !self.datagrams.queue.send_datagram(&mut self.buffers, to, 0, &[bytes]) {
                return;
            }
            self.outbox.pop_front();
        }
    }

    /// Asks the channel to report the next completion.
    pub fn arm(&mut self) {
        if let Err(error) = self.completions.arm() {
            tracing::warn!(%error, "cannot arm the control queue");
        }
    }

    /// The next datagram: `Some(None)` if it is not a packet of this wire version.
    pub fn receive(&mut self) -> Option<Option<Packet>> {
        let mut completion = [Wc::default()];
        while self.completions.poll(&mut completion) == 1 {
            let [completion] = &completion;
            if Queue::of(completion.wr_id) == Queue::DatagramSend {
                self.datagrams.queue.complete_datagram(completion, &mut self.buffers);
                self.flush();
            // SAFETY: it is of a receive.
            } else if let Some(packet) = unsafe { self.datagrams.read(completion, Packet::decode) }
            {
                return Some(packet);
            } else {
                self.flush();
            }
        }
        None
    }
}
