//! The polling side: from the device's completions to requests and their buffers.
#![allow(unsafe_code)]

use std::{fmt, hint, mem::ManuallyDrop, ptr, sync::Arc, time::Duration};

use crossbeam_utils::Backoff;

use super::{
    Completion, Ledger, Operation,
    completion::explain,
    ledger::Retired,
    ring::{Slot, Tag},
};
use crate::{
    Error, ErrorKind, Result,
    verbs::{
        Buffers, Device,
        raw::{Channel, GRH_BYTES, Poller, Sge, Wc, status, wc_opcode},
    },
};

/// Completions fetched in one call to the device.
const BATCH: usize = 16;

/// The bounds on one nap of [`CompletionQueue::wait`], on a real clock.
const SHORTEST_NAP: Duration = Duration::from_micros(1);
const LONGEST_NAP: Duration = Duration::from_millis(1);

impl Device {
    /// A completion queue of `entries`. Each queue pair on it reserves its send and receive depths.
    pub fn completion_queue(&self, entries: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(self, entries, None)
    }
}

/// Where requests end, and their buffers come back.
///
/// It cannot overrun: a queue pair reserves an entry for each of its slots when it is built. It
/// may be polled on one thread while its queue pairs post on others. Requests that are in flight
/// when their queue pair is dropped or reset complete here too, as
/// [`Flushed`](super::Status::Flushed).
///
/// ```
/// use eagerlink::verbs::{Device, Rc, Status};
///
/// let device = Device::open("shm")?;
/// let mut cq = device.completion_queue(256)?;
/// let mut qp = device.queue_pair::<Rc>().build(&cq)?;
/// qp.receive(7, device.buffer(64)?)?;
/// assert!(cq.poll()?.is_none());
///
/// drop(qp);
/// let completion = cq.poll()?.unwrap();
/// assert_eq!((completion.id(), completion.status()), (7, Status::Flushed));
/// assert!(completion.into_buffer().is_some());
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub struct CompletionQueue {
    /// `fetched[next..end]` are still to be reported.
    next: u32,
    end: u32,
    poller: Poller,
    fetched: [Wc; BATCH],
    /// How many of the unsignalled requests before `fetched[next]` have been dealt with.
    run_done: u32,
    /// Rings whose leftovers are flushed once the device's queue has been seen empty.
    retired: Vec<Retired>,
    ledger: Arc<Ledger>,
}

impl CompletionQueue {
    pub(in crate::verbs) fn new(
        device: &Device,
        entries: u32,
        channel: Option<&Arc<dyn Channel>>,
    ) -> Result<Self> {
        let (name, most) = (device.name(), device.attributes().max_cqe);
        if !(1..=most).contains(&entries) {
            return Err(Error::invalid(format!(
                "cannot make a completion queue of {entries} on {name}: the range is 1 to {most}"
            )));
        }
        let queue = device.context().clone().create_cq(entries, channel)?;
        Ok(Self {
            next: 0,
            end: 0,
            poller: queue.poller(),
            fetched: [Wc::default(); BATCH],
            run_done: 0,
            retired: Vec::new(),
            ledger: Arc::new(Ledger::new(device.clone(), queue, entries)),
        })
    }

    /// The number by which channels and [`Event`](crate::verbs::Event)s name this queue.
    pub fn id(&self) -> u64 {
        self.ledger.queue.id()
    }

    /// The entries that it was made with.
    pub fn capacity(&self) -> u32 {
        self.ledger.capacity
    }

    /// The next completion, if there is one. It does not block, and allocates only to report a
    /// failure.
    ///
    /// # Errors
    /// Only if the queue itself has failed. A request's failure is in its [`Completion::result`].
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        if self.next != self.end {
            return self.report_fetched(self.next);
        }
        if let Some(count) = self.ask_device()? {
            self.end = count;
            return self.report_fetched(0);
        }
        if self.ledger.has_chores() { self.poll_in_general() } else { Ok(None) }
    }

    /// Polls until there is a completion: at first without pause, then between naps of at most a
    /// millisecond. To sleep outright, use a [`CompletionChannel`](crate::verbs::CompletionChannel).
    ///
    /// # Errors
    /// [`TimedOut`](ErrorKind::TimedOut) after `timeout` on the device's clock. Requests stay in
    /// flight, and keep their buffers.
    pub fn wait(&mut self, timeout: Duration) -> Result<Completion> {
        let mut started = None;
        let backoff = Backoff::new();
        loop {
            if let Some(completion) = self.poll()? {
                return Ok(completion);
            }
            let device = &self.ledger.device;
            let now = device.now();
            let waited = now - *started.get_or_insert(now);
            if waited >= timeout {
                let message = format!("no completion came on {} within {timeout:?}", device.name());
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
            // A nap in proportion to the wait so far adds little to it.
            let nap = (waited / 8).max(SHORTEST_NAP).min(timeout - waited);
            if device.is_simulated() {
                device.sleep(nap);
            } else if backoff.is_completed() && waited >= LONGEST_NAP {
                device.sleep(nap.min(LONGEST_NAP));
            } else {
                backoff.snooze();
            }
        }
    }

    /// Asks for one event on the queue's channel at the next completion. Poll until `None`
    /// afterwards, because completions that were already there raise no event.
    pub fn arm(&self) -> Result<()> {
        self.ledger.queue.arm(false)
    }

    /// As [`CompletionQueue::arm`], but only for a failure or the receipt of a
    /// [`solicited`](super::Request::solicited) message.
    pub fn arm_solicited(&self) -> Result<()> {
        self.ledger.queue.arm(true)
    }

    pub(in crate::verbs) fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    /// Refills `fetched` from the device; `false` if that had nothing.
    fn fetch(&mut self) -> Result<bool> {
        (self.end, self.next) = (self.ask_device()?.unwrap_or(0), 0);
        Ok(self.end != 0)
    }

    /// How many completions the device put into `fetched`, if any.
    #[inline(always)]
    fn ask_device(&mut self) -> Result<Option<u32>> {
        // SAFETY: the ledger keeps the queue alive, and only `self` polls it.
        match unsafe { self.poller.poll(&mut self.fetched) } {
            count @ 1.. => Ok(Some(count as u32)),
            0 => Ok(None),
            _ => Err(self.failure()),
        }
    }

    #[cold]
    fn failure(&self) -> Error {
        let name = self.ledger.device.name();
        Error::new(ErrorKind::Io, format!("a completion queue on {name} has failed"))
    }

    /// The short cuts of [`CompletionQueue::poll`]. `index` is the next to report, below `end`.
    #[inline(always)]
    fn report_fetched(&mut self, index: u32) -> Result<Option<Completion>> {
        // SAFETY: the index is below `end`, which is at most `BATCH`.
        let wc = unsafe { self.fetched.get_unchecked(index as usize) };
        // SAFETY: the ledger keeps a ring for as long as a completion can name it.
        let slot = unsafe { Slot::of(wc.wr_id) };
        let tag = slot.tag();
        if wc.status == status::SUCCESS {
            if tag.is_plain_send_or_write() {
                self.next = index + 1;
                // SAFETY: this is the completion of the slot's request.
                return Ok(Some(unsafe { take(slot, tag, Wc { byte_len: 0, ..*wc }) }));
            }
            if tag == Tag::RECEIVE && wc.opcode == wc_opcode::RECV {
                self.next = index + 1;
                // SAFETY: as above.
                let mut completion = unsafe { take(slot, tag, *wc) };
                // SAFETY: a bare `RECEIVE` is into one whole buffer.
                let buffer = unsafe { completion.buffers.first_mut().unwrap_unchecked() };
                buffer.set_received(wc.byte_len);
                return Ok(Some(completion));
            }
        }
        self.next = index;
        self.poll_in_general()
    }

    /// What [`CompletionQueue::poll`] does, without its short cuts.
    #[inline(always)]
    fn poll_in_general(&mut self) -> Result<Option<Completion>> {
        hint::cold_path();
        // Rebuilt field by field, or the short cuts would have to build theirs in memory too.
        Ok(self.next_completion()?.map(Completion::rebuilt))
    }

    #[inline(never)]
    fn next_completion(&mut self) -> Result<Option<Completion>> {
        loop {
            if self.next == self.end
                && !self.fetch()?
                && !(self.ledger.has_chores() && self.flush_retired()?)
            {
                return Ok(None);
            }
            if let Some(completion) = self.resolve() {
                return Ok(Some(completion));
            }
        }
    }

    /// To be called when the device's queue was just found empty. Returns whether it refilled
    /// `fetched`.
    ///
    /// A ring is swept only after an empty poll that followed its retirement. No completion of the
    /// device's can name it after that.
    #[cold]
    fn flush_retired(&mut self) -> Result<bool> {
        loop {
            while let Some(retired) = self.retired.last_mut() {
                (self.next, self.end) = (0, sweep(retired, &mut self.fetched) as u32);
                if self.end != 0 {
                    return Ok(true);
                }
                self.ledger.release(retired.position.ring());
                self.retired.pop();
            }
            self.retired = self.ledger.collect();
            if self.retired.is_empty() {
                return Ok(false);
            }
            self.retired.reverse();
            if self.fetch()? {
                return Ok(true);
            }
        }
    }

    /// Takes one step on `fetched[next]`. The unsignalled requests before it come first.
    fn resolve(&mut self) -> Option<Completion> {
        let wc = self.fetched[self.next as usize];
        // SAFETY: as in `poll`.
        let slot = unsafe { Slot::of(wc.wr_id) };
        let tag = slot.tag();
        // An unsignalled request that failed leaves its run in place for the signalled one, which
        // would otherwise find slots that had been filled again.
        let after = if tag.has(Tag::UNSIGNALLED) { Tag::REPORTED } else { Tag::FREE };
        while self.run_done < tag.run() {
            let earlier = slot.before(tag.run() - self.run_done);
            self.run_done += 1;
            let success = Wc { qp_num: wc.qp_num, ..Wc::default() };
            // SAFETY: a send queue completes in order, so a request without a completion of its
            // own has succeeded.
            if let Some(completion) = unsafe { report(earlier, success, after) } {
                return Some(completion);
            }
        }
        (self.next, self.run_done) = (self.next + 1, 0);
        // SAFETY: this is the completion of the slot's request.
        unsafe { report(slot, wc, after) }
    }
}

/// Makes up flush completions for the next of a retired ring's requests. Returns their number.
fn sweep(retired: &mut Retired, into: &mut [Wc]) -> usize {
    let mut count = 0;
    while retired.unswept != 0 && count < into.len() {
        let slot = retired.position.slot();
        // A silent request was never known to have failed, and holds nothing.
        if slot.tag().is_in_flight() && !slot.tag().has(Tag::SILENT) {
            let (wr_id, qp_num) = (slot.wr_id(), slot.ring().queue_pair);
            into[count] = Wc { wr_id, qp_num, status: status::FLUSHED, ..Wc::default() };
            count += 1;
        }
        retired.position.advance();
        retired.unswept -= 1;
    }
    count
}

/// Frees the slot of a request that succeeded.
///
/// # Safety
/// The slot's request is over, and `tag` is its tag.
#[inline(always)]
unsafe fn take(slot: &Slot, tag: Tag, wc: Wc) -> Completion {
    let entry = slot.entry();
    // SAFETY: the slot is the polling side's, and the tag below says that it owns nothing more.
    let (id, buffers) = unsafe { ((*entry).id, (&raw const (*entry).buffers).read()) };
    slot.set_tag(Tag::FREE);
    Completion {
        id,
        operation: tag.operation(),
        buffers,
        error: ManuallyDrop::new(None),
        plain: true,
        wc,
        header: None,
    }
}

/// Ends any request, and leaves the slot as `after`. Gives nothing for one that was reported
/// before, or is to succeed in silence.
///
/// # Safety
/// The slot's request is over, as `wc` says.
unsafe fn report(slot: &Slot, mut wc: Wc, after: Tag) -> Option<Completion> {
    let (tag, entry) = (slot.tag(), slot.entry());
    let failed = wc.status != status::SUCCESS;
    if !tag.is_in_flight() || tag.has(Tag::SILENT) && !failed {
        if tag != Tag::FREE {
            slot.set_tag(after);
        }
        return None;
    }
    let operation = tag.operation();
    let error = failed.then(|| explain(&wc, operation, &slot.ring().label(), tag.has(Tag::FIRST)));
    if failed {
        wc = Wc { status: wc.status, qp_num: wc.qp_num, ..Wc::default() };
    }
    // SAFETY: the slot is the polling side's, and `after` says that it owns nothing more. Both
    // kinds of request keep their count in the same place.
    let (id, mut buffers, mut segments) = unsafe {
        let count = (*entry).request.receive.num_sge as usize;
        let list = ptr::slice_from_raw_parts((*entry).segments, count);
        ((*entry).id, (&raw const (*entry).buffers).read(), &*list)
    };
    let mut header = None;
    if tag.has(Tag::DATAGRAM) {
        let place = ptr::with_exposed_provenance::<[u8; GRH_BYTES]>(segments[0].addr as usize);
        // SAFETY: these are the slot's bytes of the ring's headers, and the device is done.
        header = (!failed).then(|| unsafe { place.read() });
        wc.byte_len = wc.byte_len.saturating_sub(GRH_BYTES as u32);
        segments = &segments[1..];
    }
    match operation {
        Operation::Send | Operation::Write => wc.byte_len = 0,
        Operation::Receive if wc.opcode == wc_opcode::RECV_WRITE_WITH_IMM => {
            set_lengths(&mut buffers, segments, 0);
        }
        Operation::Receive => set_lengths(&mut buffers, segments, wc.byte_len),
        _ => {
            wc.byte_len = if failed { 0 } else { segments.iter().map(|it| it.length).sum() };
            set_lengths(&mut buffers, segments, wc.byte_len);
        }
    }
    slot.set_tag(after);
    Some(Completion {
        id,
        operation,
        buffers,
        error: ManuallyDrop::new(error),
        plain: false,
        wc,
        header,
    })
}

/// Ends each buffer where its share of the `bytes` that arrived ends.
fn set_lengths(buffers: &mut Buffers, segments: &[Sge], mut bytes: u32) {
    let mut segments = segments.iter();
    buffers.for_each_mut(|buffer| match segments.next() {
        Some(segment) if bytes != 0 => {
            let share = bytes.min(segment.length);
            bytes -= share;
            buffer.set_received((segment.addr - buffer.used().addr) as u32 + share);
        }
        _ => buffer.clear(),
    });
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.ledger.close();
        self.retired.iter().for_each(|retired| self.ledger.release(retired.position.ring()));
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompletionQueue({} entries on {})", self.capacity(), self.ledger.device.name())
    }
}
