//! Counts, with callgrind, the instructions of one send, receive and wait through the provider, and
//! fails above their limits. The same on a bare endpoint shows how many are the provider's own.
//!
//! It needs valgrind, a C compiler, libfabric and `cargo build --release --workspace`.
#![allow(unsafe_code)]

#[allow(dead_code)]
#[path = "../../test_support.rs"]
mod support;

use std::{env, ffi::OsStr, fs, hint::black_box, mem};

use eagerlink::{Config, Endpoint, Envelope, Match, PeerId, Result};
use support::{command, release_folder, run};

const ROUNDS: usize = 4096;
/// How `exchange.c` sends, and the most instructions for that, the transport's included.
const CASES: [(&str, f64); 2] = [("inject", 580.0), ("send", 752.0)];
const MOST_OF_ITS_OWN: f64 = 450.0;

mod counted {
    use super::*;

    /// # Safety
    /// As for [`Endpoint::start_recv_raw`].
    #[inline(never)]
    pub unsafe fn post(end: &mut Endpoint, wanted: Match, bytes: *mut [u8]) {
        // SAFETY: the caller's contract.
        unsafe { end.start_recv_raw(wanted, bytes.cast(), bytes.len()) };
    }

    #[inline(never)]
    pub fn send(end: &mut Endpoint, peer: PeerId, tag: u64, bytes: &[u8]) -> bool {
        end.try_send(Envelope::new(peer, tag).data(1), bytes).unwrap()
    }

    #[inline(never)]
    pub fn test(end: &mut Endpoint) -> bool {
        end.test_any().is_some_and(|completion| completion.result.is_ok())
    }
}

fn exchange_on_bare_endpoints() -> Result<()> {
    let (mut a, mut b) = (Endpoint::open(Config::default())?, Endpoint::open(Config::default())?);
    let (mut to_b, mut to_a) = (a.add_peer(&b.address())?, b.add_peer(&a.address())?);
    let (mut bytes, mut counted_rounds) = ([0; 8], 0);
    while counted_rounds < ROUNDS {
        if a.peer_info(to_b)?.sending_by_ring && b.peer_info(to_a)?.sending_by_ring {
            // SAFETY: the bytes outlive the receive, which ends below.
            unsafe {
                counted::post(
                    &mut b,
                    black_box(Match::peer(to_a).tag(7)),
                    black_box(&mut bytes[..]),
                )
            };
            while !counted::send(&mut a, to_b, black_box(7), black_box(&[0; 8])) {}
            while !counted::test(&mut b) {}
            counted_rounds += 1;
        } else {
            a.send(to_b, 7, &bytes)?;
            b.recv(Match::any(), &mut bytes)?;
        }
        mem::swap(&mut a, &mut b);
        mem::swap(&mut to_a, &mut to_b);
    }
    Ok(())
}

/// The instructions of a round inside `functions`. The profile is left for `callgrind_annotate`.
fn count(program: impl AsRef<OsStr>, case: &str, functions: &str) -> f64 {
    let profile = format!("{}/callgrind.provider.{case}", env!("CARGO_TARGET_TMPDIR"));
    let mut valgrind = command("valgrind");
    valgrind.args(["-q", "--tool=callgrind", "--fair-sched=yes"]);
    valgrind
        .args([format!("--toggle-collect={functions}"), format!("--callgrind-out-file={profile}")]);
    valgrind.env("FI_PROVIDER_PATH", release_folder("libeagerlink-fi.so"));
    valgrind.envs([("FI_PROVIDER", "eagerlink"), ("EAGERLINK_DEVICE", "shm")]);
    run(valgrind.arg(program).args([case, &ROUNDS.to_string()]));
    let profile = fs::read_to_string(profile).unwrap();
    let total = profile.lines().find_map(|line| line.strip_prefix("totals: ")?.parse().ok());
    total.filter(|&total: &f64| total > 0.0).expect("callgrind counted nothing") / ROUNDS as f64
}

fn main() -> Result<()> {
    if env::args().any(|word| word == "bare") {
        return exchange_on_bare_endpoints();
    }
    // Only `cargo bench` passes this, and a debug build's count would mean nothing.
    if !env::args().any(|word| word == "--bench") {
        return Ok(());
    }
    let program = format!("{}/exchange", env!("CARGO_TARGET_TMPDIR"));
    let compile = ["-O2", "-Wall", "-Wextra", "-Werror", "benches/exchange.c", "-lfabric", "-o"];
    run(command("cc").args(compile).arg(&program));
    let bare = count(env::current_exe().unwrap(), "bare", "provider_instructions::counted::*");
    println!("bare endpoint {bare:6.1}");
    for (case, limit) in CASES {
        let all = count(&program, case, "counted_*");
        println!("{case:<13} {all:6.1}, of which the provider's own {:6.1}", all - bare);
        assert!(
            all <= limit && all - bare <= MOST_OF_ITS_OWN,
            "{case} takes too many instructions"
        );
    }
    Ok(())
}
