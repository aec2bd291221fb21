//! Completion channels.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use super::{bell::Sleeper, device::Device};
use crate::{Result, provider};

pub(super) struct Channel {
    pub sleeper: Arc<Sleeper>,
    pub device: Arc<Device>,
}

impl Channel {
    pub fn new(device: Arc<Device>) -> Result<Self> {
        let sleeper = Arc::new(Sleeper::new(&device.hub)?);
        let mut sleepers = device.registry.sleepers.lock();
        sleepers.retain(|sleeper| sleeper.strong_count() > 0);
        sleepers.push(Arc::downgrade(&sleeper));
        drop(sleepers);
        Ok(Self { sleeper, device })
    }
}

impl provider::Channel for Channel {
    fn fd(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.sleeper.epoll.as_fd())
    }

    fn next_event(&self) -> Option<u64> {
        self.sleeper.next_event()
    }
}
