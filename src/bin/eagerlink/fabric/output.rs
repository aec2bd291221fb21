//! Where the fabric commands put their documents and warnings.

use eagerlink::fabric::Topology;

use crate::common::warn;

/// Prints what is odd or missing in `topology`.
pub fn warn_about(topology: &Topology) {
    topology.warnings().iter().for_each(warn);
    topology.failures().for_each(warn);
}
