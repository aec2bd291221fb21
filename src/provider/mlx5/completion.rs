//! Polling and arming the completion queue.

use std::{
    slice,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{
    barrier,
    direct::Direct,
    driver::describe,
    entries::{COUNT_MASK, Entry, FORMAT, KIND, OWNER, SCATTERED, kind},
    ledger::Cache,
    receive::RecvQueue,
    send::code,
};
use crate::{
    Result,
    provider::{
        self, Context, Domain, QueuePair, SharedRecvQueue,
        work::{Wc, status, wc_flag, wc_opcode},
    },
};

const NUMBER_MASK: u32 = 0xff_ffff;
const ARM_REGISTER: usize = 0x20;

/// A message with an immediate, which lies in a buffer of the shared receive queue.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub id: u64,
    pub len: u32,
    /// In host order.
    pub immediate: u32,
    pub qp_num: u32,
}

/// The one poller of a [`Direct`].
pub(crate) struct CompletionQueue {
    next: *const Entry,
    end: *const Entry,
    /// The owner bit of `next`, once the adapter has written it.
    owner: u8,
    /// The UD queue pair's number as entries have it, and its receives. All others are shared.
    datagram_number: u32,
    datagrams: Option<Arc<RecvQueue>>,
    /// Earlier entries are of receives from before it was reset.
    first_datagram: u64,
    shared: Option<Arc<RecvQueue>>,
    events: u32,
    ledgers: Cache,
    direct: Arc<Direct>,
}

// SAFETY: the pointers are into the queue that `direct` keeps alive.
unsafe impl Send for CompletionQueue {}

impl CompletionQueue {
    /// Takes over `cq`, a new queue of `context`. After an error it is of no use to libmlx5 either.
    pub fn take_over(
        context: &dyn Context,
        domain: &Arc<dyn Domain>,
        cq: &Arc<dyn provider::CompletionQueue>,
    ) -> Result<(Arc<Direct>, Self)> {
        let direct = Arc::new(Direct::new(context, domain, cq)?);
        Ok((direct.clone(), Self::new(direct)))
    }

    fn new(direct: Arc<Direct>) -> Self {
        let (next, owner) = direct.entries.locate(0);
        let (datagram_number, ledgers) = (u32::MAX, Cache::new());
        let (datagrams, first_datagram, shared) = (None, 0, None);
        let end = next.wrapping_add(direct.entries.count as usize);
        Self {
            next,
            end,
            owner,
            datagram_number,
            datagrams,
            first_datagram,
            shared,
            events: 0,
            ledgers,
            direct,
        }
    }

    /// Takes over the receives of the one UD queue pair that reports here. It is new, and takes two
    /// elements a receive.
    pub fn recv_queue(&mut self, qp: &dyn QueuePair) -> Result<Arc<RecvQueue>> {
        let receives = RecvQueue::ring(&describe(self.direct.driver, qp.recv_poster().queue)?)?;
        self.datagram_number = qp.number();
        Ok(self.datagrams.insert(Arc::new(receives)).clone())
    }

    /// Call when that queue pair has been reset, which empties its receive queue.
    pub fn forget_datagrams(&mut self) {
        self.first_datagram = self.direct.entries.written();
        self.datagrams.iter().for_each(|receives| receives.rewind());
    }

    /// Takes over the new queue from which all other queue pairs here take their receives, of one
    /// element each.
    pub fn shared_queue(&mut self, srq: &Arc<dyn SharedRecvQueue>) -> Result<Arc<RecvQueue>> {
        let layout = describe(self.direct.driver, srq.poster().queue)?;
        Ok(self.shared.insert(Arc::new(RecvQueue::list(&layout, srq.clone())?)).clone())
    }

    /// The next entry's last byte, with the owner bit clear if the adapter has written it.
    #[inline(always)]
    fn look(&self) -> u8 {
        // SAFETY: the entry is the queue's.
        unsafe { (&raw const (*self.next).kind_and_owner).read_volatile() ^ self.owner }
    }

    #[inline(always)]
    fn is_empty(&self) -> bool {
        self.look() & OWNER != 0
    }

    /// Gives the next entry back to the adapter.
    #[inline(always)]
    fn consume(&mut self) {
        let entries = &self.direct.entries;
        let consumed = entries.consumed.load(Relaxed) + 1;
        entries.consumed.store(consumed, Relaxed);
        self.next = self.next.wrapping_add(1);
        if self.next == self.end {
            std::hint::cold_path();
            (self.next, self.owner) = entries.locate(consumed);
        }
        barrier::before_record();
        // SAFETY: the record is the queue's.
        unsafe { entries.records.write_volatile((consumed as u32 & COUNT_MASK).to_be()) };
    }

    /// Whether the next completion is an [`Arrival`], or a datagram with an immediate.
    #[inline(always)]
    pub fn may_have_arrival(&self) -> bool {
        is_message(self.look())
    }

    /// The next completion if it is an [`Arrival`], with the message, which may lie in the entry.
    ///
    /// # Safety
    /// The message is not used once the completion has been taken or passed.
    #[inline(always)]
    pub unsafe fn peek_arrival<'a>(&self) -> Option<(Arrival, &'a [u8])> {
        let last = self.look();
        if !is_message(last) {
            return None;
        }
        barrier::after_ownership();
        // SAFETY: the adapter leaves the entry alone until it is consumed.
        let entry = unsafe { &*self.next };
        let qp_num = u32::from_be(entry.code_and_number) & NUMBER_MASK;
        let shared = self.shared.as_ref().filter(|_| qp_num != self.datagram_number)?;
        let (len, immediate) = (u32::from_be(entry.len), u32::from_be(entry.immediate));
        let wqe = u16::from_be(entry.wqe);
        // SAFETY: the entry is of that queue, and the adapter has written `len` bytes to either place.
        let bytes = unsafe {
            let start = if last & SCATTERED != 0 {
                self.next.cast()
            } else {
                shared.buffer(wqe).cast_const()
            };
            slice::from_raw_parts(start, len as usize)
        };
        Some((Arrival { id: shared.id(wqe).load(Relaxed), len, immediate, qp_num }, bytes))
    }

    /// Consumes it. A message in the entry reaches its buffer only if it `is_kept`.
    ///
    /// # Safety
    /// [`CompletionQueue::peek_arrival`] has just given it.
    #[inline(always)]
    pub unsafe fn pass_arrival(&mut self, is_kept: bool) {
        // SAFETY: by the caller's contract the entry is written, and of the shared queue.
        unsafe {
            let Entry { wqe, kind_and_owner, .. } = *self.next;
            let scattered =
                (is_kept && kind_and_owner & SCATTERED != 0).then_some(self.next.cast());
            self.shared.as_ref().unwrap_unchecked().complete(u16::from_be(wqe), scattered);
        }
        self.consume();
    }

    /// Takes the next completion if it is an [`Arrival`].
    #[inline(always)]
    pub fn take_arrival(&mut self) -> Option<Arrival> {
        // SAFETY: the message is not used.
        unsafe {
            self.peek_arrival().map(|(arrival, _)| arrival).inspect(|_| self.pass_arrival(true))
        }
    }

    /// As `ibv_poll_cq`. An entry that makes no sense here is a failure.
    #[inline(always)]
    pub fn poll(&mut self, into: &mut [Wc]) -> i32 {
        if self.is_empty() { 0 } else { self.drain(into) }
    }

    #[inline(never)]
    fn drain(&mut self, into: &mut [Wc]) -> i32 {
        let mut count = 0;
        while count < into.len() && !self.is_empty() {
            barrier::after_ownership();
            match self.translate(&mut into[count]) {
                Some(is_wanted) => count += usize::from(is_wanted),
                // Those before it are not to be lost, so it is left for the next call.
                None if count != 0 => break,
                None => {
                    self.consume();
                    return -1;
                }
            }
            self.consume();
        }
        count as i32
    }

    /// Reads the next entry, which is written. Returns false if its queue pair is gone or was reset.
    #[inline(always)]
    fn translate(&mut self, into: &mut Wc) -> Option<bool> {
        // SAFETY: the adapter leaves the entry alone until it is consumed.
        let entry = unsafe { &*self.next };
        let (kind, wqe) = (entry.kind_and_owner & KIND, u16::from_be(entry.wqe));
        let qp_num = u32::from_be(entry.code_and_number) & NUMBER_MASK;
        let (completion, format) = match kind {
            kind::SENT => (entry.sent()?, entry.kind_and_owner & FORMAT),
            kind::WRITTEN_WITH_IMM..=kind::RECEIVED_WITH_INVALIDATE => {
                (entry.received(kind), entry.kind_and_owner & FORMAT)
            }
            kind::SEND_FAILED | kind::RECEIVE_FAILED => (entry.failed(), 0),
            _ => return None,
        };
        let is_send = matches!(kind, kind::SENT | kind::SEND_FAILED);
        let id = match format {
            0 if is_send => {
                let Direct { ledgers, entries, .. } = &*self.direct;
                self.ledgers.id(ledgers, entries.consumed.load(Relaxed), qp_num, wqe)
            }
            0 if qp_num == self.datagram_number => {
                let receives = self.datagrams.as_ref()?;
                let is_current = self.direct.entries.consumed.load(Relaxed) >= self.first_datagram;
                is_current.then(|| receives.complete_next())
            }
            0 | SCATTERED if !is_send && qp_num != self.datagram_number => {
                let scattered = (format == SCATTERED).then_some(self.next.cast());
                let shared = self.shared.as_ref()?;
                let id = shared.id(wqe).load(Relaxed);
                // SAFETY: the entry is of that queue.
                unsafe { shared.complete(wqe, scattered) };
                Some(id)
            }
            _ => return None,
        };
        *into = Wc { wr_id: id.unwrap_or(0), qp_num, ..completion };
        Some(id.is_some())
    }

    /// Notes events that were taken from the queue's channel. The adapter ignores an arming that
    /// does not know of them all.
    pub fn count_events(&mut self, events: usize) {
        self.events = self.events.wrapping_add(events as u32);
    }

    /// Asks for one channel event at the next completion, or at once if one waits.
    pub fn arm(&mut self) {
        let entries = &self.direct.entries;
        let order = (self.events & 3) << 28 | entries.consumed.load(Relaxed) as u32 & COUNT_MASK;
        let doorbell = u64::from(order) << 32 | u64::from(entries.number);
        // SAFETY: the record is the queue's, and the register takes whole words from any thread.
        unsafe {
            entries.records.add(1).write_volatile(order.to_be());
            barrier::before_doorbell();
            entries.uar.add(ARM_REGISTER).cast::<u64>().write_volatile(doorbell.to_be());
            barrier::after_doorbell();
        }
    }
}

/// Whether an entry that [looks](CompletionQueue::look) so is written, and of a send with an immediate.
#[inline(always)]
fn is_message(last: u8) -> bool {
    last & (KIND | FORMAT & !SCATTERED | OWNER) == kind::RECEIVED_WITH_IMM
}

impl Entry {
    #[inline(always)]
    fn sent(&self) -> Option<Wc> {
        let (opcode, wc_flags, byte_len) = match self.code_and_number.to_ne_bytes()[0] {
            code::WRITE => (wc_opcode::WRITE, 0, 0),
            code::WRITE_WITH_IMM => (wc_opcode::WRITE, wc_flag::WITH_IMM, 0),
            code::SEND => (wc_opcode::SEND, 0, 0),
            code::SEND_WITH_IMM => (wc_opcode::SEND, wc_flag::WITH_IMM, 0),
            code::READ => (wc_opcode::READ, 0, u32::from_be(self.len)),
            code::COMPARE_SWAP => (wc_opcode::COMPARE_SWAP, 0, 8),
            code::FETCH_ADD => (wc_opcode::FETCH_ADD, 0, 8),
            // The entry does not tell a bind from an invalidation.
            code::CHANGE_KEY => (wc_opcode::BIND, 0, 0),
            _ => return None,
        };
        Some(Wc { opcode, wc_flags, byte_len, ..Wc::default() })
    }

    #[inline(always)]
    fn received(&self, kind: u8) -> Wc {
        let (source, has_immediate) = (
            u32::from_be(self.grh_level_and_source),
            !matches!(kind, kind::RECEIVED | kind::RECEIVED_WITH_INVALIDATE),
        );
        Wc {
            opcode: match kind {
                kind::WRITTEN_WITH_IMM => wc_opcode::RECV_WRITE_WITH_IMM,
                _ => wc_opcode::RECV,
            },
            byte_len: u32::from_be(self.len),
            imm_data: if has_immediate { self.immediate } else { 0 },
            src_qp: source & NUMBER_MASK,
            wc_flags: (u32::from(has_immediate) * wc_flag::WITH_IMM)
                | (u32::from(source >> 28 & 3 != 0) * wc_flag::GRH),
            pkey_index: u32::from_be(self.immediate) as u16,
            slid: u16::from_be(self.source_lid),
            sl: (source >> 24) as u8 & 0xf,
            dlid_path_bits: self.path_bits & 0x7f,
            ..Wc::default()
        }
    }

    #[cold]
    fn failed(&self) -> Wc {
        let status = match self.syndrome {
            0x01 => status::LOCAL_LENGTH,
            0x02 => status::LOCAL_OPERATION,
            0x04 => status::LOCAL_PROTECTION,
            0x05 => status::FLUSHED,
            0x06 => status::WINDOW_BIND,
            0x10 => status::BAD_RESPONSE,
            0x11 => status::LOCAL_ACCESS,
            0x12 => status::REMOTE_INVALID_REQUEST,
            0x13 => status::REMOTE_ACCESS,
            0x14 => status::REMOTE_OPERATION,
            0x15 => status::RETRY_EXCEEDED,
            0x16 => status::RNR_RETRY_EXCEEDED,
            0x22 => status::REMOTE_ABORTED,
            _ => status::GENERAL,
        };
        Wc { status, vendor_err: self.vendor_syndrome.into(), ..Wc::default() }
    }
}
