//! What the commands share: flags, files, output, tables, progress, and the line to another process.

pub mod dialogue;
mod files;
mod flags;
mod output;
mod progress;
mod table;

pub use files::*;
pub use flags::*;
pub use output::*;
pub use progress::*;
pub use table::*;
