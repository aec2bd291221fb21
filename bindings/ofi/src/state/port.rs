//! A libfabric endpoint: its bindings, its peers and its operations under way.

use std::ffi::c_void;

use eagerlink::{
    Address, Completion, Config, Endpoint, ErrorKind, PeerId, Request, params::Params,
};

use super::{Event, Targets};
use crate::{
    errno::{Errno, Result, require},
    offer::{Attributes, MAX_MESSAGE, UNTAGGED, within},
    report,
    sys::*,
};

pub struct Port {
    pub(super) endpoint: Endpoint,
    pub(super) caps: u64,
    /// The bit that marks untagged messages, or 0 if there are none and tags have all 64.
    pub(super) reserved_tag: u64,
    /// The flags of calls that take none.
    pub send_defaults: u64,
    pub recv_defaults: u64,
    pub(super) sends: Option<Binding>,
    pub(super) receives: Option<Binding>,
    vector: Option<usize>,
    enabled: bool,
    /// By `fi_addr_t`, filled at first use.
    peers: Vec<Option<PeerId>>,
    /// By the request's index.
    pending: Vec<Option<Pending>>,
    /// How many of those there are.
    under_way: usize,
    /// The memory that copies of injects hold.
    pub(super) copied: usize,
}

/// Where one direction's completions go.
#[derive(Clone, Copy)]
pub struct Binding {
    pub queue: usize,
    /// Only operations with `FI_COMPLETION` report their success.
    pub selective: bool,
}

/// The arguments of any send or receive.
#[derive(Clone, Copy)]
pub struct Transfer {
    /// `FI_TAGGED` or `FI_MSG`.
    pub interface: u64,
    pub buffer: *mut u8,
    pub len: usize,
    pub address: fi_addr_t,
    pub tag: u64,
    pub ignore: u64,
    pub data: Option<u64>,
    pub context: *mut c_void,
}

/// What it takes to report the end of an operation.
#[derive(Clone, Copy)]
pub(super) struct Receipt {
    pub context: *mut c_void,
    /// The completion's flags.
    pub flags: u64,
    pub queue: usize,
    pub room: usize,
    pub report_success: bool,
    /// The message was meant to be cut to nothing.
    pub discard: bool,
}

struct Pending {
    request: Request,
    receipt: Receipt,
}

impl Port {
    pub fn open(attributes: &Attributes) -> Result<Self> {
        let params = Params::load()?;
        params.warnings().iter().for_each(report::once);
        Ok(Self {
            endpoint: Endpoint::open(Config::default().params(params))?,
            caps: attributes.caps,
            reserved_tag: if attributes.caps & FI_MSG == 0 { 0 } else { UNTAGGED },
            send_defaults: attributes.tx.op_flags,
            recv_defaults: attributes.rx.op_flags,
            sends: None,
            receives: None,
            vector: None,
            enabled: false,
            peers: Vec::new(),
            pending: Vec::new(),
            under_way: 0,
            copied: 0,
        })
    }

    /// Waits until what was sent is acknowledged, for as long as the `linger` setting allows.
    pub fn close(self) {
        report::statistics(&self.endpoint);
        let linger = self.endpoint.devices().map(|device| device.settings().linger()).max();
        if let Err(shortfall) = self.endpoint.close(linger.unwrap_or_default()) {
            report::once(shortfall);
        }
    }

    pub fn address(&self) -> Address {
        self.endpoint.address()
    }

    pub fn bind_vector(&mut self, vector: usize) -> Result {
        require(!self.enabled, Errno(FI_EOPBADSTATE))?;
        require(self.vector.is_none(), Errno::INVALID)?;
        self.vector = Some(vector);
        Ok(())
    }

    pub fn bind_queue(&mut self, binding: Binding, directions: u64) -> Result {
        require(!self.enabled, Errno(FI_EOPBADSTATE))?;
        require(directions != 0 && within(directions, FI_SEND | FI_RECV), Errno(FI_EBADFLAGS))?;
        require(directions & self.bound_directions() == 0, Errno::INVALID)?;
        self.sends = self.sends.or((directions & FI_SEND != 0).then_some(binding));
        self.receives = self.receives.or((directions & FI_RECV != 0).then_some(binding));
        Ok(())
    }

    fn bound_directions(&self) -> u64 {
        self.sends.map_or(0, |_| FI_SEND) | self.receives.map_or(0, |_| FI_RECV)
    }

    pub fn enable(&mut self) -> Result {
        let directions = self.caps & (FI_SEND | FI_RECV);
        require(within(directions, self.bound_directions()), Errno(FI_ENOCQ))?;
        require(self.vector.is_some(), Errno(FI_ENOAV))?;
        self.enabled = true;
        Ok(())
    }

    pub(super) fn reports_to(&self, queue: usize) -> bool {
        [self.sends, self.receives].iter().flatten().any(|binding| binding.queue == queue)
    }

    pub(super) fn uses(&self, vector: usize) -> bool {
        self.vector == Some(vector)
    }

    /// The connection stays until either end closes, since Open MPI removes addresses while its
    /// last messages may still be under way.
    pub(super) fn forget(&mut self, address: fi_addr_t) {
        if let Some(peer) = self.peers.get_mut(address as usize) {
            *peer = None;
        }
    }

    #[inline(always)]
    pub(super) fn peer(&mut self, address: fi_addr_t, targets: &Targets) -> Result<PeerId> {
        let known = usize::try_from(address).ok().and_then(|index| *self.peers.get(index)?);
        known.map_or_else(|| self.add_peer(address, targets), Ok)
    }

    #[cold]
    fn add_peer(&mut self, address: fi_addr_t, targets: &Targets) -> Result<PeerId> {
        let vector = &targets.vectors[self.vector.ok_or(Errno(FI_ENOAV))?];
        let peer = self.endpoint.add_peer(vector.get(address)?)?;
        *entry(&mut self.peers, address as usize) = Some(peer);
        Ok(peer)
    }

    /// Checks what sends and receives have in common. `direction` is `FI_SEND` or `FI_RECV`.
    #[inline(always)]
    pub(super) fn admit(&self, transfer: &Transfer, direction: u64, flags: u64) -> Result<Receipt> {
        let kind = transfer.interface | direction;
        require(self.enabled, Errno(FI_EOPBADSTATE))?;
        require(within(kind, self.caps), Errno(libc::EOPNOTSUPP))?;
        require(!transfer.buffer.is_null() || transfer.len == 0, Errno::INVALID)?;
        require(transfer.len <= MAX_MESSAGE, Errno(libc::EMSGSIZE))?;
        let binding = if direction == FI_SEND { self.sends } else { self.receives };
        let Binding { queue, selective } = binding.ok_or(Errno(FI_ENOCQ))?;
        Ok(Receipt {
            context: transfer.context,
            flags: kind,
            queue,
            room: transfer.len,
            report_success: !selective || flags & FI_COMPLETION != 0,
            discard: flags & FI_DISCARD != 0,
        })
    }

    /// The transfer's tag on the wire.
    #[inline(always)]
    pub(super) fn tag_of(&self, transfer: &Transfer) -> u64 {
        if transfer.interface == FI_MSG { UNTAGGED } else { transfer.tag & !self.reserved_tag }
    }

    #[inline(always)]
    pub(super) fn track(&mut self, request: Request, receipt: Receipt) {
        *entry(&mut self.pending, request.index()) = Some(Pending { request, receipt });
        self.under_way += 1;
    }

    /// Cancels one operation that was posted with `context`, unless it is too late for all.
    pub fn cancel(&mut self, context: *mut c_void, targets: &mut Targets) -> Result {
        require(!context.is_null(), Errno::INVALID)?;

        let mut named = self.pending.iter().flatten().filter(|it| it.receipt.context == context);
        if named.any(|pending| self.endpoint.cancel(pending.request)) {
            self.collect(targets);
        }
        Ok(())
    }

    /// Returns whether anything happened.
    pub(super) fn progress(&mut self, targets: &mut Targets) -> bool {
        self.collect(targets) || {
            let worked = self.endpoint.progress();
            self.collect(targets) || worked
        }
    }

    /// Passes the operations that have ended to their queues. Returns whether there were any.
    #[inline(always)]
    fn collect(&mut self, targets: &mut Targets) -> bool {
        let mut any = false;
        while self.under_way > 0
            && let Some(completion) = self.endpoint.take_any()
        {
            self.finish(completion, targets);
            any = true;
        }
        any
    }

    #[inline(always)]
    fn finish(&mut self, completion: Completion, targets: &mut Targets) {
        let pending = self.pending[completion.request.index()].take();
        self.under_way -= 1;
        self.copied -= completion.buffer.as_deref().map_or(0, super::send::cost_of_copy);
        let receipt = pending.expect("every request is tracked").receipt;
        let event = Event::new(receipt.context, receipt.flags);
        let result = completion.result.or_else(|error| match error.status() {
            Some(status) if receipt.discard && error.kind() == ErrorKind::Truncated => Ok(status),
            _ => Err(error),
        });
        let event = match result {
            Ok(_) if !receipt.report_success => return,
            Ok(_) if receipt.flags & FI_SEND != 0 => event,
            Ok(status) => event.describing(&status),
            Err(error) => event.failing_with(error, receipt.room),
        };
        targets.queues[receipt.queue].push(event);
    }
}

#[inline(always)]
fn entry<T>(table: &mut Vec<Option<T>>, index: usize) -> &mut Option<T> {
    if index >= table.len() {
        table.resize_with(index + 1, || None);
    }
    &mut table[index]
}
