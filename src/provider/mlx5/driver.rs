//! Finding libmlx5, and asking it where its queues lie.

use std::{env, ffi::c_void, fmt::Display};

use crate::{
    Error, ErrorKind, Result,
    provider::Context,
    sys::{
        self, c,
        mlx5::{Description, Mlx5},
    },
};

/// With one of these set, libmlx5 writes its queues or doorbells in another way.
const VARIABLES: [&str; 4] =
    ["MLX5_QP_SIGNATURE", "MLX5_SRQ_SIGNATURE", "MLX5_SHUT_UP_BF", "MLX5_POST_SEND_PREFER_BF"];

/// libmlx5, if it drives `context` and this host is one for which the barriers were written.
pub(super) fn driver_of(context: &dyn Context) -> Result<&'static Mlx5> {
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
pub(super) fn describe<T: Description>(driver: &Mlx5, object: *mut c_void) -> Result<T> {
    // SAFETY: by the seam's contract such a queue is libibverbs' object, and its owner is borrowed.
    unsafe { driver.describe(object) }.map_err(|cause| Error::os("lay a queue open", cause))
}

pub(super) fn check_layout(is_known: bool, layout: impl Display) -> Result<()> {
    let unknown = || format!("libmlx5 reports an unknown layout: {layout}");
    is_known.then_some(()).ok_or_else(|| Error::new(ErrorKind::Unsupported, unknown()))
}
