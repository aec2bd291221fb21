//! Saved counters. `docs/fabric.md` defines the format, and every release must read version 1.

use std::{
    collections::BTreeMap,
    fmt,
    path::Path,
    str::FromStr,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use super::{
    Counter, Sweep,
    counter::{COUNT, Counts},
};
use crate::{
    Error, Result,
    fabric::{
        Port,
        files::{Limit, Lines, Scan},
        model::MAX_SUBNET_PORTS,
    },
    replace::Replacement,
    units::parse_unsigned,
};

const MAGIC: &str = "eagerlink-counter-baseline";
const VERSION: u64 = 1;
/// A row for each port, and four other lines.
const LIMIT: Limit = Limit { of: "a baseline", mebibytes: 512, lines: MAX_SUBNET_PORTS as u64 + 4 };

/// The counters of a [`Sweep`], kept so that a later one can tell new errors from old without
/// clearing anything. Ports are known by GUID and number, so LIDs and names may change.
///
/// It displays as its file, which every later release reads.
///
/// ```
/// let baseline: eagerlink::fabric::Baseline = "\
/// eagerlink-counter-baseline 1
/// taken 1700000000
/// columns guid port SymbolErrorCounter
/// 0x0002c90300200010 5 12
/// end 1
/// ".parse()?;
/// assert!(baseline.taken() < std::time::SystemTime::now());
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Baseline {
    /// Seconds since 1970.
    taken: u64,
    ports: BTreeMap<(u64, u8), Counts>,
}

impl Baseline {
    /// The totals of `sweep`, dated now.
    pub fn new(sweep: &Sweep<'_>) -> Self {
        let taken = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let ports = sweep.readings().iter().map(|reading| (key(reading.port()), reading.totals));
        Self { taken, ports: ports.collect() }
    }

    /// Takes from `earlier` what this one's sweep missed: the ports that it did not read, and the
    /// 64-bit totals of counters that it saw only as saturated. One of another subnet adds nothing.
    pub fn fill_from(&mut self, earlier: &Self) {
        if !self.ports.keys().any(|port| earlier.ports.contains_key(port)) {
            return;
        }
        for (port, before) in &earlier.ports {
            let counts = self.ports.entry(*port).or_insert(*before);
            for (index, counter) in Counter::ALL.iter().enumerate() {
                if counts[index] == counter.ceiling() {
                    counts[index] = counts[index].max(before[index]);
                }
            }
        }
    }

    /// Reads a saved baseline.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), with the line, if the file is foreign,
    /// cut short or of a later version.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_lines(Lines::open(path.as_ref(), LIMIT)?)
    }

    /// Writes it to `path`. A file that is there stays whole until the new one is.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        Replacement::begin(path)
            .and_then(|file| file.finish(|file| write!(file, "{self}")))
            .map_err(|cause| Error::os(format_args!("write {}", path.display()), cause))
    }

    /// When the counters were read, to the second.
    pub fn taken(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(self.taken)
    }

    pub(super) fn counts(&self, port: Port<'_>) -> Option<Counts> {
        self.ports.get(&key(port)).copied()
    }

    fn from_lines(mut lines: Lines<'_>) -> Result<Self> {
        let number = |text: &str| parse_unsigned(text);
        let version = header(&mut lines, MAGIC, number)?;
        if version != VERSION {
            return Err(lines.error(format_args!(
                "this baseline has version {version}, and this eagerlink reads version {VERSION}; \
                 upgrade it, or save a new baseline"
            )));
        }
        let taken =
            header(&mut lines, "taken", |text| number(text).filter(|&time| time < 1 << 40))?;
        // A later release may add columns, so an unknown one is skipped.
        let columns: Vec<Option<Counter>> = header(&mut lines, "columns", |text| {
            let mut names = text.split_whitespace();
            let has_keys = ["guid", "port"]
                .iter()
                .all(|key| names.next().is_some_and(|it| it.eq_ignore_ascii_case(key)));
            has_keys.then(|| names.map(|name| name.parse().ok()).collect())
        })?;
        let mut ports = BTreeMap::new();
        while lines.advance()? {
            if let Some(count) = value_of(&lines, "end") {
                if number(count) != Some(ports.len() as u64) {
                    return Err(lines.expected(format_args!("`end {}`", ports.len())));
                }
                if lines.advance()? {
                    return Err(lines.expected("nothing after `end`"));
                }
                return Ok(Self { taken, ports });
            }
            let (port, counts) = row(lines.text(), &columns).ok_or_else(|| {
                lines.expected(format_args!("a GUID, a port and {} counts", columns.len()))
            })?;
            if ports.insert(port, counts).is_some() {
                return Err(lines.error("this port is listed twice"));
            }
        }
        Err(lines.error("the file is cut short: it has no `end` line"))
    }
}

fn key(port: Port<'_>) -> (u64, u8) {
    (port.guid(), port.number())
}

fn value_of<'a>(lines: &'a Lines<'_>, name: &str) -> Option<&'a str> {
    let mut scan = Scan(lines.text());
    scan.literal(name).map(|()| scan.rest())
}

fn header<T>(lines: &mut Lines<'_>, name: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T> {
    if !lines.advance()? {
        return Err(lines.error(format_args!("the file is cut short: it has no `{name}` line")));
    }
    let value = value_of(lines, name).and_then(parse);
    value.ok_or_else(|| lines.expected(format_args!("the `{name}` line of a saved baseline")))
}

fn row(text: &str, columns: &[Option<Counter>]) -> Option<((u64, u8), Counts)> {
    let mut fields = text.split_whitespace().map(parse_unsigned);
    let port = (fields.next()??, fields.next()??.try_into().ok()?);
    let mut counts = [0; COUNT];
    for column in columns {
        let count = fields.next()??;
        if let Some(counter) = column {
            counts[*counter as usize] = count;
        }
    }
    fields.next().is_none().then_some((port, counts))
}

impl FromStr for Baseline {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_lines(Lines::from_text(text, LIMIT))
    }
}

impl fmt::Display for Baseline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{MAGIC} {VERSION}\ntaken {}\ncolumns guid port", self.taken)?;
        Counter::ALL.iter().try_for_each(|counter| write!(f, " {counter}"))?;
        for ((guid, port), counts) in &self.ports {
            write!(f, "\n{guid:#018x} {port}")?;
            counts.iter().try_for_each(|count| write!(f, " {count}"))?;
        }
        writeln!(f, "\nend {}", self.ports.len())
    }
}
