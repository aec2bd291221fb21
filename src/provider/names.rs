//! From a name to its provider.

use std::sync::Arc;

use super::{Context, ibverbs, shm, sim};
use crate::Result;

/// Opens `shm`, `sim`, `sim:OPTIONS`, or an adapter by its name without a port.
pub(crate) fn open(name: &str) -> Result<Arc<dyn Context>> {
    match name.split_once(':') {
        Some(("sim", options)) => sim::open(options),
        None if name == "sim" => sim::open(""),
        None if name == "shm" => shm::open(),
        _ => ibverbs::open(name),
    }
}
