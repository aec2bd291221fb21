//! Memory that a program has opened to its peers.

use std::ptr;

use super::request::{Refusal, Request};

/// Its bytes are the program's, so they are reached by pointer alone.
#[derive(Debug)]
pub struct Region {
    /// An exposed address. MPICH's dynamic windows start at 0 and cover all memory.
    pub start: usize,
    pub len: usize,
    pub is_readable: bool,
    pub is_writable: bool,
}

impl Region {
    /// Where the bytes of `request` are, if it may have them.
    pub fn locate(&self, request: &Request<'_>) -> Result<*mut u8, Refusal> {
        let Request { offset, len, action, .. } = *request;
        if action.reads() && !self.is_readable || action.writes() && !self.is_writable {
            return Err(Refusal::Forbidden);
        }
        let inside = |&offset: &usize| offset <= self.len && len <= self.len - offset;
        let offset = usize::try_from(offset).ok().filter(inside).ok_or(Refusal::OutOfBounds)?;
        match self.start.checked_add(offset) {
            _ if len == 0 => Ok(ptr::dangling_mut()),
            Some(at @ 1..) if at.checked_add(len).is_some() => {
                Ok(ptr::with_exposed_provenance_mut(at))
            }
            _ => Err(Refusal::OutOfBounds),
        }
    }
}
