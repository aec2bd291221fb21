//! Checks of what a caller asks for.

use crate::{
    Error, ErrorKind, Result,
    provider::attributes::{GlobalRoute, Path},
};

pub(super) fn check_port(port: u8) -> Result<()> {
    match port {
        1 => Ok(()),
        _ => {
            Err(Error::new(ErrorKind::Unavailable, format!("shm has no port {port}, only port 1")))
        }
    }
}

pub(super) fn destination(path: &Path) -> Result<GlobalRoute> {
    check_port(path.port)?;
    path.global.ok_or_else(|| Error::invalid("shm is addressed by GID, and this path has none"))
}

/// What is granted of `what`: at least one, and an error past `max`.
pub(super) fn check_limit(object: &str, what: &str, asked: u32, max: u32) -> Result<u32> {
    if asked > max {
        let message =
            format!("cannot create {object} for {asked} {what} on shm: the most is {max}");
        return Err(Error::invalid(message));
    }
    Ok(asked.max(1))
}

/// Room for a queue of `len` entries, which its user chose.
pub(super) fn reserved<T>(len: u32) -> Result<Vec<T>> {
    let mut queue = Vec::new();
    let refusal = |_| Error::out_of_memory(format_args!("create a queue of {len} entries on shm"));
    queue.try_reserve_exact(len as usize).map_err(refusal)?;
    Ok(queue)
}
