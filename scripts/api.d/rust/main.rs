//! Lists the Rust API in a file of rustdoc's JSON, one line an item.

use std::{collections::HashSet, env};

fn main() -> Result<(), public_api::Error> {
    let json = env::args_os().nth(1).expect("usage: eagerlink-api FILE.json");
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    let is_trait_impl = |line: &str| line.starts_with("impl") && line.contains(" for ");
    let impls = api.items().filter(|item| is_trait_impl(&item.to_string()));
    let impls: HashSet<_> = impls.map(|item| item.id()).collect();
    for item in api.items() {
        // The trait already says which methods these are.
        let line = item.to_string();
        if !(line.contains("fn ") && item.parent_id().is_some_and(|it| impls.contains(&it))) {
            println!("{line}");
        }
    }
    Ok(())
}
