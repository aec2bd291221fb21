//! Names the provider `libeagerlink-fi.so`.
//!
//! Cargo allows no hyphen in a library's name and has no step after linking, so that name is a
//! symbolic link, made beforehand. The library's own name must not end in `fi.so`, or libfabric
//! would load it twice.

use std::{env, io::ErrorKind, os::unix::fs::symlink, path::PathBuf};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // libfabric unloads its providers at exit, while the thread of an open endpoint still runs.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");

    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let build = out.ancestors().find(|folder| folder.ends_with("build"));
    let link = build.expect("OUT_DIR is under build/").with_file_name("libeagerlink-fi.so");
    match symlink("libeagerlink_provider.so", &link) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            println!("cargo::warning=cannot make the link {}: {error}", link.display());
        }
        _ => {}
    }
}
