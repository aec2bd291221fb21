//! Saved reports stay comparable with new ones.
//!
//! The fixture holds a version 1 report of each command, with every list cut to its first item. It
//! stands for what users have saved, and what their scripts read. Add to it, and never change it.

use std::process::Command;

use serde_json::Value;

use crate::common::{EAGERLINK, Ended};

/// Fails unless `new` has every key of `saved`, with the same type. Null goes with any type.
fn assert_has_shape(new: &Value, saved: &Value, place: &str) {
    match (new, saved) {
        (Value::Object(new), Value::Object(saved)) => {
            for (key, saved) in saved {
                let new = new.get(key).unwrap_or_else(|| panic!("{place}.{key} is gone"));
                assert_has_shape(new, saved, &format!("{place}.{key}"));
            }
        }
        (Value::Array(new), Value::Array(saved)) => {
            if let Some(saved) = saved.first() {
                let new = new.first().unwrap_or_else(|| panic!("{place} is empty"));
                assert_has_shape(new, saved, &format!("{place}[0]"));
            }
        }
        (Value::Null, _) | (_, Value::Null) => {}
        _ => assert_eq!(std::mem::discriminant(new), std::mem::discriminant(saved), "{place}"),
    }
}

#[test]
fn every_key_of_a_version_1_report_is_still_there() {
    let saved: Value = serde_json::from_str(include_str!("fixtures/reports-1.json")).unwrap();
    for (line, saved) in saved.as_object().unwrap() {
        let mut command = Command::new(EAGERLINK);
        command.args(line.split(' ')).arg("--json").env_clear();
        let ended = Ended::of(command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests")));
        let new: Value =
            serde_json::from_str(&ended.stdout).unwrap_or_else(|_| panic!("{line}: {ended:?}"));
        assert_eq!([&new["format_version"], &saved["format_version"]], [1, 1], "{line}");
        assert_has_shape(&new, saved, line);
    }
}
