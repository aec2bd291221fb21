//! Programs that break a safety rule, and must not compile.
//!
//! A line that ends in `//~ CODE WORDS` must get that error, with those words in it, and no other
//! line may get any. The cases are checked against the library that cargo has just built.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

/// Builds with other features lie beside it, but none that is newer has older source.
fn newest_library(folder: &Path) -> PathBuf {
    let libraries = fs::read_dir(folder).unwrap().map(Result::unwrap).filter(|entry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        name.starts_with("libeagerlink-") && name.ends_with(".rlib")
    });
    libraries.max_by_key(|entry| entry.metadata().unwrap().modified().unwrap()).unwrap().path()
}

/// The compiler's errors, one a line.
fn errors_in(case: &Path) -> Vec<String> {
    let folder = env::current_exe().unwrap().parent().unwrap().to_owned();
    let output = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--edition=2024", "--emit=metadata", "--error-format=short", "-Awarnings"])
        .args(["--out-dir", env!("CARGO_TARGET_TMPDIR")])
        .arg(format!("-Ldependency={}", folder.display()))
        .arg(format!("--extern=eagerlink={}", newest_library(&folder).display()))
        .arg(case)
        .output()
        .expect("cannot run rustc");
    let text = String::from_utf8_lossy(&output.stderr);
    let errors = text.lines().filter(|line| line.contains("error") && !line.contains("aborting"));
    errors
        .filter(|line| !line.contains("rustc --explain") && !line.starts_with("Some errors"))
        .map(Into::into)
        .collect()
}

mod host_rig {
    use super::*;

    #[test]
    #[ignore = "quotes the compiler: run scripts/test"]
    fn programs_that_break_the_safety_rules_do_not_compile() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/compile_fail/cases");
        let mut faults = Vec::new();
        for case in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let (source, mut errors) = (fs::read_to_string(&case).unwrap(), errors_in(&case));
            assert!(source.contains("//~ "), "{} expects no error", case.display());
            for (line, number) in source.lines().zip(1..) {
                let Some((_, expected)) = line.split_once("//~ ") else { continue };
                let (code, words) = expected.split_once(' ').unwrap();
                let place = format!("{}:{number}:", case.display());
                let is_it = |error: &String| {
                    let text = error.strip_prefix(&place);
                    text.is_some_and(|text| text.contains(code) && text.contains(words))
                };
                match errors.iter().position(is_it) {
                    Some(index) => drop(errors.remove(index)),
                    None => faults.push(format!("{place} no {expected}")),
                }
            }
            faults.extend(errors);
        }
        assert!(faults.is_empty(), "{}", faults.join("\n"));
    }
}
