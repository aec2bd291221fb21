//! Host architectures, by any of their usual names.

use std::{fmt, str::FromStr};

use crate::{Error, Result, units::not_allowed};

/// Rust's name for each architecture, then those of `uname` and the distributions.
const NAMES: &[&[&str]] = &[
    &["x86_64", "amd64", "x86-64", "x64"],
    &["x86", "i386", "i486", "i586", "i686"],
    &["aarch64", "arm64"],
    &["arm", "armv7l", "armhf"],
    &["powerpc64", "ppc64", "ppc64le", "ppc64el", "powerpc64le"],
    &["powerpc", "ppc"],
    &["riscv64"],
    &["s390x"],
    &["loongarch64", "loong64"],
    &["mips64", "mips64el"],
    &["sparc64"],
    &["ia64"],
];

/// A host's CPU architecture. It parses from Rust's name or from that of `uname -m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostArch(&'static str);

impl HostArch {
    /// The architecture that this program was built for.
    pub const CURRENT: Self = Self(std::env::consts::ARCH);

    pub(super) fn known() -> String {
        let names: Vec<_> = NAMES.iter().map(|names| names[0]).collect();
        names.join(", ")
    }
}

impl FromStr for HostArch {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wanted = text.trim().to_ascii_lowercase();
        match NAMES.iter().find(|names| names.contains(&wanted.as_str())) {
            Some(names) => Ok(Self(names[0])),
            None => {
                let allowed = format!("one of {}", Self::known());
                Err(not_allowed(text, "host architecture", &allowed))
            }
        }
    }
}

impl fmt::Display for HostArch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0)
    }
}
