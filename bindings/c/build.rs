//! Sets how the shared library is loaded.

#[path = "../build_support.rs"]
mod support;

/// The number goes up when a layout, a prototype or a constant changes: `scripts/api` sees to that.
/// `scripts/install` reads this line.
const SONAME: &str = "libeagerlink.so.0";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,{SONAME}");
    support::forbid_unloading();
    support::also_name("libeagerlink.so", SONAME);
}
