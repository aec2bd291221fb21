//! Queue pairs: creating them, and the attributes that each change of state takes.

use std::{
    io, ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;

use super::{
    adapter::Adapter,
    completion::Cq,
    convert::{Zeroed, check, gid_to_c, path_to_c},
    explain,
    handle::Handle,
    mlx5,
    pd::{Pd, Srq},
};
use crate::{
    Error, ErrorKind, Result,
    provider::{
        CompletionQueue, QpSpec, QueuePair,
        attributes::{DeviceAttributes, QpCapacity, QpKind, QpState, Transition},
        work::{RecvPoster, SendPoster},
    },
    sys::c,
    units::{AckTimeout, Gid, Lid, Retry, RetryCount, RnrRetry, RnrTimer},
};

const PSN_MASK: u32 = 0xff_ffff;

pub(super) struct Qp {
    handle: Handle<c::ibv_qp>,
    kind: QpKind,
    number: u32,
    capacity: QpCapacity,
    /// The last change of state was to RTS.
    started: AtomicBool,
    /// A queue pair cannot be destroyed while it is in a group.
    groups: Mutex<Vec<(Gid, Lid)>>,
    _parents: (Arc<Cq>, Arc<Cq>, Option<Arc<Srq>>, Arc<Pd>),
}

impl Qp {
    pub fn new(domain: Arc<Pd>, spec: &QpSpec<'_>) -> Result<Self> {
        let adapter = domain.adapter()?;
        let own_cq = |cq: &Arc<dyn CompletionQueue>| {
            adapter.own("completion queue", cq.clone(), |cq: &Cq| &cq.handle.adapter)
        };
        let (send_cq, recv_cq) = (own_cq(spec.send_cq)?, own_cq(spec.recv_cq)?);
        let srq = spec
            .srq
            .map(|it| {
                adapter.own("shared receive queue", it.clone(), |it: &Srq| &it.handle.adapter)
            })
            .transpose()?;
        // Several drivers refuse an empty queue or list, and a receive queue beside a shared one.
        let own_receives = |value: u32| if srq.is_some() { 0 } else { value.max(1) };
        let asked = QpCapacity {
            send_depth: spec.capacity.send_depth.max(1),
            recv_depth: own_receives(spec.capacity.recv_depth),
            send_sge: spec.capacity.send_sge.max(1),
            recv_sge: own_receives(spec.capacity.recv_sge),
            inline: spec.capacity.inline,
        };
        explain::check_qp(adapter, spec.kind, &asked)?;
        let mut init = c::ibv_qp_init_attr {
            send_cq: send_cq.handle.raw(),
            recv_cq: recv_cq.handle.raw(),
            srq: srq.as_ref().map_or(ptr::null_mut(), |srq| srq.handle.raw()),
            cap: c::ibv_qp_cap {
                max_send_wr: asked.send_depth,
                max_recv_wr: asked.recv_depth,
                max_send_sge: asked.send_sge,
                max_recv_sge: asked.recv_sge,
                max_inline_data: asked.inline,
            },
            qp_type: match spec.kind {
                QpKind::Rc => c::IBV_QPT_RC,
                QpKind::Uc => c::IBV_QPT_UC,
                QpKind::Ud => c::IBV_QPT_UD,
            },
            ..Zeroed::zeroed()
        };
        // SAFETY: the domain and the queues are alive and of one context, the pointer is to a local,
        // and the result is a new queue pair or null.
        let handle = unsafe {
            let raw = (adapter.verbs.ibv_create_qp)(domain.0.raw(), &mut init);
            Handle::new(adapter, "queue pair", raw, adapter.verbs.ibv_destroy_qp)
        };
        let handle =
            handle.map_err(|cause| explain::create_qp(adapter, spec.kind, &asked, cause))?;
        Ok(Self {
            // SAFETY: the queue pair is alive, and its number is fixed.
            number: unsafe { (*handle.raw()).qp_num },
            handle,
            kind: spec.kind,
            capacity: QpCapacity {
                send_depth: init.cap.max_send_wr,
                recv_depth: init.cap.max_recv_wr,
                send_sge: init.cap.max_send_sge,
                recv_sge: init.cap.max_recv_sge,
                inline: init.cap.max_inline_data,
            },
            started: AtomicBool::new(false),
            groups: Mutex::default(),
            _parents: (send_cq, recv_cq, srq, domain),
        })
    }

    fn adapter(&self) -> &Adapter {
        &self.handle.adapter
    }

    /// Exactly the attributes that the transition requires: one more or one less is `EINVAL`.
    fn attributes(&self, transition: &Transition) -> (c::ibv_qp_attr, u32) {
        let device = &self.adapter().attributes;
        let (mut attr, mut mask) = (c::ibv_qp_attr::zeroed(), c::IBV_QP_STATE);
        match *transition {
            Transition::Init { port, pkey_index, access, qkey } => {
                (attr.qp_state, attr.port_num, attr.pkey_index) =
                    (c::IBV_QPS_INIT, port, pkey_index);
                mask |= c::IBV_QP_PORT;
                if !device.iwarp {
                    mask |= c::IBV_QP_PKEY_INDEX;
                }
                if self.kind == QpKind::Ud {
                    attr.qkey = qkey;
                    mask |= c::IBV_QP_QKEY;
                } else {
                    attr.qp_access_flags = access.0 & self.possible_access();
                    mask |= c::IBV_QP_ACCESS_FLAGS;
                }
            }
            Transition::Rtr(remote) => {
                attr.qp_state = c::IBV_QPS_RTR;
                if let Some(remote) = remote.filter(|_| self.kind != QpKind::Ud) {
                    attr.ah_attr = path_to_c(&remote.path);
                    attr.path_mtu = remote.mtu.code();
                    (attr.dest_qp_num, attr.rq_psn) = (remote.number, remote.psn & PSN_MASK);
                    mask |=
                        c::IBV_QP_AV | c::IBV_QP_PATH_MTU | c::IBV_QP_DEST_QPN | c::IBV_QP_RQ_PSN;
                    if self.kind == QpKind::Rc {
                        attr.max_dest_rd_atomic = remote.max_dest_rd_atomic;
                        attr.min_rnr_timer = remote.min_rnr_timer.get();
                        mask |= c::IBV_QP_MAX_DEST_RD_ATOMIC | c::IBV_QP_MIN_RNR_TIMER;
                    }
                }
            }
            // The way back from a send error takes nothing but the state.
            Transition::Rts { .. }
                if self.kind != QpKind::Rc && self.started.load(Ordering::Relaxed) =>
            {
                attr.qp_state = c::IBV_QPS_RTS;
            }
            Transition::Rts { psn, retry, max_rd_atomic } => {
                (attr.qp_state, attr.sq_psn) = (c::IBV_QPS_RTS, psn & PSN_MASK);
                mask |= c::IBV_QP_SQ_PSN;
                if self.kind == QpKind::Rc {
                    (attr.retry_cnt, attr.rnr_retry) =
                        (retry.retry_cnt.get(), retry.rnr_retry.get());
                    (attr.timeout, attr.max_rd_atomic) = (retry.ack_timeout.get(), max_rd_atomic);
                    mask |= c::IBV_QP_RETRY_CNT | c::IBV_QP_RNR_RETRY | c::IBV_QP_TIMEOUT;
                    mask |= c::IBV_QP_MAX_QP_RD_ATOMIC;
                }
            }
            Transition::Error => attr.qp_state = c::IBV_QPS_ERR,
            Transition::Reset => attr.qp_state = c::IBV_QPS_RESET,
        }
        (attr, mask)
    }

    fn possible_access(&self) -> u32 {
        let read_write = c::IBV_ACCESS_REMOTE_WRITE | c::IBV_ACCESS_REMOTE_READ;
        match self.kind {
            QpKind::Rc if self.adapter().attributes.atomics => {
                read_write | c::IBV_ACCESS_REMOTE_ATOMIC
            }
            QpKind::Rc => read_write,
            QpKind::Uc | QpKind::Ud => c::IBV_ACCESS_REMOTE_WRITE,
        }
    }

    fn query(&self, mask: u32) -> Result<c::ibv_qp_attr> {
        let adapter = self.adapter();
        let (mut attr, mut init) = (c::ibv_qp_attr::zeroed(), c::ibv_qp_init_attr::zeroed());
        // SAFETY: the queue pair is alive, and the pointers are to locals.
        check(unsafe {
            (adapter.verbs.ibv_query_qp)(self.handle.raw(), &mut attr, mask, &mut init)
        })
        .map(|()| attr)
        .map_err(|cause| {
            Error::os(format_args!("query queue pair {:#x} on {adapter}", self.number), cause)
        })
    }

    fn leave(&self, group: Gid, lid: Lid) -> io::Result<()> {
        let detach = self.adapter().verbs.ibv_detach_mcast;
        // SAFETY: the queue pair is alive, and the pointer is to a temporary.
        check(unsafe { detach(self.handle.raw(), &gid_to_c(group), lid.get()) })
    }

    fn leave_all_groups(&mut self) {
        let groups = std::mem::take(self.groups.get_mut());
        for (group, lid) in groups.into_iter().filter(|_| self.adapter().in_own_process()) {
            // If this fails then so does destroying the queue pair, which is reported.
            let _ = self.leave(group, lid);
        }
    }
}

impl QueuePair for Qp {
    fn number(&self) -> u32 {
        self.number
    }

    fn capacity(&self) -> QpCapacity {
        self.capacity
    }

    fn send_poster(&self) -> SendPoster {
        SendPoster { post: self.adapter().ops.post_send, queue: self.handle.raw().cast() }
    }

    fn recv_poster(&self) -> RecvPoster {
        RecvPoster { post: self.adapter().ops.post_recv, queue: self.handle.raw().cast() }
    }

    fn modify(&self, transition: &Transition) -> Result<()> {
        let adapter = self.adapter();
        adapter.check_process()?;
        if adapter.attributes.iwarp && matches!(transition, Transition::Rtr(Some(_))) {
            let message = format!(
                "cannot connect a queue pair on {adapter} by its number: iWARP connects only \
                 through rdma_cm (`verbs::cm`)"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let (mut attr, mask) = self.attributes(transition);
        // SAFETY: the queue pair is alive, and the pointer is to a local.
        check(unsafe { (adapter.verbs.ibv_modify_qp)(self.handle.raw(), &mut attr, mask) })
            .map_err(|cause| explain::modify(adapter, self.number, transition, cause))?;
        self.started.store(matches!(transition, Transition::Rts { .. }), Ordering::Relaxed);
        Ok(())
    }

    fn state(&self) -> Result<QpState> {
        Ok(match self.query(c::IBV_QP_STATE)?.qp_state {
            c::IBV_QPS_RESET => QpState::Reset,
            c::IBV_QPS_INIT => QpState::Init,
            c::IBV_QPS_RTR => QpState::Rtr,
            c::IBV_QPS_RTS => QpState::Rts,
            c::IBV_QPS_SQE => QpState::SendError,
            // Nothing here drains a send queue, so SQD is an iWARP connection that is closing.
            _ => QpState::Error,
        })
    }

    fn retry(&self) -> Result<Retry> {
        let adapter = self.adapter();
        if adapter.attributes.iwarp {
            let message = format!(
                "retry settings are not applicable on {adapter}: iWARP leaves retries to TCP"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let attr = self.query(
            c::IBV_QP_RETRY_CNT | c::IBV_QP_RNR_RETRY | c::IBV_QP_TIMEOUT | c::IBV_QP_MIN_RNR_TIMER,
        )?;
        Ok(Retry::default()
            .with_retry_cnt(RetryCount::new(attr.retry_cnt)?)
            .with_rnr_retry(RnrRetry::new(attr.rnr_retry)?)
            .with_ack_timeout(AckTimeout::new(attr.timeout)?)
            .with_min_rnr_timer(RnrTimer::new(attr.min_rnr_timer)?))
    }

    fn in_order(&self) -> Option<bool> {
        let adapter = self.adapter();
        let query = adapter.verbs.ibv_query_qp_data_in_order?;
        // Flags 0 means the same to every release that has the function.
        // SAFETY: the queue pair is alive.
        let yes = unsafe { query(self.handle.raw(), c::IBV_WR_RDMA_WRITE, 0) } == 1;
        let device = &adapter.attributes;
        (yes || answers_in_order_query(device)).then_some(yes)
    }

    fn is_query_refused(&self) -> bool {
        mlx5::is_query_refused(&self.handle, self.number)
    }

    fn attach_multicast(&self, group: Gid, lid: Lid) -> Result<()> {
        let adapter = self.adapter();
        adapter.check_process()?;
        let mut groups = self.groups.lock();
        if !groups.contains(&(group, lid)) {
            let attach = adapter.verbs.ibv_attach_mcast;
            // SAFETY: the queue pair is alive, and the pointer is to a temporary.
            check(unsafe { attach(self.handle.raw(), &gid_to_c(group), lid.get()) }).map_err(|cause| {
                let action = format!("join multicast group {group} (LID {lid}) on {adapter}");
                let rule = "a group's GID starts with ff, and on InfiniBand its LID is 0xc000 to 0xfffe";
                explain::refusal(&action, rule, cause)
            })?;
            groups.push((group, lid));
        }
        Ok(())
    }

    fn detach_multicast(&self, group: Gid, lid: Lid) -> Result<()> {
        let adapter = self.adapter();
        adapter.check_process()?;
        let mut groups = self.groups.lock();
        self.leave(group, lid).map_err(|cause| {
            let action = format!("leave multicast group {group} (LID {lid}) on {adapter}");
            explain::refusal(&action, "the queue pair has not joined it", cause)
        })?;
        groups.retain(|&joined| joined != (group, lid));
        Ok(())
    }

    fn destroy(mut self: Box<Self>) -> Result<()> {
        self.leave_all_groups();
        self.handle.release()
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        self.leave_all_groups();
    }
}

/// libibverbs says no both for "no" and for "this driver, or this host, cannot tell". Only mlx5 and
/// EFA implement the query, and only on x86 is it passed on to them.
fn answers_in_order_query(device: &DeviceAttributes) -> bool {
    let efa = device.vendor_id == 0x1d0f;
    cfg!(any(target_arch = "x86_64", target_arch = "x86")) && (mlx5::drives(device) || efa)
}
