//! The `eagerlink` command.
//!
//! Each command is a module with a clap `Args` type, whose doc comment is its help, and
//! `fn run(Args, &Output) -> eagerlink::Result<Outcome>`.

mod bench;
mod common;
mod completions;
mod devices;
mod doctor;
mod fabric;
mod lab;
mod params;
mod qualify;
mod soak;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use eagerlink::Result;

use common::{Outcome, Output};

/// Kernel-bypass RDMA: devices and their parameters, benchmarks, experiments and fabric diagnostics
#[derive(Debug, Parser)]
#[command(name = "eagerlink", version)]
#[command(after_help = "Exit status: 0 fine; 1 the run failed or the check found a problem; \
                        2 bad usage or a bad input file.")]
struct Cli {
    /// Print one JSON object on standard output, and nothing else
    #[arg(long, global = true)]
    json: bool,
    /// End with the process that started this one
    #[arg(long, hide = true)]
    child: bool,
    #[command(subcommand)]
    command: Command,
}

macro_rules! commands {
    ($($name:ident => $module:ident,)*) => {
        #[derive(Debug, clap::Subcommand)]
        enum Command {
            $($name(Box<$module::Args>),)*
        }

        impl Command {
            fn run(self, out: &Output) -> Result<Outcome> {
                match self {
                    $(Self::$name(args) => $module::run(*args, out),)*
                }
            }
        }
    };
}

commands! {
    Doctor => doctor,
    Qualify => qualify,
    Devices => devices,
    Params => params,
    Bench => bench,
    Soak => soak,
    Fabric => fabric,
    Lab => lab,
    Completions => completions,
}

fn main() -> ExitCode {
    let matches = Cli::command().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if cli.child {
        common::Child::end_with_parent();
    }
    match common::protect_inputs(&matches).and_then(|()| cli.command.run(&Output::new(cli.json))) {
        Ok(Outcome::Fine) => ExitCode::SUCCESS,
        Ok(Outcome::Problem) => ExitCode::FAILURE,
        Err(error) => {
            common::note(format_args!("error: {error}"));
            common::exit_status(&error).into()
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn no_two_flags_of_a_command_clash() {
        super::Cli::command().debug_assert();
    }
}
