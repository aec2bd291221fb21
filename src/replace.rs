//! Writing a file so that it appears whole or not at all. The command compiles this file too.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{self, Path, PathBuf},
    process,
    sync::atomic::{AtomicU32, Ordering},
};

/// As Linux's own limit.
const MAX_LINKS: usize = 40;

/// A file beside the target, which takes its place when it is whole and is removed otherwise.
pub(crate) struct Replacement {
    target: PathBuf,
    /// A device or a pipe has none, and is written as it is.
    scratch: Option<(PathBuf, File)>,
}

impl Replacement {
    pub fn begin(path: &Path) -> io::Result<Self> {
        static BEGUN: AtomicU32 = AtomicU32::new(0);

        let old = path.metadata().ok();
        match &old {
            // Renaming would succeed even over a file that is protected from writing.
            Some(old) if old.is_file() || old.is_dir() => {
                File::options().append(true).open(path)?;
            }
            Some(_) => return Ok(Self { target: path.into(), scratch: None }),
            None => {}
        }
        let (target, number) = (resolve(path)?, BEGUN.fetch_add(1, Ordering::Relaxed));
        let scratch = target.with_file_name(format!(".eagerlink-{}-{number}.part", process::id()));
        let file = File::create_new(&scratch)?;
        // Not every file system has permissions.
        let _ = old.map(|old| file.set_permissions(old.permissions()));
        Ok(Self { target, scratch: Some((scratch, file)) })
    }

    pub fn finish(self, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        let fill = |file: &File| {
            let mut file = BufWriter::new(file);
            content(&mut file).and_then(|()| file.flush())
        };
        let Some((scratch, file)) = &self.scratch else {
            return fill(&File::create(&self.target)?);
        };
        fill(file)?;
        file.sync_all()?;
        fs::rename(scratch, &self.target)
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        // It is gone already if it was renamed.
        let _ = self.scratch.as_ref().map(|(scratch, _)| fs::remove_file(scratch));
    }
}

/// The place that writing to `path` would fill, which need not exist yet.
pub(crate) fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut path = path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        let is_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        let parts = path.parent().zip(path.file_name()).filter(|_| !is_folder);
        let (folder, name) = parts.ok_or(io::ErrorKind::IsADirectory)?;
        match path.read_link() {
            Ok(target) => path = folder.join(target),
            Err(_) => return Ok(folder.canonicalize()?.join(name)),
        }
    }
    Err(io::Error::from_raw_os_error(libc::ELOOP))
}
