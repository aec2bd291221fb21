//! The files of infiniband-diags and OpenSM. Each format is told by its first record.

mod assembly;
mod failures;
mod iblinkinfo;
mod ibnetdiscover;
mod lines;
mod names;
mod noise;
mod port_list;
mod port_rows;
mod scan;
mod subnet_list;
mod tables;
mod write;

use std::{path::Path, str::FromStr};

pub(super) use lines::{Limit, Lines};
pub use names::NodeNames;
pub(super) use scan::{Scan, find};

use super::Topology;
use crate::{Error, Result};

const LIMIT: Limit = Limit { of: "a topology", mebibytes: 512, lines: 2 << 20 };

impl Topology {
    /// Reads the output of `ibnetdiscover`, with or without `-p`, or of `iblinkinfo`,
    /// `opensm-subnet.lst`, or an ibsim net file.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), with the line, if the file is foreign,
    /// cut short or too large, or cables a port in two ways. See [`Topology::is_complete`] for the rest.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        read_topology(Lines::open(path.as_ref(), LIMIT)?)
    }
}

impl FromStr for Topology {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        read_topology(Lines::from_text(text, LIMIT))
    }
}

fn read_topology(mut lines: Lines<'_>) -> Result<Topology> {
    type Reader = fn(&mut Lines<'_>) -> Result<super::model::Model>;
    let reader_for = |line: &str| -> Option<Reader> {
        if ibnetdiscover::recognises(line) {
            Some(ibnetdiscover::read)
        } else if iblinkinfo::recognises(line) {
            Some(iblinkinfo::read)
        } else if port_list::recognises(line) {
            Some(port_list::read)
        } else if subnet_list::recognises(line) {
            Some(subnet_list::read)
        } else {
            None
        }
    };
    let reader =
        lines.detect("ibnetdiscover or iblinkinfo output, or opensm-subnet.lst", reader_for)??;
    Ok(reader(&mut lines)?.finish())
}
