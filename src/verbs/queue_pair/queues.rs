//! A device's queue pair and its two rings, from creation to teardown.
#![allow(unsafe_code)]

use std::{mem, sync::Arc};

use super::shared::SharedQueue;
use crate::{
    Error, Result,
    verbs::{
        CompletionQueue, Device,
        raw::{self, QpCapacity, QpKind, QpSpec, Transition},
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
}

impl Queues {
    pub fn new(
        device: &Device,
        shape: Shape,
        send_cq: &CompletionQueue,
        receive_cq: &CompletionQueue,
        shared: Option<Arc<SharedQueue>>,
    ) -> Result<Self> {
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
            receive_cq.admit(&shared.ring)?;
        }
        let mut hardware = Box::new(Hardware {
            queue_pair: Some(queue_pair),
            send_cq,
            receive_cq,
            shared,
            send_ring: None,
            receive_ring: None,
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

    /// Moves to the reset state with fresh rings, so that no stale completion can name a new
    /// request.
    pub fn reset(mut self) -> Result<Self> {
        self.raw().modify(&Transition::Reset)?;
        let mut hardware = self.take_hardware();
        hardware.retire_own_rings();
        (self.send, self.receive) = hardware.make_queues(&self.device, self.shape)?;
        self.hardware = Some(hardware);
        Ok(self)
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
        let hardware = self.take_hardware();
        // Destroying it now could erase completions of receives that it took from a shared queue,
        // whose slots would then never be free again.
        if hardware.shared.is_some() && hardware.raw().modify(&Transition::Error).is_ok() {
            hardware.receive_cq.clone().linger(hardware);
        }
    }
}

impl Hardware {
    fn raw(&self) -> &dyn raw::QueuePair {
        self.queue_pair.as_deref().expect("only `drop` takes it")
    }

    fn make_queues(
        &mut self,
        device: &Device,
        Shape { kind, capacity, max_message }: Shape,
    ) -> Result<(SendQueue, ReceiveQueue)> {
        let number = self.raw().number();
        let limits = Limits {
            domain: device.domain_id(),
            segments: capacity.send_sge,
            inline: capacity.inline.min(self.raw().capacity().inline),
            message: max_message,
            atomics: device.attributes().atomics,
            reads: false,
        };
        let ring = Ring::new(number, capacity.send_depth, capacity.send_sge, None);
        self.send_cq.admit(&ring)?;
        let start = self.send_ring.insert(Position::start_of(ring)).clone();
        // SAFETY: `Queues` keeps the queue pair alive for as long as it can post. The ledger holds
        // the ring until it is retired, which happens only after the device has stopped.
        let send = unsafe { SendQueue::new(start, self.raw().send_poster(), limits) };
        if self.shared.is_some() {
            return Ok((send, ReceiveQueue::absent(limits)));
        }
        let (depth, segments) = (capacity.recv_depth, capacity.recv_sge);
        let ring = ReceiveQueue::ring(device, number, depth, segments, kind == QpKind::Ud)?;
        self.receive_cq.admit(&ring)?;
        let start = self.receive_ring.insert(Position::start_of(ring)).clone();
        let limits = Limits { segments, ..limits };
        // SAFETY: as above.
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
