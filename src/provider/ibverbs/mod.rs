//! Adapters, through libibverbs.

use std::sync::Arc;

use super::Context;
use crate::{Error, ErrorKind, Result};

pub(crate) fn open(_name: &str) -> Result<Arc<dyn Context>> {
    Err(Error::new(ErrorKind::Unavailable, "this build has no ibverbs provider"))
}

/// The adapters' names. An error says why libibverbs cannot be used here.
pub(crate) fn names() -> Result<Vec<String>> {
    Err(Error::new(ErrorKind::Unavailable, "this build has no ibverbs provider"))
}
