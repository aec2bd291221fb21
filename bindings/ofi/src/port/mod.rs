//! What every kind of operation needs of an endpoint: the transport, its peers and its outputs.

mod outputs;
mod peers;
mod table;

use std::ffi::c_void;

use eagerlink::{Config, Endpoint, Error, PeerId, Request, Status, params::Params};

use self::{outputs::Outputs, peers::Peers};
pub use self::{outputs::Receipt, table::Table};
use crate::{
    errno::{Errno, Result, require},
    offer::{self, Attributes, MAX_MESSAGE},
    report,
    resources::{Event, Failure, Resources},
    sys::*,
};

pub struct Port {
    pub transport: Endpoint,
    pub outputs: Outputs,
    pub peers: Peers,
    caps: u64,
    /// Every bit until it is enabled, and then all but its capabilities.
    lacking: u64,
    /// The queue for receives, if they are not counted and need no source.
    plain_queue: usize,
    /// The bits of a tag that are the program's.
    usable_tag: u64,
    /// By the request's index.
    pending: Table<(Request, Purpose)>,
    under_way: usize,
}

/// What a request of the transport was started for.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// A receive, with the length of its buffer.
    Receive(Receipt, usize),
    /// The receive of a message that is meant to be cut to nothing.
    Discard(Receipt),
    Send(Receipt),
    /// The next message of the multi-receive buffer in this slot.
    MultiReceive(usize),
    /// A part of the access in this slot of the initiator.
    Access(usize),
    /// The next request of any initiator.
    Request,
    /// The transfer in this slot of the target.
    Service(usize),
}

impl Port {
    pub fn open(attributes: &Attributes) -> Result<Self> {
        // A job's ranks are one program.
        let params = Params::builder().set_default("trusted_peers", 1).load()?;
        params.warnings().iter().for_each(report::once);
        Ok(Self {
            transport: Endpoint::open(Config::default().params(params))?,
            outputs: Outputs::new(),
            peers: Peers::default(),
            caps: attributes.caps,
            lacking: u64::MAX,
            plain_queue: usize::MAX,
            under_way: 0,
            usable_tag: !offer::reserved_tag(attributes.caps),
            pending: Table::default(),
        })
    }

    /// Waits until what was sent is acknowledged, for as long as the `linger` setting allows.
    pub fn close(self) {
        report::statistics(&self.transport);
        let linger = self.linger();
        if let Err(shortfall) = self.transport.close(linger) {
            report::once(shortfall);
        }
    }

    pub fn linger(&self) -> std::time::Duration {
        self.transport.devices().map(|device| device.settings().linger()).max().unwrap_or_default()
    }

    /// Bindings are made before it is enabled.
    pub fn require_disabled(&self) -> Result {
        require(!self.is_enabled(), Errno(FI_EOPBADSTATE))
    }

    pub fn is_enabled(&self) -> bool {
        self.lacking != u64::MAX
    }

    pub fn enable(&mut self) -> Result {
        require(self.outputs.suffice_for(self.caps), Errno(FI_ENOCQ))?;
        require(self.peers.vector.is_some(), Errno(FI_ENOAV))?;
        self.lacking = !self.caps;
        let plain = self.outputs.uncounted_queue(FI_RECV).filter(|_| !self.can(FI_SOURCE));
        self.plain_queue = plain.unwrap_or(usize::MAX);
        Ok(())
    }

    /// Whether it is enabled, and has all of `caps`.
    #[inline(always)]
    pub fn can(&self, caps: u64) -> bool {
        caps & self.lacking == 0
    }

    #[inline(always)]
    pub fn usable_tag(&self) -> u64 {
        self.usable_tag
    }

    #[inline(always)]
    pub fn plain_queue(&self) -> usize {
        self.plain_queue
    }

    /// Checks what all operations have in common. `kind` is an interface and a direction.
    #[inline(always)]
    pub fn admit(&self, kind: u64, buffer: *const u8, len: usize) -> Result {
        if self.can(kind) && (!buffer.is_null() || len == 0) && len <= MAX_MESSAGE {
            return Ok(());
        }
        Err(self.objection(kind, len))
    }

    #[cold]
    fn objection(&self, kind: u64, len: usize) -> Errno {
        match () {
            () if !self.is_enabled() => Errno(FI_EOPBADSTATE),
            () if !self.can(kind) => Errno(libc::EOPNOTSUPP),
            () if len > MAX_MESSAGE => Errno(libc::EMSGSIZE),
            () => Errno::INVALID,
        }
    }

    #[inline(always)]
    pub fn peer(&mut self, address: fi_addr_t, resources: &Resources) -> Result<PeerId> {
        self.peers.peer(address, &mut self.transport, resources)
    }

    #[inline(always)]
    pub fn track(&mut self, request: Request, purpose: Purpose) {
        self.pending.set(request.index(), (request, purpose));
        self.under_way += 1;
    }

    /// Forgets a request that has ended.
    #[inline(always)]
    pub fn untrack(&mut self, request: Request) -> Purpose {
        self.under_way -= 1;
        self.pending.take(request.index()).expect("every request is tracked").1
    }

    /// The receipt of a tagged receive whose success has an entry.
    #[inline(always)]
    pub fn plain_receive(&self, request: Request) -> Option<Receipt> {
        const PLAIN: u64 = FI_TAGGED | FI_RECV | FI_COMPLETION;
        match *self.pending.get(request.index())? {
            (_, Purpose::Receive(Receipt { context, flags: PLAIN }, _)) => {
                Some(Receipt { context, flags: PLAIN })
            }
            _ => None,
        }
    }

    /// Forgets such a receive. Returns whether no other request is left.
    #[inline(always)]
    pub fn untrack_plain(&mut self, request: Request) -> bool {
        self.pending.take(request.index());
        self.under_way -= 1;
        self.under_way == 0
    }

    /// Cancels one send or receive that was posted with `context`, unless it is too late for all.
    pub fn cancel(&mut self, context: *mut c_void) -> bool {
        self.pending.values().any(|&(request, purpose)| {
            let (Purpose::Receive(receipt, _) | Purpose::Send(receipt)) = purpose else {
                return false;
            };
            receipt.context == context && self.transport.cancel(request)
        })
    }

    /// The entry for something that has arrived.
    #[inline(always)]
    pub fn arrival(&mut self, receipt: Receipt, status: &Status, resources: &Resources) -> Event {
        let mut event = receipt.event().describing(status);
        if self.can(FI_SOURCE) {
            let address = self.peers.address(status.peer, &self.transport, resources);
            event.source = address.unwrap_or(FI_ADDR_UNSPEC);
        }
        event
    }

    /// Reports a failed send or receive, whose buffer had `room`.
    #[cold]
    pub fn fail(&self, event: Event, error: Error, room: usize, resources: &mut Resources) {
        let mut event = error.status().map_or(event, |status| event.describing(&status));
        let overflow = event.entry.len.saturating_sub(room);
        event.entry.len -= overflow;
        self.outputs.fail(event, Failure { overflow, ..error.into() }, resources);
    }
}
