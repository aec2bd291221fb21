//! One params file: its sections, checked.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
    sync::Arc,
};

use super::{
    Source, Unapplied,
    ids::{IdList, count_pairs, hex_without_prefix, vendor_names},
    keys::{Assignment, DEVICE_NAME, FOREIGN_KEYS, Key, PART_ID, Scope, VENDOR_ID},
    slips::Slip,
    syntax::{self, Statement, located},
};
use crate::{
    Error, Result, text,
    units::{Quoted, not_allowed},
};

/// A file that does not state its version has version 1, as all of Open MPI's do.
const VERSION_KEY: &str = "format_version";
const MAX_BYTES: u64 = 16 << 20;
/// Warnings past this many in one file are only counted.
const MAX_WARNINGS: usize = 100;

/// One parsed params file, for checking it alone. To use it, see
/// [`ParamsBuilder::file`](super::ParamsBuilder::file).
///
/// ```
/// let text = "[two parts]\nvendor_id = 0x2c9\nvendor_part_id = 4119, 4121\nmut = 2048\n";
/// let file = eagerlink::params::ParamsFile::parse("site.ini", text)?;
/// assert_eq!((file.section_count(), file.id_pairs()), (1, Some(2)));
/// assert!(file.warnings()[0].contains("did you mean mtu?"));
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ParamsFile {
    pub(super) sections: Vec<Section>,
    pub(super) warnings: Vec<String>,
}

/// A section of a [`ParamsFile`].
#[derive(Clone, Debug, Default)]
pub struct Section {
    name: String,
    line: usize,
    vendors: IdList,
    parts: IdList,
    /// If there are any, it is for those ports alone.
    device_names: Vec<String>,
    /// At most one for each key.
    pub(super) assignments: Vec<Assignment>,
    pub(super) foreign: Vec<Unapplied>,
    /// The first unknown key that may be meant to turn the ring off.
    pub(super) slip: Option<Source>,
}

impl Section {
    /// What stands between its brackets.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The line of its name, counted from 1.
    pub fn line(&self) -> usize {
        self.line
    }

    /// Whether it names the device that reports these ids, by them or by its PCI vendor id.
    pub fn names(&self, vendor_id: u32, part_id: u32) -> bool {
        let vendors = vendor_names(vendor_id, part_id);
        // Old Soft-RoCE reports 0/0. That must not make a default section its own.
        (vendor_id, part_id) != (0, 0)
            && self.parts.contains(part_id)
            && vendors.iter().any(|&vendor| self.vendors.contains(vendor))
    }

    /// Whether its `device_name`, if it has one, lists this port: `mlx5_0`, or `mlx5_0:2`. An
    /// adapter's name alone stands for all its ports.
    pub fn admits(&self, port: &str) -> bool {
        let (adapter, number) = port.split_once(':').unwrap_or((port, "1"));
        let is_it = |name: &String| *name == adapter || *name == format!("{adapter}:{number}");
        self.device_names.is_empty() || self.device_names.iter().any(is_it)
    }

    /// Whether it is for every device. As in Open MPI, vendor 0 and part 0 make it so, whatever
    /// its name.
    pub fn is_default(&self) -> bool {
        self.vendors.contains(0) && self.parts.contains(0)
    }
}

impl ParamsFile {
    /// Reads and checks the file at `path`, which may hold up to 16 MiB.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), with the line of the first mistake.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let label = path.to_string_lossy();
        let read = || {
            let file = File::open(path)?;
            if file.metadata()?.len() > MAX_BYTES {
                return Err(io::Error::other(TOO_LARGE));
            }
            // Pipes and devices report no length.
            let mut bytes = Vec::new();
            file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
            Ok(bytes)
        };
        Self::parse(&label, read().map_err(|cause| unreadable(&label, cause))?)
    }

    /// Checks `content`. Errors, warnings and sources call it `label`.
    pub fn parse(label: &str, content: impl AsRef<[u8]>) -> Result<Self> {
        let content = content.as_ref();
        if content.len() as u64 > MAX_BYTES {
            return Err(unreadable(label, TOO_LARGE));
        }
        let mut parser = Parser { label: label.into(), ..Parser::default() };
        let text = io::read_to_string(text::decode(content)).map_err(|it| unreadable(label, it))?;
        syntax::scan(label, &text, |line, statement| match statement {
            Statement::Section(name) => parser.open_section(line, name),
            Statement::Pair(key, value) => {
                parser.pair(line, key, value).map_err(|error| located(label, line, error))
            }
        })?;
        parser.close_section()?;
        let Parser { sections, mut warnings, unlisted_warnings, .. } = parser;
        if unlisted_warnings > 0 {
            warnings.push(format!("{label}: {unlisted_warnings} more warnings"));
        }
        Ok(Self { sections, warnings })
    }

    /// The sections, in order.
    pub fn sections(&self) -> &[Section] {
        &self.sections
    }

    /// The number of sections, default ones included.
    pub fn section_count(&self) -> usize {
        self.sections.len()
    }

    /// The number of distinct pairs of vendor and part id, where `any` counts as one part.
    /// It is `None` if many very long lists overlap so irregularly that counting would be slow.
    pub fn id_pairs(&self) -> Option<u64> {
        count_pairs(
            self.sections.iter().map(|section| (&section.vendors, &section.parts)).collect(),
        )
    }

    /// What is suspect in the file, each with its line.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

fn check_version(value: &str) -> Result<()> {
    match value {
        "1" => Ok(()),
        _ => Err(Error::invalid(format!(
            "this file has {VERSION_KEY} {}, and this eagerlink reads version 1",
            Quoted(value)
        ))),
    }
}

const TOO_LARGE: &str = "it is larger than the limit of 16 MiB";

fn unreadable(label: &str, cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("cannot read the params file {label}: {cause}"))
}

#[derive(Default)]
struct Parser {
    label: Arc<str>,
    sections: Vec<Section>,
    warnings: Vec<String>,
    unlisted_warnings: usize,
}

impl Parser {
    fn warn(&mut self, source: &Source, message: impl FnOnce() -> String) {
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.push(format!("{source}: {}", message()));
        } else {
            self.unlisted_warnings += 1;
        }
    }

    fn open_section(&mut self, line: usize, name: &str) -> Result<()> {
        self.close_section()?;
        self.sections.push(Section { name: name.into(), line, ..Section::default() });
        Ok(())
    }

    fn pair(&mut self, line: usize, name: &str, value: &str) -> Result<()> {
        let source = Source::File { path: self.label.clone(), line };
        if name.eq_ignore_ascii_case(VERSION_KEY) {
            return check_version(value);
        }
        let Some(section) = self.sections.last_mut() else {
            let name = Quoted(name);
            return Err(Error::invalid(format!(
                "{name} comes before any section: start one with `[name]`, {VENDOR_ID} and {PART_ID}"
            )));
        };
        let is = |key: &str| key.eq_ignore_ascii_case(name);
        if let Some(key) = Key::find(name) {
            let assignment = Assignment::new(key, value, source)?;
            section.assignments.retain(|earlier| earlier.key.name != key.name);
            section.assignments.push(assignment);
        } else if is(VENDOR_ID) || is(PART_ID) {
            let (key, list) = match is(VENDOR_ID) {
                true => (VENDOR_ID, &mut section.vendors),
                false => (PART_ID, &mut section.parts),
            };
            let (ids, mut warnings) = IdList::parse(key, value, key == PART_ID)?;
            if !std::mem::replace(list, ids).is_empty() {
                warnings.push(format!(
                    "this {key} replaces the section's earlier one: is a `[name]` line missing?"
                ));
            }
            for warning in warnings {
                self.warn(&source, || warning);
            }
        } else if is(DEVICE_NAME) {
            let names = value.split([',', ' ', '\t']).filter(|name| !name.is_empty());
            section.device_names = names.map(str::to_owned).collect();
            if section.device_names.is_empty() {
                return Err(not_allowed(value, DEVICE_NAME, "names such as mlx5_0, mlx5_1:2"));
            }
        } else if let Some(&(key, reason)) = FOREIGN_KEYS.iter().find(|key| is(key.0)) {
            section.foreign.retain(|earlier| earlier.key() != key);
            section.foreign.push(Unapplied::new(key, source, reason));
        } else {
            let slip = Slip::new(name, value);
            let effect = slip.effect("this section's devices");
            if slip.shuts_gate {
                section.slip.get_or_insert_with(|| source.clone());
            }
            self.warn(&source, || format!("{} {effect}", slip.describe(name)));
        }
        Ok(())
    }

    /// Makes the checks that need the whole section, since its ids may come last.
    fn close_section(&mut self) -> Result<()> {
        let Some(section) = self.sections.last() else {
            return Ok(());
        };
        let missing = match (section.vendors.is_empty(), section.parts.is_empty()) {
            (false, false) if section.is_default() => {
                return self.check_default(section.assignments.clone());
            }
            (false, false) => {
                if let Some(id) = hex_without_prefix(&section.vendors, &section.parts) {
                    let source = Source::File { path: self.label.clone(), line: section.line };
                    self.warn(&source, || format!("{PART_ID} {id} is decimal and no adapter's; write 0x{id} for what lspci shows"));
                }
                return Ok(());
            }
            (true, false) => VENDOR_ID,
            (false, true) => PART_ID,
            (true, true) => "vendor_id and no vendor_part_id",
        };
        let (line, name) = (section.line, Quoted(&section.name));
        let advice =
            "give the ids that `eagerlink devices` shows, or 0 for both in a default section";
        Err(located(&self.label, line, format!("section {name} has no {missing}: {advice}")))
    }

    fn check_default(&mut self, assignments: Vec<Assignment>) -> Result<()> {
        const PLACE: &str = "a default section (vendor 0, part 0)";
        for assignment in assignments {
            let Assignment { key, source, .. } = &assignment;
            if assignment.vouches() {
                return Err(Error::invalid(format!(
                    "{source}: in_order_placement = guaranteed is not allowed in {PLACE}: vouch for a device in a section with its own ids"
                )));
            }
            if key.scope != Scope::Tuning && !assignment.turns_off() && !assignment.says_never() {
                self.warn(source, || {
                    format!(
                        "{} does nothing in {PLACE}: set it in a section with the device's own ids",
                        key.name
                    )
                });
            }
        }
        Ok(())
    }
}
