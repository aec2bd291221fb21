//! The warnings of the fabric commands.

use eagerlink::fabric::{Tables, Topology};

use super::describe::count;
use crate::common::{note, warn};

/// Prints what is odd or missing in `topology`.
pub fn warn_about(topology: &Topology) {
    warn_about_file(topology);
    topology.failures().for_each(warn);
}

/// As [`warn_about`], for a command that lists the failures itself.
pub fn warn_about_file(topology: &Topology) {
    topology.warnings().iter().for_each(warn);
    note_skipped(topology.skipped_lines(), "topology");
}

pub fn warn_about_tables(tables: &Tables<'_>) {
    tables.warnings().iter().for_each(warn);
    tables.failures().iter().for_each(warn);
    note_skipped(tables.skipped_lines(), "tables");
}

fn note_skipped(lines: usize, place: &str) {
    if lines > 0 {
        let lines = count(lines, "line", "lines");
        note(format_args!("skipped {lines} of messages, prompts or titles in the {place}"));
    }
}
