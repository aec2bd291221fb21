//! The seam's scheduler on the virtual clock, and descriptors.

use std::{any::Any, os::fd::BorrowedFd, sync::Arc};

use super::{
    Fabric,
    agenda::nanos,
    context::{LazyFd, SimChannel, SimContext},
    table::Id,
    wakeups::Pollable,
};
use crate::{
    Error, Result,
    provider::{
        Channel, Context, Scheduler, Waiter,
        schedule::{Task, Time},
    },
};

pub(super) struct SimScheduler(pub Arc<Fabric>);

impl SimScheduler {
    /// `object` as the sim type `T`, if it is on this fabric.
    fn own<'a, T: Any>(
        &self,
        object: &'a dyn Any,
        fabric: impl Fn(&T) -> &Arc<Fabric>,
    ) -> Result<&'a T> {
        let own = object.downcast_ref().filter(|object| Arc::ptr_eq(fabric(object), &self.0));
        own.ok_or_else(|| {
            Error::invalid("cannot wait for a simulated fabric and for a device outside it at once")
        })
    }
}

impl Scheduler for SimScheduler {
    fn now(&self) -> Time {
        self.0.now()
    }

    fn is_virtual(&self) -> bool {
        true
    }

    fn waiter(
        &self,
        channels: &[Arc<dyn Channel>],
        devices: &[Arc<dyn Context>],
    ) -> Result<Arc<dyn Waiter>> {
        let mut mailboxes = Vec::new();
        for channel in channels {
            mailboxes.push(self.own(&**channel, |it: &SimChannel| &it.device.fabric)?.mailbox);
        }
        for device in devices {
            mailboxes.push(self.own(&**device, |it: &SimContext| &it.fabric)?.events);
        }
        Ok(Arc::new(SimWaiter {
            id: self.0.with(|world| world.wakeups.add_waiter(mailboxes))?,
            fabric: self.0.clone(),
            fd: LazyFd::default(),
            _channels: channels.to_vec(),
            _devices: devices.to_vec(),
        }))
    }

    fn spawn(
        &self,
        waiter: Arc<dyn Waiter>,
        task: Arc<dyn Task>,
    ) -> Result<Box<dyn Any + Send + Sync>> {
        let on = self.own(&*waiter, |it: &SimWaiter| &it.fabric)?.id;
        // A clone, so that a refusal does not drop the task with the fabric locked.
        let id = self.0.with(|world| world.wakeups.add_task(on, task.clone()))?;
        Ok(Box::new(Spawned { fabric: self.0.clone(), id, _waiter: waiter }))
    }
}

struct SimWaiter {
    fabric: Arc<Fabric>,
    id: Id,
    fd: LazyFd,
    _channels: Vec<Arc<dyn Channel>>,
    _devices: Vec<Arc<dyn Context>>,
}

impl Waiter for SimWaiter {
    fn wait(&self, until: Time) {
        self.fabric.wait(self.id, nanos(until));
    }

    fn wake(&self) {
        self.fabric.with(|world| world.wakeups.wake(self.id));
    }

    fn fd(&self) -> Result<BorrowedFd<'_>> {
        self.fd.get(&self.fabric, Pollable::Waiter(self.id))
    }

    fn set_alarm(&self, at: Time) {
        self.fabric.with(|world| world.wakeups.set_alarm(&mut world.agenda, self.id, nanos(at)));
    }
}

impl Drop for SimWaiter {
    fn drop(&mut self) {
        self.fabric.with(|world| world.wakeups.remove_waiter(self.id));
    }
}

struct Spawned {
    fabric: Arc<Fabric>,
    id: Id,
    _waiter: Arc<dyn Waiter>,
}

impl Drop for Spawned {
    fn drop(&mut self) {
        self.fabric.stop_task(self.id);
    }
}
