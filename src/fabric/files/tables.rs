//! Forwarding tables from `opensm.fdbs`, `opensm-lfts.dump`, `ibroute` and `dump_fts`.
//!
//! Only the LID and the port of a row are used. The hop counts in `opensm.fdbs` are the shortest
//! distance through that port, which is not the way that packets take.

use std::{collections::HashMap, path::Path};

use super::{Lines, scan::Scan};
use crate::{
    Error, Result,
    fabric::{
        Tables, Topology,
        model::MAX_UNICAST_LID,
        routing::{NO_ROUTE, Table},
    },
    units::Quoted,
};

/// The column headings, and a line that ibdiagnet adds.
const HEADINGS: [&str; 4] = ["LID ", "Lid ", "Port ", "PLFT_NUM: 0"];

impl<'t> Tables<'t> {
    /// Reads the tables of the switches in `topology` from `opensm.fdbs`, `opensm-lfts.dump`, or the
    /// output of `dump_fts` or `ibroute`. Only `ibroute` may leave switches out.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), with the line, if a file is foreign, cut
    /// short or of another subnet.
    pub fn read(
        topology: &'t Topology,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Result<Self> {
        let mut reader = Reader::new(topology);
        for path in paths {
            reader.read(&mut Lines::open(path.as_ref())?)?;
        }
        reader.finish()
    }

    /// As [`Tables::read`], from the text of one file.
    pub fn parse(topology: &'t Topology, text: &str) -> Result<Self> {
        let mut reader = Reader::new(topology);
        reader.read(&mut Lines::from_text(text))?;
        reader.finish()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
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

struct Header {
    format: Format,
    guid: u64,
    first_lid: u16,
    top_lid: u16,
}

impl Header {
    fn parse(line: &str) -> Option<Self> {
        let mut scan = Scan(line);
        if scan.literal("Unicast lids [").is_some() {
            let is_hex = scan.rest().starts_with("0x");
            let (first_lid, (), top_lid) = (scan.number()?, scan.literal("-")?, scan.number()?);
            let format = match (is_hex, scan.until(" guid ")?.contains("DR path slid 0;")) {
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

    fn is_fdbs(&self) -> bool {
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
        if scan.rest() == "UNREACHABLE" {
            return Some((lid, NO_ROUTE));
        }
        let port = scan.decimal()?;
        scan.literal(":")?;
        let is_whole = ["yes", "no", "!", "UNKNOWN"].iter().any(|end| scan.0.ends_with(end));
        is_whole.then_some((lid, port))
    }
}

/// The table that is being read.
struct Block {
    header: Header,
    line: usize,
    switch: usize,
    entries: Vec<Option<u8>>,
    rows: usize,
}

impl Block {
    fn add_row(&mut self, lines: &Lines<'_>) -> Result<()> {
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
        self.entries.resize(index, Some(NO_ROUTE));
        self.entries.push(Some(port));
        self.rows += 1;
        Ok(())
    }

    /// Takes a row for the very next LID, if it is exactly as the tools print it.
    fn add_plain_row(&mut self, line: &[u8]) -> Option<()> {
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
        self.entries.push(Some(port));
        self.rows += 1;
        Some(())
    }

    fn into_table(mut self) -> Table {
        if self.header.first_lid == 0 {
            return Table { entries: self.entries, beyond: Some(NO_ROUTE) };
        }
        // `ibroute` was asked for a range of LIDs, and says nothing of the others.
        self.entries.resize(usize::from(self.header.top_lid) + 1, Some(NO_ROUTE));
        Table { entries: self.entries, beyond: None }
    }
}

struct Reader<'t> {
    topology: &'t Topology,
    switches: HashMap<u64, usize>,
    tables: Vec<Table>,
    block: Option<Block>,
    /// The highest LID in each table of the current file.
    tops: Vec<usize>,
    /// What to say if a switch has no table in the end.
    if_partial: Option<String>,
}

impl<'t> Reader<'t> {
    fn new(topology: &'t Topology) -> Self {
        let switches = topology.nodes().filter(|node| node.data().is_switch());
        Self {
            topology,
            switches: switches.map(|node| (node.guid(), node.index)).collect(),
            tables: vec![Table::default(); topology.nodes().len()],
            block: None,
            tops: Vec::new(),
            if_partial: None,
        }
    }

    fn read(&mut self, lines: &mut Lines<'_>) -> Result<()> {
        let starts_table = |line: &str| {
            (line.starts_with("0x") || line.starts_with("Unicast") || line.contains("dump_ucast"))
                .then_some(())
        };
        lines.detect("opensm.fdbs, opensm-lfts.dump, ibroute or dump_fts output", starts_table)?;
        self.tops.clear();
        let mut format = None;
        while lines.advance()? {
            let text = lines.text();
            if let (Some(block), true) = (&mut self.block, text.starts_with("0x")) {
                block.add_row(lines)?;
                lines.take_raw(|line| block.add_plain_row(line).is_some());
            } else if let Some(header) = Header::parse(text) {
                format = Some(header.format);
                self.end_unmarked(lines)?;
                self.begin(lines, header)?;
            } else if self.block.is_some() && text.ends_with("lids dumped") {
                self.end_marked(lines)?;
            } else if self.block.is_none() || !HEADINGS.iter().any(|start| text.starts_with(start))
            {
                return Err(lines.expected("the heading, a row or the end of a unicast table"));
            }
        }
        if let Some(block) = self.block.as_ref().filter(|block| block.header.is_fdbs()) {
            self.check_last_fdbs_table(lines, block)?;
        }
        self.end_unmarked(lines)?;
        if format != Some(Format::Ibroute) {
            self.if_partial = Some(lines.locate(lines.number(), "the file ends"));
        }
        Ok(())
    }

    fn begin(&mut self, lines: &Lines<'_>, header: Header) -> Result<()> {
        let guid = header.guid;
        let &switch = self.switches.get(&guid).ok_or_else(|| {
            lines.error(format_args!(
                "the topology has no switch {guid:#018x}; are both of one subnet, at one time?"
            ))
        })?;
        if self.tables[switch].is_known() {
            return Err(lines.error(format_args!("switch {guid:#018x} has a table already")));
        }
        let entries = vec![None; header.first_lid.into()];
        self.block = Some(Block { header, line: lines.number(), switch, entries, rows: 0 });
        Ok(())
    }

    fn end_marked(&mut self, lines: &Lines<'_>) -> Result<()> {
        let Some(block) = self.block.take() else { return Ok(()) };
        let count = match block.header.format {
            Format::Lfts => block.header.top_lid.into(),
            _ => block.rows,
        };
        if Scan(lines.text()).decimal() != Some(count) {
            return Err(lines
                .expected(format_args!("the count {count} for the table at line {}", block.line)));
        }
        self.store(block);
        Ok(())
    }

    fn end_unmarked(&mut self, lines: &Lines<'_>) -> Result<()> {
        let Some(block) = self.block.take() else { return Ok(()) };
        if !block.header.is_fdbs() || block.rows == 0 {
            return Err(lines.error(format_args!("the table at line {} is cut short", block.line)));
        }
        self.store(block);
        Ok(())
    }

    fn store(&mut self, block: Block) {
        self.tops.push(block.entries.len().saturating_sub(1));
        let switch = block.switch;
        self.tables[switch] = block.into_table();
    }

    /// With no end mark, a cut shows as a last table that stops before the others do.
    fn check_last_fdbs_table(&self, lines: &Lines<'_>, block: &Block) -> Result<()> {
        let model = &self.topology.0;
        let top_in_topology = || model.endpoints().map(|port| model[port].lid.into()).max();
        let expected = self.tops.iter().copied().min().or_else(top_in_topology).unwrap_or_default();
        if block.entries.len() <= expected {
            return Err(lines.error(format_args!(
                "the table at line {} is cut short: it should go on to LID {expected:#06x}",
                block.line
            )));
        }
        Ok(())
    }

    fn finish(self) -> Result<Tables<'t>> {
        let tables = Tables::new(self.topology, self.tables, Vec::new());
        if let (Some(place), Some(switch)) = (self.if_partial, tables.missing().next()) {
            return Err(Error::invalid(format!(
                "{place} without the tables of {} of {} switches, among them {}; \
                 is it cut short, or older than the topology?",
                tables.missing().count(),
                self.switches.len(),
                Quoted(&switch.to_string()),
            )));
        }
        Ok(tables)
    }
}
