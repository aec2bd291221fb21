//! The keys by which a receiver reads a send's memory. Unless it is a standing one, a key covers
//! the bytes of one message, and is dead before the send ends.
#![allow(unsafe_code)]

use std::{collections::VecDeque, sync::Arc};

use crate::{
    transport::{
        memory::Pinned,
        op::{OpId, Operations},
        rail::{Rail, SendQueue},
        wire::RemoteMemory,
    },
    verbs::raw::{Access, Bind, SendWr, Sge, Window, opcode, send_flag},
};

/// Unbound windows that a connection keeps, since making one takes a system call.
const SPARE_WINDOWS: usize = 16;

/// Dropping it kills a key that is not a standing one, by a system call.
pub struct Source {
    pub memory: RemoteMemory,
    /// It is dropped before its region.
    window: Option<Box<dyn Window>>,
    _pinned: Arc<Pinned>,
}

impl Source {
    /// The registration's own key, if that lets peers read.
    pub fn standing(pinned: &Arc<Pinned>, rail: &Rail, start: *mut u8) -> Option<Self> {
        let region = pinned.region_for(rail.port().rail, Access::REMOTE_READ)?;
        let memory = RemoteMemory { addr: start as u64, rkey: region.rkey() };
        Some(Self { memory, window: None, _pinned: pinned.clone() })
    }

    /// A registration of the range alone.
    ///
    /// # Safety
    /// The range stays mapped until this is dropped.
    pub unsafe fn register(rail: &Rail, (start, len): (*mut u8, usize)) -> Option<Self> {
        let mut pinned = Pinned::borrowed(start, len);
        // SAFETY: the caller's contract.
        unsafe { pinned.register(rail.port().rail, rail.device(), Access::REMOTE_READ.relaxed()) }
            .ok()?;
        Self::standing(&Arc::new(pinned), rail, start)
    }
}

/// The memory windows of one connection.
#[derive(Default)]
pub struct Windows {
    spare: Vec<Box<dyn Window>>,
    /// Sources that are to be invalidated, each with the send that ends then.
    due: VecDeque<(Source, Option<OpId>)>,
    /// The same once that is posted, with its position.
    closing: VecDeque<(u32, (Source, Option<OpId>))>,
}

impl Windows {
    /// Opens a range of `pinned` to the peer of `queue`, which must have room.
    pub fn bind(
        &mut self,
        pinned: &Arc<Pinned>,
        rail: &Rail,
        queue: &mut SendQueue,
        (start, len): (*mut u8, usize),
    ) -> Option<Source> {
        let region = pinned.region_for(rail.port().rail, Access::WINDOWS);
        let region = region.filter(|_| len as u64 <= Bind::LONGEST)?.handle();
        let create = || rail.device().domain().clone().create_window().ok();
        let mut window = self.spare.pop().or_else(create)?;
        let (addr, rkey, mut wr) = (start as u64, window.next_rkey(), SendWr::new(opcode::BIND));
        let (length, access) = (len as u64, Access::REMOTE_READ.0);
        wr.bind = Bind { window: window.handle(), rkey, region, addr, length, access };
        // SAFETY: the source keeps the window and the region until a later request has completed,
        // or the queue pair is about to be destroyed.
        unsafe { queue.post_one(wr, Sge::default(), 0) };
        window.set_rkey(rkey);
        let memory = RemoteMemory { addr, rkey };
        Some(Source { memory, window: Some(window), _pinned: pinned.clone() })
    }

    /// Kills the key of `source`, and then finishes `op`.
    pub fn close(&mut self, source: Option<Source>, op: Option<OpId>, ops: &mut Operations) {
        match source.filter(|source| source.window.is_some()) {
            Some(source) => self.due.push_back((source, op)),
            None => op.into_iter().for_each(|op| ops.finish(op)),
        }
    }

    /// Whether it waits for a completion.
    pub fn is_closing(&self) -> bool {
        !self.due.is_empty() || !self.closing.is_empty()
    }

    pub fn advance(&mut self, queue: &mut SendQueue, ops: &mut Operations) {
        while let Some((_, (source, op))) =
            self.closing.pop_front_if(|it| queue.has_succeeded(it.0))
        {
            self.spare.extend(source.window.filter(|_| self.spare.len() < SPARE_WINDOWS));
            op.into_iter().for_each(|op| ops.finish(op));
        }
        while let Some(due) = self.due.pop_front_if(|_| queue.has_room_for(1)) {
            let mut wr = SendWr::new(opcode::INVALIDATE);
            wr.imm_data = due.0.memory.rkey;
            // SAFETY: the request names no memory.
            unsafe { queue.post_one(wr, Sge::default(), send_flag::SIGNALED) };
            self.closing.push_back((queue.position(), due));
        }
    }

    /// Destroys the windows. The peer had all of each message whose window was closing.
    pub fn destroy(self, ops: &mut Operations) {
        for (source, op) in self.closing.into_iter().map(|it| it.1).chain(self.due) {
            drop(source);
            op.into_iter().for_each(|op| ops.finish(op));
        }
    }
}
