//! The handles of a domain and of its children, and the lock that they may share.

use std::{cell::UnsafeCell, ffi::c_void, sync::Arc};

use parking_lot::Mutex;

use crate::{
    errno::{Errno, Result, require},
    state::State,
    sys::*,
};

pub struct Domain {
    /// `None` under `FI_THREAD_DOMAIN`, where the application takes turns.
    lock: Option<Mutex<()>>,
    state: UnsafeCell<State>,
    /// Keeps the fabric from closing.
    _fabric: Arc<()>,
}

// SAFETY: the state's pointers are the application's contexts, which any thread may report.
unsafe impl Send for Domain {}
// SAFETY: the state is reached only by `enter`, whose callers hold the lock or take turns.
unsafe impl Sync for Domain {}

impl Domain {
    pub fn new(threading: fi_threading, fabric: Arc<()>) -> Self {
        let lock = (threading != FI_THREAD_DOMAIN).then(Mutex::default);
        Self { lock, state: UnsafeCell::default(), _fabric: fabric }
    }

    #[inline(always)]
    pub fn has_lock(&self) -> bool {
        self.lock.is_some()
    }

    /// # Safety
    /// `act` does not enter again. If the domain has no lock, no other thread is in it.
    #[inline(always)]
    pub unsafe fn enter<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        let _turn = self.lock.as_ref().map(Mutex::lock);
        // SAFETY: the lock or the caller's contract makes this the only reference.
        act(unsafe { &mut *self.state.get() })
    }
}

/// What a handle points to: libfabric's structure `F`, which begins with an `fid`, and then ours.
#[repr(C)]
pub struct Object<F> {
    handle: F,
    pub domain: Arc<Domain>,
    /// Its place in the domain's state.
    pub slot: usize,
}

impl<F> Object<F> {
    /// Makes an object whose state is what `insert` adds, and gives its handle to the application.
    ///
    /// # Safety
    /// `out` is null or writable, and the domain may be entered.
    pub unsafe fn open(
        handle: F,
        domain: &Arc<Domain>,
        out: *mut *mut F,
        insert: impl FnOnce(&mut State) -> usize,
    ) -> Result {
        require(!out.is_null(), Errno::INVALID)?;
        // SAFETY: the caller's contract.
        let slot = unsafe { domain.enter(insert) };
        let object = Box::new(Self { handle, domain: domain.clone(), slot });
        // SAFETY: `out` is not null, so it is writable.
        unsafe { out.write(Box::into_raw(object).cast()) };
        Ok(())
    }

    /// # Safety
    /// `handle` came from [`Object::open`] and stays open for `'a`.
    #[inline(always)]
    pub unsafe fn of<'a>(handle: *mut F) -> &'a Self {
        // SAFETY: the handle is the object's first field.
        unsafe { &*handle.cast() }
    }

    /// Runs `act` on the domain's state and the object's slot.
    ///
    /// # Safety
    /// As for [`Object::of`] and [`Domain::enter`].
    #[inline(always)]
    pub unsafe fn enter<T>(handle: *mut F, act: impl FnOnce(&mut State, usize) -> T) -> T {
        // SAFETY: the caller's contract.
        unsafe {
            let object = Self::of(handle);
            object.domain.enter(
                #[inline(always)]
                |state| act(state, object.slot),
            )
        }
    }

    /// Frees the object, if `remove` can take its state out.
    ///
    /// # Safety
    /// As for [`Object::enter`], and after a success the handle is not used again.
    pub unsafe fn close<T>(
        handle: *mut F,
        remove: impl FnOnce(&mut State, usize) -> Result<T>,
    ) -> Result<T> {
        // SAFETY: the caller's contract; `open` boxed the object.
        unsafe {
            Self::enter(handle, remove).inspect(|_| drop(Box::from_raw(handle.cast::<Self>())))
        }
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
