//! The requests that bind and invalidate a memory window.

use super::{
    Fault, PostError, Request, SendQueue,
    op::sealed::Prepare,
    payload::Payload,
    ring::{Entry, Hold, Holds, Tag},
    segments::{Role, SegmentList},
};
use crate::verbs::{
    Buffers,
    raw::{Bind, opcode},
};

enum Change {
    Bind(Bind),
    Invalidate(u32),
}

impl Prepare for Change {
    fn prepare(&self, _: bool, _: &mut SegmentList<'_>, entry: &mut Entry) -> Result<Tag, Fault> {
        let (opcode, key, tag) = match *self {
            Self::Bind(bind) => {
                entry.request.send.bind = bind;
                (opcode::BIND, 0, Tag::BIND)
            }
            Self::Invalidate(rkey) => (opcode::INVALIDATE, rkey, Tag::INVALIDATE),
        };
        (entry.request.send.opcode, entry.request.send.imm_data) = (opcode, key);
        Ok(tag)
    }
}

/// No bytes, and the window for as long as the request lasts.
struct Keeping(Hold);

impl Payload for Keeping {
    const HOLDS: bool = true;

    fn describe(&self, _: Role, _: &mut SegmentList<'_>) -> Result<(), Fault> {
        Ok(())
    }

    fn into_slot(self, _: Role, holds: &mut Holds<'_>) -> Buffers {
        holds.add(self.0);
        Buffers::default()
    }
}

impl SendQueue {
    /// # Safety
    /// The window and the region of `bind` are of this queue's domain, and `window` keeps both.
    #[allow(unsafe_code)]
    pub unsafe fn bind(&mut self, id: u64, bind: Bind, window: Hold) -> Result<(), PostError> {
        self.post(Request::new(Change::Bind(bind), Keeping(window)).id(id))
    }

    pub fn invalidate(&mut self, id: u64, rkey: u32, window: Hold) -> Result<(), PostError> {
        self.post(Request::new(Change::Invalidate(rkey), Keeping(window)).id(id))
    }
}
