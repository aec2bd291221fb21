//! Sending on UD, where any number of processes write to one staging queue.

use std::{
    ffi::c_void,
    mem::MaybeUninit,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use super::{
    device::Device,
    inbox::Inbox,
    layout::Mailbox,
    link::Link,
    remote::RemoteInbox,
    request::Request,
    staging::{Record, flag},
};
use crate::{
    provider::{
        AddressHandle,
        attributes::{GlobalRoute, QpKind},
        work::{GRH_BYTES, send_flag},
    },
    units::Gid,
};

/// How long a writer waits for another, which may be stopped, before it drops its datagram.
const LOCK_PATIENCE: Duration = Duration::from_millis(50);

/// A Q_Key with this bit stands for the sending queue pair's own.
const OWN_QKEY: u32 = 1 << 31;

pub(super) struct Address {
    link: Arc<Link>,
    /// The global route header, but for its payload length.
    header: [u8; GRH_BYTES],
    _device: Arc<Device>,
}

impl Address {
    pub fn new(device: Arc<Device>, link: Arc<Link>, route: GlobalRoute) -> Self {
        let first = 6 << 28 | u32::from(route.traffic_class) << 20 | route.flow_label & 0xf_ffff;
        let mut header = [0; GRH_BYTES];
        header[..4].copy_from_slice(&first.to_be_bytes());
        // The next header is InfiniBand's transport header.
        header[6..8].copy_from_slice(&[0x1b, route.hop_limit]);
        header[8..24].copy_from_slice(&device.hub.gid.to_bytes());
        header[24..].copy_from_slice(&route.gid.to_bytes());
        Self { link, header, _device: device }
    }
}

impl AddressHandle for Address {
    fn raw(&self) -> *mut c_void {
        std::ptr::from_ref(self).cast_mut().cast()
    }
}

/// The route to the sender of a datagram that came with `header`.
pub(super) fn route_back(header: &[u8; GRH_BYTES]) -> GlobalRoute {
    let first = u32::from_be_bytes(std::array::from_fn(|index| header[index]));
    GlobalRoute {
        gid: Gid::from_bytes(std::array::from_fn(|index| header[8 + index])),
        source_gid_index: 0,
        hop_limit: u8::MAX,
        traffic_class: (first >> 20) as u8,
        flow_label: first & 0xf_ffff,
    }
}

/// Stages a datagram of at most the MTU, or returns `None` having dropped it.
///
/// # Safety
/// The request's address handle is a live [`Address`].
pub(super) unsafe fn send(request: Request<'_>, sender: &Inbox) -> Option<()> {
    // SAFETY: any bits are a value of the target; the handle is the caller's contract.
    let (target, address) = unsafe {
        let target = request.wr().target.ud;
        (target, &*target.ah.cast::<Address>())
    };
    let link = Some(&*address.link).filter(|link| !link.is_gone())?;
    let remote = link.datagram_inbox(target.remote_qpn).ok()?;
    let qkey = match target.remote_qkey & OWN_QKEY {
        0 => target.remote_qkey,
        _ => sender.header().qkey.load(Relaxed),
    };
    let (header, staging) = (remote.header(), &remote.mailbox.staging);
    let phase = header.phase();
    if !phase.receives()
        || header.kind.load(Relaxed) != QpKind::Ud as u32
        || header.qkey.load(Relaxed) != qkey
    {
        return None;
    }

    let (epoch, len) = (phase.epoch(), request.len() as usize);
    let turn = Turn::take(&remote.mailbox)?;
    let reported = report_dead_writer(&remote, epoch);
    let has_room = staging.has_room((GRH_BYTES + len) as u32);
    let Some(claim) = has_room.then(|| remote.claim(link, epoch)).flatten() else {
        drop(turn);
        if reported || !has_room {
            remote.notify(link, true);
        }
        return None;
    };
    let last = request.last_record(epoch, claim.slot, sender.number);
    let record = Record { offset: 0, len: (GRH_BYTES + len) as u32, ..last };
    let mut route = address.header;
    route[4..6].copy_from_slice(&(len as u16).to_be_bytes());
    // SAFETY: a payload has room for far more than a route header and the MTU.
    let end = staging.push(record, |payload| unsafe {
        payload.copy_from_nonoverlapping(route.as_ptr(), GRH_BYTES);
        request.gather(0, payload.add(GRH_BYTES), len);
    });
    drop(turn);
    remote.notify(link, request.has(send_flag::SOLICITED) || claim.capacity < record.len);
    remote.has_accepted(epoch, end).then_some(())
}

/// Tells the owner to take back the receive that a dead writer may have claimed.
fn report_dead_writer(remote: &RemoteInbox, epoch: u32) -> bool {
    let staging = &remote.mailbox.staging;
    let due = remote.header().writer_died.load(Relaxed) != 0 && staging.has_room(0);
    if due {
        let offset = remote.offers().frontier() as u32;
        staging.push(Record { flags: flag::WRITER_DIED, epoch, offset, ..Record::default() }, drop);
        remote.header().writer_died.store(0, Relaxed);
    }
    due
}

/// Makes the writers' lock of a mailbox that no peer has yet.
pub(super) fn prepare(mailbox: &Mailbox) {
    let mut attributes = MaybeUninit::uninit();
    // SAFETY: the attributes are initialised first and destroyed last, and nobody uses the mutex.
    unsafe {
        libc::pthread_mutexattr_init(attributes.as_mut_ptr());
        libc::pthread_mutexattr_setpshared(attributes.as_mut_ptr(), libc::PTHREAD_PROCESS_SHARED);
        libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
        libc::pthread_mutex_init(mailbox.writers.get(), attributes.as_ptr());
        libc::pthread_mutexattr_destroy(attributes.as_mut_ptr());
    }
}

/// The right to write to a UD queue pair's staging queue.
pub(super) struct Turn<'a>(&'a Mailbox);

impl<'a> Turn<'a> {
    pub fn take(mailbox: &'a Mailbox) -> Option<Self> {
        let mutex = mailbox.writers.get();
        // SAFETY: the owner prepared the mutex, and it stays mapped while the turn lasts.
        let mut outcome = unsafe { libc::pthread_mutex_trylock(mutex) };
        if outcome == libc::EBUSY {
            let until = SystemTime::UNIX_EPOCH.elapsed().ok()? + LOCK_PATIENCE;
            let until =
                libc::timespec { tv_sec: until.as_secs() as _, tv_nsec: until.subsec_nanos() as _ };
            // SAFETY: as above, and the time is a local.
            outcome = unsafe { libc::pthread_mutex_timedlock(mutex, &until) };
        }
        if outcome == libc::EOWNERDEAD {
            mailbox.staging.repair();
            mailbox.header.writer_died.store(1, Relaxed);
            // SAFETY: this thread holds the mutex.
            unsafe { libc::pthread_mutex_consistent(mutex) };
        }
        matches!(outcome, 0 | libc::EOWNERDEAD).then(|| Self(mailbox))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread holds the mutex.
        unsafe { libc::pthread_mutex_unlock(self.0.writers.get()) };
    }
}
