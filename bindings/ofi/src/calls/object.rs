//! What the handles of a fabric, a domain and a domain's children point to.

use std::{cell::UnsafeCell, ffi::c_void, ptr::NonNull, sync::Arc};

use super::lock::Lock;
use crate::{
    endpoint::Endpoint,
    errno::{Errno, Result, require},
    resources::Resources,
    state::State,
    sys::*,
};

pub struct Domain {
    pub lock: Lock,
    pub state: UnsafeCell<State>,
    /// Keeps the fabric from closing.
    _fabric: Arc<()>,
}

// SAFETY: the state's pointers are the application's contexts and buffers, which any thread may use.
unsafe impl Send for Domain {}
// SAFETY: the state is reached only under the lock.
unsafe impl Sync for Domain {}

impl Domain {
    pub fn new(threading: fi_threading, fabric: Arc<()>) -> Self {
        let lock = Lock::new(threading == FI_THREAD_DOMAIN);
        Self { lock, state: UnsafeCell::default(), _fabric: fabric }
    }

    /// For a data call.
    ///
    /// # Safety
    /// As for [`Lock::try_enter`].
    #[inline(always)]
    pub unsafe fn operate<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        // SAFETY: the caller's contract, and the lock makes this the only reference.
        unsafe {
            let _turn = self.lock.try_enter().ok_or_else(|| self.lock.wait());
            act(&mut *self.state.get())
        }
    }

    /// For a control call, which any thread may make at any time.
    pub fn control<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        // SAFETY: the lock makes this the only reference.
        self.lock.control(|| act(unsafe { &mut *self.state.get() }))
    }
}

/// The fabric's handle, and what each of its children holds to keep it from closing.
#[repr(C)]
pub struct Fabric {
    pub handle: fid_fabric,
    pub family: Arc<()>,
}

/// What a handle points to: libfabric's structure `F`, which begins with an `fid`, and then ours.
#[repr(C)]
pub struct Object<F, S = usize> {
    handle: F,
    pub domain: Arc<Domain>,
    /// Its place in the domain's state.
    pub slot: S,
}

impl<F, S> Object<F, S> {
    /// Makes an object whose state is what `insert` adds, and gives its handle to the application.
    ///
    /// # Safety
    /// `out` is null or writable.
    pub unsafe fn open(
        handle: F,
        domain: &Arc<Domain>,
        out: *mut *mut F,
        insert: impl FnOnce(&mut State) -> Result<S>,
    ) -> Result {
        require(!out.is_null(), Errno::INVALID)?;
        let slot = domain.control(insert)?;
        let object = Box::new(Self { handle, domain: domain.clone(), slot });
        // SAFETY: `out` is not null, so it is writable.
        unsafe { out.write(Box::into_raw(object).cast()) };
        Ok(())
    }

    /// # Safety
    /// `handle` came from [`Object::open`] with this `S`, and stays open for `'a`.
    #[inline(always)]
    pub unsafe fn behind<'a>(handle: *mut F) -> &'a Self {
        // SAFETY: the handle is the object's first field.
        unsafe { &*handle.cast() }
    }

    /// # Safety
    /// As for [`Object::behind`], and the handle is not used again.
    pub unsafe fn free(handle: *mut F) {
        // SAFETY: `open` boxed the object.
        drop(unsafe { Box::from_raw(handle.cast::<Self>()) });
    }
}

impl<F> Object<F> {
    /// # Safety
    /// As for [`Object::behind`].
    #[inline(always)]
    pub unsafe fn of<'a>(handle: *mut F) -> &'a Self {
        // SAFETY: the caller's contract.
        unsafe { Self::behind(handle) }
    }

    /// Runs a data call on the domain's state and the object's slot.
    ///
    /// # Safety
    /// As for [`Object::behind`] and [`Domain::operate`].
    #[inline(always)]
    pub unsafe fn operate<T>(handle: *mut F, act: impl FnOnce(&mut State, usize) -> T) -> T {
        // SAFETY: the caller's contract.
        unsafe {
            let object = Self::of(handle);
            object.domain.operate(|state| act(state, object.slot))
        }
    }

    /// Runs a control call on the domain's state and the object's slot.
    ///
    /// # Safety
    /// As for [`Object::behind`].
    pub unsafe fn control<T>(handle: *mut F, act: impl FnOnce(&mut State, usize) -> T) -> T {
        // SAFETY: the caller's contract.
        let object = unsafe { Self::of(handle) };
        object.domain.control(|state| act(state, object.slot))
    }

    /// Frees the object, if `remove` can take its state out.
    ///
    /// # Safety
    /// As for [`Object::behind`], and after a success the handle is not used again.
    pub unsafe fn close<T>(
        handle: *mut F,
        remove: impl FnOnce(&mut State, usize) -> Result<T>,
    ) -> Result<T> {
        // SAFETY: the caller's contract.
        unsafe { Self::control(handle, remove).inspect(|_| Self::free(handle)) }
    }
}

/// An endpoint's handle points straight to its part of the state.
pub type EndpointObject = Object<fid_ep, NonNull<Endpoint>>;

impl EndpointObject {
    /// # Safety
    /// The caller has the domain's lock for `'a`, and no other reference into its state.
    #[inline(always)]
    pub unsafe fn parts<'a>(&self) -> (&'a mut Endpoint, &'a mut Resources) {
        // SAFETY: the caller's contract, and the endpoint is no part of the resources.
        unsafe { (&mut *self.slot.as_ptr(), &mut (*self.domain.state.get()).resources) }
    }
}

/// The start of every handle.
pub fn header(class: u32, context: *mut c_void, calls: &'static fi_ops) -> fid {
    fid { fclass: class as usize, context, ops: shared(calls) }
}

/// libfabric declares its tables mutable, and never writes them.
pub fn shared<T>(table: &'static T) -> *mut T {
    std::ptr::from_ref(table).cast_mut()
}
