//! Long and synchronous messages: announced first, and moved once a receive has matched them.
//!
//! If the sender's memory is registered, or worth registering, the receiver reads it. Otherwise
//! the receiver pulls it as a pipeline of packets, which needs no locked memory beyond the pools.

use std::sync::Arc;

use super::{Engine, receive::withdrawn};
use crate::{
    transport::{
        matching::Body,
        operation::{Operation, State, Transfer},
        peer::Link,
        pinned::Pinned,
        send_queue::{Held, PostFailed},
        wire::{Announcement, Incoming, RemoteMemory, SEGMENT, Signal, Violation},
    },
    verbs::raw::{Access, RdmaTarget, SendWr, Sge, opcode, send_flag},
};

/// The longest read. Each ends in a completion, which shows that the transfer is alive.
const READ_CHUNK: usize = 16 << 20;

impl Operation {
    /// Where a peer on `rail` can read this send.
    pub(super) fn readable_source(&self, rail: usize) -> Option<RemoteMemory> {
        let rkey = self.transfer.pinned.as_ref()?.region(rail)?.rkey();
        Some(RemoteMemory { addr: self.start as u64, rkey })
    }
}

impl Engine {
    /// Lets the receiver read a long send, where that beats the pipeline.
    pub(super) fn expose_source(&mut self, index: u32) {
        let operation = &self.operations[index];
        let peer = &self.peers[operation.status.peer.slot()];
        if operation.room > SEGMENT && matches!(peer.link, Link::Rc(_) | Link::None) {
            self.operations[index].transfer.pinned =
                self.pin(peer.rail, index, Access::REMOTE_READ);
        }
    }

    /// The registration of an operation's memory: its own, or one for this transfer alone.
    fn pin(&self, rail: usize, index: u32, access: Access) -> Option<Arc<Pinned>> {
        let Operation { start, room, status, .. } = self.operations[index];
        let (len, device) = (room.min(status.len), self.rails[rail].device());
        self.registry.find(rail, start, len).or_else(|| {
            if len < device.settings().register_threshold()
                || !device.attributes().remote_read_of_any_memory
            {
                return None;
            }
            let mut pinned = Pinned::borrowed(start, len);
            // SAFETY: the memory is lent to the operation, which drops this when it ends.
            unsafe { pinned.register(rail, device, access) }.ok()?;
            Some(Arc::new(pinned))
        })
    }

    /// Starts to move an announced message into the receive that matched it.
    pub(super) fn fetch(&mut self, slot: u32, index: u32, announcement: Announcement, place: u64) {
        let Announcement { send, source, .. } = announcement;
        let (peer, operation) = (&self.peers[slot], &self.operations[index]);
        let mut transfer = Transfer {
            remote: send,
            place,
            len: operation.status.len.min(operation.room),
            ..Transfer::default()
        };
        // Even nothing is pulled, so that a message that was withdrawn is never received.
        let readable = source
            .filter(|_| transfer.len > 0 && matches!(peer.link, Link::Rc(_)))
            .and_then(|source| {
                let lkey = self.rails[peer.rail].device().domain().universal_lkey().or_else(|| {
                    transfer.pinned = self.pin(peer.rail, index, Access::LOCAL_WRITE);
                    Some(transfer.pinned.as_ref()?.region(peer.rail)?.lkey())
                });
                Some((source, lkey?))
            });
        let state = if let Some(keys) = readable {
            (transfer.source, transfer.lkey) = keys;
            self.peers[slot].reads.push_back(index);
            self.mark_pending(slot);
            State::Reading
        } else {
            self.signal(
                slot,
                Signal::Pull { send, recv: self.operations.id_of(index), len: transfer.len as u64 },
            );
            State::Pulling
        };
        let operation = &mut self.operations[index];
        (operation.state, operation.transfer) = (state, transfer);
    }

    /// Posts the peer's waiting reads, as far as there is room. Returns whether there were any.
    #[inline]
    pub(super) fn post_reads(&mut self, slot: u32) -> Result<bool, PostFailed> {
        let peer = &mut self.peers[slot];
        let Link::Rc(connection) = &mut peer.link else { return Ok(false) };
        let mut any = false;
        while let Some(&index) = peer.reads.front().filter(|_| connection.queue.has_room()) {
            let longest = READ_CHUNK
                .min(self.rails[peer.rail].device().port_attributes().max_message as usize);
            let recv = self.operations.id_of(index);
            let Operation { start, transfer, .. } = &mut self.operations[index];
            let (offset, len) =
                (transfer.requested as u64, (transfer.len - transfer.requested).min(longest));
            let mut wr = SendWr::new(opcode::READ);
            let remote_addr = transfer.source.addr.wrapping_add(offset);
            wr.target.rdma = RdmaTarget { remote_addr, rkey: transfer.source.rkey };
            let local = Sge {
                addr: start.expose_provenance() as u64 + offset,
                length: len as u32,
                lkey: transfer.lkey,
            };
            // SAFETY: the range is the operation's, which ends only when all its reads are
            // complete or the queue pair is destroyed.
            unsafe { connection.queue.post_one(wr, local, send_flag::SIGNALED) }?;
            connection.queue.hold(Held::Read { recv, len });
            transfer.requested += len;
            if transfer.requested == transfer.len {
                peer.reads.pop_front();
            }
            any = true;
        }
        Ok(any)
    }

    pub(super) fn on_read(&mut self, slot: u32, recv: u64, len: usize) {
        let Some(index) = self.awaiting(slot, recv, State::Reading) else { return };
        let transfer = &mut self.operations[index].transfer;
        transfer.moved += len;
        if transfer.moved == transfer.len {
            let send = transfer.remote;
            self.peers[slot].counters.zero_copy_receives += 1;
            self.signal(slot, Signal::Done { send });
            self.end_recv(index);
        }
    }

    /// The operation with this id, if it is this peer's and in this state.
    #[inline]
    fn awaiting(&self, slot: u32, id: u64, state: State) -> Option<u32> {
        self.operations.find(id).filter(|&index| {
            let operation = &self.operations[index];
            operation.state == state && operation.status.peer == self.peers[slot].id
        })
    }

    pub(super) fn on_pull(
        &mut self,
        slot: u32,
        send: u64,
        recv: u64,
        len: u64,
    ) -> Result<(), Violation> {
        // The send may have been withdrawn meanwhile.
        let Some(index) = self.awaiting(slot, send, State::Announced) else { return Ok(()) };
        let operation = &mut self.operations[index];
        let len = usize::try_from(len).ok().filter(|len| *len <= operation.room);
        let len = len.ok_or("a request for more than the message")?;
        operation.transfer = Transfer { remote: recv, len, ..Transfer::default() };
        operation.state = State::Streaming;
        self.peers[slot].streams.push_back(index);
        self.mark_pending(slot);
        Ok(())
    }

    pub(super) fn on_data(&mut self, slot: u32, packet: &Incoming<'_>) -> Result<(), Violation> {
        let index = self.awaiting(slot, packet.tag, State::Pulling);
        let index = index.or_else(|| self.heir_of(self.peers[slot].id, packet.tag));
        let index = index.ok_or("data that nobody asked for")?;
        let Operation { start, room, transfer, .. } = &mut self.operations[index];
        if packet.len() > transfer.len - transfer.moved {
            return Err("more data than was asked for");
        }
        // A receive that took over a pull may have less room than was asked for.
        let offset = transfer.moved.min(*room);
        // SAFETY: this is the rest of the operation's memory.
        unsafe { packet.copy_to_raw(start.add(offset), *room - offset) };
        transfer.moved += packet.len();
        if transfer.moved == transfer.len {
            self.end_recv(index);
        }
        if let Some(connection) = self.peers[slot].connection() {
            connection.data_packets += 1;
        }
        Ok(())
    }

    pub(super) fn on_done(&mut self, slot: u32, send: u64) {
        if let Some(index) = self.awaiting(slot, send, State::Announced) {
            self.operations.end(index, None);
        }
    }

    pub(super) fn on_withdraw(&mut self, slot: u32, send: u64) {
        let id = self.peers[slot].id;
        self.unexpected.withdraw(|arrival| {
            arrival.status.peer == id
                && matches!(arrival.body, Body::Announced(announced) if announced.send == send)
        });
        let pulling = |operation: &Operation| {
            (operation.state, operation.status.peer, operation.transfer.remote)
                == (State::Pulling, id, send)
        };
        for index in self.operations.indices_where(pulling) {
            self.operations.end(index, Some(withdrawn(self.operations[index].status)));
        }
    }
}
