//! Names the provider `libeagerlink-fi.so`, since Cargo allows no hyphen in a library's name.

#[path = "../build_support.rs"]
mod support;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    support::forbid_unloading();
    // The library's own name must not end in `fi.so`, or libfabric would load it twice.
    support::also_name("libeagerlink_provider.so", "libeagerlink-fi.so");
}
