//! The files that a command writes. None is one that it reads, and each appears whole or not at all.
//!
//! A flag of type [`OutputFile`] is an output, and one of type `PathBuf` is an input. That is all
//! that [`protect_inputs`] needs to know of a command.

#[path = "../../../replace.rs"]
mod replace;

use std::{
    ffi::OsString,
    fs::{self, Metadata},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use clap::{
    ArgMatches,
    builder::{OsStringValueParser, TypedValueParser},
};
use eagerlink::{Error, Result, params::Params};

use super::{dialogue::failed, usage, write_out};
use replace::Replacement;

/// A file that a flag names for writing; `-` is standard output.
#[derive(Clone, Debug)]
pub struct OutputFile(PathBuf);

impl From<OsString> for OutputFile {
    fn from(path: OsString) -> Self {
        Self(path.into())
    }
}

impl OutputFile {
    /// The parser of a plot's name.
    pub fn svg() -> impl TypedValueParser<Value = Self> {
        OsStringValueParser::new().try_map(|name| match Path::new(&name).extension() {
            Some(kind) if !kind.eq_ignore_ascii_case("svg") => {
                Err(usage("a plot is written as SVG, so give a name that ends in .svg"))
            }
            _ => Ok(name.into()),
        })
    }

    pub fn is_stdout(&self) -> bool {
        let id = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let is_same = id(&self.0).is_some_and(|own| Some(own) == id("/dev/stdout".as_ref()));
        self.0 == Path::new("-") || is_same && self.0 != Path::new("/dev/null")
    }

    /// The file that is there now, unless it is a device or a pipe.
    pub fn existing(&self) -> Option<&Path> {
        Some(&*self.0).filter(|path| path.is_file() && !self.is_stdout())
    }

    /// Finds out before a long run that the file cannot be written, and leaves it as it is.
    pub fn check(&self) -> Result<()> {
        match self.is_stdout() {
            true => Ok(()),
            false => Replacement::begin(&self.0).map(drop).map_err(self.unwritable()),
        }
    }

    pub fn write(&self, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        match self.is_stdout() {
            true => write_out(content),
            false => Replacement::begin(&self.0)
                .and_then(|replacement| replacement.finish(content))
                .map_err(self.unwritable()),
        }
    }

    fn unwritable(&self) -> impl Fn(io::Error) -> Error {
        failed(format!("write {}", self.0.display()))
    }
}

/// What all spellings of a path have in common.
#[derive(PartialEq)]
enum Identity {
    Existing { device: u64, inode: u64 },
    New(PathBuf),
}

impl Identity {
    /// Devices and pipes have none, since writing to them destroys nothing.
    fn of(path: &Path) -> Option<Self> {
        let existing = |file: Metadata| Self::Existing { device: file.dev(), inode: file.ino() };
        match path.metadata() {
            Ok(file) => Some(file).filter(Metadata::is_file).map(existing),
            Err(_) => replace::resolve(path).ok().map(Self::New),
        }
    }
}

/// Refuses a command line on which an output is also an input, or another output.
pub fn protect_inputs(mut matches: &ArgMatches) -> Result<()> {
    let json = matches.get_flag("json");
    while let Some((_, inner)) = matches.subcommand() {
        matches = inner;
    }
    let mut taken: Vec<_> = Params::environment_files().into_iter().map(|it| ("", it)).collect();
    for (id, path) in values::<PathBuf>(matches) {
        let inside = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
        let path = if path == Path::new("-") { "/dev/stdin".into() } else { path.clone() };
        taken.extend(inside.chain([path]).map(|path| (id, path)));
    }
    for (id, output) in values::<OutputFile>(matches) {
        let flag = id.replace('_', "-");
        if output.is_stdout() && json {
            return Err(usage(format!("--json needs standard output; give --{flag} a file")));
        }
        let Some(own) = Identity::of(&output.0).filter(|_| output.0 != Path::new("-")) else {
            continue;
        };
        // A baseline is made to be read and then brought up to date.
        let mut others = taken.iter().filter(|(by, _)| (*by, id) != ("baseline", "save_baseline"));
        if let Some((_, path)) = others.find(|(_, it)| Identity::of(it).as_ref() == Some(&own)) {
            let (output, path) = (output.0.display(), path.display());
            return Err(usage(format!(
                "--{flag} {output} is the same file as {path}, which this command also uses; \
                 name another"
            )));
        }
        taken.push((id, output.0.clone()));
    }
    Ok(())
}

/// The arguments of type `T`, each with its id.
fn values<T: Clone + Send + Sync + 'static>(
    matches: &ArgMatches,
) -> impl Iterator<Item = (&str, &T)> {
    matches.ids().map(clap::Id::as_str).flat_map(|id| {
        matches.try_get_many::<T>(id).ok().flatten().into_iter().flatten().map(move |it| (id, it))
    })
}
