//! The UD queue pair on which a control task talks.
#![allow(unsafe_code)]

use std::{collections::VecDeque, sync::Arc};

use super::{
    handles::Handles,
    packet::{MAX_LEN, Packet},
};
use crate::{
    Result,
    transport::rail::{Completions, Datagrams, Destination, Pool, Port, Queue, SendBuffers, Size},
    verbs::raw::{Channel, GRH_BYTES, Path, Waiter, Wc},
};

const RECEIVES: usize = 256;
const SENDS: usize = 64;
pub(in crate::transport) const POOL: Pool =
    Pool { first: RECEIVES, most: RECEIVES, room: GRH_BYTES + MAX_LEN };
/// Past this many waiting packets, new ones are dropped as the fabric might drop them.
const OUTBOX: usize = 1 << 14;

pub(super) struct Socket {
    datagrams: Datagrams,
    buffers: SendBuffers,
    outbox: VecDeque<(Destination, Vec<u8>)>,
    pub handles: Handles,
    /// Its device has failed.
    pub is_dead: bool,
    completions: Completions,
    pub channel: Arc<dyn Channel>,
    pub port: Arc<Port>,
}

impl Socket {
    pub fn open(port: Arc<Port>) -> Result<Self> {
        // Never direct: this task has a thread of its own, and the worker's doorbell is for one.
        let mut completions = Completions::new(&port.device, 2 * (RECEIVES + SENDS), false)?;
        let datagrams = Datagrams::open(&port.device, &mut completions, POOL)?;
        let buffers = SendBuffers::new(
            port.device.domain(),
            &[Size { room: MAX_LEN, chunk: SENDS, limit: SENDS }],
        )?;
        Ok(Self {
            datagrams,
            buffers,
            outbox: VecDeque::new(),
            handles: Handles::new(port.device.clone()),
            is_dead: false,
            channel: completions.channel().clone(),
            completions,
            port,
        })
    }

    pub fn number(&self) -> u32 {
        self.datagrams.queue.number()
    }

    /// `None` until queue pair `qpn` there can be reached without waiting. `task` is then woken.
    pub fn destination(
        &mut self,
        path: &Path,
        qpn: u32,
        task: &Arc<dyn Waiter>,
    ) -> Result<Option<Destination>> {
        if !self.port.device.context().resolve(path, qpn)? {
            return Ok(None);
        }
        Ok(self.handles.get(path, task)?.map(|handle| Destination { handle, qpn }))
    }

    /// Gives the queue pair the P_Key's new index.
    pub fn restart(&mut self) {
        self.datagrams.fail();
        self.flush();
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
