//! ConnectX queues, driven without libmlx5's calls.
//!
//! libmlx5 still creates, modifies and destroys every object. This module takes over the memory of
//! one completion queue and of the work queues that report to it, and writes there what libmlx5
//! would. From then on libmlx5 must not post to, poll or arm any of them.
#![allow(unsafe_code)]

mod barrier;
mod completion;
mod ledger;
mod receive;
mod self_test;
mod send;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
mod window;

use std::{env, ffi::c_void, fmt::Display, sync::Arc};

use self::{completion::Entries, ledger::Ledgers, send::Register};
pub(crate) use self::{
    completion::{Arrival, CompletionQueue},
    receive::RecvQueue,
    self_test::{Loopback, self_test},
    send::{Inline, LONGEST_SHORT, Operation, SendQueue},
};
use super::{Context, Domain, QueuePair};
use crate::{
    Error, ErrorKind, Result,
    sys::{
        self, c,
        mlx5::{Description, Mlx5},
    },
};

/// With one of these set, libmlx5 writes its queues or doorbells in another way.
const VARIABLES: [&str; 4] =
    ["MLX5_QP_SIGNATURE", "MLX5_SRQ_SIGNATURE", "MLX5_SHUT_UP_BF", "MLX5_POST_SEND_PREFER_BF"];

/// What the queues around one completion queue share. Any thread may add queues; one at a time
/// posts sends to them, since they have one doorbell register.
pub(crate) struct Direct {
    register: Register,
    entries: Entries,
    ledgers: Ledgers,
    driver: &'static Mlx5,
    domain: Arc<dyn Domain>,
}

impl Direct {
    /// Takes over `cq`, a new queue of `context`. After an error it is of no use to libmlx5 either.
    pub fn new(
        context: &dyn Context,
        domain: &Arc<dyn Domain>,
        cq: &Arc<dyn super::CompletionQueue>,
    ) -> Result<(Arc<Self>, CompletionQueue)> {
        let driver = driver_of(context)?;
        let domain = domain.clone().for_one_thread()?;
        let entries = Entries::new(describe(driver, cq.poller().queue)?, cq.clone())?;
        let (register, ledgers) = Default::default();
        let direct = Arc::new(Self { register, entries, ledgers, driver, domain });
        Ok((direct.clone(), CompletionQueue::new(direct)))
    }

    /// Where to create the queue pairs. No others get its doorbell register.
    pub fn domain(&self) -> &Arc<dyn Domain> {
        &self.domain
    }

    /// Takes over the sends of a new queue pair of [`Direct::domain`].
    pub fn send_queue(self: &Arc<Self>, qp: &dyn QueuePair, is_ud: bool) -> Result<SendQueue> {
        SendQueue::new(self.clone(), &describe(self.driver, qp.send_poster().queue)?, qp, is_ud)
    }
}

/// libmlx5, if it drives `context` and this host is one for which the barriers were written.
fn driver_of(context: &dyn Context) -> Result<&'static Mlx5> {
    let unsupported = |reason: String| Err(Error::new(ErrorKind::Unsupported, reason));
    let handle = context.handle().cast::<c::ibv_context>();
    let loaded = (!handle.is_null()).then(sys::mlx5::get).and_then(Result::ok);
    // SAFETY: a context that has a handle is libibverbs', and holds its device.
    let driver = loaded.filter(|it| unsafe { (it.mlx5dv_is_supported)((*handle).device) });
    let Some(driver) = driver else {
        return unsupported("it needs a device that libmlx5 drives".into());
    };
    if !cfg!(target_arch = "x86_64") {
        return unsupported(format!("it needs x86_64, and this host is {}", env::consts::ARCH));
    }
    match VARIABLES.into_iter().find(|name| env::var_os(name).is_some()) {
        Some(name) => unsupported(format!("{name} is set, which only libmlx5 heeds")),
        None => Ok(driver),
    }
}

/// `object` is the queue in a poster or poller of the context that `driver` was found for.
fn describe<T: Description>(driver: &Mlx5, object: *mut c_void) -> Result<T> {
    // SAFETY: by the seam's contract such a queue is libibverbs' object, and its owner is borrowed.
    unsafe { driver.describe(object) }.map_err(|cause| Error::os("lay a queue open", cause))
}

fn check_layout(is_known: bool, layout: impl Display) -> Result<()> {
    let unknown = || format!("libmlx5 reports an unknown layout: {layout}");
    is_known.then_some(()).ok_or_else(|| Error::new(ErrorKind::Unsupported, unknown()))
}
