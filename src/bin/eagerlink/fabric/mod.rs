//! `eagerlink fabric`.

mod describe;
mod discover;
mod drawing;
mod ends;
mod errors;
mod flags;
mod output;
mod ports;
mod routes;
mod trace;

use eagerlink::{Result, params};

use crate::common::{Outcome, Output, warn};

/// Find the cable, port or route at fault in an InfiniBand subnet, live or from files
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    Discover(discover::Args),
    Ports(ports::Args),
    Errors(errors::Args),
    Routes(routes::Args),
    Trace(trace::Args),
}

pub fn run(args: Args, out: &Output) -> Result<Outcome> {
    params::unknown_variables().iter().for_each(warn);
    let is_fine = match args.command {
        Command::Discover(args) => discover::run(&args, out),
        Command::Ports(args) => ports::run(&args, out),
        Command::Errors(args) => errors::run(&args, out),
        Command::Routes(args) => routes::run(&args, out),
        Command::Trace(args) => trace::run(&args, out),
    }?;
    Ok(if is_fine { Outcome::Fine } else { Outcome::Problem })
}
