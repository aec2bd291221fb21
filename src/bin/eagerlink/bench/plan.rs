//! From the flags to the rounds of a run.

use eagerlink::{Result, verbs::Device};

use super::{
    flags::{Calls, Flags, Layer, Memory, Op, Transport, word},
    round::{Pattern, Round},
};
use crate::common::{usage, warn};

/// Up to this size a stream does not ask for every completion, as in perftest.
const LONGEST_UNSIGNALLED: u64 = 8 << 10;

/// Refuses a flag that has no meaning in this test.
pub fn check(flags: &Flags, pattern: Pattern) -> Result<()> {
    let (op, is_stream) = (flags.op(), pattern == Pattern::Stream);
    let (name, layer, nearest) = (word(op), word(flags.layer), word(op.on(flags.layer)));
    let (is_verbs, blocks) = (flags.layer == Layer::Verbs, flags.calls == Calls::Blocking);
    let (qps, signal_every, post_list) = (
        ("--qps", flags.qps.is_some_and(|qps| qps > 1)),
        ("--signal-every", flags.signal_every.is_some()),
        ("--post-list", flags.post_list.is_some_and(|list| list > 1)),
    );
    let (inline, uc) = (
        ("--inline", flags.inline.is_some()),
        ("--transport uc", flags.transport == Transport::Uc),
    );
    let of_verbs = [qps, signal_every, post_list, inline, uc];
    let of_streams = [qps, signal_every, post_list, ("--bidirectional", flags.bidirectional)];
    let given = |flags: &[(&'static str, bool)]| flags.iter().find(|it| it.1).map(|it| it.0);

    let refusal = if name != nearest {
        let other = word(if is_verbs { Layer::Endpoint } else { Layer::Verbs });
        format!("--layer {layer} has no --op {name}; give --layer {other}, or --op {nearest}")
    } else if pattern == Pattern::AllToAll && op != Op::Tag {
        format!(
            "alltoall sends tagged messages; measure --op {name} with latency, rate or bandwidth"
        )
    } else if let Some(flag) = given(&of_verbs).filter(|_| !is_verbs) {
        format!("{flag} needs --layer verbs, since an endpoint sets up its queue pairs itself")
    } else if let Some(flag) = given(&of_streams).filter(|_| !is_stream) {
        format!("{flag} is for rate and bandwidth")
    } else if flags.any_source && op != Op::Tag {
        format!("--any-source is about tagged receives, and --op {name} has none")
    } else if op.is_atomic() && flags.sizes().iter().any(|&size| size != 8) {
        format!("--op {name} works on 8 bytes; leave out --sizes")
    } else if op.fetches() && flags.inline.is_some_and(|limit| limit > 0) {
        format!("--inline is for sends and writes, not for --op {name}")
    } else if blocks && is_verbs {
        "verbs have no blocking calls; to sleep for each completion, give --sleep-after 0".into()
    } else if blocks && flags.bidirectional && op == Op::Tag {
        "two blocking sends may wait for each other, so --bidirectional needs --calls posted".into()
    } else if is_verbs && flags.memory == Some(Memory::Heap) {
        "verbs work on registered memory; leave out --memory".into()
    } else if is_verbs && flags.transport == Transport::Ud && op != Op::Send {
        format!("UD only sends; --op {name} needs --transport rc")
    } else if flags.transport == Transport::Uc && op.fetches() {
        format!("UC only sends and writes; --op {name} needs --transport rc")
    } else {
        if flags.window.is_some_and(|window| window > 1) && (blocks || pattern.is_latency()) {
            warn("a blocking call or a latency test has one message in flight, so --window is 1");
        }
        return Ok(());
    };
    Err(usage(refusal))
}

/// Users of perftest give both ends the same flags, so those that a listener ignores are no error.
pub fn warn_listener(flags: &Flags) {
    let ignored = [
        ("--op", flags.op() != Op::Tag.on(flags.layer)),
        ("--sizes", !flags.sizes().is_empty()),
        ("--iters", flags.iters.is_some()),
        ("--duration", flags.duration.is_some()),
        ("--warmup", flags.warmup.is_some()),
        ("--calls", flags.calls != Calls::Posted),
        ("--any-source", flags.any_source),
        ("--touch", flags.touch),
        ("--window", flags.window.is_some()),
        ("--bidirectional", flags.bidirectional),
        ("--memory", flags.memory.is_some()),
        ("--qps", flags.qps.is_some()),
        ("--inline", flags.inline.is_some()),
        ("--signal-every", flags.signal_every.is_some()),
        ("--post-list", flags.post_list.is_some()),
    ];
    let given: Vec<_> = ignored.iter().filter(|it| it.1).map(|it| it.0).collect();
    if !given.is_empty() {
        warn(format!("only the host that connects chooses {}", given.join(", ")));
    }
}

/// A round for each size. Their counts are yet to be chosen.
pub fn rounds(
    flags: &Flags,
    pattern: Pattern,
    default_sizes: &[u64],
    device: &Device,
) -> Result<Vec<Round>> {
    let (longest, limit) = match (flags.layer, flags.transport) {
        (Layer::Endpoint, _) => (u64::MAX, ""),
        (_, Transport::Ud) => (device.mtu().bytes().into(), "a datagram, which is the MTU"),
        _ => (device.capabilities().max_message as u64, "one message"),
    };
    let mut sizes = flags.sizes();
    if flags.op().is_atomic() {
        sizes = vec![8];
    } else if sizes.is_empty() {
        sizes = default_sizes.iter().map(|&size| size.min(longest)).collect();
        sizes.dedup();
    } else if let Some(size) = sizes.iter().find(|&&size| size > longest) {
        let name = device.name();
        return Err(usage(format!(
            "{size} bytes are more than {name} takes in {limit}: {longest}"
        )));
    }
    sizes.into_iter().map(|size| round(flags, pattern, size, device)).collect()
}

fn round(flags: &Flags, pattern: Pattern, size: u64, device: &Device) -> Result<Round> {
    let (op, qps, post_list) = (flags.op(), flags.qps.unwrap_or(1), flags.post_list.unwrap_or(1));
    let window = match flags.window {
        _ if pattern.is_latency() || flags.calls == Calls::Blocking => 1,
        Some(window) => window,
        None if flags.layer == Layer::Verbs => {
            let least = flags.signal_every.unwrap_or(1).max(post_list);
            ((2 << 20) / qps / size.max(1)).clamp(2, 128).max(least)
        }
        None => endpoint_window(pattern, size, device),
    };
    let signals_all = size > LONGEST_UNSIGNALLED;
    let signal_every =
        flags.signal_every.unwrap_or(if signals_all { 1 } else { (window / 2).clamp(1, 64) });
    for (flag, count) in [("--signal-every", signal_every), ("--post-list", post_list)] {
        if count > window {
            return Err(usage(format!("{flag} {count} is more than --window {window}")));
        }
    }
    Ok(Round {
        pattern,
        op,
        transport: flags.transport,
        calls: flags.calls,
        any_source: flags.any_source,
        bidirectional: flags.bidirectional,
        size,
        warmup: 1,
        iterations: 1,
        window,
        qps,
        inline: flags.inline.or((pattern != Pattern::PingPong).then_some(0)),
        signal_every,
        post_list,
        registered: flags.layer == Layer::Verbs || flags.memory == Some(Memory::Registered),
        touch: flags.touch,
        verify: flags.verify,
        polls: false,
    })
}

/// Each place in a window is another buffer. For long messages on shared memory, that costs more in
/// cache misses than overlapping gains.
fn endpoint_window(pattern: Pattern, size: u64, device: &Device) -> u64 {
    let bytes_in_flight: u64 = match pattern {
        Pattern::AllToAll => 4 << 20,
        _ if device.provider() == "shm" => 256 << 10,
        _ => 2 << 20,
    };
    (bytes_in_flight / size.max(1)).clamp(1, 64)
}
