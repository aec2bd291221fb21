//! `eagerlink lab`.

mod dialogue;
mod ends;
mod ip;
mod retry;

use eagerlink::Result;

use crate::common::{Outcome, Output};

/// Experiments: which retries help, whether writes land in order, and IP over a connection
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    Retry(retry::Args),
    Ip(ip::Args),
}

pub fn run(args: Args, out: &Output) -> Result<Outcome> {
    match args.command {
        Command::Retry(args) => retry::run(&args, out),
        Command::Ip(args) => ip::run(&args, out),
    }
}
