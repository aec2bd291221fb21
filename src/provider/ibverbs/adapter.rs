//! An open adapter: its attributes and its ops table.

use std::{
    any::Any,
    ffi::c_int,
    fmt,
    fs::File,
    io, mem,
    path::PathBuf,
    process,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
};

use parking_lot::Mutex;

use super::{
    convert::{Zeroed, check, count, text},
    fork,
    locked_memory::allocation,
};
use crate::{
    Error, ErrorKind, Result,
    provider::{
        attributes::DeviceAttributes,
        process::StdioGuard,
        work::{PollFn, PostFn, RecvWr, SendWr},
    },
    sys::{c, verbs::Verbs},
};

pub(super) struct Adapter {
    pub verbs: &'static Verbs,
    context: OpenContext,
    pub ops: DataPath,
    pub attributes: DeviceAttributes,
    pub limits: c::ibv_device_attr,
    /// The device's folder in sysfs.
    pub sysfs: PathBuf,
    /// InfiniBand or RoCE, as opposed to iWARP, EFA and the like.
    pub ib_transport: bool,
    /// Held from the look at an adopted context's descriptor until the event is read. It tells
    /// whether the device's failure has been reported.
    pub reading_event: Mutex<bool>,
    pub window_ops: Option<WindowOps>,
    /// Found out with the first protection domain.
    pub is_always_relaxed: OnceLock<bool>,
}

/// The driver's entry points, with the seam's types in their signatures.
pub(super) struct DataPath {
    pub post_send: PostFn<SendWr>,
    pub post_recv: PostFn<RecvWr>,
    pub post_srq_recv: Option<PostFn<RecvWr>>,
    pub poll: PollFn,
    pub arm: Option<unsafe extern "C" fn(*mut c::ibv_cq, c_int) -> c_int>,
}

/// The driver's entries, which libibverbs calls from inline functions alone.
#[derive(Clone, Copy)]
pub(super) struct WindowOps {
    pub alloc: unsafe extern "C" fn(*mut c::ibv_pd, c::ibv_mw_type) -> *mut c::ibv_mw,
    pub dealloc: unsafe extern "C" fn(*mut c::ibv_mw) -> c_int,
}

impl WindowOps {
    pub fn new(ops: &c::ibv_context_ops, device: &c::ibv_device_attr) -> Option<Self> {
        let type_2 = c::IBV_DEVICE_MEM_WINDOW_TYPE_2A | c::IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        let offered = device.device_cap_flags & type_2 != 0 && device.max_mw > 0;
        offered.then_some(Self { alloc: ops.alloc_mw?, dealloc: ops.dealloc_mw? })
    }
}

struct OpenContext {
    raw: *mut c::ibv_context,
    verbs: &'static Verbs,
    process: u32,
    /// Other code opened it, and will close it.
    adopted: bool,
}

// SAFETY: libibverbs lets any thread use a context, and locks inside. `check_locking` refuses a
// driver that was told not to.
unsafe impl Send for OpenContext {}
// SAFETY: as above.
unsafe impl Sync for OpenContext {}

impl Drop for OpenContext {
    fn drop(&mut self) {
        if !self.adopted && self.process == process::id() {
            // SAFETY: every object of the context keeps it alive, so this is its last use.
            unsafe { (self.verbs.ibv_close_device)(self.raw) };
        }
    }
}

impl Adapter {
    /// # Safety
    /// `device` is in a device list of `verbs` that has not been freed.
    pub unsafe fn open(verbs: &'static Verbs, device: *mut c::ibv_device) -> Result<Self> {
        fork::protect_registered_memory(verbs);
        // SAFETY: the caller's contract. The public fields of a device never change.
        let facts = unsafe { *device };
        let (name, node) =
            (text(&facts.name), format!("/dev/infiniband/{}", text(&facts.dev_name)));
        let _stdio = StdioGuard::new();
        // libibverbs would wait seconds for udev to make another file, then report that one missing.
        if let Err(cause) = File::options().read(true).write(true).open(&node)
            && cause.kind() == io::ErrorKind::PermissionDenied
        {
            return Err(cannot_open(&name, &node, cause));
        }
        // SAFETY: the caller's contract.
        let raw = unsafe { (verbs.ibv_open_device)(device) };
        if raw.is_null() {
            return Err(cannot_open(&name, &node, io::Error::last_os_error()));
        }
        let adapter =
            Self::new(OpenContext { raw, verbs, process: process::id(), adopted: false })?;
        set_nonblocking(adapter.async_fd())?;
        Ok(adapter)
    }

    /// Leaves the context as it is, since its owner may block on its descriptor.
    ///
    /// # Safety
    /// `raw` is an open context of `verbs`, and outlives the result.
    pub unsafe fn adopt(verbs: &'static Verbs, raw: *mut c::ibv_context) -> Result<Self> {
        Self::new(OpenContext { raw, verbs, process: process::id(), adopted: true })
    }

    fn new(context: OpenContext) -> Result<Self> {
        let OpenContext { raw, verbs, .. } = context;
        // SAFETY: the context is open and holds its device, and these fields are fixed.
        let (facts, ops) = unsafe { (*(*raw).device, (*raw).ops) };
        let name = text(&facts.name);
        let mut limits = c::ibv_device_attr::zeroed();
        // SAFETY: the context is open, and the pointer is to a local.
        check(unsafe { (verbs.ibv_query_device)(raw, &mut limits) })
            .map_err(|cause| Error::os(format_args!("query {name}"), cause))?;
        let window_ops = WindowOps::new(&ops, &limits);
        let Some(ops) = DataPath::new(&ops) else {
            let message = format!("cannot use {name}: its driver cannot post or poll");
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        let mut attributes = attributes(name, &limits, facts.transport_type);
        if ops.post_srq_recv.is_none() {
            attributes.max_srq_wr = 0;
        }
        let sysfs = text(&facts.ibdev_path).into();
        let ib_transport = facts.transport_type == c::IBV_TRANSPORT_IB;
        Ok(Self {
            verbs,
            context,
            ops,
            attributes,
            limits,
            sysfs,
            ib_transport,
            reading_event: Mutex::new(false),
            window_ops,
            is_always_relaxed: OnceLock::new(),
        })
    }

    pub fn raw(&self) -> *mut c::ibv_context {
        self.context.raw
    }

    pub fn in_own_process(&self) -> bool {
        self.context.process == process::id()
    }

    /// A forked child shares the parent's kernel objects, so what it did to them, destroying them
    /// above all, would happen to the parent.
    pub fn check_process(&self) -> Result<()> {
        if self.in_own_process() {
            return Ok(());
        }
        let message = format!("cannot use {self} in a forked child: open it again there");
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// `object` as a `T` of this adapter; `owner` tells which adapter a `T` is of.
    pub fn own<T: Any + Send + Sync>(
        &self,
        noun: &str,
        object: Arc<dyn Any + Send + Sync>,
        owner: fn(&T) -> &Self,
    ) -> Result<Arc<T>> {
        object.downcast().ok().filter(|object| std::ptr::eq(owner(object), self)).ok_or_else(|| {
            Error::invalid(format!("cannot use a {noun} of another open device on {self}"))
        })
    }

    /// Whether reading an event could block.
    pub fn would_wait_for_event(&self) -> bool {
        let mut poll = libc::pollfd { fd: self.async_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the pointer is to a local.
        self.context.adopted && unsafe { libc::poll(&mut poll, 1, 0) } != 1
    }

    pub fn async_fd(&self) -> c_int {
        // SAFETY: the context is open, and the field is fixed.
        unsafe { (*self.raw()).async_fd }
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.attributes.name)
    }
}

impl DataPath {
    #[allow(clippy::missing_transmute_annotations)]
    fn new(ops: &c::ibv_context_ops) -> Option<Self> {
        // SAFETY: the signatures differ only in what their pointers point to, and `layout` proves
        // those structures alike.
        unsafe {
            Some(Self {
                post_send: mem::transmute(ops.post_send?),
                post_recv: mem::transmute(ops.post_recv?),
                post_srq_recv: mem::transmute(ops.post_srq_recv),
                poll: mem::transmute(ops.poll_cq?),
                arm: ops.req_notify_cq,
            })
        }
    }
}

fn attributes(
    name: String,
    device: &c::ibv_device_attr,
    transport: c::ibv_transport_type,
) -> DeviceAttributes {
    DeviceAttributes {
        name,
        provider: "ibverbs",
        vendor_id: device.vendor_id,
        vendor_part_id: device.vendor_part_id,
        firmware: text(&device.fw_ver),
        ports: device.phys_port_cnt,
        max_qp: count(device.max_qp),
        max_qp_wr: count(device.max_qp_wr),
        max_sge: count(device.max_sge),
        max_cqe: count(device.max_cqe),
        max_srq_wr: if device.max_srq > 0 { count(device.max_srq_wr) } else { 0 },
        // rdma_cm reads 255 as "the most there is".
        max_rd_atomic: device.max_qp_rd_atom.min(device.max_qp_init_rd_atom).clamp(0, 254) as u8,
        iwarp: transport == c::IBV_TRANSPORT_IWARP,
        atomics: device.atomic_cap != c::IBV_ATOMIC_NONE,
        multicast: device.max_mcast_grp > 0,
        remote_read_of_any_memory: true,
        host_id: None,
    }
}

/// An id for a queue, which travels in its context pointer and so comes back with its events.
pub(super) fn new_id() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub(super) fn set_nonblocking(fd: c_int) -> Result<()> {
    // SAFETY: both commands take integers.
    let result = unsafe {
        libc::fcntl(fd, libc::F_SETFL, libc::fcntl(fd, libc::F_GETFL) | libc::O_NONBLOCK)
    };
    if result < 0 { Err(Error::last_os("make an event descriptor non-blocking")) } else { Ok(()) }
}

/// `node` is the device's file.
fn cannot_open(name: &str, node: &str, cause: io::Error) -> Error {
    let advice = match cause.raw_os_error() {
        Some(libc::EACCES | libc::EPERM) => {
            "give this user read and write access to it, as rdma-core's udev rules do, or pass it \
             to the container with `--device`"
        }
        Some(libc::ENOENT | libc::ENXIO | libc::ENODEV) => {
            "run `modprobe ib_uverbs`, or pass it to the container with `--device`"
        }
        _ => return allocation(&format!("open {name}"), cause),
    };
    let message = format!("cannot open {name}: {node}: {cause}; {advice}");
    Error::new(ErrorKind::Unavailable, message)
}
