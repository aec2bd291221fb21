//! This program again, as a child process that does not outlive its parent.

use std::{
    env,
    ffi::OsStr,
    ops::{Deref, DerefMut},
    os::unix::{ffi::OsStrExt, fs::FileTypeExt},
    path::PathBuf,
    process::{self, ChildStdin, ChildStdout, Command, Stdio},
};

use eagerlink::{Result, params::Params};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::{dialogue::failed, usage};

/// Dropping it kills it, and so does the end of the thread that started it.
pub struct Child(process::Child);

impl Child {
    /// `streams` are its standard input, output and error. An error calls it `name`.
    pub fn start(name: &str, arguments: &[impl AsRef<OsStr>], streams: [Stdio; 3]) -> Result<Self> {
        refuse_piped_params(arguments)?;
        let [input, output, errors] = streams;
        let start = |program| {
            let mut command = Command::new(program);
            command.arg("--child").args(arguments);
            command.stdin(input).stdout(output).stderr(errors).spawn()
        };
        env::current_exe().and_then(start).map(Self).map_err(failed(format_args!("start {name}")))
    }

    /// Starts one that is talked to, and gives its output and its input.
    pub fn with_pipes(
        name: &str,
        arguments: &[impl AsRef<OsStr>],
    ) -> Result<(Self, ChildStdout, ChildStdin)> {
        let mut child =
            Self::start(name, arguments, [Stdio::piped(), Stdio::piped(), Stdio::inherit()])?;
        let pipes = child.stdout.take().zip(child.stdin.take());
        let (output, input) = pipes.expect("both pipes were asked for");
        Ok((child, output, input))
    }

    /// What `--child` does. Unlike a closing pipe, a signal also ends a process that is stopped.
    pub fn end_with_parent() {
        // It fails only for a signal that does not exist.
        let _ = set_parent_process_death_signal(Some(Signal::KILL));
    }
}

/// A child reads the params files again. It would find a pipe empty, and run with other settings.
pub fn refuse_piped_params(arguments: &[impl AsRef<OsStr>]) -> Result<()> {
    let named = arguments.iter().filter_map(|it| it.as_ref().as_bytes().strip_prefix(b"--params="));
    let named = named.map(|path| PathBuf::from(OsStr::from_bytes(path)));
    let is_pipe = |path: &PathBuf| {
        path == "/dev/stdin" || path.metadata().is_ok_and(|file| file.file_type().is_fifo())
    };
    named.chain(Params::environment_files()).find(is_pipe).map_or(Ok(()), |path| {
        let path = path.display();
        Err(usage(format!("{path} can be read only once, and each process needs it; give a file")))
    })
}

impl Deref for Child {
    type Target = process::Child;

    fn deref(&self) -> &process::Child {
        &self.0
    }
}

impl DerefMut for Child {
    fn deref_mut(&mut self) -> &mut process::Child {
        &mut self.0
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
