//! `eagerlink completions`.

use clap::CommandFactory;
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
    clap_complete::generate(args.shell, &mut crate::Cli::command(), "eagerlink", &mut script);
    let script = String::from_utf8_lossy(&script);
    out.report(&json!({ "shell": args.shell.to_string(), "script": script }), &script)?;
    Ok(Outcome::Fine)
}
