//! Verbs between the processes of one host, over shared memory.

use std::sync::Arc;

use super::Context;
use crate::{Error, ErrorKind, Result};

pub(crate) fn open() -> Result<Arc<dyn Context>> {
    Err(Error::new(ErrorKind::Unavailable, "this build has no shm provider"))
}
