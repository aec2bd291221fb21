//! Serving the requests of initiators, none of which is trusted.

use std::{ptr, slice, sync::Arc};

use eagerlink::{
    Buffer, Completion, Envelope, ErrorKind, Match, PeerId, Request as Handle, Status,
};
use slab::Slab;

use crate::{
    access::{Action, INLINE, PACKET, Refusal, Region, Request},
    offer::{ACCESSES_PER_PEER, tags},
    port::{Port, Purpose, Receipt, Table},
    report,
    resources::Resources,
    sys::*,
};

/// An initiator may start again before we hear that it has its replies, so it gets some slack.
const MOST_PER_PEER: usize = 4 * ACCESSES_PER_PEER;

#[derive(Default)]
pub struct Target {
    is_listening: bool,
    transfers: Slab<Transfer>,
    /// How many of those each peer has, by its index.
    load: Table<usize>,
    /// What an atomic found in memory.
    old_values: Vec<u8>,
}

/// A message of an access that the transport has yet to end.
struct Transfer {
    handle: Handle,
    /// The request that it serves. Its length is that of the access.
    origin: Status,
    stage: Stage,
}

enum Stage {
    /// A reply from a copy.
    Replying,
    /// A reply straight from the region.
    Reading(Arc<Region>),
    /// The data of a long write, on its way into the region.
    Writing(Arc<Region>),
    /// The data of a long write that is refused. Its send ends only when it is received.
    Discarding(Refusal),
}

fn requests() -> Match {
    Match::any().masked_tag(tags::REQUEST, !tags::NUMBER)
}

fn reply_to(origin: &Status) -> Envelope {
    Envelope::new(origin.peer, tags::REPLY | origin.tag & tags::NUMBER)
}

fn data_of(origin: &Status) -> Match {
    Match::peer(origin.peer).tag(tags::DATA | origin.tag & tags::NUMBER)
}

impl Target {
    /// Starts to serve once the domain `has_regions`, or a request waits. Until then no receive of
    /// ours stands in line before the program's, so one that only sends messages pays nothing.
    pub fn watch(&mut self, port: &mut Port, has_regions: bool) {
        if self.is_listening || !port.is_enabled() || port.usable_tag() & tags::RESERVED != 0 {
            return;
        }
        self.is_listening = has_regions && (port.can(FI_REMOTE_READ) || port.can(FI_REMOTE_WRITE))
            // An error says that a flood hides the request.
            || port.transport.unexpected_bytes() != 0 && !matches!(port.transport.probe(requests()), Ok(None));
        if self.is_listening {
            listen(port, vec![0; PACKET].into());
        }
    }

    /// Serves the request that has come, and waits for the next.
    pub fn serve(&mut self, port: &mut Port, completion: Completion, resources: &mut Resources) {
        let packet = completion.buffer.expect("it was started with one");
        let origin = completion.result.map_or_else(|error| error.status(), Some);
        match origin {
            Some(Status { peer, .. }) if self.load.get(peer.index()) >= Some(&MOST_PER_PEER) => {
                report::once(format_args!("{peer} takes no replies, so its accesses are ignored"));
            }
            Some(origin) => match packet.get(..origin.len).and_then(Request::decode) {
                Some(request) => self.carry_out(port, origin, &request, resources),
                None => self.refuse(port, origin, Refusal::Malformed),
            },
            None => {}
        }
        listen(port, packet);
    }

    fn carry_out(
        &mut self,
        port: &mut Port,
        mut origin: Status,
        request: &Request<'_>,
        resources: &mut Resources,
    ) {
        let Request { key, len, action, .. } = *request;
        origin.len = len;
        let interface = if matches!(action, Action::Atomic(..)) { FI_ATOMIC } else { FI_RMA };
        let kind = interface | if action.reads() { FI_REMOTE_READ } else { FI_REMOTE_WRITE };
        let found = match resources.regions.get(key) {
            _ if !port.can(kind) => Err(Refusal::Unsupported),
            Some(region) => region.locate(request).map(|memory| (region, memory)),
            // Nothing is touched, and programs send remote CQ data that way.
            None if len == 0 => {
                self.reply(port, origin, reply_to(&origin), &[]);
                return report_served(port, kind, &origin, resources);
            }
            None => Err(Refusal::UnknownKey),
        };
        let (region, memory) = match found {
            Ok(found) => found,
            Err(refusal) if action == Action::LongWrite => {
                return self.discard(port, origin, refusal);
            }
            Err(refusal) => return self.refuse(port, origin, refusal),
        };
        // SAFETY, of each block below: the region allows the access to these `len` bytes. Its program
        // keeps them valid until it is closed, which waits for the transfers that hold it.
        match action {
            Action::LongWrite => {
                // SAFETY: see above.
                let handle =
                    unsafe { port.transport.start_recv_raw(data_of(&origin), memory, len) };
                return self.track(port, handle, origin, Stage::Writing(region.clone()));
            }
            Action::Read if len > INLINE => {
                // SAFETY: see above.
                let handle =
                    unsafe { port.transport.start_send_raw(reply_to(&origin), memory, len) };
                return self.track(port, handle, origin, Stage::Reading(region.clone()));
            }
            Action::Read => {
                // SAFETY: see above.
                let bytes = unsafe { slice::from_raw_parts(memory, len) };
                self.reply(port, origin, reply_to(&origin), bytes);
            }
            Action::Write(bytes) => {
                // SAFETY: see above, and `decode` has checked that there are `len` bytes.
                unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), memory, len) };
                self.reply(port, origin, reply_to(&origin), &[]);
            }
            Action::Atomic(atomic, operands, compares) => {
                let mut old = std::mem::take(&mut self.old_values);
                old.resize(len, 0);
                // SAFETY: see above.
                unsafe { atomic.apply(memory, operands, compares, &mut old) };
                self.reply(
                    port,
                    origin,
                    reply_to(&origin),
                    if action.reads() { &old } else { &[] },
                );
                self.old_values = old;
            }
        }
        report_served(port, kind, &origin, resources);
    }

    /// A reply that must wait is copied, so later writes do not change what a read has seen.
    fn reply(&mut self, port: &mut Port, origin: Status, envelope: Envelope, bytes: &[u8]) {
        // A peer that is lost needs no reply.
        if let Ok(false) = port.transport.try_send(envelope, bytes) {
            let handle = port.transport.start_send(envelope, bytes.to_vec());
            self.track(port, handle, origin, Stage::Replying);
        }
    }

    fn refuse(&mut self, port: &mut Port, origin: Status, refusal: Refusal) {
        self.reply(port, origin, reply_to(&origin).data(refusal as u64), &[]);
    }

    fn discard(&mut self, port: &mut Port, origin: Status, refusal: Refusal) {
        let handle = port.transport.start_recv(data_of(&origin), Vec::new());
        self.track(port, handle, origin, Stage::Discarding(refusal));
    }

    fn track(&mut self, port: &mut Port, handle: Handle, origin: Status, stage: Stage) {
        *self.load_of(origin.peer) += 1;
        port.track(
            handle,
            Purpose::Service(self.transfers.insert(Transfer { handle, origin, stage })),
        );
    }

    fn load_of(&mut self, peer: PeerId) -> &mut usize {
        self.load.entry(peer.index()).get_or_insert(0)
    }

    /// Takes the end of the transfer in `slot`.
    pub fn finish(
        &mut self,
        port: &mut Port,
        slot: usize,
        result: eagerlink::Result<Status>,
        resources: &mut Resources,
    ) {
        let Transfer { origin, stage, .. } = self.transfers.remove(slot);
        *self.load_of(origin.peer) -= 1;
        match (stage, result.map(|status| status.len).map_err(|error| error.kind())) {
            (Stage::Replying, _) => {}
            (Stage::Discarding(refusal), _) => self.refuse(port, origin, refusal),
            (Stage::Reading(_), Ok(_)) => {
                report_served(port, FI_RMA | FI_REMOTE_READ, &origin, resources);
            }
            (Stage::Reading(_), Err(_)) => self.refuse(port, origin, Refusal::UnknownKey),
            (Stage::Writing(_), Ok(len)) if len == origin.len => {
                self.reply(port, origin, reply_to(&origin), &[]);
                report_served(port, FI_RMA | FI_REMOTE_WRITE, &origin, resources);
            }
            (Stage::Writing(_), Err(ErrorKind::Cancelled)) => {
                self.discard(port, origin, Refusal::UnknownKey);
            }
            (Stage::Writing(_), _) => self.refuse(port, origin, Refusal::Malformed),
        }
    }

    /// Cancels the transfers of a region that is closing, as far as they have not begun.
    pub fn let_go(&mut self, port: &mut Port, closing: &Arc<Region>) {
        for (_, transfer) in &self.transfers {
            if let Stage::Reading(region) | Stage::Writing(region) = &transfer.stage
                && Arc::ptr_eq(region, closing)
            {
                port.transport.cancel(transfer.handle);
            }
        }
    }
}

fn listen(port: &mut Port, packet: Buffer) {
    let handle = port.transport.start_recv(requests(), packet);
    port.track(handle, Purpose::Request);
}

/// Counts an access at the target, and gives it an entry if it carries remote CQ data.
fn report_served(port: &mut Port, kind: u64, origin: &Status, resources: &mut Resources) {
    let flags = kind | origin.data.map_or(0, |_| FI_COMPLETION);
    let receipt = Receipt { context: ptr::null_mut(), flags };
    let event = port.arrival(receipt, origin, resources);
    port.outputs.succeed(receipt, event, resources);
}
