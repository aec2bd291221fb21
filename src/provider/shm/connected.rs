//! Carrying out one request of an RC or UC queue pair.
//!
//! A request is complete before the next starts, so a fence has nothing to wait for.

use std::{
    sync::{
        Arc, Weak,
        atomic::{
            AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::{Duration, Instant},
};

use super::{
    client::Waiter,
    inbox::Inbox,
    keys::Grant,
    layout::{Arrivals, Phase, fingerprint},
    link::{Greeting, Link},
    offers::{Claim, UNPROTECTED},
    parts::Shared,
    peer_memory::Window,
    remote::RemoteInbox,
    request::{Request, scatter},
    socket::{MAX_BODY, Message, topic},
    staging::{MAX_FRAGMENT, Record, Staging},
};
use crate::{
    ErrorKind,
    provider::{
        attributes::{Access, QpKind, QpState},
        mapped::{Life, Mapped, place},
        work::{RdmaTarget, opcode, send_flag, status},
    },
    units::{Retry, RnrRetry, RnrTimer},
};

/// Why a request did not succeed.
enum Setback {
    /// The peer does not answer, but may yet.
    Silence,
    /// The peer is gone or has failed.
    Dead,
    /// The peer lives, and has been asked for a mapping or for bytes. It may take any time.
    Fetching,
    /// This process is out of descriptors or address space.
    Shortage,
    NoReceive,
    /// The staging queue is full.
    NoRoom,
    /// The peer refuses it, with this completion status.
    Refused(u32),
}

use Setback::*;

/// What the oldest request has done so far.
#[derive(Default)]
struct Attempt {
    /// The receive that it holds, and the peer's epoch at that time.
    claim: Option<(Claim, u32)>,
    /// The bytes sent, or moved through the socket.
    done: u32,
    /// Marks this request's questions through the socket, once it has begun them.
    serial: Option<u32>,
    silent_since: Option<Instant>,
    short_since: Option<Instant>,
    unready_since: Option<Instant>,
}

pub(super) struct Connection {
    pub link: Arc<Link>,
    pub peer: Arc<Greeting>,
    pub remote: Arc<RemoteInbox>,
    staging: Shared<Staging>,
    /// The queue that this is part of.
    queue: Weak<dyn Waiter>,
    kind: QpKind,
    number: u32,
    /// What the peer's header holds if it is connected to us.
    fingerprint: u64,
    /// The peer's epoch when it last took a request.
    established: u32,
    attempt: Attempt,
}

impl Connection {
    /// `None` if the peer's queue pair is for datagrams.
    pub fn new(
        link: Arc<Link>,
        peer: Arc<Greeting>,
        remote: Arc<RemoteInbox>,
        own: &Inbox,
        queue: Weak<dyn Waiter>,
    ) -> Option<Self> {
        let Arrivals::Connected(staging) = &remote.mailbox.arrivals else { return None };
        Some(Self {
            staging: staging.clone(),
            link,
            peer,
            remote,
            queue,
            kind: own.kind,
            number: own.number,
            fingerprint: fingerprint(own.hub.gid, own.number),
            established: 0,
            attempt: Attempt::default(),
        })
    }

    /// Takes `request` as far as it can go. Returns its status, or `None` if it must be run again.
    pub fn run(&mut self, request: Request<'_>, retry: &Retry) -> Option<u32> {
        let status = match self.try_once(request) {
            Ok(()) => status::SUCCESS,
            Err(NoRoom) => {
                self.link.notify(&self.remote, true);
                return None;
            }
            Err(Fetching) => return None,
            Err(Shortage) => outlasted(&mut self.attempt.short_since, retry.time_to_failure())
                .then_some(status::LOCAL_OPERATION)?,
            // Nobody tells a UC sender that its message was dropped.
            Err(_) if self.kind == QpKind::Uc => status::SUCCESS,
            Err(Dead) => status::RETRY_EXCEEDED,
            Err(Silence) => outlasted(&mut self.attempt.silent_since, retry.time_to_failure())
                .then_some(status::RETRY_EXCEEDED)?,
            Err(NoReceive) => {
                let patience = self.rnr_patience(retry.rnr_retry);
                outlasted(&mut self.attempt.unready_since, patience)
                    .then_some(status::RNR_RETRY_EXCEEDED)?
            }
            Err(Refused(status)) => {
                let why = match status {
                    status::REMOTE_ACCESS => topic::ACCESS_VIOLATION,
                    _ if self.attempt.claim.is_some() => topic::FAILED_RECEIVE,
                    _ => topic::INVALID_REQUEST,
                };
                self.link.fail(&self.remote, self.established, why);
                status
            }
        };
        self.attempt = Attempt::default();
        Some(status)
    }

    fn rnr_patience(&self, retries: RnrRetry) -> Option<Duration> {
        let timer = RnrTimer::new(self.remote.header().rnr_timer.load(Relaxed) as u8);
        (retries != RnrRetry::INFINITE)
            .then(|| timer.unwrap_or_default().duration() * retries.get().into())
    }

    /// The peer's phase, if it takes requests from us.
    fn responder(&mut self) -> Result<Phase, Setback> {
        let header = self.remote.header();
        let phase = header.phase();
        let was_reset = self.attempt.claim.is_some_and(|(_, epoch)| epoch != phase.epoch());
        if self.link.is_gone() || phase.state() == QpState::Error || was_reset {
            if self.attempt.claim.is_some() {
                self.remote.offers.report_orphan();
            }
            return Err(Dead);
        }
        if !phase.receives()
            || header.peer.load(Relaxed) != self.fingerprint
            || header.kind.load(Relaxed) != self.kind as u32
        {
            return Err(Silence);
        }
        if self.established != phase.epoch() {
            self.established = phase.epoch();
            if phase.state() == QpState::Rtr {
                self.link.tell(topic::ESTABLISHED, self.remote.number);
            }
        }
        Ok(phase)
    }

    fn try_once(&mut self, request: Request<'_>) -> Result<(), Setback> {
        let epoch = self.responder()?.epoch();
        match request.wr().opcode {
            opcode::SEND | opcode::SEND_WITH_IMM => self.send(request, epoch),
            opcode::WRITE | opcode::WRITE_WITH_IMM => self.write(request, epoch),
            opcode::READ => self.read(request, epoch),
            _ => self.atomic(request),
        }
    }

    /// The receive for this request, taken only once there is room for a record of `len` bytes.
    fn reserve(&mut self, epoch: u32, len: u32) -> Result<Claim, Setback> {
        if !self.staging.has_room(len) {
            return Err(NoRoom);
        }
        if let Some((claim, _)) = self.attempt.claim {
            return Ok(claim);
        }
        let claim = self.link.claim(&self.remote, epoch).ok_or(NoReceive)?;
        self.attempt.claim = Some((claim, epoch));
        Ok(claim)
    }

    fn stage(&self, request: Request<'_>, record: Record, urgent: bool) -> Result<(), Setback> {
        let end = self.staging.push(record, |payload| {
            // SAFETY: a payload has room for `MAX_FRAGMENT` bytes, and no record is longer.
            unsafe { request.gather(record.offset as usize, payload, record.len as usize) }
        });
        self.link.notify(&self.remote, urgent);
        if has_accepted(&self.remote, &self.staging, record.epoch, end) {
            Ok(())
        } else {
            Err(Dead)
        }
    }

    fn send(&mut self, request: Request<'_>, epoch: u32) -> Result<(), Setback> {
        let total = request.len() as u32;
        loop {
            let offset = self.attempt.done;
            let len = (total - offset).min(MAX_FRAGMENT);
            let claim = self.reserve(epoch, len)?;
            let last = request.last_record(epoch, claim.slot, self.number);
            if claim.capacity == UNPROTECTED || claim.capacity < total {
                // The receiver finds the same fault from the length alone.
                let _ = self.stage(request, last, true);
                return Err(Refused(match claim.capacity {
                    UNPROTECTED => status::REMOTE_OPERATION,
                    _ => status::REMOTE_INVALID_REQUEST,
                }));
            }
            if offset + len == total {
                let solicited = request.has(send_flag::SOLICITED);
                return self.stage(request, Record { offset, len, ..last }, solicited);
            }
            self.stage(request, Record { flags: 0, offset, len, ..last }, false)?;
            self.attempt.done += len;
        }
    }

    fn write(&mut self, request: Request<'_>, epoch: u32) -> Result<(), Setback> {
        // SAFETY: a write's target is of this kind, and any bits are a value of it.
        let target = unsafe { request.wr().target.rdma };
        self.permit(Access::REMOTE_WRITE)?;
        let (key, address, access) = (target.rkey, target.remote_addr, Access::REMOTE_WRITE);
        // The owner may have seen the last bytes, and revoked the key, before its answer is read.
        let is_new = self.attempt.serial.is_none() && request.len() > 0;
        let is_mappable = is_new && self.grant(key, access, address, request)?.mappable;
        let window = is_mappable.then(|| self.window(key, access, address, request)).transpose()?;
        let announced = request.wr().opcode == opcode::WRITE_WITH_IMM;
        let claim = announced.then(|| self.reserve(epoch, 0)).transpose()?;
        let sges = request.sges();
        if let (Some(window), Some(last)) = (window, sges.iter().rposition(|sge| sge.length > 0)) {
            // SAFETY: the window covers the range, the request's memory is readable, and its last
            // piece is not empty.
            unsafe { place(&sges[..last], sges[last], window.locate(address)) };
        } else if request.len() > 0 {
            self.write_through_socket(target, request)?;
        }
        let Some(claim) = claim else { return Ok(()) };
        let record = request.last_record(epoch, claim.slot, self.number);
        self.stage(request, record, request.has(send_flag::SOLICITED))
    }

    fn read(&mut self, request: Request<'_>, epoch: u32) -> Result<(), Setback> {
        // SAFETY: a read's target is of this kind, and any bits are a value of it.
        let target = unsafe { request.wr().target.rdma };
        let (key, address, access) = (target.rkey, target.remote_addr, Access::REMOTE_READ);
        self.permit(access)?;
        if request.len() == 0 {
            return Ok(());
        }
        let mappable = self.grant(key, access, address, request)?.mappable;
        match mappable.then(|| self.window(key, access, address, request)) {
            // SAFETY: the window covers the range, and a read's memory is writable.
            Some(Ok(window)) => unsafe {
                scatter(request.sges(), 0, window.locate(address), request.len() as usize);
            },
            Some(Err(setback @ (Dead | Refused(_)))) => return Err(setback),
            _ if self.read_directly(address, request) => {}
            Some(Err(Fetching)) => return Err(Fetching),
            _ => self.read_through_socket(target, request)?,
        }
        // If the key or the queue pair died meanwhile, the memory may have been put to other use.
        // Checking a key includes the fence that keeps both checks after the copy.
        self.grant(key, access, target.remote_addr, request)?;
        if self.responder()?.epoch() == epoch { Ok(()) } else { Err(Dead) }
    }

    fn read_directly(&self, mut address: u64, request: Request<'_>) -> bool {
        request.sges().iter().all(|sge| {
            let from = address;
            address = from.wrapping_add(sge.length.into());
            // SAFETY: a read's memory is writable.
            unsafe {
                self.peer.memory.read_directly(from, sge.addr as *mut u8, sge.length as usize)
            }
        })
    }

    /// A probe cannot foresee every refusal of a direct read: the peer may be in another PID
    /// namespace, say. Its service thread can always copy for us.
    #[cold]
    fn read_through_socket(
        &mut self,
        from: RdmaTarget,
        request: Request<'_>,
    ) -> Result<(), Setback> {
        while let Some(question) = self.next_question(topic::READ, from, request) {
            let bytes = self.fetched(self.link.ask(question, Vec::new, &self.queue))?;
            // SAFETY: the length is that of `bytes`, and a read's memory is writable.
            unsafe {
                scatter(request.sges(), self.attempt.done as usize, bytes.as_ptr(), bytes.len())
            };
            self.attempt.done += question.len;
        }
        Ok(())
    }

    /// Memory that will return to the peer's program is never mapped here, where a process that was
    /// stopped could write it afterwards. The peer's service thread writes it.
    #[cold]
    fn write_through_socket(
        &mut self,
        to: RdmaTarget,
        request: Request<'_>,
    ) -> Result<(), Setback> {
        while let Some(question) = self.next_question(topic::WRITE, to, request) {
            let body = || {
                let mut bytes = vec![0; question.len as usize];
                // SAFETY: the vector has that length.
                unsafe {
                    request.gather(self.attempt.done as usize, bytes.as_mut_ptr(), bytes.len())
                };
                bytes
            };
            self.fetched(self.link.ask(question, body, &self.queue))?;
            self.attempt.done += question.len;
        }
        Ok(())
    }

    /// For the next part of a request that the peer's service thread carries out.
    fn next_question(
        &mut self,
        topic: u16,
        target: RdmaTarget,
        request: Request<'_>,
    ) -> Option<Message> {
        let serial = *self.attempt.serial.get_or_insert_with(|| self.link.hub.serial());
        let len = (request.len() as u32 - self.attempt.done).min(MAX_BODY as u32);
        let address = target.remote_addr.wrapping_add(self.attempt.done.into());
        (len != 0).then_some(Message { serial, address, len, ..Message::new(topic, target.rkey) })
    }

    /// # Safety
    /// `len` bytes at `to` may be written.
    pub unsafe fn read_now(&self, from: RdmaTarget, to: *mut u8, len: usize) -> bool {
        let RdmaTarget { remote_addr: address, rkey: key } = from;
        let Ok(entry) = self.peer.memory.key(key) else { return false };
        let domain = self.remote.header().domain.load(Relaxed);
        let allows = |grant: &Grant| grant.allows(domain, Access::REMOTE_READ, address, len as u64);
        let grant = entry.grant(key).filter(|grant| allows(grant) && !self.link.is_gone());
        let Some(grant) = grant else { return false };
        let window = grant.mappable.then(|| self.link.window(key, None).ok()?).flatten();
        // SAFETY: the caller's contract, and the window covers the range.
        let copied = unsafe {
            match window.filter(|window| allows(&window.grant)) {
                Some(window) => {
                    to.copy_from(window.locate(address), len);
                    true
                }
                None => self.peer.memory.read_directly(address, to, len),
            }
        };
        // A peer that has stopped its queue pair may be writing the memory again.
        copied
            && entry.is_live(key)
            && self.remote.header().phase().receives()
            && !self.link.is_gone()
    }

    fn atomic(&mut self, request: Request<'_>) -> Result<(), Setback> {
        // SAFETY: an atomic's target is of this kind, and any bits are a value of it.
        let target = unsafe { request.wr().target.atomic };
        self.permit(Access::REMOTE_ATOMIC)?;
        if !target.remote_addr.is_multiple_of(8) {
            return Err(Refused(status::REMOTE_INVALID_REQUEST));
        }
        let (key, address, access) = (target.rkey, target.remote_addr, Access::REMOTE_ATOMIC);
        let operands = [request.wr().opcode.into(), target.compare_add, target.swap];
        // One that was asked for may have happened, whatever has become of its key since.
        let before = if self.attempt.serial.is_none()
            && self.grant(key, access, address, request)?.mappable
        {
            let window = self.window(key, access, address, request)?;
            // SAFETY: the window covers the request's length, which is 8.
            unsafe { apply(window.locate(address), operands) }
                .ok_or(Refused(status::REMOTE_ACCESS))?
        } else {
            let target = RdmaTarget { remote_addr: address, rkey: key };
            let question = self.next_question(topic::ATOMIC, target, request).ok_or(Dead)?;
            let body = || bytemuck::bytes_of(&operands).to_vec();
            bytemuck::pod_read_unaligned(&self.fetched(self.link.ask(
                question,
                body,
                &self.queue,
            ))?)
        };
        // SAFETY: the source is a local of 8 bytes, and an atomic's memory is writable.
        unsafe { scatter(request.sges(), 0, (&raw const before).cast(), 8) };
        Ok(())
    }

    /// Checks that the peer's queue pair allows this kind of request.
    fn permit(&self, access: Access) -> Result<(), Setback> {
        let allowed = Access(self.remote.header().access.load(Relaxed)).contains(access);
        if allowed { Ok(()) } else { Err(Refused(status::REMOTE_INVALID_REQUEST)) }
    }

    fn check(&self, grant: &Grant, access: Access, address: u64, request: Request<'_>) -> bool {
        grant.allows(self.remote.header().domain.load(Relaxed), access, address, request.len())
    }

    fn grant(
        &self,
        key: u32,
        access: Access,
        address: u64,
        request: Request<'_>,
    ) -> Result<Grant, Setback> {
        let grant = self.peer.memory.key(key).map_err(|_| Shortage)?.grant(key);
        let grant = grant.filter(|grant| self.check(grant, access, address, request));
        grant.ok_or(Refused(status::REMOTE_ACCESS))
    }

    /// A mapping that covers the request's length from `address`.
    fn window(
        &self,
        key: u32,
        access: Access,
        address: u64,
        request: Request<'_>,
    ) -> Result<Arc<Window>, Setback> {
        self.grant(key, access, address, request)?;
        let window = self.fetched(self.link.window(key, Some(&self.queue)))?;
        // The peer can rewrite its table, but not what we kept when we mapped the region.
        let covered = self.check(&window.grant, access, address, request);
        covered.then_some(window).ok_or(Refused(status::REMOTE_ACCESS))
    }

    #[inline]
    fn fetched<T>(&self, answer: crate::Result<Option<T>>) -> Result<T, Setback> {
        match answer {
            Ok(found) => found.ok_or(Fetching),
            Err(_) if self.link.is_gone() => Err(Dead),
            Err(error) if error.kind() == ErrorKind::PeerFailed => {
                Err(Refused(status::REMOTE_ACCESS))
            }
            Err(_) => Err(Shortage),
        }
    }

    /// The mapping of a region, if it allows `access` and has come.
    pub fn map(&mut self, target: RdmaTarget, access: Access) -> Option<Mapped> {
        let RdmaTarget { remote_addr: address, rkey: key } = target;
        self.responder().ok()?;
        self.permit(access).ok()?;
        let entry = self.peer.memory.key(key).ok()?;
        entry.grant(key).filter(|grant| grant.mappable)?;
        let window = self.link.window(key, None).ok()??;
        let (grant, domain) = (window.grant, self.remote.header().domain.load(Relaxed));
        grant.allows(domain, access, address, 0).then_some(())?;
        let allowed = Access(grant.access.0 & self.remote.header().access.load(Relaxed));
        let (here, life) =
            (window.locate(grant.start), Life::new(key, &entry.key, &self.link.gone));
        let owner = Box::new((window, self.peer.clone(), self.link.clone()));
        // SAFETY: a window maps all that it grants, and the other two keep what `life` looks at.
        Some(unsafe { Mapped::new((grant.start, grant.len), here, allowed, life, owner) })
    }
}

/// Carries out the atomic with this opcode and operands. `None` if the word is not aligned.
///
/// # Safety
/// Eight bytes at `word` may be written, and no reference to plain bytes covers them.
pub(super) unsafe fn apply(word: *mut u8, [code, compare_add, swap]: [u64; 3]) -> Option<u64> {
    // SAFETY: the caller's contract, and it is aligned.
    let word =
        word.cast::<u64>().is_aligned().then(|| unsafe { AtomicU64::from_ptr(word.cast()) })?;
    Some(match code == u64::from(opcode::FETCH_ADD) {
        true => word.fetch_add(compare_add, SeqCst),
        false => word.compare_exchange(compare_add, swap, SeqCst, SeqCst).unwrap_or_else(|it| it),
    })
}

/// After [`Link::notify`]: whether the record that ends at `end` will be received.
#[inline]
pub(super) fn has_accepted(remote: &RemoteInbox, staging: &Staging, epoch: u32, end: u64) -> bool {
    let phase = remote.header().phase();
    if phase.epoch() == epoch && phase.receives() {
        return true;
    }
    remote.offers.report_orphan();
    staging.was_delivered(end)
}

/// Whether a condition first seen at `since`, or now, has lasted for `limit`; `None` is no limit.
fn outlasted(since: &mut Option<Instant>, limit: Option<Duration>) -> bool {
    limit.is_some_and(|limit| since.get_or_insert_with(Instant::now).elapsed() >= limit)
}
