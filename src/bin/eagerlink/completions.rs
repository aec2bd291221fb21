//! `eagerlink completions`.

use clap::{Command, CommandFactory};
use eagerlink::Result;
use serde_json::json;

use crate::common::{Outcome, Output};

/// Print a completion script for a shell
#[derive(Debug, clap::Args)]
#[command(after_help = "Add one line to the shell's start-up file:
  bash  source <(eagerlink completions bash)
  zsh   source <(eagerlink completions zsh)      (after compinit)
  fish  eagerlink completions fish | source")]
pub struct Args {
    /// The shell that will read the script
    shell: clap_complete::Shell,
}

pub fn run(args: Args, out: &Output) -> Result<Outcome> {
    let mut script = Vec::new();
    clap_complete::generate(
        args.shell,
        &mut without_hidden(&crate::Cli::command()),
        "eagerlink",
        &mut script,
    );
    let script = String::from_utf8_lossy(&script);
    out.report(&json!({ "shell": args.shell.to_string(), "script": script }), &script)?;
    Ok(Outcome::Fine)
}

/// The generators would offer hidden commands, and clap has no way to take one out.
fn without_hidden(command: &Command) -> Command {
    let shown = command.get_subcommands().filter(|it| !it.is_hide_set());
    Command::new(&*command.get_name().to_owned().leak())
        .about(command.get_about().cloned().unwrap_or_default())
        .version(command.get_version().map(|_| env!("CARGO_PKG_VERSION")))
        .args(command.get_arguments())
        .groups(command.get_groups())
        .subcommands(shown.map(without_hidden))
}
