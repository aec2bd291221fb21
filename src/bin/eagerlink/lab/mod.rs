//! `eagerlink lab`.

mod evidence;
mod ip;
mod order;
mod record;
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
    Order(order::Args),
    Ip(ip::Args),
}

pub fn run(args: Args, out: &Output) -> Result<Outcome> {
    match args.command {
        Command::Retry(args) => retry::run(&args, out),
        Command::Order(args) => order::run(&args, out),
        Command::Ip(args) => ip::run(&args, out),
    }
}
