//! Untagged receives, of which those with `FI_MULTI_RECV` take many messages each.
//!
//! The rest of such a buffer is one receive of the transport, which is posted again after each
//! message. Later receives for the same senders wait here until the buffer is released, or they would
//! overtake it.

use std::{collections::VecDeque, ffi::c_void, mem};

use eagerlink::{PeerId, Request, Status};
use slab::Slab;

use super::transfer::Transfer;
use crate::{
    errno::{Errno, Result, require},
    offer::{MIN_MULTI_RECV, RECV_FLAGS, within},
    port::{Port, Purpose, Receipt},
    resources::{Event, Resources},
    sys::*,
};

pub struct MultiReceives {
    /// `FI_OPT_MIN_MULTI_RECV`, for the buffers that are posted from now on.
    pub least_room: usize,
    filling: Slab<(Request, Receive)>,
    waiting: VecDeque<Receive>,
    posted: u64,
}

#[derive(Clone, Copy)]
struct Receive {
    /// Its place in the order of posting.
    number: u64,
    /// Its buffer is what is left.
    transfer: Transfer,
    source: Option<PeerId>,
    receipt: Receipt,
    /// With less room the buffer is released. A receive for one message has none.
    least_room: Option<usize>,
}

impl MultiReceives {
    pub fn new() -> Self {
        Self {
            least_room: MIN_MULTI_RECV,
            filling: Slab::new(),
            waiting: VecDeque::new(),
            posted: 0,
        }
    }

    /// # Safety
    /// The transfer's buffer is writable, and left alone but for the parts that were reported, until
    /// it is released.
    pub unsafe fn post(
        &mut self,
        port: &mut Port,
        transfer: Transfer,
        flags: u64,
        resources: &Resources,
    ) -> Result {
        require(within(flags, RECV_FLAGS | FI_MULTI_RECV), Errno(FI_EBADFLAGS))?;
        port.admit(FI_MSG | FI_RECV, transfer.buffer, transfer.len)?;
        self.posted += 1;
        let receive = Receive {
            number: self.posted,
            transfer,
            source: transfer.source(port, resources)?,
            receipt: port.outputs.receipt(transfer.context, FI_MSG | FI_RECV, flags),
            least_room: (flags & FI_MULTI_RECV != 0).then_some(self.least_room.max(1)),
        };
        self.start_or_hold(port, receive);
        Ok(())
    }

    fn start_or_hold(&mut self, port: &mut Port, receive: Receive) {
        let covers = |it: &Receive| {
            it.number < receive.number && (it.source.is_none() || it.source == receive.source)
        };
        if self.filling.iter().any(|(_, (_, buffer))| covers(buffer)) {
            self.waiting.push_back(receive);
        } else {
            self.start(port, receive);
        }
    }

    fn start(&mut self, port: &mut Port, receive: Receive) {
        let Receive { transfer, source, receipt, least_room, .. } = receive;
        let wanted = transfer.wanted(port, source);
        // SAFETY: the contract of `post`, and this part of the buffer has not been reported.
        let request =
            unsafe { port.transport.start_recv_raw(wanted, transfer.buffer, transfer.len) };
        let purpose = match least_room {
            Some(_) => Purpose::MultiReceive(self.filling.insert((request, receive))),
            None => Purpose::Receive(receipt, transfer.len),
        };
        port.track(request, purpose);
    }

    /// Reports the message that the buffer in `slot` has taken. An error releases the buffer.
    pub fn finish(
        &mut self,
        port: &mut Port,
        slot: usize,
        result: eagerlink::Result<Status>,
        resources: &mut Resources,
    ) {
        let (_, mut receive) = self.filling.remove(slot);
        let (Transfer { buffer, len: room, .. }, mut receipt) = (receive.transfer, receive.receipt);
        let placed = |mut event: Event| {
            event.entry.buf = buffer.cast();
            event
        };
        let left = result.as_ref().map_or(0, |status| room - status.len);
        let is_released = receive.least_room.is_none_or(|least| left < least);
        if is_released {
            receipt.flags |= FI_MULTI_RECV | FI_COMPLETION;
        }
        match result {
            Ok(status) => {
                let event = placed(port.arrival(receipt, &status, resources));
                port.outputs.succeed(receipt, event, resources);
            }
            Err(error) => port.fail(placed(receipt.event()), error, room, resources),
        }
        if is_released {
            mem::take(&mut self.waiting)
                .into_iter()
                .for_each(|next| self.start_or_hold(port, next));
        } else {
            (receive.transfer.buffer, receive.transfer.len) =
                (buffer.wrapping_add(room - left), left);
            self.start(port, receive);
        }
    }

    /// Cancels a receive here that was posted with `context`. Returns whether there was one.
    pub fn cancel(
        &mut self,
        port: &mut Port,
        context: *mut c_void,
        resources: &mut Resources,
    ) -> bool {
        let is_named = |receive: &Receive| receive.receipt.context == context;
        if let Some((_, (request, receive))) = self.filling.iter_mut().find(|it| is_named(&it.1.1))
        {
            // If a message has matched already, it is the buffer's last.
            receive.least_room = None;
            port.transport.cancel(*request);
            return true;
        }
        let at = self.waiting.iter().position(is_named);
        let Some(receive) = at.and_then(|at| self.waiting.remove(at)) else { return false };
        let mut event = receive.receipt.event();
        event.entry.flags |= receive.least_room.map_or(0, |_| FI_MULTI_RECV);
        port.outputs.fail(event, Errno(libc::ECANCELED).into(), resources);
        true
    }
}
