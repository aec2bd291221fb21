//! A libfabric endpoint: one [`eagerlink::Endpoint`], and the protocols that share it.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    mem::{self, MaybeUninit},
    net::SocketAddr,
    sync::Arc,
};

use eagerlink::{Completion, ErrorKind};

use crate::{
    access::Region,
    errno::{Errno, Result, require},
    messages::{self, MultiReceives, Sender, Transfer},
    names::Publication,
    offer::{Attributes, RECV_FLAGS, within},
    port::{Port, Purpose},
    resources::Resources,
    rma::{Access, Initiator, Target},
    sys::*,
};

/// Serving one request may bring in the next, and a call must return however many follow.
const MOST_PER_TURN: u32 = 256;

/// Where an operation's flags come from.
#[derive(Clone, Copy)]
pub enum Flags {
    /// The endpoint's `op_flags`.
    Default,
    Given(u64),
    /// An inject: its buffer is free at once, and only a failure has an entry.
    Inject,
}

/// The transport drops before the regions that the target holds for it.
pub struct Endpoint {
    pub port: Port,
    pub multi_receives: MultiReceives,
    send_defaults: u64,
    recv_defaults: u64,
    sender: Sender,
    initiator: Initiator,
    target: Target,
    publication: Option<Publication>,
}

impl Endpoint {
    /// With a `place`, it gives its address to whoever asks there.
    pub fn open(attributes: &Attributes, place: Option<SocketAddr>) -> Result<Self> {
        let port = Port::open(attributes)?;
        let publish = |place| Publication::start(place, port.transport.address());
        Ok(Self {
            publication: place.map(publish).transpose()?,
            port,
            multi_receives: MultiReceives::new(),
            send_defaults: attributes.tx.op_flags,
            recv_defaults: attributes.rx.op_flags,
            sender: Sender::default(),
            initiator: Initiator::default(),
            target: Target::default(),
        })
    }

    pub fn close(self) {
        drop(self.publication);
        self.port.close();
    }

    /// The flags of an outgoing operation, and whether its success may have an entry.
    #[inline(always)]
    fn outgoing(&self, flags: Flags) -> (u64, bool) {
        match flags {
            Flags::Default => (self.send_defaults, true),
            Flags::Given(flags) => (flags, true),
            Flags::Inject => (FI_INJECT, false),
        }
    }

    /// # Safety
    /// As for [`Sender::send`].
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        transfer: Transfer,
        flags: Flags,
        resources: &mut Resources,
    ) -> Result {
        let flags = self.outgoing(flags);
        // SAFETY: the caller's contract.
        unsafe { self.sender.send(&mut self.port, transfer, flags, resources) }
    }

    /// # Safety
    /// As for [`messages::peek_or_claim`].
    #[inline(always)]
    pub unsafe fn recv(
        &mut self,
        transfer: Transfer,
        flags: Flags,
        resources: &mut Resources,
    ) -> Result {
        let port = &mut self.port;
        resources.note_receive();
        // SAFETY: the caller's contract.
        unsafe {
            match (transfer.interface, flags) {
                (FI_MSG, Flags::Given(flags)) => {
                    self.multi_receives.post(port, transfer, flags, resources)
                }
                (FI_MSG, _) => {
                    self.multi_receives.post(port, transfer, self.recv_defaults, resources)
                }
                (_, Flags::Given(flags)) if !within(flags, RECV_FLAGS) => {
                    messages::peek_or_claim(port, transfer, flags, resources)
                }
                (_, Flags::Given(flags)) => messages::post(port, transfer, flags, resources),
                _ => messages::post(port, transfer, self.recv_defaults, resources),
            }
        }
    }

    /// # Safety
    /// As for [`Initiator::start`].
    pub unsafe fn access(
        &mut self,
        access: Access,
        flags: Flags,
        resources: &mut Resources,
    ) -> Result {
        let flags = self.outgoing(flags);
        // SAFETY: the caller's contract.
        let started = unsafe { self.initiator.start(&mut self.port, access, flags, resources) };
        // Two programs that only try again must still answer each other.
        if started == Err(Errno::AGAIN) {
            self.watch(resources);
            self.progress(resources);
        }
        started
    }

    /// Cancels one send or receive that was posted with `context`, unless it is too late for all.
    pub fn cancel(&mut self, context: *mut c_void, resources: &mut Resources) -> Result {
        require(!context.is_null(), Errno::INVALID)?;
        if self.port.cancel(context)
            || self.multi_receives.cancel(&mut self.port, context, resources)
        {
            self.collect(resources);
        }
        Ok(())
    }

    /// Stops using a region, as far as that can be done at once.
    pub fn let_go(&mut self, region: &Arc<Region>) {
        self.target.let_go(&mut self.port, region);
    }

    /// Starts to serve accesses if there may be any. It is enough to do so now and then.
    pub fn watch(&mut self, resources: &Resources) {
        self.target.watch(&mut self.port, !resources.regions.is_empty());
    }

    /// Returns whether anything happened.
    #[inline(never)]
    pub fn progress(&mut self, resources: &mut Resources) -> bool {
        self.collect(resources) || {
            let worked = self.port.transport.progress();
            self.collect(resources) || worked
        }
    }

    /// As [`Endpoint::progress`], but the receives that end first go to `entries` and not through
    /// `queue`, if that is all that becomes of them. Returns how many did.
    #[inline(always)]
    pub fn progress_into(
        &mut self,
        queue: usize,
        entries: &mut [MaybeUninit<fi_cq_tagged_entry>],
        resources: &mut Resources,
        has_worked: &mut bool,
    ) -> usize {
        if self.port.plain_queue() != queue {
            std::hint::cold_path();
            *has_worked |= self.progress(resources);
            return 0;
        }
        let (mut written, mut next) = (0, self.port.transport.test_any());
        while let Some(completion) = next {
            *has_worked = true;
            let (Some(receipt), Ok(status), Some(entry)) = (
                self.port.plain_receive(completion.request),
                &completion.result,
                entries.get_mut(written),
            ) else {
                std::hint::cold_path();
                self.finish_all(completion, resources);
                break;
            };
            entry.write(receipt.event().describing(status).entry);
            written += 1;
            let is_last = self.port.untrack_plain(completion.request);
            // It succeeded and had no buffer, so it owns nothing.
            mem::forget(completion);
            if is_last {
                break;
            }
            next = self.port.transport.take_any();
        }
        written
    }

    #[inline(never)]
    fn finish_all(&mut self, first: Completion, resources: &mut Resources) {
        let purpose = self.port.untrack(first.request);
        self.finish(purpose, first, resources);
        self.collect(resources);
    }

    /// Passes on the requests that have ended. Returns whether there were any.
    fn collect(&mut self, resources: &mut Resources) -> bool {
        let mut left = MOST_PER_TURN;
        while left > 0
            && let Some(completion) = self.port.transport.take_any()
        {
            let purpose = self.port.untrack(completion.request);
            self.finish(purpose, completion, resources);
            left -= 1;
        }
        left != MOST_PER_TURN
    }

    #[inline(never)]
    fn finish(&mut self, purpose: Purpose, completion: Completion, resources: &mut Resources) {
        let port = &mut self.port;
        match purpose {
            Purpose::Receive(receipt, room) => match completion.result {
                Ok(status) => {
                    let event = port.arrival(receipt, &status, resources);
                    port.outputs.succeed(receipt, event, resources);
                }
                Err(error) => port.fail(receipt.event(), error, room, resources),
            },
            Purpose::Discard(receipt) => {
                let cut = |error: eagerlink::Error| {
                    error.status().filter(|_| error.kind() == ErrorKind::Truncated).ok_or(error)
                };
                match completion.result.or_else(cut) {
                    Ok(status) => {
                        let event = port.arrival(receipt, &status, resources);
                        port.outputs.succeed(receipt, event, resources);
                    }
                    Err(error) => port.fail(receipt.event(), error, 0, resources),
                }
            }
            Purpose::Send(receipt) => self.sender.finish(port, receipt, completion, resources),
            Purpose::MultiReceive(slot) => {
                self.multi_receives.finish(port, slot, completion.result, resources);
            }
            Purpose::Access(slot) => self.initiator.finish(port, slot, completion, resources),
            Purpose::Request => self.target.serve(port, completion, resources),
            Purpose::Service(slot) => self.target.finish(port, slot, completion.result, resources),
        }
    }
}
