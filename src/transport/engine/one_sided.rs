//! Access to peers' windows. Every call returns with its slice out of the device's reach.

use super::{Engine, Waits, failure::device_out_of_control};
use crate::{
    Error, ErrorKind, Result,
    transport::{
        control::{Command, Purpose},
        fault::Fault,
        peer::{Link, Peer},
        send_buffers::SendBuffer,
        send_queue::{Held, SendQueue, inline},
        window::RemoteWindow,
        wire::SEGMENT,
    },
    verbs::raw::{AtomicTarget, RdmaTarget, SendWr, Sge, opcode, send_flag},
};

/// Reads in flight for one `get` through the pool.
const GET_DEPTH: usize = 8;

/// The connection and key by which a window is reached.
#[derive(Clone, Copy)]
struct Access {
    slot: u32,
    rail: usize,
    addr: u64,
    rkey: u32,
}

impl Access {
    fn request(&self, opcode: u32, offset: usize) -> SendWr {
        let mut wr = SendWr::new(opcode);
        wr.target.rdma =
            RdmaTarget { remote_addr: self.addr.wrapping_add(offset as u64), rkey: self.rkey };
        wr
    }
}

/// Stops the connection if a wait unwinds while the device uses the caller's slice.
struct InFlight<'a> {
    engine: &'a mut Engine,
    slot: u32,
    returned: bool,
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        if !self.returned {
            self.engine.fail_now(self.slot, Fault::Interrupted);
        }
        if self.engine.peers[self.slot].leaked {
            device_out_of_control();
        }
    }
}

impl Engine {
    pub fn put(&mut self, window: &RemoteWindow, offset: usize, bytes: &[u8]) -> Result<()> {
        let access = self.reach(window, offset, bytes.len(), false)?;
        self.peers[access.slot].was_put_to = true;
        if let Some(lkey) = self.direct_key(access.rail, bytes) {
            // SAFETY: the slice is borrowed for the call, and a write only reads it.
            return unsafe {
                self.transfer(access, opcode::WRITE, bytes.as_ptr(), bytes.len(), lkey)
            };
        }
        for (at, piece) in bytes.chunks(SEGMENT).enumerate() {
            let wr = access.request(opcode::WRITE, at * SEGMENT);
            if piece.len() <= self.queue_with_room(access)?.inline {
                // SAFETY: the bytes are inline.
                unsafe { self.post(access, wr, inline(piece), send_flag::INLINE) }?;
                continue;
            }
            let mut buffer = self.buffer(access)?;
            // SAFETY: the buffer is held until the request completes.
            let posted =
                unsafe { self.post(access, wr, buffer.fill(&[piece]), send_flag::SIGNALED) };
            match window_queue(&mut self.peers[access.slot], access.rail) {
                Some(queue) => queue.hold(Held::Buffer(buffer)),
                None => self.release(access, buffer),
            }
            posted?;
        }
        Ok(())
    }

    pub fn get(&mut self, window: &RemoteWindow, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let access = self.reach(window, offset, bytes.len(), false)?;
        if let Some(lkey) = self.direct_key(access.rail, bytes) {
            // SAFETY: the slice is borrowed mutably for the call.
            return unsafe {
                self.transfer(access, opcode::READ, bytes.as_mut_ptr(), bytes.len(), lkey)
            };
        }
        for (round, part) in bytes.chunks_mut(GET_DEPTH * SEGMENT).enumerate() {
            let start = round * GET_DEPTH * SEGMENT;
            self.fetch_into(access, part, |at| access.request(opcode::READ, start + at))?;
        }
        Ok(())
    }

    /// Returns the old value. `swap` makes it a compare-and-swap, and `operand` what it expects.
    pub fn atomic(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        operand: u64,
        swap: Option<u64>,
    ) -> Result<u64> {
        if !offset.is_multiple_of(8) {
            return Err(Error::invalid(format!(
                "an atomic needs an offset that is a multiple of 8, not {offset}"
            )));
        }
        let access = self.reach(window, offset, 8, true)?;
        let mut wr = SendWr::new(swap.map_or(opcode::FETCH_ADD, |_| opcode::COMPARE_SWAP));
        let (remote_addr, swap) = (access.addr, swap.unwrap_or(0));
        wr.target.atomic =
            AtomicTarget { remote_addr, compare_add: operand, swap, rkey: access.rkey };
        let mut old = [0; 8];
        self.fetch_into(access, &mut old, |_| wr).map(|()| u64::from_ne_bytes(old))
    }

    /// A write's completion only says that the remote adapter has it. A read follows it to memory.
    pub fn flush_window(&mut self, window: &RemoteWindow) -> Result<()> {
        // Even an empty window has one byte registered.
        let access = self.reach(window, 0, 0, false)?;
        self.fetch_into(access, &mut [0], |_| access.request(opcode::READ, 0))
    }

    /// Checks the range, and makes sure of an RC connection on the device that it takes.
    fn reach(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        len: usize,
        atomic: bool,
    ) -> Result<Access> {
        let (id, start) = (window.peer(), window.address_of(offset, len)?);
        let slot = self.engage(id)?;
        let peer = &self.peers[slot];
        let on_network = |rail: usize| self.rails[rail].device().attributes().host_id.is_none();
        let mut rail = Some(peer.rail);
        if atomic {
            let able = |&rail: &usize| {
                let device = self.rails[rail].device();
                on_network(rail) == window.atomics_by_adapter()
                    && device.attributes().atomics
                    && peer.address.door(device).is_some()
            };
            rail = (0..self.rails.len()).find(able);
        }
        let Some((rail, rkey)) = rail.and_then(|rail| Some((rail, window.rkey(on_network(rail))?)))
        else {
            let message = format!(
                "no device here can do this on the window of {id}: all its atomics must go through one kind of device that has them"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        let access = Access { slot, rail, addr: start, rkey };
        self.await_peer(slot, |engine| engine.peers[slot].ready.then_some(()))?;
        let peer = &mut self.peers[slot];
        if window_queue(peer, rail).is_none() {
            self.control.command(
                id,
                peer.address,
                Command::Connect { rail, purpose: Purpose::Windows },
            );
            let timeout = self.rails[rail].device().settings().peer_timeout();
            self.wait_for(Some(timeout), |engine| {
                let peer = &engine.peers[slot];
                (peer.lanes[rail].is_some() || peer.failure.is_some()).then_some(())
            });
            self.engage(id)?;
            let peer = &mut self.peers[slot];
            if peer.lanes[rail].is_none() {
                let silent = || {
                    Error::new(
                        ErrorKind::TimedOut,
                        format!("{id} made no connection for window access within {timeout:?}"),
                    )
                };
                return Err(peer.lane_obstacle.take().unwrap_or_else(silent));
            }
        }
        Ok(access)
    }

    /// Waits until `ready` gives something, or the peer fails.
    fn await_peer<T>(
        &mut self,
        slot: u32,
        mut ready: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T> {
        loop {
            let outcome = self.wait_for(None, |engine| match &engine.peers[slot] {
                Peer { failure: Some(error), .. } => Some(Err(error.clone())),
                Peer { fault: Some(_), .. } => None,
                _ => ready(engine).map(Ok),
            });
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
    }

    fn await_queue(&mut self, access: Access, ready: impl Fn(&SendQueue) -> bool) -> Result<()> {
        self.await_peer(access.slot, |engine| {
            window_queue(&mut engine.peers[access.slot], access.rail)
                .filter(|queue| ready(queue))
                .map(drop)
        })
    }

    fn queue_with_room(&mut self, access: Access) -> Result<&mut SendQueue> {
        self.await_queue(access, SendQueue::has_room)?;
        Ok(window_queue(&mut self.peers[access.slot], access.rail)
            .expect("the queue that has room"))
    }

    /// # Safety
    /// As for [`SendQueue::post_one`].
    unsafe fn post(&mut self, access: Access, wr: SendWr, local: Sge, flags: u32) -> Result<u32> {
        let queue = self.queue_with_room(access)?;
        // SAFETY: the caller's contract.
        match unsafe { queue.post_one(wr, local, flags) } {
            Ok(()) => Ok(queue.position()),
            Err(refusal) => {
                self.fail_now(access.slot, refusal.into());
                self.await_peer(access.slot, |_| None)
            }
        }
    }

    fn buffer(&mut self, access: Access) -> Result<SendBuffer> {
        self.await_peer(access.slot, |engine| engine.rails[access.rail].buffers.take())
    }

    fn release(&mut self, access: Access, buffer: SendBuffer) {
        if !self.peers[access.slot].leaked {
            self.rails[access.rail].buffers.give_back(buffer);
        }
    }

    /// Runs reads or an atomic into pool buffers, one for each segment, and copies the results out.
    fn fetch_into(
        &mut self,
        access: Access,
        bytes: &mut [u8],
        request: impl Fn(usize) -> SendWr,
    ) -> Result<()> {
        let mut buffers = [const { None }; GET_DEPTH];
        let mut outcome = bytes.chunks(SEGMENT).zip(&mut buffers).enumerate().try_fold(
            None,
            |_, (at, (piece, place))| {
                let local = place.insert(self.buffer(access)?).first(piece.len());
                // SAFETY: the buffer goes back only when the request is complete or its queue is gone.
                unsafe { self.post(access, request(at * SEGMENT), local, send_flag::SIGNALED) }
                    .map(Some)
            },
        );
        if let Ok(Some(last)) = outcome {
            outcome = self.await_queue(access, |queue| queue.has_completed(last)).map(|()| None);
        }
        for (piece, buffer) in bytes.chunks_mut(SEGMENT).zip(buffers.into_iter().flatten()) {
            if outcome.is_ok() {
                buffer.copy_to(piece);
            }
            self.release(access, buffer);
        }
        outcome.map(drop)
    }

    /// The local key of a long slice that the device can reach as it is.
    fn direct_key(&self, rail: usize, bytes: &[u8]) -> Option<u32> {
        let registered =
            || Some(self.registry.find(rail, bytes.as_ptr(), bytes.len())?.region(rail)?.lkey());
        let universal = || self.rails[rail].device().domain().universal_lkey();
        (bytes.len() > SEGMENT).then(|| universal().or_else(registered)).flatten()
    }

    /// Reads or writes the caller's memory without a copy, and waits until that is complete.
    ///
    /// # Safety
    /// The range is valid for that access during the call, and `lkey` covers it.
    unsafe fn transfer(
        &mut self,
        access: Access,
        opcode: u32,
        start: *const u8,
        len: usize,
        lkey: u32,
    ) -> Result<()> {
        let longest = self.rails[access.rail].device().port_attributes().max_message as usize;
        let mut guard = InFlight { engine: self, slot: access.slot, returned: false };
        let engine = &mut *guard.engine;
        let last = (0..len).step_by(longest).try_fold(0, |_, at| {
            let length = (len - at).min(longest) as u32;
            let local = Sge { addr: (start.expose_provenance() + at) as u64, length, lkey };
            // SAFETY: an error means that the queue pair is gone, and otherwise the wait follows.
            unsafe { engine.post(access, access.request(opcode, at), local, send_flag::SIGNALED) }
        });
        let outcome =
            last.and_then(|last| engine.await_queue(access, |queue| queue.has_completed(last)));
        guard.returned = true;
        outcome
    }
}

/// The messages' connection if it is RC on this rail, or else the lane.
fn window_queue(peer: &mut Peer, rail: usize) -> Option<&mut SendQueue> {
    match &mut peer.link {
        Link::Rc(connection) if peer.rail == rail => Some(&mut connection.queue),
        _ => peer.lanes[rail].as_deref_mut(),
    }
}
