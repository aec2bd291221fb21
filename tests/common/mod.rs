//! What the test programs share. Include it with `#[path = "../common/mod.rs"] mod common;`.
#![allow(dead_code, unused_imports)]

#[path = "../../rigs/mlx5/harness.rs"]
pub mod mlx5_rig;
mod process;

use std::{
    fs,
    path::{Path, PathBuf},
};

use eagerlink::{ErrorKind, params::Params};
pub use process::*;
use serde_json::Value;
use tempfile::TempDir;

/// A scratch folder.
pub struct Folder(TempDir);

impl Folder {
    pub fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        files.iter().for_each(|(name, text)| folder.write(name, text));
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }
}

impl AsRef<Path> for Folder {
    fn as_ref(&self) -> &Path {
        self.0.path()
    }
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from {text:?}");
    }
}

/// Asserts that the call fails with this kind of error, and that its text has all these parts.
#[track_caller]
pub fn assert_fails<T>(result: eagerlink::Result<T>, kind: ErrorKind, parts: &[&str]) {
    let Err(error) = result else { panic!("succeeded, instead of failing with {parts:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    assert_mentions(error, parts);
}

#[track_caller]
pub fn count(object: &Value, key: &str) -> u64 {
    object[key].as_u64().unwrap_or_else(|| panic!("no count `{key}` in {object}"))
}

/// What `key` is for the device of `end`, once the section of `report` has been pasted.
pub fn after_pasting(report: &Value, end: &Value, key: &str) -> String {
    let section = report["params"].as_str().unwrap();
    let params = Params::builder().ignore_environment().text("found", section).load().unwrap();
    assert!(params.warnings().is_empty() && section.contains("vendor_id"), "{section}");
    let [vendor, part] = ["vendor_id", "vendor_part_id"].map(|key| count(end, key) as u32);
    params.settings(vendor, part).get(key).unwrap().text().into()
}
