//! Embeds every `hca-params/*.ini`, so that adding an adapter takes no code.

use std::{env, fs, io, path::Path};

const FOLDER: &str = "hca-params";

/// Writes a slice of `(label, text)`, in order of name, to `$OUT_DIR/hca_params.rs`.
pub fn embed() -> io::Result<()> {
    println!("cargo::rerun-if-changed={FOLDER}");
    let mut rows = Vec::new();
    for entry in fs::read_dir(FOLDER)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.ends_with(".ini") && !name.starts_with('.') {
            let label = format!("{FOLDER}/{name}");
            let path = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/", {label:?})"#);
            rows.push(format!("({label:?}, include_str!({path})),\n"));
        }
    }
    rows.sort();
    let out_dir = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    fs::write(Path::new(&out_dir).join("hca_params.rs"), format!("&[\n{}]\n", rows.concat()))
}
