//! The UD queue pair: handshakes, multicast, and peers without a connected mode.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use super::{
    Counters, LinkAddress, Mode,
    port::{Pool, Port, Purpose, Queue, Receiver, Ticket},
    wire::{ConnectionId, Control, Datagram},
};
use crate::{
    Result,
    units::Mtu,
    verbs::{
        PortAddress,
        raw::{AddressHandle, GRH_BYTES, Transition, Wc, status},
    },
};

pub(super) const SENDS: u32 = 32;
pub(super) const RECEIVES: u32 = 96;
/// Send buffers that data leaves to handshakes.
const KEPT_FOR_CONTROL: usize = 8;
const CACHED_HANDLES: usize = 1024;

struct Sending {
    _handle: Arc<dyn AddressHandle>,
    is_data: bool,
}

pub(super) struct Datagrams {
    queue: Queue,
    send_pool: Pool,
    recv_pool: Pool,
    pub address: LinkAddress,
    epoch: u64,
    free: Vec<u16>,
    sending: HashMap<u16, Sending>,
    handles: HashMap<PortAddress, Arc<dyn AddressHandle>>,
    /// Buffers that were filled, with their lengths.
    arrived: VecDeque<(u16, usize)>,
    pub failed: bool,
}

impl Datagrams {
    pub fn new(port: &mut Port) -> Result<Self> {
        let send_pool = port.pool(SENDS, port.device.mtu().bytes() as usize)?;
        let recv_pool = port.pool(RECEIVES, GRH_BYTES + Mtu::MAX.bytes() as usize)?;
        let queue = port.queue(Mode::Ud, SENDS, RECEIVES, None)?;
        let (device, mode) = (&port.device, port.settings.mode);
        let mut datagrams = Self {
            address: LinkAddress::new(device.address(), queue.number(), mode, device.mtu()),
            queue,
            send_pool,
            recv_pool,
            epoch: 0,
            free: Vec::new(),
            sending: HashMap::new(),
            handles: HashMap::new(),
            arrived: VecDeque::new(),
            failed: false,
        };
        datagrams.start(port)?;
        if let Some(group) = port.settings.group {
            datagrams.queue.attach_multicast(group.gid(), group.lid())?;
        }
        Ok(datagrams)
    }

    fn start(&mut self, port: &mut Port) -> Result<()> {
        self.epoch = port.new_epoch();
        self.free = self.send_pool.indices().collect();
        self.recv_pool.indices().try_for_each(|buffer| self.post(buffer))?;
        self.queue.modify(&Transition::Rtr(None))?;
        self.queue.modify(&Transition::Rts { psn: 0, retry: port.retry, max_rd_atomic: 0 })
    }

    /// Resets a failed queue pair, which keeps its number and so the link's address. Soft-RoCE
    /// fails it for as little as a send while the port is down.
    pub fn restart(&mut self, port: &mut Port, counters: &mut Counters) -> Result<()> {
        self.queue.modify(&Transition::Reset)?;
        counters.flushed += self.sending.drain().filter(|(_, sent)| sent.is_data).count() as u64;
        self.arrived.clear();
        port.init(&self.queue)?;
        self.start(port)?;
        self.failed = false;
        Ok(())
    }

    fn post(&mut self, buffer: u16) -> Result<()> {
        let ticket = Ticket { purpose: Purpose::DatagramRecv, epoch: self.epoch, buffer };
        self.recv_pool.receive(Receiver::Own(&self.queue), ticket)
    }

    pub fn has_room_for_data(&self) -> bool {
        self.free.len() > KEPT_FOR_CONTROL
    }

    /// Best effort: whoever needs an answer asks again.
    pub fn control(&mut self, port: &Port, to: &LinkAddress, id: ConnectionId, control: Control) {
        if !self.send(port, to.port(), to.qp, &Datagram::Control(id, control)) {
            tracing::debug!(%to, ?control, "a link could not send a control message");
        }
    }

    /// Returns whether it was posted.
    pub fn send(&mut self, port: &Port, to: PortAddress, qp: u32, datagram: &Datagram<'_>) -> bool {
        let (Some(handle), Some(&buffer)) = (self.handle(port, to), self.free.last()) else {
            return false;
        };
        let bytes = datagram.encode(&self.address);
        self.send_pool.write(buffer, &bytes);
        let ticket = Ticket { purpose: Purpose::DatagramSend, epoch: self.epoch, buffer };
        if self.send_pool.send(&self.queue, ticket, bytes.len(), Some((&*handle, qp))).is_err() {
            self.failed = true;
            return false;
        }
        self.free.pop();
        let is_data = !matches!(datagram, Datagram::Control(..));
        self.sending.insert(buffer, Sending { _handle: handle, is_data });
        true
    }

    fn handle(&mut self, port: &Port, to: PortAddress) -> Option<Arc<dyn AddressHandle>> {
        if !self.handles.contains_key(&to) {
            if self.handles.len() == CACHED_HANDLES {
                self.handles.clear();
            }
            let made = port.device.domain().clone().create_ah(&port.device.path_to(&to));
            let handle = made.inspect_err(|error| tracing::debug!(%to, %error, "no route")).ok()?;
            self.handles.insert(to, handle);
        }
        self.handles.get(&to).cloned()
    }

    pub fn complete(&mut self, ticket: Ticket, completion: &Wc, counters: &mut Counters) {
        if ticket.epoch != self.epoch {
            return;
        }
        self.failed |= completion.status != status::SUCCESS;
        if ticket.purpose == Purpose::DatagramRecv {
            if completion.status == status::SUCCESS {
                self.arrived.push_back((ticket.buffer, completion.byte_len as usize));
            }
        } else if let Some(sent) = self.sending.remove(&ticket.buffer) {
            self.free.push(ticket.buffer);
            *match completion.status {
                status::SUCCESS => &mut counters.completed,
                status::FLUSHED => &mut counters.flushed,
                _ => &mut counters.other_errors,
            } += u64::from(sent.is_data);
        }
    }

    /// The datagrams that have arrived. Their buffers are posted again at once, so that a slow
    /// application does not hold up handshakes.
    pub fn take_arrived(&mut self) -> Vec<Vec<u8>> {
        let mut datagrams = Vec::new();
        while let Some((buffer, len)) = self.arrived.pop_front() {
            let mut bytes = Vec::new();
            self.recv_pool.read(buffer, len, &mut bytes);
            bytes.drain(..GRH_BYTES.min(bytes.len()));
            datagrams.push(bytes);
            self.failed |= self.post(buffer).is_err();
        }
        datagrams
    }
}
