//! What a protection domain makes, with its memory regions and address handles.

use std::{ffi::c_void, ptr, sync::Arc};

use super::{
    adapter::new_id,
    convert::{Zeroed, count, path_from_c, path_to_c},
    explain,
    handle::Handle,
    locked_memory::allocation,
    pd::{Pd, Srq},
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
        let handle = handle.map_err(|cause| allocation(&action, cause))?;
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

struct Ah {
    handle: Handle<c::ibv_ah>,
    _domain: Arc<Pd>,
}

impl AddressHandle for Ah {
    fn raw(&self) -> *mut c_void {
        self.handle.raw().cast()
    }
}
