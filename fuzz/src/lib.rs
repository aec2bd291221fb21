//! What the fuzz targets share.

pub mod subnet;

use std::{env, fmt::Debug, fmt::Display, fs, path::Path, str::FromStr};

use eagerlink::{Error, ErrorKind, Result};

/// Parts one input into several files. It is a form feed, which no format gives a meaning.
pub const NEXT_FILE: &str = "\x0c";

/// Writes a target's first inputs to the folder that `FUZZ_SEEDS` names, if it is set.
pub fn sow<S: Into<Vec<u8>>>(seeds: impl FnOnce() -> Vec<S>) {
    let Some(folder) = env::var_os("FUZZ_SEEDS") else { return };
    fs::create_dir_all(&folder).expect("cannot make FUZZ_SEEDS");
    for (number, seed) in seeds().into_iter().enumerate() {
        let path = Path::new(&folder).join(format!("seed-{number}"));
        fs::write(path, seed.into()).expect("cannot write a seed");
    }
}

/// The text of a file of the repository.
pub fn project_file(path: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path);
    fs::read_to_string(&path).unwrap_or_else(|cause| panic!("{}: {cause}", path.display()))
}

/// Asserts that what is meant for a terminal cannot steer it.
#[track_caller]
pub fn assert_printable(text: &(impl Display + ?Sized)) {
    let text = text.to_string();
    assert!(!text.contains(char::is_control), "a control character in {text:?}");
}

/// Asserts that an error blames the input, in one printable line that does not grow with it.
#[track_caller]
pub fn assert_refusal(error: &Error) {
    assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    assert_printable(error);
    assert!(error.to_string().len() < 2000, "{error}");
}

/// The value, or else `None` if the error is a proper refusal.
#[track_caller]
pub fn accepted<T>(result: Result<T>) -> Option<T> {
    if let Err(error) = &result {
        assert_refusal(error);
    }
    result.ok()
}

/// Asserts that `text` is refused, or gives a value that survives being displayed and parsed.
#[track_caller]
pub fn text_round_trip<T: FromStr<Err = Error> + Display + Debug + PartialEq>(text: &str) {
    if let Some(value) = accepted(text.parse::<T>()) {
        assert_eq!(value.to_string().parse::<T>().unwrap(), value);
    }
}
