//! Counts, with callgrind, the instructions of an 8-byte message on the `ibverbs` provider.
//!
//! The adapter is the tests' stand-in for mlx5, whose own instructions are left out. Signalling,
//! credits and the call itself are included. It needs valgrind, a C compiler and the
//! libibverbs headers.

#[path = "../tests/standin/mod.rs"]
mod standin;

use std::{env, fs, hint::black_box, process::Command};

use eagerlink::{Config, Endpoint, Match, Path, PeerId, Result};

const MESSAGES: u64 = 1 << 14;
/// The most instructions for a send and for a receive by the ring.
const LIMITS: [(&str, f64); 2] = [("counted_send", 100.0), ("counted_recv", 120.0)];

/// The path, the messages that are sent before the first is received, and whether the receiver replies.
const PATTERNS: [(&str, Path, u64, bool); 4] = [
    ("ring stream", Path::EagerRdma, 16, false),
    ("ring ping-pong", Path::EagerRdma, 1, true),
    ("channel stream", Path::SendRecv, 8, false),
    ("channel ping-pong", Path::SendRecv, 1, true),
];

struct End(Endpoint, PeerId);

#[inline(never)]
fn counted_send(endpoint: &mut Endpoint, peer: PeerId, tag: u64, bytes: &[u8]) -> Result<()> {
    endpoint.send(peer, tag, bytes)
}

#[inline(never)]
fn counted_recv(
    endpoint: &mut Endpoint,
    peer: PeerId,
    tag: u64,
    bytes: &mut [u8],
) -> Result<usize> {
    endpoint.recv(Match::peer(peer).tag(tag), bytes).map(|status| status.len)
}

fn exchange(path: Path, burst: u64, replies: bool) -> Result<()> {
    let open = |device| Endpoint::open(Config::default().device(device));
    let (mut a, mut b) = (open("mlx5_0")?, open("mlx5_1")?);
    let (to_b, to_a) = (a.add_peer(&b.address())?, b.add_peer(&a.address())?);
    let (mut a, mut b, mut bytes) = (End(a, to_b), End(b, to_a), [0; 8]);
    for _ in 0..100 {
        a.0.send(a.1, 7, &bytes)?;
        b.0.recv(Match::any(), &mut bytes)?;
        std::mem::swap(&mut a, &mut b);
    }
    let sum = |ends: [&End; 2], count: &dyn Fn(eagerlink::Counters) -> u64| {
        ends.map(|end| count(end.0.counters())).iter().sum::<u64>()
    };
    let totals = |ends: [&End; 2]| {
        [
            sum(ends, &|it| it.sent(path).messages),
            sum(ends, &|it| it.work_requests),
            sum(ends, &|it| it.doorbells),
        ]
    };
    let before = totals([&a, &b]);
    for _ in 0..MESSAGES / burst {
        // The tag and the length are hidden, as they are in a real program.
        (0..burst)
            .try_for_each(|_| counted_send(&mut a.0, a.1, black_box(7), black_box(&bytes[..])))?;
        for _ in 0..burst {
            assert_eq!(counted_recv(&mut b.0, b.1, black_box(7), black_box(&mut bytes[..]))?, 8);
        }
        if replies {
            std::mem::swap(&mut a, &mut b);
        }
    }
    let after = totals([&a, &b]);
    let [by_path, requests, doorbells] =
        [0, 1, 2].map(|at| (after[at] - before[at]) as f64 / MESSAGES as f64);
    assert_eq!(by_path, 1.0);
    print!("{requests:.3} work requests, {doorbells:.3} doorbells");
    Ok(())
}

/// The instructions in a callgrind profile, less those of calls into the stand-in.
fn outside_the_driver(profile: &str) -> u64 {
    let number = |line: &str| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap();
    let mut total = number(profile.lines().find(|line| line.starts_with("totals:")).unwrap());
    let mut lines = profile.lines();
    while lines.any(|line| line.starts_with("cfn=standin_post_") || line == "cfn=standin_poll_cq") {
        total -= number(lines.nth(1).unwrap());
    }
    total
}

fn main() -> Result<()> {
    let argument = env::args().nth(1).unwrap_or_default();
    if let Some(&(_, path, burst, replies)) = PATTERNS.iter().find(|(name, ..)| *name == argument) {
        return exchange(path, burst, replies);
    }
    let mut within_limits = true;
    for &(pattern, path, ..) in PATTERNS.iter().filter(|_| argument == "--bench") {
        let (by_ring, mut requests) = (path == Path::EagerRdma, String::new());
        let counts = LIMITS.map(|(function, limit)| {
            let profile = format!(
                "{}/callgrind.{function}.{}",
                env!("CARGO_TARGET_TMPDIR"),
                pattern.replace(' ', "-")
            );
            let output = Command::new("valgrind")
                .args(["-q", "--tool=callgrind", "--compress-strings=no", "--compress-pos=no"])
                .args([
                    format!("--toggle-collect=*{function}"),
                    format!("--callgrind-out-file={profile}"),
                ])
                .arg(env::current_exe().unwrap())
                .arg(pattern)
                .env("EAGERLINK_LIBIBVERBS", standin::library(standin::Release::Current))
                .envs((!by_ring).then_some(("EAGERLINK_USE_EAGER_RDMA", "0")))
                .output()
                .expect("this benchmark needs valgrind");
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            requests = String::from_utf8(output.stdout).unwrap();
            let count =
                outside_the_driver(&fs::read_to_string(profile).unwrap()) as f64 / MESSAGES as f64;
            within_limits &= count > 0.0 && (count <= limit || !by_ring);
            count
        });
        println!(
            "{pattern:<17}  send {:.1}, receive {:.1} instructions; {requests}",
            counts[0], counts[1]
        );
    }
    assert!(within_limits, "the limits are {LIMITS:?}");
    Ok(())
}
