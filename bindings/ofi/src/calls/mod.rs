//! The functions that libfabric and its applications call.
//!
//! They are all `unsafe`, under libfabric's contract: a handle is one that the provider made and
//! that is still open, any other pointer is null or valid for what the manual says, and calls are
//! serialised as far as the domain's threading model demands. "The contract" in a safety note means
//! that. A panic cannot unwind out of them: it aborts the process.

#[macro_use]
mod tables;

mod address_vector;
mod arguments;
mod atomics;
mod completion_queue;
mod counter;
mod domain;
mod endpoint;
mod fabric;
mod info;
mod lock;
mod memory_region;
mod messages;
mod object;
mod rma;
mod waiting;

use std::ptr;

use self::arguments::version;
use crate::{offer::NAME, sys::*};

/// libfabric hides the provider from a program that asks for a later API, as Open MPI 5 does with
/// 1.18. Raise it after reading what a release adds to the hints, which must be met or refused.
const LATEST_API: u32 = version(2, 6);

/// Writable, because libfabric keeps its own notes in `context`.
static mut PROVIDER: fi_provider = fi_provider {
    version: version(
        number(env!("CARGO_PKG_VERSION_MAJOR")),
        number(env!("CARGO_PKG_VERSION_MINOR")),
    ),
    fi_version: LATEST_API,
    context: fi_context { internal: [ptr::null_mut(); 4] },
    name: NAME.as_ptr(),
    getinfo: Some(info::get),
    fabric: Some(fabric::open),
    cleanup: None,
};

/// The one symbol that libfabric looks up.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    &raw mut PROVIDER
}

const fn number(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("cargo's versions are numbers"),
    }
}
