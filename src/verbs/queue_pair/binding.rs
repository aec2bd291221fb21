//! What a queue pair must close before it is destroyed.

use std::{mem, sync::Arc};

use parking_lot::Mutex;

use crate::verbs::{memory::Registered, raw::Window};

/// A device's window, and the memory that must outlive it.
pub(super) struct Binding {
    pub window: Mutex<Option<Box<dyn Window>>>,
    pub memory: Arc<Registered>,
}

impl Binding {
    /// Kills the key for good.
    pub fn close(&self) {
        if let Some(Err(error)) = self.window.lock().take().map(Window::destroy) {
            mem::forget(self.memory.clone());
            tracing::warn!(%error, "leaking the memory under a window");
        }
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        self.close();
    }
}
