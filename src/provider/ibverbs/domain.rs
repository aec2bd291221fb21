//! Protection domains, and their memory regions, shared receive queues and address handles.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::Arc,
};

use super::{
    adapter::{Adapter, new_id},
    convert::{Zeroed, count, path_from_c, path_to_c},
    explain,
    handle::{Handle, check},
    mlx5,
    queue_pair::Qp,
    thread_domain,
    window::Mw,
};
use crate::{
    Error, ErrorKind, Result,
    provider::{
        AddressHandle, Domain, QpSpec, QueuePair, Region, SharedRecvQueue, Window,
        attributes::{Access, Path},
        pages::Span,
        work::{GRH_BYTES, RecvPoster, Wc},
    },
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

impl Domain for Pd {
    unsafe fn register(self: Arc<Self>, span: Span<'_>, access: Access) -> Result<Box<dyn Region>> {
        let adapter = self.adapter()?;
        let access = if self.is_always_relaxed() { access.relaxed() } else { access };
        let (verbs, flags) = (adapter.verbs, region_flags(access, adapter.attributes.atomics));
        let (pd, start) = (self.0.raw(), span.start.cast());
        if verbs.ibv_reg_mr_iova2.is_none() && span.address != start as u64 {
            let message = format!(
                "cannot register the program's memory as a window on {adapter}: that needs rdma-core 28"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // SAFETY: the domain is alive, the memory is the caller's contract, and the result is a new
        // region or null.
        let handle = unsafe {
            let raw = match verbs.ibv_reg_mr_iova2 {
                // It drops relaxed ordering where the kernel lacks it.
                Some(register) => register(pd, start, span.len, span.address, flags),
                None => {
                    (verbs.ibv_reg_mr)(pd, start, span.len, flags & !c::IBV_ACCESS_RELAXED_ORDERING)
                }
            };
            Handle::new(adapter, "memory region", raw, verbs.ibv_dereg_mr)
        };
        let handle = handle.map_err(|cause| explain::register(adapter, span.len, access, cause))?;
        // SAFETY: the region is alive, and its keys are fixed.
        let (lkey, rkey) = unsafe { ((*handle.raw()).lkey, (*handle.raw()).rkey) };
        Ok(Box::new(Mr { handle, lkey, rkey, _domain: self }))
    }

    fn is_always_relaxed(&self) -> bool {
        self.0.adapter.is_always_relaxed.get() == Some(&true)
    }

    fn for_one_thread(self: Arc<Self>) -> Result<Arc<dyn Domain>> {
        Ok(Arc::new(thread_domain::create(self)?))
    }

    fn create_qp(self: Arc<Self>, spec: &QpSpec<'_>) -> Result<Box<dyn QueuePair>> {
        Ok(Box::new(Qp::new(self, spec)?))
    }

    fn create_srq(self: Arc<Self>, depth: u32, max_sge: u32) -> Result<Arc<dyn SharedRecvQueue>> {
        let adapter = self.adapter()?;
        let action = format!("create a shared receive queue of {depth} entries on {adapter}");
        let Some(post) = adapter.ops.post_srq_recv.filter(|_| adapter.attributes.max_srq_wr > 0)
        else {
            let message = format!("cannot {action}: the device has none");
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        explain::within(&action, "max_srq_wr", depth, adapter.attributes.max_srq_wr)?;
        explain::within(&action, "max_srq_sge", max_sge, count(adapter.limits.max_srq_sge))?;
        let (verbs, id) = (adapter.verbs, new_id());
        let mut init = c::ibv_srq_init_attr {
            srq_context: ptr::without_provenance_mut(id),
            attr: c::ibv_srq_attr { max_wr: depth.max(1), max_sge: max_sge.max(1), srq_limit: 0 },
        };
        // SAFETY: the domain is alive, the pointer is to a local, and the result is a new queue or
        // null.
        let handle = unsafe {
            let raw = (verbs.ibv_create_srq)(self.0.raw(), &mut init);
            Handle::new(adapter, "shared receive queue", raw, verbs.ibv_destroy_srq)
        };
        let handle = handle.map_err(|cause| explain::allocation(&action, cause))?;
        let poster = RecvPoster { post, queue: handle.raw().cast() };
        Ok(Arc::new(Srq { handle, id, poster, _domain: self }))
    }

    fn create_ah(self: Arc<Self>, path: &Path) -> Result<Arc<dyn AddressHandle>> {
        let adapter = self.adapter()?;
        let (verbs, mut attr) = (adapter.verbs, path_to_c(path));
        // SAFETY: the domain is alive, the pointer is to a local, and the result is a new handle or
        // null.
        let handle = unsafe {
            let raw = (verbs.ibv_create_ah)(self.0.raw(), &mut attr);
            Handle::new(adapter, "datagram address", raw, verbs.ibv_destroy_ah)
        };
        let handle = handle
            .map_err(|cause| explain::path(adapter, "create an address handle", path, cause))?;
        Ok(Arc::new(Ah { handle, _domain: self }))
    }

    fn reply_path(&self, port: u8, completion: &Wc, header: &[u8; GRH_BYTES]) -> Result<Path> {
        /// The library reads the header as a structure with 64-bit fields.
        #[repr(C, align(8))]
        struct Aligned([u8; GRH_BYTES]);

        let adapter = self.adapter()?;
        let (header, mut attr) = (Aligned(*header), c::ibv_ah_attr::zeroed());
        let (wc, grh) = (ptr::from_ref(completion).cast(), ptr::from_ref(&header).cast());
        // SAFETY: the context is open. The call reads the completion, whose layout is libibverbs',
        // and 40 bytes of header, and fills in a local.
        match unsafe {
            (adapter.verbs.ibv_init_ah_from_wc)(adapter.raw(), port, wc, grh, &mut attr)
        } {
            0 => Ok(path_from_c(&attr)),
            _ => Err(Error::new(
                ErrorKind::Unavailable,
                format!(
                    "cannot reply to a datagram on {adapter}:{port}: it was not sent to one of the \
                     port's own GIDs; address the sender directly"
                ),
            )),
        }
    }

    fn create_window(self: Arc<Self>) -> Result<Box<dyn Window>> {
        Ok(Box::new(Mw::new(self)?))
    }

    fn handle(&self) -> *mut c_void {
        self.0.raw().cast()
    }
}

/// Verbs refuses remote write or atomic access without local write, and some drivers refuse atomic
/// access that they could never serve.
fn region_flags(access: Access, atomics: bool) -> u32 {
    let mut flags = access.0;
    if flags & (c::IBV_ACCESS_REMOTE_WRITE | c::IBV_ACCESS_REMOTE_ATOMIC) != 0 {
        flags |= c::IBV_ACCESS_LOCAL_WRITE;
    }
    if atomics { flags } else { flags & !c::IBV_ACCESS_REMOTE_ATOMIC }
}

struct Mr {
    handle: Handle<c::ibv_mr>,
    lkey: u32,
    rkey: u32,
    _domain: Arc<Pd>,
}

impl Region for Mr {
    fn lkey(&self) -> u32 {
        self.lkey
    }

    fn rkey(&self) -> u32 {
        self.rkey
    }

    fn deregister(mut self: Box<Self>) -> Result<()> {
        self.handle.release()
    }

    fn handle(&self) -> *mut c_void {
        self.handle.raw().cast()
    }
}

pub(super) struct Srq {
    pub handle: Handle<c::ibv_srq>,
    id: usize,
    poster: RecvPoster,
    _domain: Arc<Pd>,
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

struct Ah {
    handle: Handle<c::ibv_ah>,
    _domain: Arc<Pd>,
}

impl AddressHandle for Ah {
    fn raw(&self) -> *mut c_void {
        self.handle.raw().cast()
    }
}
