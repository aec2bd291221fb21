//! A device's queue pair and its two rings, from creation to teardown.
#![allow(unsafe_code)]

use std::{
    mem,
    sync::{Arc, Weak},
};

use super::{binding::Binding, shared::SharedQueue};
use crate::{
    Error, Result,
    verbs::{
        CompletionQueue, Device,
        raw::{self, QpCapacity, QpKind, QpSpec, QpState, Transition},
        work::{Ledger, Limits, Position, ReceiveQueue, Ring, SendQueue},
    },
};

/// A queue pair's sizes, as the caller sees them.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub kind: QpKind,
    pub capacity: QpCapacity,
    pub max_message: u32,
}

pub(super) struct Queues {
    pub send: SendQueue,
    pub receive: ReceiveQueue,
    pub device: Device,
    shape: Shape,
    /// Taken only by `drop`.
    hardware: Option<Box<Hardware>>,
}

/// What teardown needs. Dropping it destroys the queue pair, and only then gives up the rings.
struct Hardware {
    queue_pair: Option<Box<dyn raw::QueuePair>>,
    send_cq: Arc<Ledger>,
    receive_cq: Arc<Ledger>,
    shared: Option<Arc<SharedQueue>>,
    /// The queue pair's own rings as their ledgers admitted them, each at its oldest slot.
    send_ring: Option<Position>,
    receive_ring: Option<Position>,
    /// A device may refuse to destroy a queue pair that has a window bound.
    windows: Vec<Weak<Binding>>,
}

impl Queues {
    pub fn new(
        device: &Device,
        shape: Shape,
        send_cq: &CompletionQueue,
        receive_cq: &CompletionQueue,
        shared: Option<Arc<SharedQueue>>,
    ) -> Result<Self> {
        if shared.is_some() {
            receive_cq.allow_rescue();
        }
        let (send_cq, receive_cq) = (send_cq.ledger().clone(), receive_cq.ledger().clone());
        let is_local = |cq: &Ledger| Arc::ptr_eq(cq.device.context(), device.context());
        let same_domain =
            shared.as_ref().is_none_or(|it| it.device.domain_id() == device.domain_id());
        if !(is_local(&send_cq) && is_local(&receive_cq) && same_domain) {
            return Err(Error::invalid(format!(
                "a queue pair on {} cannot use a queue of another device or protection domain",
                device.name()
            )));
        }
        let mut capacity = shape.capacity;
        capacity.recv_sge += u32::from(shape.kind == QpKind::Ud);
        let queue_pair = device.domain().clone().create_qp(&QpSpec {
            kind: shape.kind,
            send_cq: &send_cq.queue,
            recv_cq: &receive_cq.queue,
            srq: shared.as_ref().map(|shared| &shared.queue),
            capacity,
        })?;
        if let Some(shared) = &shared {
            let together = Arc::ptr_eq(&send_cq, &receive_cq);
            receive_cq.admit(&shared.ring, if together { capacity.send_depth } else { 0 })?;
        }
        let mut hardware = Box::new(Hardware {
            queue_pair: Some(queue_pair),
            send_cq,
            receive_cq,
            shared,
            send_ring: None,
            receive_ring: None,
            windows: Vec::new(),
        });
        let (send, receive) = hardware.make_queues(device, shape)?;
        Ok(Self { send, receive, device: device.clone(), shape, hardware: Some(hardware) })
    }

    pub fn raw(&self) -> &dyn raw::QueuePair {
        self.hardware.as_ref().expect("only `drop` takes it").raw()
    }

    pub fn shares_receives(&self) -> bool {
        self.hardware.as_ref().is_some_and(|hardware| hardware.shared.is_some())
    }

    pub fn set_label(&self, label: String) {
        self.receive.position.ring().set_label(label.clone());
        self.send.position.ring().set_label(label);
    }

    /// For a queue pair that has reached RTS. `reads` says whether its peer serves any.
    pub fn open_for_sends(&mut self, reads: bool) {
        self.send.limits.reads = reads;
        self.send.limits.atomics = reads && self.device.attributes().atomics;
        // SAFETY: `self` keeps the queue pair alive for as long as it can post. The ledger holds
        // the ring until it is retired, which happens only after the device has stopped. After a
        // failed reset the queue pair cannot reach RTS.
        unsafe { self.send.open(self.raw().send_poster()) };
    }

    pub fn add_window(&mut self, window: &Arc<Binding>) {
        let windows = &mut self.hardware.as_mut().expect("only `drop` takes it").windows;
        if windows.len() == windows.capacity() {
            windows.retain(|window| window.strong_count() != 0);
        }
        windows.push(Arc::downgrade(window));
    }

    /// Moves to the reset state with fresh rings, so that no stale completion can name a new
    /// request. If there is no room for them, it is left with queues that take nothing.
    pub fn reset(&mut self) -> Result<()> {
        let hardware = self.hardware.as_mut().expect("only `drop` takes it");
        hardware.close_windows();
        let shared = hardware.shared.is_some();
        if shared && hardware.raw().modify(&Transition::Error).is_ok() {
            // SAFETY: `new` had the completion queue allow it.
            unsafe { hardware.receive_cq.rescue() };
        }
        hardware.raw().modify(&Transition::Reset)?;
        let (limits, domain) = (self.send.limits, self.device.domain().clone());
        let nowhere = Position::start_of(Ring::new(0, 1, limits.segments, None));
        let send = mem::replace(&mut self.send, SendQueue::closed(nowhere, limits, domain));
        let receive = mem::replace(&mut self.receive, ReceiveQueue::absent(limits, shared));
        hardware.send_ring = Some(send.position);
        hardware.receive_ring = (!shared).then_some(receive.position);
        hardware.retire_own_rings();
        let fresh = hardware.make_queues(&self.device, self.shape);
        (self.send, self.receive) = fresh.inspect_err(|_| hardware.retire_own_rings())?;
        Ok(())
    }

    fn take_hardware(&mut self) -> Box<Hardware> {
        let mut hardware = self.hardware.take().expect("it is taken once");
        hardware.send_ring = Some(self.send.position.clone());
        hardware.receive_ring = hardware.shared.is_none().then(|| self.receive.position.clone());
        hardware
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        if self.hardware.is_none() {
            return;
        }
        let mut hardware = self.take_hardware();
        hardware.close_windows();
        // Destroying it now could erase completions of receives that it took from a shared queue,
        // whose slots would then never be free again. One that has yet to receive took none.
        let may_have_taken = || !matches!(hardware.raw().state(), Ok(QpState::Init));
        if hardware.shared.is_some()
            && may_have_taken()
            && hardware.raw().modify(&Transition::Error).is_ok()
        {
            hardware.receive_cq.clone().linger(hardware);
        }
    }
}

impl Hardware {
    fn raw(&self) -> &dyn raw::QueuePair {
        self.queue_pair.as_deref().expect("only `drop` takes it")
    }

    /// Stops the queue pair first, since a bind may be in flight.
    fn close_windows(&mut self) {
        let windows: Vec<_> = self.windows.drain(..).filter_map(|it| it.upgrade()).collect();
        if !windows.is_empty() {
            // If this fails, so does the teardown that follows, which is reported.
            let _ = self.raw().modify(&Transition::Error);
            windows.iter().for_each(|window| window.close());
        }
    }

    fn make_queues(
        &mut self,
        device: &Device,
        Shape { kind, capacity, max_message }: Shape,
    ) -> Result<(SendQueue, ReceiveQueue)> {
        let number = self.raw().number();
        let limits = Limits {
            inline: capacity.inline.min(self.raw().capacity().inline),
            message: max_message,
            datagrams: kind == QpKind::Ud,
            ..Limits::of(device, capacity.send_sge, "send_segments")
        };
        let ring = Ring::new(number, capacity.send_depth, capacity.send_sge, None);
        let together = self.shared.is_none() && Arc::ptr_eq(&self.send_cq, &self.receive_cq);
        self.send_cq.admit(&ring, if together { capacity.recv_depth } else { 0 })?;
        let start = self.send_ring.insert(Position::start_of(ring)).clone();
        let send = SendQueue::closed(start, limits, device.domain().clone());
        if self.shared.is_some() {
            return Ok((send, ReceiveQueue::absent(limits, true)));
        }
        let (depth, segments) = (capacity.recv_depth, capacity.recv_sge);
        let ring = ReceiveQueue::ring(device, number, depth, segments, kind == QpKind::Ud)?;
        self.receive_cq.admit(&ring, 0)?;
        let start = self.receive_ring.insert(Position::start_of(ring)).clone();
        let limits = Limits::of(device, segments, "receive_segments");
        // SAFETY: as in `Queues::open_for_sends`.
        Ok((send, unsafe { ReceiveQueue::new(start, self.raw().recv_poster(), limits) }))
    }

    /// The device must have stopped.
    fn retire_own_rings(&mut self) {
        if let Some(oldest) = self.send_ring.take() {
            self.send_cq.retire(oldest);
        }
        if let Some(oldest) = self.receive_ring.take() {
            self.receive_cq.retire(oldest);
        }
    }
}

impl Drop for Hardware {
    fn drop(&mut self) {
        let Some(queue_pair) = self.queue_pair.take() else { return };
        if let Err(error) = queue_pair.destroy() {
            // The ledgers hold the rings, and with them all that the device may still reach.
            mem::forget((self.send_cq.clone(), self.receive_cq.clone(), self.shared.take()));
            return tracing::warn!(%error, "leaking the buffers of a queue pair");
        }
        self.retire_own_rings();
        if let Some(shared) = self.shared.take() {
            self.receive_cq.retire_shared(shared.ring.clone());
        }
    }
}
