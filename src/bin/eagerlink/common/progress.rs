//! Progress on standard error.

use std::fmt::Display;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::printable;

/// A bar of `steps` steps, or a running count if that is unknown. It shows only on a terminal,
/// starts no thread that could disturb a measurement, and clears itself when dropped.
pub fn progress(label: impl Display, steps: Option<u64>) -> ProgressBar {
    let (bar, template) = match steps {
        Some(steps) => (ProgressBar::new(steps), "{prefix} [{bar:30}] {pos}/{len} {wide_msg}"),
        None => (ProgressBar::no_length(), "{prefix} {pos} {wide_msg}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    bar.with_style(style.progress_chars("=> "))
        .with_prefix(printable(label))
        .with_finish(ProgressFinish::AndClear)
}
