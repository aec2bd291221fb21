//! `eagerlink params check`.

use std::path::PathBuf;

use eagerlink::{Result, params::ParamsFile};
use serde_json::json;

use crate::common::{Outcome, Output, Table, note, warn};

/// Read params files, and report their errors and warnings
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
    let mut table = Table::new(["file", "sections", "id pairs", "warnings"]);
    let mut files = Vec::new();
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
        table.row([
            path.to_string(),
            sections.to_string(),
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
    out.report(&json!({ "files": files }), table)?;
    Ok(outcome)
}
