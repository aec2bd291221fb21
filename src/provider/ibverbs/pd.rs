//! Protection domains and shared receive queues, which are the parents of other objects.

use std::{ffi::c_int, sync::Arc};

use super::{adapter::Adapter, convert::check, explain, handle::Handle, mlx5};
use crate::{
    Error, Result,
    provider::{SharedRecvQueue, work::RecvPoster},
    sys::c,
};

/// A parent domain keeps its thread domain, and the domain whose protection it has.
pub(super) struct Pd(
    pub Handle<c::ibv_pd>,
    #[expect(dead_code)] pub Option<Box<(Handle<c::ibv_td>, Arc<Pd>)>>,
);

impl Pd {
    pub fn new(adapter: &Arc<Adapter>) -> Result<Self> {
        adapter.check_process()?;
        let verbs = adapter.verbs;
        // SAFETY: the context is open, and the result is a new domain or null.
        let handle = unsafe {
            let raw = (verbs.ibv_alloc_pd)(adapter.raw());
            Handle::new(adapter, "protection domain", raw, verbs.ibv_dealloc_pd)
        };
        handle.map(Self::first).map_err(|cause| {
            Error::os(format_args!("create a protection domain on {adapter}"), cause)
        })
    }

    /// # Safety
    /// `raw` is a live domain, which outlives the result.
    pub unsafe fn adopt(adapter: &Arc<Adapter>, raw: *mut c::ibv_pd) -> Result<Self> {
        extern "C" fn keep(_: *mut c::ibv_pd) -> c_int {
            0
        }
        // SAFETY: the caller's contract, and `keep` leaves the domain to its owner.
        unsafe {
            if (*raw).context != adapter.raw() {
                let message = format!("cannot adopt {adapter}: the domain is of another context");
                return Err(Error::invalid(message));
            }
            Handle::new(adapter, "protection domain", raw, keep)
                .map(Self::first)
                .map_err(|cause| Error::os("adopt a protection domain", cause))
        }
    }

    fn first(handle: Handle<c::ibv_pd>) -> Self {
        let adapter = &handle.adapter;
        adapter.is_always_relaxed.get_or_init(|| mlx5::needs_relaxed_ordering(&handle));
        Self(handle, None)
    }

    /// The adapter, if this process may create objects on it.
    pub fn adapter(&self) -> Result<&Arc<Adapter>> {
        self.0.adapter.check_process().map(|()| &self.0.adapter)
    }
}

pub(super) struct Srq {
    pub handle: Handle<c::ibv_srq>,
    pub id: usize,
    pub poster: RecvPoster,
    pub _domain: Arc<Pd>,
}

impl SharedRecvQueue for Srq {
    fn id(&self) -> u64 {
        self.id as u64
    }

    fn poster(&self) -> RecvPoster {
        self.poster
    }

    fn arm_limit(&self, limit: u32) -> Result<()> {
        let adapter = &self.handle.adapter;
        adapter.check_process()?;
        let mut attr = c::ibv_srq_attr { max_wr: 0, max_sge: 0, srq_limit: limit };
        // SAFETY: the queue is alive, and the pointer is to a local.
        check(unsafe {
            (adapter.verbs.ibv_modify_srq)(self.handle.raw(), &mut attr, c::IBV_SRQ_LIMIT)
        })
        .map_err(|cause| {
            let action = format!("set the limit of a shared receive queue on {adapter} to {limit}");
            explain::refusal(&action, "it must be below the queue's depth", cause)
        })
    }
}
