//! A queue pair's life: making its two halves, its state machine, and its end.

use std::sync::{
    Arc,
    atomic::Ordering::{Relaxed, SeqCst},
};

use super::{
    MAX_INLINE, MAX_QP, MAX_QP_WR, MAX_SGE,
    checks::{check_limit, check_port, destination, reserved},
    connected::Connection,
    cq::{Cq, Member},
    device::Device,
    inbox::Inbox,
    layout::{Header, Mailbox, Phase, fingerprint},
    offers::Offers,
    parts::Parts,
    recv_queue::RecvQueue,
    send_queue::SendQueue,
    shared_queue::Srq,
    socket::topic,
};
use crate::{
    Error, ErrorKind, Result,
    provider::{
        QpSpec, QueuePair,
        attributes::{Access, QpCapacity, QpKind, QpState, RemoteQp, Transition},
        mapped::Mapped,
        work::{RdmaTarget, RecvPoster, SendPoster},
    },
    units::{Gid, Lid, Retry},
};

pub(super) struct Qp {
    sends: Arc<SendQueue>,
    inbox: Arc<Inbox>,
    send_cq: Arc<Cq>,
    recv_cq: Arc<Cq>,
    device: Arc<Device>,
}

impl Qp {
    pub fn new(device: Arc<Device>, domain: u32, spec: &QpSpec<'_>) -> Result<Self> {
        let send_cq = device.own(spec.send_cq.clone(), "completion queue", |cq: &Cq| &cq.device)?;
        let recv_cq = device.own(spec.recv_cq.clone(), "completion queue", |cq: &Cq| &cq.device)?;
        let srq = spec
            .srq
            .map(|srq| device.own(srq.clone(), "shared receive queue", |srq: &Srq| &srq.device))
            .transpose()?;
        let capacity = grant(spec.capacity, srq.is_some())?;
        let hub = &device.hub;
        let depth = srq.as_ref().map_or(capacity.recv_depth, |srq| srq.queue.depth);
        let own_offers = if srq.is_some() { 0 } else { Offers::bytes(depth) };
        let (mut parts, file) = Parts::create(Mailbox::bytes(spec.kind, depth) + own_offers)?;
        let header = parts.take::<Header>()?;
        header.kind.store(spec.kind as u32, Relaxed);
        header.depth.store(depth, Relaxed);
        let mailbox = (Mailbox::new(header, &mut parts)?, file);
        let receives = match srq {
            Some(srq) => srq.queue.clone(),
            None => {
                Arc::new(RecvQueue::new(hub.clone(), &mut parts, domain, depth, capacity.recv_sge)?)
            }
        };
        let completions = reserved(capacity.send_depth)?.into();
        let number = device.take_qp_number().ok_or_else(|| {
            let message = format!("cannot create a queue pair on shm: all {MAX_QP} are in use");
            Error::new(ErrorKind::Exhausted, message)
        })?;

        let seat = recv_cq.reserve();
        let inbox = Arc::new(Inbox::new(number, spec.kind, domain, seat, mailbox, receives));
        let sends =
            Arc::new(SendQueue::new(inbox.clone(), send_cq.reserve(), capacity, completions));
        recv_cq.occupy(&inbox.seat, Member::Receives { inbox: inbox.clone(), rings: 0 });
        send_cq.occupy(&sends.seat, Member::Sends(sends.clone()));
        device.registry.inboxes.lock().insert(number, inbox.clone());
        Ok(Self { sends, inbox, send_cq, recv_cq, device })
    }

    /// `None` if nobody is there, which the first request will report, as on an adapter.
    fn reach(&self, gid: Gid, number: u32) -> Result<Option<Connection>> {
        let connection = self.device.link_to(gid).and_then(|link| {
            let (remote, peer) = (link.await_inbox(number)?, link.await_greeting()?);
            link.tell(topic::CONNECTED, number);
            Ok(Connection::new(
                link,
                peer,
                remote,
                &self.inbox,
                Arc::<SendQueue>::downgrade(&self.sends),
            ))
        });
        match connection {
            Err(error) if error.kind() == ErrorKind::PeerFailed => Ok(None),
            other => other,
        }
    }

    fn connect(&self, remote: Option<&RemoteQp>) -> Result<()> {
        if self.inbox.kind == QpKind::Ud {
            return Ok(());
        }
        let remote = remote.ok_or_else(|| {
            Error::invalid("cannot connect a queue pair on shm: no remote queue pair is given")
        })?;
        let gid = destination(&remote.path)?.gid;
        let connection = self.reach(gid, remote.number)?;
        let mut sends = self.sends.lock();
        sends.connect(connection);
        sends.retry().min_rnr_timer = remote.min_rnr_timer;
        self.inbox.header().rnr_timer.store(remote.min_rnr_timer.get().into(), Relaxed);
        self.inbox.header().peer.store(fingerprint(gid, remote.number), Relaxed);
        Ok(())
    }

    /// Goes from one of the states `from` to `to`, once `prepare` has succeeded.
    fn step(&self, from: &[QpState], to: QpState, prepare: impl Fn() -> Result<()>) -> Result<()> {
        let (header, allowed) = (self.inbox.header(), |phase: Phase| from.contains(&phase.state()));
        if allowed(header.phase()) {
            prepare()?;
            // A peer can fail a queue pair in RTR at any time. That then came just after this step.
            header.enter(to, allowed);
            return Ok(());
        }
        let (number, state) = (self.inbox.number, self.inbox.state());
        Err(Error::invalid(format!(
            "cannot move queue pair {number} on shm from {state:?} to {to:?}"
        )))
    }
}

fn grant(asked: QpCapacity, shares_receives: bool) -> Result<QpCapacity> {
    let limited = |what, asked, max| check_limit("a queue pair", what, asked, max);
    let receives =
        |what, asked, max| if shares_receives { Ok(0) } else { limited(what, asked, max) };
    Ok(QpCapacity {
        send_depth: limited("sends", asked.send_depth, MAX_QP_WR)?,
        recv_depth: receives("receives", asked.recv_depth, MAX_QP_WR)?,
        send_sge: limited("pieces in a send", asked.send_sge, MAX_SGE as u32)?,
        recv_sge: receives("pieces in a receive", asked.recv_sge, MAX_SGE as u32)?,
        inline: asked.inline.min(MAX_INLINE),
    })
}

impl QueuePair for Qp {
    fn number(&self) -> u32 {
        self.inbox.number
    }

    fn capacity(&self) -> QpCapacity {
        self.sends.capacity
    }

    fn map(&self, target: RdmaTarget, access: Access) -> Option<Mapped> {
        self.sends.lock().map(target, access)
    }

    unsafe fn read_now(&self, from: RdmaTarget, to: *mut u8, len: usize) -> bool {
        // SAFETY: the caller's contract.
        unsafe { self.sends.lock().read_now(from, to, len) }
    }

    fn connect_once(&self) {
        self.inbox.connects_once.store(true, SeqCst);
    }

    fn send_poster(&self) -> SendPoster {
        self.sends.poster()
    }

    fn recv_poster(&self) -> RecvPoster {
        self.inbox.poster()
    }

    fn modify(&self, transition: &Transition) -> Result<()> {
        use QpState::*;
        self.device.hub.check_owner("change a queue pair")?;
        match *transition {
            Transition::Init { port, pkey_index, access, qkey } => {
                self.step(&[Reset, Init], Init, || {
                    check_port(port)?;
                    if pkey_index != 0 {
                        let message = format!("shm has no P_Key {pkey_index}: its only index is 0");
                        return Err(crate::Error::invalid(message));
                    }
                    self.inbox.header().access.store(access.0, SeqCst);
                    self.inbox.header().qkey.store(qkey, SeqCst);
                    Ok(())
                })
            }
            Transition::Rtr(remote) => self.step(&[Init], Rtr, || self.connect(remote.as_ref())),
            Transition::Rts { retry, .. } => self.step(&[Rtr, Rts, SendError], Rts, || {
                let mut sends = self.sends.lock();
                *sends.retry() = retry.with_min_rnr_timer(sends.retry().min_rnr_timer);
                Ok(())
            }),
            Transition::Error => {
                // Under the lock, so that no request is in mid-transfer once this returns.
                let _sends = self.sends.lock();
                self.inbox.fail();
                Ok(())
            }
            Transition::Reset => {
                let mut sends = self.sends.lock();
                self.inbox.reset();
                sends.reset();
                Ok(())
            }
        }
    }

    fn state(&self) -> Result<QpState> {
        Ok(self.inbox.state())
    }

    fn retry(&self) -> Result<Retry> {
        Ok(*self.sends.lock().retry())
    }

    fn in_order(&self) -> Option<bool> {
        Some(self.inbox.state() == QpState::Rts)
    }

    fn attach_multicast(&self, group: Gid, _: Lid) -> Result<()> {
        let message = format!("cannot join {group}: shm has no multicast");
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    fn detach_multicast(&self, group: Gid, _: Lid) -> Result<()> {
        let message = format!("cannot leave {group}: shm has no multicast");
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    fn destroy(self: Box<Self>) -> Result<()> {
        self.device.hub.check_owner("destroy a queue pair")
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        if self.device.hub.is_inherited() {
            return;
        }
        self.device.registry.inboxes.lock().remove(&self.inbox.number);
        self.sends.lock().reset();
        self.inbox.destroy();
        self.send_cq.vacate(&self.sends.seat);
        self.recv_cq.vacate(&self.inbox.seat);
        self.device.release_qp_number(self.inbox.number);
    }
}
