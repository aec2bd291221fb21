//! The build script. It needs nothing but cargo.

#[path = "build/hca_params.rs"]
mod hca_params;

fn main() {
    hca_params::embed().expect("cannot embed hca-params/");
}
