//! `eagerlink params check`.

use std::path::PathBuf;

use eagerlink::{
    Result,
    params::{Params, ParamsFile, Section},
    verbs::Device,
};
use serde_json::json;

use crate::common::{Outcome, Output, Table, device_options, note, warn};

/// A file with more sections lists only those that match, as most of a vendor's never will.
const FEW_SECTIONS: usize = 12;

/// Read params files, and report their errors, their warnings and the devices here that they match
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The files, each checked by itself
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Exit with status 1 if there is a warning
    #[arg(long)]
    strict: bool,
}

pub fn run(args: &Args, out: &Output) -> Result<Outcome> {
    let mut table = Table::new(["file", "sections", "matching here", "id pairs", "warnings"]);
    let mut matching = Table::new(["section", "name", "matches here"]);
    let (devices, unknown) = devices_here()?;
    let (mut files, mut matches) = (Vec::new(), Vec::new());
    let mut outcome = Outcome::Fine;
    let mut errors = Vec::new();
    for path in &args.files {
        let file = match ParamsFile::read(path) {
            Ok(file) => file,
            Err(error) => {
                errors.push(error);
                continue;
            }
        };
        let path = path.to_string_lossy();
        let (sections, id_pairs) = (file.section_count(), file.id_pairs());
        let mut warnings = file.warnings().to_vec();
        if id_pairs.is_none() {
            warnings.push(format!("{path}: too many long id lists overlap to count their pairs"));
        }
        warnings.iter().for_each(warn);
        if args.strict && !warnings.is_empty() {
            outcome = Outcome::Problem;
        }
        let mut matched = 0;
        for section in file.sections() {
            let (name, line, names) =
                (section.name(), section.line(), matched_by(section, &devices));
            matched += usize::from(!names.is_empty());
            if !names.is_empty() || sections <= FEW_SECTIONS {
                let list = if names.is_empty() { "nothing".into() } else { names.join(", ") };
                matching.row([&format!("{path}:{line}"), name, &list]);
            }
            let default = section.is_default();
            matches.push(json!({ "path": path, "line": line, "name": name, "default": default, "devices": names }));
        }
        table.row([
            path.to_string(),
            sections.to_string(),
            matched.to_string(),
            id_pairs.map_or("-".into(), |pairs| pairs.to_string()),
            warnings.len().to_string(),
        ]);
        files.push(json!({ "path": path, "sections": sections, "id_pairs": id_pairs, "warnings": warnings }));
    }
    // One bad file must not hide the next.
    if let Some(last) = errors.pop() {
        for error in errors {
            note(format_args!("error: {error}"));
        }
        return Err(last);
    }
    if !unknown.is_empty() {
        note(format_args!("not compared, since they cannot be opened: {}", unknown.join(", ")));
    }
    let json = json!({ "files": files, "sections": matches, "devices_not_compared": unknown });
    out.report(&json, format_args!("{table}\n{matching}"))?;
    Ok(outcome)
}

/// The devices that give their ids, and the names of the others.
fn devices_here() -> Result<(Vec<Device>, Vec<String>)> {
    // The files under check may be the very ones that the environment names.
    let options = device_options(&Params::builder().ignore_environment().load()?, None);
    let (mut devices, mut unknown) = (Vec::new(), Vec::new());
    for name in Device::list() {
        match options.open(&name) {
            Ok(device) => devices.push(device),
            Err(_) => unknown.push(name),
        }
    }
    Ok((devices, unknown))
}

fn matched_by<'a>(section: &Section, devices: &'a [Device]) -> Vec<&'a str> {
    let is_named = |device: &Device| section.names(device.vendor_id(), device.vendor_part_id());
    devices
        .iter()
        .filter(|device| {
            section.admits(device.name()) && (section.is_default() || is_named(device))
        })
        .map(Device::name)
        .collect()
}
