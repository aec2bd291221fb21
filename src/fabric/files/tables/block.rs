//! One switch's table in a file: its heading and its rows.

use crate::{
    Result,
    fabric::{
        files::{
            Lines,
            scan::{Scan, ends_with, find, starts_with},
        },
        model::MAX_UNICAST_LID,
        routing::{NO_ROUTE, Table},
    },
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    /// A row for every LID from 1 up, and no end mark.
    Fdbs,
    /// ibdiagnet's variant, which may skip LIDs.
    SparseFdbs,
    /// It ends with the top LID.
    Lfts,
    /// It ends with the number of rows.
    Ibroute,
    /// As `Ibroute`, but `ibroute -D` writes its directed routes with `slid 65535`.
    DumpFts,
}

pub(super) struct Header {
    pub format: Format,
    pub guid: u64,
    first_lid: u16,
    pub top_lid: u16,
}

impl Header {
    pub(super) fn parse(line: &str) -> Option<Self> {
        let mut scan = Scan(line);
        if scan.literal("Unicast lids [").is_some() {
            let is_hex = starts_with(scan.0, "0x");
            let (first_lid, (), top_lid) = (scan.number()?, scan.literal("-")?, scan.number()?);
            let format = match (is_hex, find(scan.until(" guid ")?, "DR path slid 0;").is_some()) {
                (false, _) => Format::Lfts,
                (true, false) => Format::Ibroute,
                (true, true) => Format::DumpFts,
            };
            let header = Self { format, guid: scan.hex()?, first_lid, top_lid };
            return line.ends_with(':').then_some(header);
        }
        let format = match scan.until("dump_ucast_routes:")? {
            "" => Format::Fdbs,
            _ => Format::SparseFdbs,
        };
        scan.literal("Switch")?;
        Some(Self { format, guid: scan.hex()?, first_lid: 0, top_lid: MAX_UNICAST_LID })
    }

    pub(super) fn is_fdbs(&self) -> bool {
        matches!(self.format, Format::Fdbs | Format::SparseFdbs)
    }

    fn parse_row(&self, line: &str) -> Option<(u16, u8)> {
        let mut scan = Scan(line);
        let lid = scan.hex()?;
        if !self.is_fdbs() {
            let port = scan.decimal()?;
            return (scan.0.is_empty() || scan.0.starts_with([' ', '\t'])).then_some((lid, port));
        }
        scan.literal(":")?;
        if scan.rest().eq_ignore_ascii_case("UNREACHABLE") {
            return Some((lid, NO_ROUTE));
        }
        let port = scan.decimal()?;
        scan.literal(":")?;
        let is_whole = ["yes", "no", "!", "UNKNOWN"].iter().any(|end| ends_with(scan.0, end));
        is_whole.then_some((lid, port))
    }
}

/// The table that is being read.
pub(super) struct Block {
    pub header: Header,
    /// Of its heading, and of its last row.
    pub line: usize,
    pub last_line: usize,
    /// Its last row has a line ending, so the port there has all of its digits.
    pub ends_whole: bool,
    pub switch: usize,
    pub entries: Vec<u8>,
    pub rows: usize,
}

impl Block {
    pub(super) fn new(header: Header, line: usize, switch: usize) -> Self {
        let entries = vec![NO_ROUTE; header.first_lid.into()];
        Self { header, line, last_line: line, ends_whole: true, switch, entries, rows: 0 }
    }

    pub(super) fn add_row(&mut self, lines: &Lines<'_>) -> Result<()> {
        self.ends_whole = lines.is_whole();
        let row = self.header.parse_row(lines.text());
        let (lid, port) = row.ok_or_else(|| lines.expected("a whole row of the table"))?;
        let (index, next) = (usize::from(lid), self.entries.len());
        if index < next || lid > self.header.top_lid.min(MAX_UNICAST_LID) {
            return Err(lines.error(format_args!("LID {lid:#06x} is out of order or out of range")));
        }
        if self.header.format == Format::Fdbs && index != next.max(1) {
            return Err(
                lines.error(format_args!("the row for LID {:#06x} is missing", next.max(1)))
            );
        }
        self.entries.resize(index, NO_ROUTE);
        self.entries.push(port);
        self.rows += 1;
        Ok(())
    }

    /// Takes a row for the very next LID, if it is exactly as the tools print it.
    pub(super) fn add_plain_row(&mut self, line: &[u8]) -> Option<()> {
        let number = |digits: &[u8], radix| {
            let append = |sum, &digit| Some(sum * radix + char::from(digit).to_digit(radix)?);
            digits.iter().try_fold(0, append)
        };
        let (lid, rest) = line.strip_prefix(b"0x")?.split_at_checked(4)?;
        // The ending shows that the row is whole, and that no warning broke into it.
        let port = match (self.header.is_fdbs(), rest) {
            (true, [b' ', b':', b' ', row @ ..]) if row.len() == 17 && row.ends_with(b": yes") => {
                row
            }
            (false, [b' ', row @ ..]) if row.ends_with(b"'") || row.ends_with(b"')") => row,
            _ => return None,
        };
        let port = number(port.get(..4)?.strip_suffix(b" ")?, 10)?.try_into().ok()?;
        let lid = number(lid, 16)? as u16;
        if usize::from(lid) != self.entries.len() || lid > self.header.top_lid.min(MAX_UNICAST_LID)
        {
            return None;
        }
        self.entries.push(port);
        self.rows += 1;
        Some(())
    }

    /// A table that `is_broken` says nothing of the LIDs after its last row.
    pub(super) fn into_table(mut self, is_broken: bool) -> Table {
        // `ibroute` may be asked for a range of LIDs, and then says nothing of the others.
        let Header { first_lid, top_lid, .. } = self.header;
        if first_lid > 0 && !is_broken {
            self.entries.resize(usize::from(top_lid) + 1, NO_ROUTE);
        }
        let mut table = Table::new(self.entries, first_lid == 0 && !is_broken);
        table.forget(0..first_lid);
        table
    }
}
