//! Sharing objects with code that calls libibverbs itself.
#![allow(unsafe_code)]

use std::ffi::c_void;

use super::{
    Buffer, CompletionChannel, CompletionQueue, Device, DeviceOptions, ExposedMemory, Kind,
    QueuePair, RawRegistration, SharedBuffer, SharedReceiveQueue, SharesReceives,
    memory::Registered,
};
use crate::{Error, ErrorKind, Result, provider::ibverbs};

impl DeviceOptions {
    /// A device on `port` of an `ibv_context` that other code opened, such as an `rdma_cm_id`'s. It
    /// uses the `ibv_pd` in `domain`, or makes one of its own if that is null. It closes neither.
    ///
    /// # Safety
    /// Both are live objects of the shared libibverbs that this process has loaded, and stay so
    /// until the device and all that is made from it have been dropped. Only one side takes the
    /// context's asynchronous events, and acknowledges each.
    pub unsafe fn adopt(
        &self,
        context: *mut c_void,
        domain: *mut c_void,
        port: u8,
    ) -> Result<Device> {
        if context.is_null() {
            return Err(Error::invalid("cannot adopt a null `ibv_context`"));
        }
        // SAFETY: the caller's contract.
        let (context, domain) = unsafe { ibverbs::adopt(context, domain) }?;
        Device::from_parts(context, Some(domain), port, self)
    }
}

impl Device {
    /// The `ibv_context`.
    ///
    /// # Safety
    /// Here and for every other raw pointer: it is used only while `self` lives, and the object is
    /// not destroyed through it. What other code makes from it is destroyed first.
    ///
    /// # Errors
    /// Here and for every other raw pointer: [`Unsupported`](ErrorKind::Unsupported) on `shm` and
    /// `sim`, which have no such objects.
    pub unsafe fn raw_context(&self) -> Result<*mut c_void> {
        self.of_libibverbs(self.context().handle())
    }

    /// The `ibv_pd`.
    ///
    /// # Safety
    /// As for [`Device::raw_context`].
    pub unsafe fn raw_domain(&self) -> Result<*mut c_void> {
        self.of_libibverbs(self.domain().handle())
    }

    fn of_libibverbs(&self, handle: *mut c_void) -> Result<*mut c_void> {
        if self.context().handle().is_null() {
            let message = format!("{} is not a libibverbs device", self.name());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(handle)
    }
}

impl CompletionChannel {
    /// The `ibv_comp_channel`. Its descriptor does not block.
    ///
    /// # Safety
    /// As for [`Device::raw_context`].
    pub unsafe fn raw_channel(&self) -> Result<*mut c_void> {
        self.device.of_libibverbs(self.events.channel.handle())
    }
}

impl CompletionQueue {
    /// The `ibv_cq`.
    ///
    /// # Safety
    /// As for [`Device::raw_context`]. This crate takes each `wr_id` that it polls for a pointer of
    /// its own. So if other code posts a request that completes here, the queue is never polled
    /// through `self` again, and serves no [`SharedReceiveQueue`].
    pub unsafe fn raw_cq(&self) -> Result<*mut c_void> {
        self.ledger().device.of_libibverbs(self.ledger().queue.poller().queue)
    }
}

impl<K: Kind, S> QueuePair<K, S> {
    /// The `ibv_qp`: to query, to set what the builder does not, or to leave one of its two queues
    /// to other code.
    ///
    /// # Safety
    /// As for [`Device::raw_context`]. It is not reset through the pointer. Each of its queues is
    /// posted to by one side only, and [`CompletionQueue::raw_cq`] says who may then poll.
    pub unsafe fn raw_qp(&self) -> Result<*mut c_void> {
        self.device().of_libibverbs(self.raw().send_poster().queue)
    }
}

impl<K: SharesReceives> SharedReceiveQueue<K> {
    /// The `ibv_srq`, to query or to modify.
    ///
    /// # Safety
    /// As for [`Device::raw_context`]. Other code neither posts to it nor gives it to a queue pair.
    pub unsafe fn raw_srq(&self) -> Result<*mut c_void> {
        self.shared().device.of_libibverbs(self.shared().queue.poster().queue)
    }
}

macro_rules! regions {
    ($($kind:ident: $memory:expr, $rule:literal;)*) => {$(
        impl $kind {
            /// The `ibv_mr` that covers this memory, and perhaps more.
            ///
            /// # Safety
            /// As for [`Device::raw_context`].
            #[doc = $rule]
            pub unsafe fn raw_region(&self) -> Result<*mut c_void> {
                let memory: fn(&Self) -> &Registered = $memory;
                memory(self).device.of_libibverbs(memory(self).region_handle())
            }
        }
    )*};
}

regions! {
    Buffer: Self::memory, "While other code's request uses the bytes, `self` is left alone.";
    SharedBuffer: Self::memory, "Nothing writes the bytes.";
    ExposedMemory: |it| &it.0, "The region's address and rights are not changed.";
    RawRegistration: |it| &it.0, "The region's address and rights are not changed.";
}
