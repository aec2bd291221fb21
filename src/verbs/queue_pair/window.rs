//! Memory windows: one range for one peer, until it is taken back.

use std::{
    fmt,
    ops::RangeBounds,
    ptr,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::{Connected, QueuePair, Rts, binding::Binding};
use crate::{
    Error, ErrorKind, Result,
    verbs::{
        Buffers, ExposedMemory, PostError, RemoteAccess, RemoteMemory,
        memory::within,
        raw::{Access, Bind},
        work::Ring,
    },
};

/// A key to part of one [`ExposedMemory`] for the peer of one queue pair, which is given and taken
/// back by requests, with no system call. It is a window of type 2.
///
/// Expose the memory with [`RemoteAccess::NONE`], so that only windows lead to it. The key dies
/// when the window is invalidated or dropped, or its queue pair is reset or dropped. A window's
/// keys repeat after 256 binds. Soft-RoCE keeps a peer to the memory, but not to the range.
///
/// ```
/// use eagerlink::verbs::{Device, Inline, Rc, RemoteAccess, Request};
/// # let device = Device::open("sim")?;
/// # let mut cq = device.completion_queue(256)?;
/// # let qp = device.queue_pair::<Rc>().build(&cq)?;
/// # let address = qp.address();
/// # let mut qp = qp.connect(&address)?;
///
/// let memory = device.expose(4096, RemoteAccess::NONE)?;
/// let mut window = qp.window(&memory)?;
/// let for_the_peer = qp.bind(1, &mut window, 64..128, RemoteAccess::WRITE)?;
/// qp.post(Request::send(Inline(&for_the_peer.to_bytes())))?;
/// // ... and once the peer has said that it is done:
/// qp.invalidate(2, &mut window)?;
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[doc(alias = "ibv_mw")]
pub struct MemoryWindow {
    binding: Arc<Binding>,
    /// The send queue that it belongs to, which a reset replaces.
    ring: Weak<Ring>,
    bound: bool,
}

impl<K: Connected> QueuePair<K, Rts> {
    /// A window through which this queue pair's peer can be given parts of `memory`.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) on a device without
    /// [`memory_windows`](crate::verbs::Capabilities::memory_windows).
    #[doc(alias = "ibv_alloc_mw")]
    pub fn window(&mut self, memory: &ExposedMemory) -> Result<MemoryWindow> {
        let device = self.device();
        if !device.context().has_windows() {
            let message = format!("{} has no memory windows", device.name());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if memory.0.device.domain_id() != device.domain_id() {
            return Err(Error::invalid(format!(
                "cannot make a window on {self:?}: the memory is of another device or protection \
                 domain"
            )));
        }
        if !memory.0.access.contains(Access::WINDOWS) {
            let message = format!("cannot make a window on {self:?}: the memory is `on_demand`");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let window = Mutex::new(Some(device.domain().clone().create_window()?));
        let binding = Arc::new(Binding { window, memory: memory.0.clone() });
        self.queues.add_window(&binding);
        let ring = Arc::downgrade(self.queues.send.position.ring());
        Ok(MemoryWindow { binding, ring, bound: false })
    }

    /// Posts a request that opens `range` of the window's memory to the peer, and returns the new
    /// key. A send that is posted after it may carry the key. Its completion will carry `id`.
    ///
    /// # Errors
    /// If the queue is full, the range is empty or not within the memory, or the window is bound
    /// already or belongs to another connection.
    #[allow(unsafe_code)]
    pub fn bind(
        &mut self,
        id: u64,
        window: &mut MemoryWindow,
        range: impl RangeBounds<usize>,
        access: RemoteAccess,
    ) -> Result<RemoteMemory, PostError> {
        let Binding { window: raw, memory } = &*window.binding;
        let range = within(range, memory.len).map_err(|error| self.refuse_window(&error))?;
        let mut raw = raw.lock();
        let raw = match raw.as_mut().filter(|_| self.owns(window)) {
            None => return Err(self.refuse_window(&FOREIGN)),
            Some(_) if window.bound => {
                return Err(self.refuse_window(&"it is bound; invalidate it"));
            }
            Some(_) if range.is_empty() => return Err(self.refuse_window(&"the range is empty")),
            Some(raw) => raw,
        };
        let bind = Bind {
            window: raw.handle(),
            rkey: raw.next_rkey(),
            region: memory.region_handle(),
            addr: memory.remote().address() + range.start as u64,
            length: range.len() as u64,
            access: access.0.0,
        };
        // SAFETY: `window` checked the domain, and the binding keeps both until this queue stops.
        unsafe { self.queues.send.bind(id, bind, window.binding.clone()) }?;
        raw.set_rkey(bind.rkey);
        window.bound = true;
        Ok(RemoteMemory::new(bind.addr, bind.length, bind.rkey))
    }

    /// Posts a request that kills the window's key. Once it has completed, with `id`, the peer
    /// cannot reach the range; a try fails the connection. The window may be bound again at once.
    ///
    /// # Errors
    /// If the queue is full, or the window is not bound or belongs to another connection.
    pub fn invalidate(&mut self, id: u64, window: &mut MemoryWindow) -> Result<(), PostError> {
        let rkey = window.binding.window.lock().as_ref().map(|raw| raw.rkey());
        let rkey =
            rkey.filter(|_| self.owns(window)).ok_or_else(|| self.refuse_window(&FOREIGN))?;
        if !window.bound {
            return Err(self.refuse_window(&"it is not bound"));
        }
        self.queues.send.invalidate(id, rkey, window.binding.clone())?;
        window.bound = false;
        Ok(())
    }

    fn owns(&self, window: &MemoryWindow) -> bool {
        ptr::eq(window.ring.as_ptr(), Arc::as_ptr(self.queues.send.position.ring()))
    }

    #[cold]
    fn refuse_window(&self, reason: &dyn fmt::Display) -> PostError {
        let error = Error::invalid(format!("cannot use a window on {self:?}: {reason}"));
        PostError::of(error, Buffers::default())
    }
}

const FOREIGN: &str = "it was made by another queue pair, or before a reset";

impl fmt::Debug for MemoryWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.bound { "bound" } else { "not bound" };
        write!(f, "MemoryWindow({state}, on {})", self.binding.memory.device.name())
    }
}
