//! Where the fabric commands put their documents and warnings.

use std::path::Path;

use eagerlink::{Result, fabric::Topology};

use crate::common::{Output, usage, warn, write_file};

/// Prints what is odd or missing in `topology`.
pub fn warn_about(topology: &Topology) {
    topology.warnings().iter().for_each(warn);
    topology.failures().for_each(warn);
}

pub fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

/// Writes a document to `path`, where `-` is standard output.
pub fn deliver(path: &Path, document: &str, out: &Output) -> Result<()> {
    match (is_stdout(path), out.is_json()) {
        (false, _) => write_file(path, document),
        (true, false) => out.text(document),
        (true, true) => {
            Err(usage("--json needs standard output to itself; name a file for the other output"))
        }
    }
}
