//! The seam's queues, and the C entry points that post to them and poll them.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    ptr, slice,
    sync::Arc,
};

use super::{
    context::SimContext,
    memory::total_len,
    packet::{Atomic, Remote},
    queues::{Armed, Operation, Payload, QpSetup, RecvWork, SendWork, WindowWork},
    table::Id,
};
use crate::{
    ErrorKind, Result,
    provider::{Channel, CompletionQueue, QueuePair, SharedRecvQueue, attributes::*, work::*},
    units::{Gid, Lid, Retry},
};

fn handle<T>(object: &T) -> *mut c_void {
    ptr::from_ref(object).cast_mut().cast()
}

pub(super) struct SimCq {
    pub device: Arc<SimContext>,
    pub id: Id,
    pub _channel: Option<Arc<dyn Channel>>,
}

impl CompletionQueue for SimCq {
    fn id(&self) -> u64 {
        self.id.into()
    }

    fn poller(&self) -> Poller {
        Poller { poll, queue: handle(self) }
    }

    fn arm(&self, solicited_only: bool) -> Result<()> {
        self.device.fabric.with(|world| {
            let armed = &mut world.cqs[self.id].armed;
            *armed = match solicited_only && *armed != Armed::ForAny {
                true => Armed::ForSolicited,
                false => Armed::ForAny,
            };
        });
        Ok(())
    }
}

impl Drop for SimCq {
    fn drop(&mut self) {
        self.device.fabric.with(|world| world.remove_cq(self.id));
    }
}

pub(super) struct SimSrq {
    pub device: Arc<SimContext>,
    pub id: Id,
    pub depth: u32,
    pub max_sge: u32,
}

impl SharedRecvQueue for SimSrq {
    fn id(&self) -> u64 {
        self.id.into()
    }

    fn poster(&self) -> RecvPoster {
        Poster { post: post_shared, queue: handle(self) }
    }

    fn arm_limit(&self, limit: u32) -> Result<()> {
        if limit > self.depth {
            let action = format_args!("set a shared receive queue's limit to {limit}");
            let reason = format_args!("it holds {}", self.depth);
            return Err(self.device.refuse(ErrorKind::InvalidInput, action, reason));
        }
        self.device.fabric.with(|world| world.srqs[self.id].limit = limit);
        Ok(())
    }
}

impl Drop for SimSrq {
    fn drop(&mut self) {
        self.device.fabric.with(|world| world.srqs.remove(self.id));
    }
}

type Queues =
    (Arc<dyn CompletionQueue>, Arc<dyn CompletionQueue>, Option<Arc<dyn SharedRecvQueue>>);

pub(super) struct SimQp {
    pub device: Arc<SimContext>,
    pub id: Id,
    pub setup: QpSetup,
    pub _queues: Queues,
}

impl SimQp {
    fn refuse(&self, verb: &str, reason: impl std::fmt::Display) -> crate::Error {
        let action = format_args!("{verb} queue pair {}", self.id);
        self.device.refuse(ErrorKind::InvalidInput, action, reason)
    }
}

impl QueuePair for SimQp {
    fn number(&self) -> u32 {
        self.id
    }

    fn capacity(&self) -> QpCapacity {
        self.setup.capacity
    }

    fn send_poster(&self) -> SendPoster {
        Poster { post: post_send, queue: handle(self) }
    }

    fn recv_poster(&self) -> RecvPoster {
        Poster { post: post_recv, queue: handle(self) }
    }

    fn modify(&self, transition: &Transition) -> Result<()> {
        let outcome = self.device.fabric.with(|world| world.modify(self.id, transition));
        outcome.map_err(|reason| self.refuse("modify", reason))
    }

    fn state(&self) -> Result<QpState> {
        Ok(self.device.fabric.with(|world| world.qps[self.id].state))
    }

    fn retry(&self) -> Result<Retry> {
        Ok(self.device.fabric.with(|world| {
            let qp = &world.qps[self.id];
            let timer = qp.peer.map(|peer| peer.min_rnr_timer).unwrap_or_default();
            qp.requester.retry().with_min_rnr_timer(timer)
        }))
    }

    fn in_order(&self) -> Option<bool> {
        let options = &self.device.options;
        let is_ordered = options.claims_order || !options.shuffled;
        options.query.then(|| is_ordered && matches!(self.state(), Ok(QpState::Rts)))
    }

    fn attach_multicast(&self, group: Gid, lid: Lid) -> Result<()> {
        let is_group = group.to_bytes()[0] == 0xff && matches!(lid.get(), 0xc000..=0xfffe);
        if self.setup.kind != QpKind::Ud || !is_group {
            let reason = format_args!(
                "multicast needs UD, a GID in ff00::/8 and a LID from 0xc000 to 0xfffe, not \
                 {group} and {:#x}",
                lid.get()
            );
            return Err(self.refuse("attach", reason));
        }
        self.device.fabric.with(|world| world.join(self.id, (group, lid)));
        Ok(())
    }

    fn detach_multicast(&self, group: Gid, lid: Lid) -> Result<()> {
        match self.device.fabric.with(|world| world.leave(self.id, (group, lid))) {
            true => Ok(()),
            false => Err(self.refuse("detach", format_args!("it is not attached to {group}"))),
        }
    }

    fn destroy(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl Drop for SimQp {
    fn drop(&mut self) {
        self.device.fabric.with(|world| world.remove_qp(self.id));
    }
}

unsafe extern "C" fn poll(queue: *mut c_void, most: c_int, into: *mut Wc) -> c_int {
    // SAFETY: the handle is from `SimCq::poller`, and the caller keeps the queue alive.
    let cq = unsafe { &*queue.cast::<SimCq>() };
    cq.device.fabric.poll(cq.id, |world| {
        if world.cqs[cq.id].overrun {
            return -libc::EOVERFLOW;
        }
        let mut taken = 0;
        while taken < most
            && let Some(completion) = world.take_completion(cq.id)
        {
            // SAFETY: the caller gave room for `most`.
            unsafe { into.add(taken as usize).write(completion) };
            taken += 1;
        }
        taken
    })
}

unsafe extern "C" fn post_send(
    queue: *mut c_void,
    chain: *mut SendWr,
    refused: *mut *mut SendWr,
) -> c_int {
    // SAFETY: the handle is from `SimQp::send_poster`; the rest is the contract of `Poster::post`.
    unsafe {
        let qp = &*queue.cast::<SimQp>();
        qp.device.fabric.with(|world| {
            walk(chain, refused, |request| {
                world.post_send(qp.id, copy_send(request, &qp.setup)?).map(|()| request.next)
            })
        })
    }
}

unsafe extern "C" fn post_recv(
    queue: *mut c_void,
    chain: *mut RecvWr,
    refused: *mut *mut RecvWr,
) -> c_int {
    // SAFETY: the handle is from `SimQp::recv_poster`; the rest is the contract of `Poster::post`.
    unsafe {
        let qp = &*queue.cast::<SimQp>();
        qp.device.fabric.with(|world| {
            walk(chain, refused, |request| {
                let work = copy_recv(request, qp.setup.capacity.recv_sge)?;
                world.post_recv(qp.id, work).map(|()| request.next)
            })
        })
    }
}

unsafe extern "C" fn post_shared(
    queue: *mut c_void,
    chain: *mut RecvWr,
    refused: *mut *mut RecvWr,
) -> c_int {
    // SAFETY: the handle is from `SimSrq::poster`; the rest is the contract of `Poster::post`.
    unsafe {
        let srq = &*queue.cast::<SimSrq>();
        srq.device.fabric.with(|world| {
            walk(chain, refused, |request| {
                let work = copy_recv(request, srq.max_sge)?;
                world.srqs[srq.id].queue.push(work).map(|()| request.next)
            })
        })
    }
}

/// Gives each request to `post`, which returns the next one or an `errno`.
///
/// # Safety
/// The chain is valid and `refused` is writable.
unsafe fn walk<Wr>(
    mut chain: *mut Wr,
    refused: *mut *mut Wr,
    mut post: impl FnMut(&Wr) -> Result<*mut Wr, c_int>,
) -> c_int {
    // SAFETY: the caller's contract.
    while let Some(request) = unsafe { chain.as_ref() } {
        match post(request) {
            Ok(next) => chain = next,
            Err(errno) => {
                // SAFETY: the caller's contract.
                unsafe { refused.write(chain) };
                return errno;
            }
        }
    }
    0
}

/// # Safety
/// `list` has `len` entries, which outlive `'a`.
unsafe fn entries<'a>(list: *const Sge, len: c_int, most: u32) -> Result<&'a [Sge], c_int> {
    match u32::try_from(len) {
        Ok(0) => Ok(&[]),
        // SAFETY: the caller's contract.
        Ok(len) if len <= most => Ok(unsafe { slice::from_raw_parts(list, len as usize) }),
        _ => Err(libc::EINVAL),
    }
}

/// # Safety
/// The request's list is valid.
unsafe fn copy_recv(request: &RecvWr, max_sge: u32) -> Result<RecvWork, c_int> {
    // SAFETY: the caller's contract.
    let list = unsafe { entries(request.sg_list, request.num_sge, max_sge) }?;
    Ok(RecvWork { wr_id: request.wr_id, list: list.into() })
}

/// # Safety
/// The request is as [`Poster::post`] demands.
unsafe fn copy_send(request: &SendWr, setup: &QpSetup) -> Result<SendWork, c_int> {
    // SAFETY: the caller's contract.
    let list = unsafe { entries(request.sg_list, request.num_sge, setup.capacity.send_sge) }?;
    let is_cut = setup.first_inline && request.send_flags & send_flag::INLINE != 0;
    let list = list.get(..1).filter(|_| is_cut).unwrap_or(list);
    let len = total_len(list);
    // SAFETY: the caller's contract.
    let operation = unsafe { operation(request, setup.kind, len) }.ok_or(libc::EINVAL)?;
    let payload = if request.send_flags & send_flag::INLINE == 0 {
        Payload::List(list.into())
    } else if len > setup.capacity.inline.into() || request.opcode >= opcode::READ {
        return Err(libc::EINVAL);
    } else {
        let mut bytes = Vec::with_capacity(len as usize);
        for sge in list.iter().filter(|sge| sge.length > 0) {
            let start = ptr::with_exposed_provenance(sge.addr as usize);
            // SAFETY: inline bytes are readable during the post.
            bytes.extend_from_slice(unsafe { slice::from_raw_parts(start, sge.length as usize) });
        }
        Payload::Inline(bytes)
    };
    let immediate = matches!(request.opcode, opcode::SEND_WITH_IMM | opcode::WRITE_WITH_IMM);
    Ok(SendWork {
        wr_id: request.wr_id,
        serial: 0,
        operation,
        flags: request.send_flags,
        immediate: immediate.then_some(request.imm_data),
        payload,
        len,
    })
}

/// `None` if this kind of queue pair cannot do it.
///
/// # Safety
/// The target is the one that goes with the opcode, and an address handle is a live one of `sim`.
unsafe fn operation(request: &SendWr, kind: QpKind, len: u64) -> Option<Operation> {
    let remote = |address, key| Remote { address, key, len };
    // SAFETY: the caller's contract.
    unsafe {
        let target = &request.target;
        let rdma = || remote(target.rdma.remote_addr, target.rdma.rkey);
        let atomic =
            |it| Operation::Atomic(remote(target.atomic.remote_addr, target.atomic.rkey), it);
        Some(match (kind, request.opcode) {
            (QpKind::Ud, opcode::SEND | opcode::SEND_WITH_IMM) => Operation::Datagram {
                path: *target.ud.ah.cast::<Path>().as_ref()?,
                qp: target.ud.remote_qpn,
                qkey: target.ud.remote_qkey,
            },
            (QpKind::Ud, _) => return None,
            (_, opcode::SEND | opcode::SEND_WITH_IMM) => Operation::Send,
            (_, opcode::WRITE | opcode::WRITE_WITH_IMM) => Operation::Write(rdma()),
            (_, opcode::INVALIDATE) => Operation::Window(WindowWork::Invalidate(request.imm_data)),
            (_, opcode::BIND) if len == 0 && request.imm_data == 0 => {
                let Bind { window, rkey, region, addr, length, access } = request.bind;
                Operation::Window(WindowWork::Bind {
                    window: window.addr() as Id,
                    region: region.addr() as Id,
                    range: Remote { address: addr, key: rkey, len: length },
                    access: Access(access),
                })
            }
            (QpKind::Rc, opcode::READ) => Operation::Read(rdma()),
            (QpKind::Rc, opcode::FETCH_ADD) => atomic(Atomic::FetchAdd(target.atomic.compare_add)),
            (QpKind::Rc, opcode::COMPARE_SWAP) => atomic(Atomic::CompareSwap {
                expected: target.atomic.compare_add,
                new: target.atomic.swap,
            }),
            _ => return None,
        })
    }
}
