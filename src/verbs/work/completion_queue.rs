//! The polling side: from the device's completions to requests and their buffers.
#![allow(unsafe_code)]

use std::{fmt, hint, iter, sync::Arc, time::Duration};

use crossbeam_utils::Backoff;
use parking_lot::Mutex;

use super::{
    Completion, Ledger,
    ledger::Retired,
    report::{report, sweep, take, take_fetched},
    ring::{Slot, Tag},
};
use crate::{
    Error, ErrorKind, Result,
    verbs::{
        Device,
        raw::{Poller, Wc, status, wc_opcode},
        work::ChannelEvents,
    },
};

/// Completions fetched in one call to the device.
const BATCH: usize = 16;

/// The bounds on one nap of [`CompletionQueue::wait`], on a real clock.
const SHORTEST_NAP: Duration = Duration::from_micros(1);
const LONGEST_NAP: Duration = Duration::from_millis(1);

impl Device {
    /// A completion queue of `entries`. Each queue pair on it reserves its send and receive depths.
    #[doc(alias = "ibv_create_cq")]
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
    /// `left` of `fetched`, from `next` on, are still to be reported.
    left: u32,
    /// 1 while none is left, so that a poll which reports the first of a new batch need not set it.
    next: u32,
    /// Locked only to replace it. Polling has `&mut self`.
    poller: Mutex<Poller>,
    fetched: [Wc; BATCH],
    run: Run,
    /// Rings whose leftovers are flushed once the device's queue has been seen empty.
    retired: Vec<Retired>,
    ledger: Arc<Ledger>,
}

/// The unsignalled requests that `fetched[next]` has shown to be over, and are yet to be reported.
#[derive(Default)]
struct Run {
    left: u32,
    /// The `wr_id` of the oldest.
    oldest: u64,
}

impl Run {
    /// Passes over the oldest, which is in `slot`. Returns what the device would have said of it.
    #[inline(always)]
    fn advance(&mut self, slot: &Slot) -> Wc {
        (self.left, self.oldest) = (self.left - 1, slot.next().wr_id());
        success_of(slot)
    }
}

/// A send queue completes in order, so a request without a completion of its own has succeeded.
#[inline(always)]
fn success_of(slot: &Slot) -> Wc {
    Wc { qp_num: slot.ring().queue_pair, ..Wc::default() }
}

impl CompletionQueue {
    pub(in crate::verbs) fn new(
        device: &Device,
        entries: u32,
        events: Option<Arc<ChannelEvents>>,
    ) -> Result<Self> {
        let (name, most) = (device.name(), device.attributes().max_cqe);
        if !(1..=most).contains(&entries) {
            return Err(Error::invalid(format!(
                "cannot make a completion queue of {entries} on {name}: the range is 1 to {most}; \
                 set `entries` to {}",
                entries.clamp(1, most.max(1))
            )));
        }
        let channel = events.as_ref().map(|events| &events.channel);
        let queue = device.context().clone().create_cq(entries, channel)?;
        Ok(Self {
            left: 0,
            next: 1,
            poller: Mutex::new(queue.poller()),
            fetched: [Wc::default(); BATCH],
            run: Run::default(),
            retired: Vec::new(),
            ledger: Arc::new(Ledger::new(device.clone(), queue, entries, events)),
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

    /// The entries that no queue pair has reserved.
    pub fn available(&self) -> u32 {
        self.ledger.available()
    }

    /// The next completion, if there is one. It does not block, and allocates only to report a
    /// failure.
    ///
    /// # Errors
    /// Only if the queue itself has failed. A request's failure is in its [`Completion::result`].
    #[inline(always)]
    #[doc(alias = "ibv_poll_cq")]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        self.poll_up_to::<BATCH>()
    }

    /// As [`CompletionQueue::poll`], but asks the device for one completion and not for a batch.
    /// That is quicker where only one request is under way.
    #[inline(always)]
    pub fn poll_one(&mut self) -> Result<Option<Completion>> {
        self.poll_up_to::<1>()
    }

    #[inline(always)]
    fn poll_up_to<const MOST: usize>(&mut self) -> Result<Option<Completion>> {
        if self.left != 0 {
            return if self.run.left != 0 {
                self.report_run()
            } else {
                self.report_fetched::<MOST>(None)
            };
        }
        if let Some(count) = self.ask_device::<MOST>()? {
            return self.report_fetched::<MOST>(Some(count));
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
    ///
    /// # Errors
    /// If the queue is not from a [`CompletionChannel`](crate::verbs::CompletionChannel).
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&self) -> Result<()> {
        self.ledger.arm(false)
    }

    /// As [`CompletionQueue::arm`], but only for a failure or the receipt of a
    /// [`solicited`](super::Request::solicited) message.
    pub fn arm_solicited(&self) -> Result<()> {
        self.ledger.arm(true)
    }

    pub(in crate::verbs) fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    /// From now on, [`Ledger::rescue`] may be called.
    pub(in crate::verbs) fn allow_rescue(&self) {
        *self.poller.lock() = self.ledger.guarded_poller();
    }

    /// Refills `fetched` from the device; `false` if that had nothing.
    fn fetch(&mut self) -> Result<bool> {
        let count = self.ask_device::<BATCH>()?;
        Ok(self.start_batch(count.unwrap_or(0)))
    }

    /// Notes that `fetched` starts with `count` new entries, and returns whether there are any.
    #[inline(always)]
    fn start_batch(&mut self, count: u32) -> bool {
        (self.left, self.next) = (count, u32::from(count == 0));
        count != 0
    }

    /// Passes over the next entry: the first, if the device has just given `fresh` of `MOST`.
    #[inline(always)]
    fn advance<const MOST: usize>(&mut self, fresh: Option<u32>) {
        match fresh {
            Some(_) if MOST == 1 => {}
            Some(count) => self.left = count - 1,
            None => {
                (self.left, self.next) = (self.left - 1, self.next + 1);
                if self.left == 0 {
                    hint::cold_path();
                    self.next = 1;
                }
            }
        }
    }

    /// How many completions the device put into `fetched`, if any.
    #[inline(always)]
    fn ask_device<const MOST: usize>(&mut self) -> Result<Option<u32>> {
        // SAFETY: the ledger keeps the queue alive, and only `self` polls it.
        match unsafe { self.poller.get_mut().poll(&mut self.fetched[..MOST]) } {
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

    /// The short cuts of [`CompletionQueue::poll`], for the entry that [`Self::advance`] passes.
    #[inline(always)]
    fn report_fetched<const MOST: usize>(
        &mut self,
        fresh: Option<u32>,
    ) -> Result<Option<Completion>> {
        let index = if fresh.is_some() { 0 } else { self.next as usize };
        // SAFETY: that entry is one of the at most `BATCH` that were fetched.
        let wc = unsafe { self.fetched.get_unchecked(index) };
        // SAFETY: the ledger keeps a ring for as long as a completion can name it.
        let slot = unsafe { Slot::of(wc.wr_id) };
        let tag = slot.tag();
        if wc.status == status::SUCCESS {
            if tag.is_plain_send_or_write() {
                // SAFETY: this is the completion of the slot's request.
                let completion = unsafe { take(slot, tag, Wc { byte_len: 0, ..*wc }) };
                self.advance::<MOST>(fresh);
                return Ok(Some(completion));
            }
            if tag == Tag::RECEIVE && wc.opcode == wc_opcode::RECV {
                // SAFETY: as above.
                let mut completion = unsafe { take(slot, tag, *wc) };
                // SAFETY: a bare `RECEIVE` is into one whole buffer.
                let buffer = unsafe { completion.buffers.first_mut().unwrap_unchecked() };
                buffer.set_received(wc.byte_len);
                self.advance::<MOST>(fresh);
                return Ok(Some(completion));
            }
            if tag.is_plain_fetch() {
                // SAFETY: as above.
                let completion = unsafe { take_fetched(slot, tag, *wc) };
                self.advance::<MOST>(fresh);
                return Ok(Some(completion));
            }
        }
        if let Some(count) = fresh {
            self.start_batch(count);
        }
        self.poll_in_general()
    }

    /// The short cuts for the oldest of a run.
    #[inline(always)]
    fn report_run(&mut self) -> Result<Option<Completion>> {
        // SAFETY: the run's signalled request is yet to be reported, so the ledger keeps its ring.
        let slot = unsafe { Slot::of(self.run.oldest) };
        // SAFETY: the requests of a run are over.
        unsafe {
            match slot.tag().out_of_run() {
                tag @ (Tag::SEND | Tag::WRITE) => Ok(Some(take(slot, tag, self.run.advance(slot)))),
                tag if tag.is_plain_fetch() => {
                    Ok(Some(take_fetched(slot, tag, self.run.advance(slot))))
                }
                _ => self.poll_in_general(),
            }
        }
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
            if self.left == 0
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
                let count = sweep(retired, &mut self.fetched) as u32;
                if count != 0 {
                    return Ok(self.start_batch(count));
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
        while self.run.left != 0 {
            // SAFETY: as in `report_run`.
            let completion = unsafe {
                let slot = Slot::of(self.run.oldest);
                report(slot, self.run.advance(slot), Tag::FREE)
            };
            if completion.is_some() {
                return completion;
            }
        }
        let wc = self.fetched[self.next as usize];
        // SAFETY: as in `report_fetched`.
        let slot = unsafe { Slot::of(wc.wr_id) };
        let tag = slot.tag();
        // SAFETY: a run lies within its ring.
        let mut run = (1..=tag.run()).rev().map(|count| unsafe { slot.before(count) });
        let mut after = Tag::FREE;
        if tag.has(Tag::UNSIGNALLED) {
            // It failed, and leaves its run in place for the signalled one, which would otherwise
            // find slots that had been filled again.
            after = Tag::REPORTED;
            // SAFETY: the requests before one that has completed are over.
            let earlier = run.find_map(|it| unsafe { report(it, success_of(it), after) });
            if earlier.is_some() {
                return earlier;
            }
        } else if let Some(oldest) = run.next() {
            self.run = Run { left: tag.run(), oldest: oldest.wr_id() };
            slot.set_tag(tag.out_of_run());
            return None;
        }
        self.advance::<BATCH>(None);
        // SAFETY: this is the completion of the slot's request.
        unsafe { report(slot, wc, after) }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // A shared receive queue gets a slot back only when its completion is polled. The bound
        // is for queue pairs that are still at work on other threads.
        if self.ledger.serves_shared_queues() {
            let leftovers = self.capacity() as usize;
            iter::from_fn(|| self.next_completion().ok()?).take(leftovers).for_each(drop);
        }
        self.ledger.close();
        self.retired.iter().for_each(|retired| self.ledger.release(retired.position.ring()));
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompletionQueue({} entries on {})", self.capacity(), self.ledger.device.name())
    }
}
