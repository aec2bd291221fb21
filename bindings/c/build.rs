//! Sets how the shared library is loaded.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The interface only ever grows, so the name carries no version.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libeagerlink.so");
    // An open endpoint has a thread, which `dlclose` must not pull the code from under.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
