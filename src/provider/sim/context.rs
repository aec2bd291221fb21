//! An open adapter and its completion channels, which the seam's other objects hold.

use std::{
    any::Any,
    fmt::Display,
    os::fd::{AsFd, BorrowedFd},
    ptr,
    sync::{Arc, OnceLock},
};

use super::{
    Fabric,
    options::AdapterOptions,
    table::Id,
    wakeups::{Notice, Pollable},
};
use crate::{
    Error, ErrorKind, Result,
    provider::{Channel, attributes::DeviceAttributes, real_time::EventFd},
    units::Lid,
};

/// A descriptor that is made when it is first asked for.
#[derive(Default)]
pub(super) struct LazyFd(OnceLock<Arc<EventFd>>);

impl LazyFd {
    pub fn get(&self, fabric: &Arc<Fabric>, of: Pollable) -> Result<BorrowedFd<'_>> {
        let fd = match self.0.get() {
            Some(fd) => fd,
            None => {
                let new = Arc::new(EventFd::new()?);
                self.0.get_or_init(|| {
                    fabric.with(|world| world.wakeups.attach(of, new.clone()));
                    new
                })
            }
        };
        fabric.drive()?;
        Ok(fd.as_fd())
    }
}

pub(super) struct SimContext {
    pub fabric: Arc<Fabric>,
    pub lid: Lid,
    pub options: AdapterOptions,
    pub events: Id,
    pub attributes: DeviceAttributes,
    pub fd: LazyFd,
}

impl SimContext {
    /// `action` completes "cannot ...".
    pub fn refuse(&self, kind: ErrorKind, action: impl Display, reason: impl Display) -> Error {
        Error::new(kind, format!("cannot {action} on {}: {reason}", self.attributes.name))
    }

    pub fn within(&self, action: &str, what: &str, asked: u32, most: u32) -> Result<()> {
        if asked > most {
            let reason = format_args!("{asked} {what} are more than its {most}");
            return Err(self.refuse(ErrorKind::InvalidInput, action, reason));
        }
        Ok(())
    }

    pub fn check_port(&self, port: u8) -> Result<()> {
        match port {
            1 => Ok(()),
            _ => Err(self.refuse(
                ErrorKind::Unavailable,
                format_args!("use port {port}"),
                "it has port 1 only",
            )),
        }
    }

    /// `object` as the sim type `T`, if this adapter made it.
    pub fn own<'a, T: Any>(
        &self,
        object: &'a dyn Any,
        maker: impl Fn(&T) -> &Self,
    ) -> Result<&'a T> {
        object.downcast_ref().filter(|object| ptr::eq(maker(object), self)).ok_or_else(|| {
            let reason = "it belongs to another device";
            self.refuse(ErrorKind::InvalidInput, "use a queue or a channel", reason)
        })
    }
}

impl Drop for SimContext {
    fn drop(&mut self) {
        self.fabric.with(|world| world.remove_adapter(self.lid));
    }
}

pub(super) struct SimChannel {
    pub device: Arc<SimContext>,
    pub mailbox: Id,
    pub fd: LazyFd,
}

impl Channel for SimChannel {
    fn fd(&self) -> Result<BorrowedFd<'_>> {
        self.fd.get(&self.device.fabric, Pollable::Mailbox(self.mailbox))
    }

    fn next_event(&self) -> Option<u64> {
        match self.device.fabric.with(|world| world.wakeups.take(self.mailbox))? {
            Notice::Completion(cq) => Some(cq.into()),
            Notice::Async(_) => None,
        }
    }
}

impl Drop for SimChannel {
    fn drop(&mut self) {
        self.device.fabric.with(|world| world.wakeups.remove_mailbox(self.mailbox));
    }
}
