//! Several requests behind one doorbell.
#![allow(unsafe_code)]

use std::{fmt, iter, marker::PhantomData, mem, ptr};

use super::{
    Fault, PostError, Request, SendQueue, Source, op,
    ring::{Slot, Tag},
    send_queue::withdraw,
};
use crate::verbs::{Buffers, Supports, raw::SendWr};

/// Requests that go to the device in one call, from
/// [`QueuePair::batch`](crate::verbs::QueuePair::batch).
///
/// Dropping a batch submits it too, but cannot report failure.
///
/// ```
/// use eagerlink::verbs::{Device, Inline, Rc, RemoteAccess, Request};
/// # let device = Device::open("shm")?;
/// # let mut cq = device.completion_queue(256)?;
/// # let qp = device.queue_pair::<Rc>().build(&cq)?;
/// # let address = qp.address();
/// # let mut qp = qp.connect(&address)?;
/// # let memory = device.expose(64, RemoteAccess::WRITE)?;
/// # let (first, second) = (memory.remote(), memory.remote().slice(8..16).unwrap());
///
/// let mut batch = qp.batch();
/// batch.post(Request::write(Inline(b"one"), first).unsignalled())?;
/// batch.post(Request::write(Inline(b"two"), second))?;
/// batch.submit()?;
/// cq.wait(std::time::Duration::from_secs(10))?.result()?;
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub struct Batch<'a, K> {
    /// Unchanged until the batch is submitted, so forgetting a batch only leaks its buffers.
    queue: &'a mut SendQueue,
    next: *const Slot,
    carry: Tag,
    len: u32,
    kind: PhantomData<K>,
}

impl<'a, K> Batch<'a, K> {
    #[inline]
    pub(in crate::verbs) fn new(queue: &'a mut SendQueue) -> Self {
        let next = ptr::from_ref(queue.position.slot());
        Self { next, carry: queue.carry, queue, len: 0, kind: PhantomData }
    }

    /// Adds a request. Inline bytes stay borrowed until the batch is submitted.
    ///
    /// # Errors
    /// As [`QueuePair::post`](crate::verbs::QueuePair::post). The batch keeps its other requests.
    #[inline]
    pub fn post<O, P>(&mut self, request: Request<O, P>) -> Result<(), PostError>
    where
        K: Supports<O>,
        O: op::Any,
        P: Source + 'a,
    {
        // SAFETY: it is a slot of the borrowed queue.
        let slot = unsafe { &*self.next };
        if slot.tag() != Tag::FREE || self.len == self.queue.position.ring().depth() {
            return Err(self.queue.refuse(Fault::Full, request.payload.into_buffers()));
        }
        // SAFETY: the slot is free, and the batch has not come round to it again.
        unsafe {
            let (tag, carry) = self.queue.stage(slot, self.carry, request)?;
            ((*slot.entry()).staged, self.carry) = (tag, carry);
        }
        self.next = slot.next();
        self.len += 1;
        Ok(())
    }

    /// Hands the requests to the device.
    ///
    /// # Errors
    /// If the device refuses one. Those before it complete as usual, and the error holds the
    /// buffers of the rest.
    #[inline]
    pub fn submit(mut self) -> Result<(), PostError> {
        self.ring_doorbell()
    }

    fn ring_doorbell(&mut self) -> Result<(), PostError> {
        let len = mem::take(&mut self.len) as usize;
        if len == 0 {
            return Ok(());
        }
        let first = self.queue.position.slot();
        let slots = || iter::successors(Some(first), |slot| Some(slot.next())).take(len);
        let request =
        // SAFETY: this only computes an address within the entry.
            |slot: &Slot| -> *mut SendWr { unsafe { &raw mut (*slot.entry()).request.send } };
        for (slot, next) in slots().zip(slots().skip(1)) {
            // SAFETY: a staged slot is the posting side's.
            unsafe { (*request(slot)).next = request(next) };
        }
        // SAFETY: the polling side never touches `staged`.
        let staged = |slot: &Slot| unsafe { (*slot.entry()).staged };
        slots().for_each(|slot| slot.set_tag(staged(slot)));
        // SAFETY: as in `SendQueue::post`; inline bytes are borrowed for as long as `self`.
        let refused = unsafe { self.queue.poster.post(request(first)) }.err();
        // SAFETY: the polling side never touches the links, and the device has copied the chain.
        slots().for_each(|slot| unsafe { (*request(slot)).next = ptr::null_mut() });

        let mut outcome = Ok(());
        let mut taken = len;
        if let Some(refused) = refused
            && let Some(index) = slots().position(|slot| request(slot) == refused.first_refused)
        {
            let rest: Vec<_> = slots().skip(index).collect();
            (taken, self.carry) = (index, staged(rest[0]).carried());
            let buffers = rest.into_iter().rfold(Buffers::default(), |later, slot| {
                // SAFETY: the device took none from the refused one on.
                unsafe { withdraw(slot) }.followed_by(later)
            });
            outcome = Err(self.queue.refuse(Fault::Device { errno: refused.errno }, buffers));
        }
        self.queue.carry = self.carry;
        (0..taken).for_each(|_| self.queue.position.advance());
        outcome
    }
}

impl<K> Drop for Batch<'_, K> {
    fn drop(&mut self) {
        if let Err(error) = self.ring_doorbell() {
            tracing::warn!(%error, "a dropped batch was not wholly posted");
        }
    }
}

impl<K> fmt::Debug for Batch<'_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({} requests)", self.len)
    }
}
