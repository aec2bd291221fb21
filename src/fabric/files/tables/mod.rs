//! Forwarding tables from `opensm.fdbs`, `opensm-lfts.dump`, `ibroute` and `dump_fts`.
//!
//! Only the LID and the port of a row are used. The hop counts in `opensm.fdbs` are the shortest
//! distance through that port, which is not the way that packets take.

mod block;

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
};

use super::{
    Limit, Lines,
    noise::Complaint,
    scan::{Scan, ends_with, find, starts_with},
};
use crate::{
    Error, Result,
    fabric::{Tables, Topology, mad::LIDS_PER_BLOCK, routing::Table},
    units::Quoted,
};
use block::{Block, Format, Header};

/// Of all tables together, at a byte each: every unicast LID on each of 5,461 switches.
const MAX_ENTRIES: usize = 1 << 28;
/// A shorter table counts as this long, so that there is a limit on their number too.
const LEAST_ENTRIES: usize = 1 << 10;
const LIMIT: Limit = Limit { of: "forwarding tables", mebibytes: 32 << 10, lines: 1 << 29 };
const FORMATS: &str = "opensm.fdbs, opensm-lfts.dump, ibroute or dump_fts output";
/// The column headings, and a line that ibdiagnet adds.
const HEADINGS: [&str; 3] = ["LID ", "Port ", "PLFT_NUM: 0"];

impl<'t> Tables<'t> {
    /// Reads the tables of the switches in `topology` from `opensm.fdbs`, `opensm-lfts.dump`, or the
    /// output of `dump_fts` or `ibroute`. A folder stands for the files in it.
    ///
    /// Switches may be left out only by `ibroute`, or where a tool says that it failed. What it
    /// could not read is unknown, and is among the [warnings](Tables::warnings).
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), with the line, if a file is foreign, cut
    /// short, too large or of another subnet.
    pub fn read(
        topology: &'t Topology,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Result<Self> {
        let mut reader = Reader::new(topology);
        for path in paths {
            let path = path.as_ref();
            if !path.is_dir() {
                reader.read(&mut Lines::open(path, LIMIT)?, false)?;
                continue;
            }
            for file in files_in(path)? {
                reader.read(&mut Lines::open(&file, LIMIT)?, true)?;
            }
        }
        reader.finish()
    }

    /// As [`Tables::read`], from the text of one file.
    pub fn parse(topology: &'t Topology, text: &str) -> Result<Self> {
        let mut reader = Reader::new(topology);
        reader.read(&mut Lines::from_text(text, LIMIT), false)?;
        reader.finish()
    }
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let refuse = |cause| Error::invalid(format!("cannot read {}: {cause}", folder.display()));
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut files: Vec<_> = (entries.map_err(refuse)?.iter())
        .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
        .map(fs::DirEntry::path)
        .filter(|path| path.is_file())
        .collect();
    files.sort();
    if files.is_empty() { Err(refuse(io::Error::other("it has no files"))) } else { Ok(files) }
}

struct Reader<'t> {
    topology: &'t Topology,
    switches: HashMap<u64, usize>,
    tables: Vec<Table>,
    /// By node: the table broke off, so a later one may take its place.
    is_broken: Vec<bool>,
    entries: usize,
    block: Option<Block>,
    /// The highest LID in each table of the current file, and the last line of the last one.
    tops: Vec<usize>,
    previous_end: usize,
    /// What to say if a switch has no table in the end.
    if_partial: Option<String>,
    /// What to say if no file has a table.
    if_empty: Option<Error>,
    warnings: Vec<String>,
    skipped_lines: usize,
}

impl<'t> Reader<'t> {
    fn new(topology: &'t Topology) -> Self {
        let switches = topology.nodes().filter(|node| node.data().is_switch());
        Self {
            topology,
            switches: switches.map(|node| (node.guid(), node.index)).collect(),
            tables: vec![Table::default(); topology.nodes().len()],
            is_broken: vec![false; topology.nodes().len()],
            entries: 0,
            block: None,
            tops: Vec::new(),
            previous_end: 0,
            if_partial: None,
            if_empty: None,
            warnings: Vec::new(),
            skipped_lines: 0,
        }
    }

    fn read(&mut self, lines: &mut Lines<'_>, may_be_foreign: bool) -> Result<()> {
        let starts_table = |line: &str| {
            let is_row = !may_be_foreign && starts_with(line, "0x") && !line.contains("==(");
            (is_row || starts_with(line, "Unicast") || find(line, "dump_ucast").is_some())
                .then_some(())
        };
        match lines.detect(FORMATS, starts_table)? {
            Ok(()) => self.read_tables(lines)?,
            // This is all that `ibroute` leaves of a switch that does not answer.
            Err(error) if may_be_foreign || lines.messages.last > 0 || lines.number() == 0 => {
                self.warnings.push(lines.locate(1, "the file has no table, and is skipped"));
                if lines.messages.last == 0 {
                    self.if_empty.get_or_insert(error);
                }
            }
            Err(error) => return Err(error),
        }
        self.skipped_lines += lines.skipped;
        Ok(())
    }

    fn read_tables(&mut self, lines: &mut Lines<'_>) -> Result<()> {
        (self.tops, self.previous_end) = (Vec::new(), 0);
        let mut format = None;
        while lines.advance()? {
            let text = lines.text();
            if let (Some(block), true) = (&mut self.block, starts_with(text, "0x")) {
                block.add_row(lines)?;
                lines.take_raw(|line| block.add_plain_row(line).is_some());
                block.last_line = lines.number();
            } else if let Some(header) = Header::parse(text) {
                format = Some(header.format);
                self.end_unmarked(lines)?;
                self.begin(lines, header)?;
            } else if self.block.is_some() && ends_with(text, "lids dumped") {
                self.end_marked(lines)?;
            } else if self.block.is_some() && HEADINGS.iter().any(|it| starts_with(text, it)) {
                lines.pass_over()?;
            } else {
                lines.skip_foreign("the heading, a row or the end of a unicast table")?;
            }
        }
        if let Some(block) = self.block.as_ref().filter(|block| block.header.is_fdbs()) {
            self.check_last_fdbs_table(lines, block)?;
        }
        self.end_unmarked(lines)?;
        self.forget_failed_blocks(lines);
        let may_lack_switches = format == Some(Format::Ibroute)
            || format == Some(Format::DumpFts) && !lines.messages.complaints.is_empty();
        if !may_lack_switches {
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
        self.block = Some(Block::new(header, lines.number(), switch));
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
        self.store(lines, block, false)
    }

    fn end_unmarked(&mut self, lines: &Lines<'_>) -> Result<()> {
        let Some(block) = self.block.take() else { return Ok(()) };
        // Standard error is not buffered, so the tool's last words may even come before the heading.
        let messages = &lines.messages;
        let has_failed = messages.last > block.last_line || messages.last_fatal > self.previous_end;
        match block.header.format {
            Format::Fdbs | Format::SparseFdbs if block.rows > 0 => self.store(lines, block, false),
            Format::Ibroute | Format::DumpFts if has_failed && block.ends_whole => {
                let is_broken = block.entries.len() <= usize::from(block.header.top_lid);
                self.store(lines, block, is_broken)
            }
            _ => Err(lines.error(format_args!("the table at line {} is cut short", block.line))),
        }
    }

    fn store(&mut self, lines: &Lines<'_>, block: Block, is_broken: bool) -> Result<()> {
        let Block { switch, line, .. } = block;
        let guid = block.header.guid;
        self.tops.push(block.entries.len().saturating_sub(1));
        self.previous_end = block.last_line;
        let table = block.into_table(is_broken);
        self.entries += table.len().max(LEAST_ENTRIES);
        if self.entries > MAX_ENTRIES {
            return Err(lines.over_limit(format_args!("{MAX_ENTRIES} entries")));
        }
        if is_broken && !self.is_broken[switch] {
            let message = format!("the tool failed before the end of the table of {guid:#018x}");
            self.warnings.push(lines.locate(line, message));
        }
        let has_whole_table = self.tables[switch].is_known() && !self.is_broken[switch];
        if has_whole_table && !is_broken {
            return Err(
                lines.error_at(line, format_args!("switch {guid:#018x} has a table already"))
            );
        }
        if !has_whole_table && (!is_broken || table.len() > self.tables[switch].len()) {
            self.tables[switch] = table;
        }
        self.is_broken[switch] = is_broken && !has_whole_table;
        Ok(())
    }

    fn forget_failed_blocks(&mut self, lines: &Lines<'_>) {
        for (complaint, &line) in &lines.messages.complaints {
            if let &Complaint::Block { switch: guid, block } = complaint
                && let Some(&switch) = self.switches.get(&guid)
                && let Some(first) = block.checked_mul(LIDS_PER_BLOCK)
            {
                self.tables[switch].forget(first..first.saturating_add(LIDS_PER_BLOCK));
                let message = format!("the tool could not read block {block} of {guid:#018x}");
                self.warnings.push(lines.locate(line, message));
            }
        }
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
        if let Some(error) = self.if_empty.filter(|_| self.entries == 0) {
            return Err(error);
        }
        let mut tables = Tables::new(self.topology, self.tables, Vec::new());
        (tables.warnings, tables.skipped_lines) = (self.warnings, self.skipped_lines);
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
