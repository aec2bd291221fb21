//! What the commands share: flags, files, output, tables, progress, and other processes.

mod child;
pub mod dialogue;
mod ends;
mod files;
mod flags;
mod output;
mod progress;
pub mod section;
mod table;

pub use child::*;
pub use ends::*;
pub use files::*;
pub use flags::*;
pub use output::*;
pub use progress::*;
pub use table::*;
