//! `eagerlink params`.

mod check;
mod explain;

use eagerlink::Result;

use crate::common::{Outcome, Output};

/// Check params files, and explain what they come to for a device
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    Check(check::Args),
    Explain(explain::Args),
}

pub fn run(args: Args, out: &Output) -> Result<Outcome> {
    match args.command {
        Command::Check(args) => check::run(&args, out),
        Command::Explain(args) => explain::run(&args, out),
    }
}
