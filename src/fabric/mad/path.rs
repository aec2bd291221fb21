//! Directed routes.

use std::{fmt, str::FromStr};

use crate::{Error, Result, units::not_allowed};

const MAX_HOPS: usize = 63;

/// The ports to leave by, hop after hop, starting at the local node. Such a route works before a
/// subnet manager has run, and when the forwarding tables are wrong.
///
/// It is written as for `smpquery -D`: `0` is the local node, and `0,1,5` is what is cabled to
/// port 5 of what is cabled to local port 1.
///
/// ```
/// let path: eagerlink::fabric::DirectedPath = "0,1,5".parse()?;
/// assert_eq!(path.ports(), [1, 5]);
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct DirectedPath(Vec<u8>);

impl DirectedPath {
    /// The port taken at each hop.
    pub fn ports(&self) -> &[u8] {
        &self.0
    }

    /// One hop further, unless that is too long for a datagram.
    pub(in crate::fabric) fn then(&self, port: u8) -> Option<Self> {
        (self.0.len() < MAX_HOPS).then(|| Self([self.ports(), &[port]].concat()))
    }
}

impl FromStr for DirectedPath {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut ports = text.split(',').map(|port| port.trim().parse::<u8>().ok());
        let start = (ports.next() == Some(Some(0))).then(Self::default);
        let extend =
            |path: Self, port: Option<u8>| path.then(port.filter(|p| (1..255).contains(p))?);
        start.and_then(|start| ports.try_fold(start, extend)).ok_or_else(|| {
            not_allowed(text, "directed route", "0 and up to 63 ports from 1 to 254, as in 0,1,5")
        })
    }
}

impl fmt::Display for DirectedPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("0")?;
        self.0.iter().try_for_each(|port| write!(f, ",{port}"))
    }
}
