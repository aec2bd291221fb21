//! A shared receive queue.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::Arc,
};

use super::{device::Device, recv_queue::RecvQueue};
use crate::{
    Error, Result,
    provider::{
        SharedRecvQueue,
        work::{RecvPoster, RecvWr},
    },
};

pub(super) struct Srq {
    pub queue: Arc<RecvQueue>,
    pub device: Arc<Device>,
}

impl SharedRecvQueue for Srq {
    fn id(&self) -> u64 {
        self.queue.id.into()
    }

    fn poster(&self) -> RecvPoster {
        unsafe extern "C" fn post(
            queue: *mut c_void,
            chain: *mut RecvWr,
            refused: *mut *mut RecvWr,
        ) -> c_int {
            // SAFETY: `queue` is the pointer below, and the rest is the contract of posting.
            unsafe { (*queue.cast::<RecvQueue>()).lock().post(chain, refused) }
        }
        RecvPoster { post, queue: ptr::from_ref(&*self.queue).cast_mut().cast() }
    }

    fn arm_limit(&self, limit: u32) -> Result<()> {
        let depth = self.queue.depth;
        if limit > depth {
            return Err(Error::invalid(format!(
                "cannot set a limit of {limit} on shm: the shared receive queue holds {depth}"
            )));
        }
        self.queue.offers.arm_limit(limit);
        Ok(())
    }
}
