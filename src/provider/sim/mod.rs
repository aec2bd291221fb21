//! A seeded fabric inside one process, on a virtual clock.

use std::sync::Arc;

use super::Context;
use crate::{Error, ErrorKind, Result};

pub(crate) fn open(_options: &str) -> Result<Arc<dyn Context>> {
    Err(Error::new(ErrorKind::Unavailable, "this build has no sim provider"))
}
