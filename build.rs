//! The build script. It needs nothing but cargo.

#[cfg(feature = "bindgen")]
#[path = "build/bindings.rs"]
mod bindings;
#[path = "build/hca_params.rs"]
mod hca_params;

fn main() {
    hca_params::embed().expect("cannot embed hca-params/");
    #[cfg(feature = "bindgen")]
    bindings::generate();
}
