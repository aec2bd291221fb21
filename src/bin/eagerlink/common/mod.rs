//! What the commands share: flags, output, tables and progress.

mod flags;
mod output;
mod progress;
mod table;

pub use flags::*;
pub use output::*;
pub use progress::*;
pub use table::*;
