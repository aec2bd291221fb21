//! The `eagerlink` command.

fn main() {}
