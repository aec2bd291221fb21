//! What the build scripts of both bindings need.

use std::{env, io::ErrorKind, os::unix::fs::symlink, path::PathBuf};

/// An open endpoint has a thread, which `dlclose` must not pull the code from under.
pub fn forbid_unloading() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}

/// Gives `library` a second name. Cargo has no step after linking, so it is a symbolic link, made
/// beforehand.
pub fn also_name(library: &str, name: &str) {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let build = out.ancestors().find(|folder| folder.ends_with("build"));
    let link = build.expect("OUT_DIR is under build/").with_file_name(name);
    match symlink(library, &link) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            println!("cargo::warning=cannot make the link {}: {error}", link.display());
        }
        _ => {}
    }
}
