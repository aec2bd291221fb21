//! Completion queues and their channels.

use std::{ffi::c_void, os::fd::BorrowedFd, ptr, sync::Arc};

use super::{
    adapter::{Adapter, new_id, set_nonblocking},
    convert::check,
    explain,
    handle::Handle,
    locked_memory::allocation,
};
use crate::{
    Error, ErrorKind, Result,
    provider::{Channel, CompletionQueue, process::StdioGuard, work::Poller},
    sys::c,
};

/// With the completion vector of its queues.
pub(super) struct CompChannel(Handle<c::ibv_comp_channel>, u32);

impl CompChannel {
    pub fn new(adapter: &Arc<Adapter>, vector: u32) -> Result<Self> {
        adapter.check_process()?;
        let (verbs, _stdio) = (adapter.verbs, StdioGuard::new());
        // SAFETY: the context is open, and the result is a new channel or null.
        let handle = unsafe {
            let raw = (verbs.ibv_create_comp_channel)(adapter.raw());
            Handle::new(adapter, "completion channel", raw, verbs.ibv_destroy_comp_channel)
        };
        let handle = handle.map_err(|cause| {
            Error::os(format_args!("create a completion channel on {adapter}"), cause)
        })?;
        let channel = Self(handle, vector);
        set_nonblocking(channel.raw_fd())?;
        Ok(channel)
    }

    fn raw_fd(&self) -> i32 {
        // SAFETY: the channel is alive, and the field is fixed.
        unsafe { (*self.0.raw()).fd }
    }
}

impl Channel for CompChannel {
    fn fd(&self) -> Result<BorrowedFd<'_>> {
        // SAFETY: it stays open as long as the channel.
        Ok(unsafe { BorrowedFd::borrow_raw(self.raw_fd()) })
    }

    fn next_event(&self) -> Option<u64> {
        let adapter = &self.0.adapter;
        if !adapter.in_own_process() {
            return None;
        }
        let (mut cq, mut id) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and the pointers are to locals.
        if unsafe { (adapter.verbs.ibv_get_cq_event)(self.0.raw(), &mut cq, &mut id) } != 0 {
            return None;
        }
        // SAFETY: destroying the queue that fired waits for this acknowledgement.
        unsafe { (adapter.verbs.ibv_ack_cq_events)(cq, 1) };
        Some(id as u64)
    }

    fn handle(&self) -> *mut c_void {
        self.0.raw().cast()
    }
}

pub(super) struct Cq {
    pub handle: Handle<c::ibv_cq>,
    id: usize,
    _channel: Option<Arc<CompChannel>>,
}

impl Cq {
    pub fn new(
        adapter: &Arc<Adapter>,
        entries: u32,
        channel: Option<&Arc<dyn Channel>>,
    ) -> Result<Self> {
        adapter.check_process()?;
        let action = format!("create a completion queue of {entries} entries on {adapter}");
        explain::within(&action, "max_cqe", entries, adapter.attributes.max_cqe)?;
        let channel = channel
            .map(|it| {
                adapter.own("completion channel", it.clone(), |it: &CompChannel| &it.0.adapter)
            })
            .transpose()?;
        let raw_channel = channel.as_ref().map_or(ptr::null_mut(), |channel| channel.0.raw());
        let vector = channel.as_ref().map_or(0, |channel| channel.1 as i32);
        let (verbs, id) = (adapter.verbs, new_id());
        let (size, context) = (entries.max(1) as i32, ptr::without_provenance_mut(id));
        // SAFETY: the context and the channel are alive, and the result is a new queue or null.
        let handle = unsafe {
            let raw = (verbs.ibv_create_cq)(adapter.raw(), size, context, raw_channel, vector);
            Handle::new(adapter, "completion queue", raw, verbs.ibv_destroy_cq)
        };
        let handle = handle.map_err(|cause| allocation(&action, cause))?;
        // SAFETY: the queue is alive, and nothing resizes it.
        let granted = unsafe { (*handle.raw()).cqe };
        explain::within(&action, "largest queue", entries, granted.max(0) as u32)?;
        Ok(Self { handle, id, _channel: channel })
    }
}

impl CompletionQueue for Cq {
    fn id(&self) -> u64 {
        self.id as u64
    }

    fn poller(&self) -> Poller {
        Poller { poll: self.handle.adapter.ops.poll, queue: self.handle.raw().cast() }
    }

    fn arm(&self, solicited_only: bool) -> Result<()> {
        let adapter = &self.handle.adapter;
        let arm = adapter.ops.arm.ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, format!("{adapter} has no completion events"))
        })?;
        // SAFETY: the queue is alive, and this is its driver's function.
        check(unsafe { arm(self.handle.raw(), solicited_only.into()) })
            .map_err(|cause| Error::os(format_args!("arm a completion queue on {adapter}"), cause))
    }
}
