//! The documents say what the code does.

use eagerlink::params::ParamsFile;

use crate::{PART, VENDOR, with_files};

const REFERENCE: &str = include_str!("../../docs/params.md");
const GATE: &str = include_str!("../../docs/eager-gate.md");

#[test]
fn the_reference_lists_each_key_as_the_code_declares_it() {
    let mut table = String::from("| Key | Meaning | Values | Built in |\n|---|---|---|---|\n");
    for key in with_files(&[]).load().unwrap().settings(VENDOR, PART).iter() {
        table +=
            &format!("| `{}` | {} | {} | {} |\n", key.key(), key.help(), key.allowed(), key.text());
    }
    assert!(REFERENCE.contains(&format!("\n{table}\n")), "docs/params.md should hold:\n\n{table}");
}

#[test]
fn the_example_files_load_without_a_warning() {
    for page in [REFERENCE, GATE] {
        let examples: Vec<_> = page.split("```ini\n").skip(1).collect();
        assert!(!examples.is_empty());
        for example in examples {
            let file = ParamsFile::parse("example", example.split("```").next().unwrap()).unwrap();
            assert_eq!(file.warnings(), [""; 0]);
        }
    }
}

#[test]
fn each_shipped_section_gives_its_evidence() {
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/hca-params")).unwrap() {
        let text = std::fs::read_to_string(entry.unwrap().path()).unwrap();
        for section in text.split("\n\n").filter(|block| block.contains("\nvendor_id")) {
            assert!(section.contains("Evidence: "), "{section}");
        }
    }
}
