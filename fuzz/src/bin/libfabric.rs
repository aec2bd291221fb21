//! A read, write or atomic as the libfabric provider's target gets it from a peer.
#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../../bindings/ofi/src/access/mod.rs"]
mod access;

use access::{Action, Atomic, Family, INLINE, Region, Request};
use eagerlink_fuzz::sow;

const LEN: usize = 2 * INLINE;
const MARGIN: usize = 64;

libfuzzer_sys::fuzz_target!(init: sow(seeds), |packet: &[u8]| serve(packet));

fn serve(packet: &[u8]) {
    let Some(request) = Request::decode(packet) else { return };
    assert_eq!(encoded(&request), packet);

    let before: Vec<_> = (0..MARGIN + LEN + MARGIN).map(|at| (at * 37) as u8).collect();
    let mut memory = before.clone();
    let start = memory.as_mut_ptr().expose_provenance() + MARGIN;
    // The key has no other use here.
    let [is_readable, is_writable] = [1, 2].map(|bit| request.key & bit == 0);
    let Ok(at) = (Region { start, len: LEN, is_readable, is_writable }).locate(&request) else {
        return;
    };
    let touched = MARGIN + request.offset as usize..MARGIN + request.offset as usize + request.len;
    assert!(touched.end <= MARGIN + LEN && (is_readable || !request.action.reads()));
    assert!(touched.is_empty() || at.addr() == start - MARGIN + touched.start);

    match request.action {
        Action::Write(bytes) => memory[touched.clone()].copy_from_slice(bytes),
        Action::LongWrite => memory[touched.clone()].fill(1),
        Action::Read => {}
        Action::Atomic(atomic, operands, compares) => {
            let mut old = vec![0; request.len];
            // SAFETY: the bytes are inside `memory`, as was just checked.
            unsafe { atomic.apply(at, operands, compares, &mut old) };
            assert_eq!(old, before[touched.clone()]);
        }
    }
    if is_writable {
        memory[touched.clone()].copy_from_slice(&before[touched]);
    }
    assert!(memory == before, "bytes changed that must not");
}

fn encoded(request: &Request<'_>) -> Vec<u8> {
    let mut packet = Vec::new();
    request.encode(&mut packet);
    packet
}

fn seeds() -> Vec<Vec<u8>> {
    let bytes = [0x41; 32];
    let families = [Family::Update, Family::Fetch, Family::Compare].into_iter();
    let atomics =
        families.flat_map(|it| (0..400).flat_map(move |n| Atomic::new(it, n / 20, n % 20)));
    let atomics = atomics.map(|atomic| {
        let [operands, compares] = atomic.inputs(bytes.len());
        Action::Atomic(atomic, &bytes[..operands], &bytes[..compares])
    });
    let actions =
        [Action::Write(&bytes), Action::LongWrite, Action::Read].into_iter().chain(atomics);
    actions
        .map(|action| encoded(&Request { key: 0, offset: 16, len: bytes.len(), action }))
        .collect()
}
