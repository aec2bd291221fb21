//! A box whose content a handle may also point to, so that a data call reaches it in one step.

use std::{
    ops::{Deref, DerefMut},
    ptr::NonNull,
};

pub struct Owned<T>(NonNull<T>);

impl<T> Owned<T> {
    pub fn new(value: T) -> Self {
        Self(Box::leak(Box::new(value)).into())
    }

    /// It is valid until this is dropped, for use while this is not borrowed.
    pub fn pointer(&self) -> NonNull<T> {
        self.0
    }

    pub fn into_inner(self) -> T {
        let this = std::mem::ManuallyDrop::new(self);
        // SAFETY: `new` leaked the box, and nothing else frees it.
        *unsafe { Box::from_raw(this.0.as_ptr()) }
    }
}

impl<T> Deref for Owned<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: it lives as long as `self`, and users of the pointer respect the borrow.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for Owned<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { self.0.as_mut() }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `new` leaked the box, and nothing else frees it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
