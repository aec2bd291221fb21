//! The receiving half of a queue pair: its state, and turning staged records into completions.

use std::{
    collections::VecDeque,
    ffi::{c_int, c_void},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU32, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
};

use parking_lot::Mutex;

use super::{
    MAX_QP_WR,
    cells::Cells,
    hub::Hub,
    layout::{Arrivals, Header, Mailbox, Phase},
    offers::UNPROTECTED,
    recv_queue::{Receives, RecvQueue},
    request::scatter,
    seat::{Output, Seat},
    staging::{self, MAX_FRAGMENT, Presence, Record, Staging, flag},
};
use crate::provider::{
    attributes::{Event, QpKind, QpState},
    work::{RecvPoster, RecvWr, Wc, status, wc_flag, wc_opcode},
};

pub(super) struct Inbox {
    pub hub: Arc<Hub>,
    pub number: u32,
    pub kind: QpKind,
    pub domain: u32,
    pub seat: Seat,
    mailbox: Mailbox,
    /// That of the mailbox, while a peer may still come for it.
    file: Mutex<Option<OwnedFd>>,
    pub connects_once: AtomicBool,
    /// Its lock also guards `head` and `accepting`, so no buffer is written after [`Inbox::stop`].
    pub queue: Arc<RecvQueue>,
    /// The position of the next record.
    head: AtomicU64,
    /// The epoch whose records are delivered, or 0.
    accepting: AtomicU32,
    /// The ids of receives that were flushed and are not yet polled.
    flushed: Mutex<VecDeque<u64>>,
}

impl Inbox {
    pub fn new(
        number: u32,
        kind: QpKind,
        domain: u32,
        seat: Seat,
        (mailbox, file): (Mailbox, OwnedFd),
        queue: Arc<RecvQueue>,
    ) -> Self {
        let header = &mailbox.header;
        header.domain.store(domain, Relaxed);
        header.doorbell.store(seat.bell.index, Relaxed);
        header.member.store(seat.member, Relaxed);
        let (hub, file) = (seat.bell.hub.clone(), Mutex::new(Some(file)));
        let (head, accepting, flushed, connects_once) = Default::default();
        let inbox = Self {
            hub,
            number,
            kind,
            domain,
            seat,
            mailbox,
            file,
            connects_once,
            queue,
            head,
            accepting,
            flushed,
        };
        inbox.reset();
        inbox
    }

    #[inline]
    pub fn header(&self) -> &Header {
        &self.mailbox.header
    }

    #[inline]
    pub fn state(&self) -> QpState {
        self.header().phase().state()
    }

    /// Gives `send` the files that a sender must map, if they are still open.
    pub fn hand_over<T>(&self, send: impl FnOnce(&[BorrowedFd<'_>]) -> T) -> Option<T> {
        let file = self.file.lock();
        let mut files = vec![self.hub.directory_file.as_fd(), file.as_ref()?.as_fd()];
        files.extend(self.queue.shared_file());
        Some(send(&files))
    }

    pub fn on_connected(&self) {
        self.file.lock().take_if(|_| self.connects_once.load(SeqCst));
    }

    /// Frees what the client `writer`, which is gone, may have held.
    pub fn on_writer_gone(&self, writer: u32) {
        if let Arrivals::Datagrams(cells) = &self.mailbox.arrivals {
            let _receives = self.queue.lock();
            cells.reclaim(writer, self.head.load(Relaxed));
        }
    }

    fn shares_receives(&self) -> bool {
        self.queue.shared_file().is_some()
    }

    /// What shows that a message has arrived. It holds until the next poll or reset.
    #[inline]
    pub fn presence(&self) -> Presence {
        let head = self.head.load(Relaxed);
        match &self.mailbox.arrivals {
            Arrivals::Connected(staging) => Presence { word: staging.presence(head), absent: 0 },
            Arrivals::Datagrams(cells) => cells.presence(head),
        }
    }

    /// Lets in as many datagrams as there are receives. How many a shared queue has for us is not
    /// known, so there the poll drops what finds none.
    #[inline]
    fn allow_datagrams(&self, receives: &Receives<'_>) {
        let Arrivals::Datagrams(cells) = &self.mailbox.arrivals else { return };
        if self.shares_receives() {
            return cells.allow(u64::MAX, 0);
        }
        let (count, shortest) = receives.posted_room();
        cells.allow(self.head.load(Relaxed) + count as u64, shortest);
    }

    /// Enters the error state. What is staged is still delivered, and the rest then flushed.
    #[cold]
    pub fn fail(&self) {
        if self.header().enter(QpState::Error, |phase| phase.state() != QpState::Error) {
            self.announce_failure();
        }
    }

    pub fn announce_failure(&self) {
        self.seat.ring();
        self.seat.bell.alert(true);
        if self.shares_receives() {
            self.hub.raise(Event::LastWqeReached(self.number));
        }
    }

    /// Starts a new epoch, with nothing posted.
    pub fn reset(&self) {
        let epoch = self.hub.serial();
        let mut receives = self.stop(Phase::new(epoch, QpState::Reset));
        receives.admit(epoch);
        self.accepting.store(epoch, Relaxed);
        if let Arrivals::Datagrams(cells) = &self.mailbox.arrivals {
            // They would count against the receives of the new epoch.
            for _ in 0..cells.waiting(self.head.load(Relaxed)).count() {
                cells.pop(self.head.fetch_add(1, Relaxed), |_, _| ());
            }
        }
        self.allow_datagrams(&receives);
        // A poll clears away the records of the last epoch.
        self.seat.ring();
    }

    pub fn destroy(&self) {
        self.stop(Phase::new(0, QpState::Error));
        *self.file.lock() = None;
    }

    fn stop(&self, phase: Phase) -> Receives<'_> {
        let mut receives = self.queue.lock();
        self.header().phase.store(phase.0, SeqCst);
        self.stop_accepting(&mut receives);
        if !self.shares_receives() {
            receives.withdraw();
        }
        self.flushed.lock().clear();
        receives
    }

    fn stop_accepting(&self, receives: &mut Receives<'_>) {
        let epoch = self.accepting.swap(0, Relaxed);
        receives.dismiss(epoch);
        if epoch != 0 && self.shares_receives() {
            receives.take_back_orphans();
        }
    }

    /// Hands over completions, and says whether the next poll must come back.
    #[inline]
    pub fn poll(&self, output: &mut Output<'_>) -> bool {
        let receives = &mut self.queue.lock();
        // Read first: whatever a sender was told is accepted was staged before the failure.
        let failed = self.state() == QpState::Error;
        let again = match &self.mailbox.arrivals {
            Arrivals::Connected(staging) => self.poll_staging(staging, receives, output),
            Arrivals::Datagrams(cells) => self.poll_cells(cells, receives, output),
        };
        again || failed && self.flush(receives, output)
    }

    #[inline]
    fn poll_staging(
        &self,
        staging: &Staging,
        receives: &mut Receives<'_>,
        output: &mut Output<'_>,
    ) -> bool {
        let start = self.head.load(Relaxed);
        let mut head = start;
        while let Some(record) = staging.peek(head) {
            // A writer that keeps pace must not hold the caller for ever.
            if output.room() == 0 || head - start >= staging::CAPACITY {
                return true;
            }
            let delivered = record.epoch == self.accepting.load(Relaxed);
            if self.take(receives, record, staging.payload(head), output).is_none() {
                staging.truncate(head);
                self.hub.raise(Event::QpFatal(self.number));
                self.abort(receives);
                return true;
            }
            head = record.end(head);
            self.head.store(head, Relaxed);
            staging.release(head, delivered);
        }
        false
    }

    fn poll_cells(
        &self,
        cells: &Cells,
        receives: &mut Receives<'_>,
        output: &mut Output<'_>,
    ) -> bool {
        // Each round fills a place of the output or drops a datagram, so the bound is seldom met.
        for _ in 0..MAX_QP_WR {
            let (head, room) = (self.head.load(Relaxed), output.room());
            if room == 0 {
                return cells.waiting(head).next().is_some();
            }
            let deliver = |record: Record, payload| {
                if record.epoch == self.accepting.load(Relaxed)
                    && record.epoch != 0
                    && let Some(slot) = receives.claim(record.epoch)
                {
                    let flags = record.flags & flag::IMMEDIATE | flag::PRESENT | flag::LAST;
                    self.take(receives, Record { flags, slot, ..record }, payload, output);
                }
            };
            if !cells.pop(head, deliver) {
                return false;
            }
            self.head.store(head + 1, Relaxed);
            if output.room() == room {
                self.allow_datagrams(receives);
            }
        }
        true
    }

    /// Acts on one record; `None` if it makes no sense.
    #[inline]
    fn take(
        &self,
        receives: &mut Receives<'_>,
        record: Record,
        payload: *const u8,
        output: &mut Output<'_>,
    ) -> Option<()> {
        let has = |flag| record.flags & flag != 0;
        if record.len > MAX_FRAGMENT || !has(flag::PRESENT) {
            return None;
        }
        if record.epoch != self.accepting.load(Relaxed) || record.epoch == 0 {
            return Some(());
        }
        let (slot, sges) = receives.get(record.slot)?;
        let end = record.offset.checked_add(record.len)?;
        let status = if has(flag::WRITE) {
            status::SUCCESS
        } else if slot.capacity == UNPROTECTED {
            status::LOCAL_PROTECTION
        } else if end > slot.capacity {
            status::LOCAL_LENGTH
        } else {
            // SAFETY: a staging queue or a cell has that many bytes there, and the buffers are
            // ours while posted.
            unsafe { scatter(sges, record.offset as usize, payload, record.len as usize) };
            if !has(flag::LAST) {
                return Some(());
            }
            status::SUCCESS
        };
        receives.remove(record.slot);
        let immediate = if has(flag::IMMEDIATE) { wc_flag::WITH_IMM } else { 0 };
        output.push(Wc {
            wr_id: slot.wr_id,
            status,
            opcode: if has(flag::WRITE) { wc_opcode::RECV_WRITE_WITH_IMM } else { wc_opcode::RECV },
            byte_len: end,
            imm_data: record.immediate,
            qp_num: self.number,
            src_qp: record.source,
            wc_flags: immediate | if self.kind == QpKind::Ud { wc_flag::GRH } else { 0 },
            ..Wc::default()
        });
        if status != status::SUCCESS {
            self.abort(receives);
        }
        Some(())
    }

    /// Fails, and drops whatever else is staged.
    #[cold]
    fn abort(&self, receives: &mut Receives<'_>) {
        self.fail();
        self.stop_accepting(receives);
        self.seat.ring();
    }

    #[cold]
    fn flush(&self, receives: &mut Receives<'_>, output: &mut Output<'_>) -> bool {
        self.stop_accepting(receives);
        if self.shares_receives() {
            return false;
        }
        let mut flushed = self.flushed.lock();
        while output.room() > 0 {
            if flushed.is_empty() {
                *flushed = receives.withdraw().into();
            }
            let Some(wr_id) = flushed.pop_front() else { return false };
            let (status, opcode) = (status::FLUSHED, wc_opcode::RECV);
            output.push(Wc { wr_id, status, opcode, qp_num: self.number, ..Wc::default() });
        }
        true
    }

    pub fn poster(&self) -> RecvPoster {
        RecvPoster { post, queue: ptr::from_ref(self).cast_mut().cast() }
    }
}

unsafe extern "C" fn post(
    queue: *mut c_void,
    chain: *mut RecvWr,
    refused: *mut *mut RecvWr,
) -> c_int {
    // SAFETY: `queue` is from `Inbox::poster`, and the rest is the contract of posting.
    unsafe {
        let inbox = &*queue.cast::<Inbox>();
        if inbox.shares_receives() || inbox.state() == QpState::Reset {
            *refused = chain;
            return libc::EINVAL;
        }
        let mut receives = inbox.queue.lock();
        let errno = receives.post(chain, refused);
        inbox.allow_datagrams(&receives);
        drop(receives);
        if inbox.state() == QpState::Error {
            inbox.announce_failure();
        }
        errno
    }
}
