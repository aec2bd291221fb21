//! Counts, with callgrind, the instructions of an 8-byte message, and fails above their limits.
//!
//! The adapter is the tests' stand-in for mlx5, whose own instructions are left out. Signalling,
//! credits and the calls themselves are included. It needs valgrind, a C compiler and the
//! libibverbs headers. `cargo bench --bench instructions -- shm` counts the cases with that word.
#![allow(unsafe_code)]

#[path = "../tests/standin/mod.rs"]
mod standin;

use std::{env, fmt, fs, hint::black_box, mem, process::Command};

use eagerlink::{Buffer, Config, Endpoint, Envelope, Match, Path, PeerId, Request, Result};

const MESSAGES: usize = 1 << 13;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Link {
    ShmRing,
    Mlx5Ring,
    Mlx5Channel,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Calls {
    Blocking,
    /// `start_recv`, `start_send` and a `wait` for each, which gives the buffer back.
    Posted,
    /// The same with a wildcard receive.
    PostedAny,
    /// The same on the caller's memory, as the C library and the provider do it.
    PostedRaw,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Traffic {
    /// Several messages are sent before the first is received.
    Stream,
    PingPong,
}

#[derive(Clone, Copy)]
struct Case(Link, Calls, Traffic);

impl Case {
    fn all() -> impl Iterator<Item = Self> {
        use {Calls::*, Link::*};
        let kinds = [
            (ShmRing, Posted),
            (ShmRing, PostedAny),
            (ShmRing, PostedRaw),
            (ShmRing, Blocking),
            (Mlx5Ring, Posted),
            (Mlx5Ring, Blocking),
            (Mlx5Channel, Posted),
            (Mlx5Channel, Blocking),
        ];
        let both =
            |(link, calls)| [Traffic::Stream, Traffic::PingPong].map(|it| Self(link, calls, it));
        kinds.into_iter().flat_map(both)
    }

    /// The most instructions for the send, and for the receive.
    fn limits(self) -> [f64; 2] {
        match (self.0, self.1) {
            (Link::ShmRing, Calls::Blocking) => [100.0, 245.0],
            (Link::ShmRing, _) => [225.0, 340.0],
            (Link::Mlx5Ring, Calls::Blocking) => [315.0, 250.0],
            (Link::Mlx5Ring, _) => [465.0, 350.0],
            (Link::Mlx5Channel, Calls::Blocking) => [460.0, 425.0],
            (Link::Mlx5Channel, _) => [560.0, 515.0],
        }
    }

    /// One thread drives both ends, so a burst must fit in the receiver's credits.
    fn burst(self) -> usize {
        match (self.0, self.2) {
            (_, Traffic::PingPong) => 1,
            (Link::Mlx5Channel, _) => 8,
            _ => 16,
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:?}-{:?}-{:?}", self.0, self.1, self.2).to_lowercase())
    }
}

/// What callgrind counts, by the start of each name. Arguments reach them hidden from the
/// optimiser, as they are in a real program.
mod counted {
    use super::*;

    #[inline(never)]
    pub fn send(end: &mut Endpoint, peer: PeerId, tag: u64, bytes: &[u8]) -> Result<()> {
        end.send(peer, tag, bytes)
    }

    #[inline(never)]
    pub fn send_start(end: &mut Endpoint, peer: PeerId, tag: u64, buffer: Buffer) -> Request {
        end.start_send(Envelope::new(peer, tag), buffer)
    }

    /// # Safety
    /// As for [`Endpoint::start_send_raw`].
    #[inline(never)]
    pub unsafe fn send_start_raw(
        end: &mut Endpoint,
        peer: PeerId,
        tag: u64,
        bytes: *const [u8],
    ) -> Request {
        // SAFETY: the caller's contract.
        unsafe { end.start_send_raw(Envelope::new(peer, tag), bytes.cast(), bytes.len()) }
    }

    #[inline(never)]
    pub fn send_wait(end: &mut Endpoint, request: Request) -> Option<Buffer> {
        let completion = end.wait(request, None).unwrap();
        completion.result.unwrap();
        completion.buffer
    }

    #[inline(never)]
    pub fn recv(end: &mut Endpoint, peer: PeerId, tag: u64, bytes: &mut [u8]) {
        assert!(end.recv(Match::peer(peer).tag(tag), bytes).unwrap().len == 8);
    }

    #[inline(never)]
    pub fn recv_start(end: &mut Endpoint, wanted: Match, buffer: Buffer) -> Request {
        end.start_recv(wanted, buffer)
    }

    /// # Safety
    /// As for [`Endpoint::start_recv_raw`].
    #[inline(never)]
    pub unsafe fn recv_start_raw(end: &mut Endpoint, wanted: Match, bytes: *mut [u8]) -> Request {
        // SAFETY: the caller's contract.
        unsafe { end.start_recv_raw(wanted, bytes.cast(), bytes.len()) }
    }

    #[inline(never)]
    pub fn recv_wait(end: &mut Endpoint, request: Request) -> Option<Buffer> {
        let completion = end.wait(request, None).unwrap();
        assert!(completion.result.unwrap().len == 8);
        completion.buffer
    }
}

struct End(Endpoint, PeerId);

/// Moves `count` messages.
fn burst(End(from, to_peer): &mut End, End(to, from_peer): &mut End, calls: Calls, count: usize) {
    let tag = || black_box(7);
    let source = if calls == Calls::PostedAny { Match::any() } else { Match::peer(*from_peer) };
    let wanted = || black_box(source.tag(7));
    let buffer = || black_box(Buffer::from(vec![0; 8]));
    let (outgoing, mut incoming) = ([0; 8], vec![[0; 8]; count]);
    let outgoing = || black_box(&outgoing[..]);
    let incoming = incoming.iter_mut().map(|bytes| black_box(&mut bytes[..]));
    let (recvs, sends): (Vec<_>, Vec<_>) = match calls {
        Calls::Blocking => {
            (0..count).for_each(|_| counted::send(from, *to_peer, tag(), outgoing()).unwrap());
            return incoming.for_each(|bytes| counted::recv(to, *from_peer, tag(), bytes));
        }
        Calls::Posted | Calls::PostedAny => (
            (0..count).map(|_| counted::recv_start(to, wanted(), buffer())).collect(),
            (0..count).map(|_| counted::send_start(from, *to_peer, tag(), buffer())).collect(),
        ),
        // SAFETY: the bytes outlive the waits below, and nothing else uses them.
        Calls::PostedRaw => unsafe {
            (
                incoming.map(|bytes| counted::recv_start_raw(to, wanted(), bytes)).collect(),
                (0..count)
                    .map(|_| counted::send_start_raw(from, *to_peer, tag(), outgoing()))
                    .collect(),
            )
        },
    };
    sends.into_iter().for_each(|send| drop(counted::send_wait(from, send)));
    recvs.into_iter().for_each(|recv| drop(counted::recv_wait(to, recv)));
}

fn exchange(case: Case) -> Result<()> {
    let Case(link, calls, traffic) = case;
    let devices = if link == Link::ShmRing { ["shm"; 2] } else { ["mlx5_0", "mlx5_1"] };
    let path = if link == Link::Mlx5Channel { Path::SendRecv } else { Path::EagerRdma };
    let open = |device| Endpoint::open(Config::default().device(device));
    let (mut a, mut b) = (open(devices[0])?, open(devices[1])?);
    let (to_b, to_a) = (a.add_peer(&b.address())?, b.add_peer(&a.address())?);
    let (mut a, mut b, mut bytes) = (End(a, to_b), End(b, to_a), [0; 8]);
    let by_ring = |end: &End| end.0.peer_info(end.1).is_ok_and(|peer| peer.sending_by_ring);
    for round in 0.. {
        if round >= 100 && (path != Path::EagerRdma || by_ring(&a) && by_ring(&b)) {
            break;
        }
        a.0.send(a.1, 7, &bytes)?;
        b.0.recv(Match::any(), &mut bytes)?;
        mem::swap(&mut a, &mut b);
    }
    let totals = |ends: [&End; 2]| {
        let [a, b] = ends.map(|end| end.0.counters());
        [
            a.sent(path).messages + b.sent(path).messages,
            a.work_requests + b.work_requests,
            a.doorbells + b.doorbells,
        ]
    };
    let before = totals([&a, &b]);
    for _ in 0..MESSAGES / case.burst() {
        burst(&mut a, &mut b, calls, case.burst());
        if traffic == Traffic::PingPong {
            mem::swap(&mut a, &mut b);
        }
    }
    let after = totals([&a, &b]);
    let [by_path, requests, doorbells] =
        [0, 1, 2].map(|at| (after[at] - before[at]) as f64 / MESSAGES as f64);
    assert_eq!(by_path, 1.0, "the share that went by {path}");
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

/// The instructions of one message on `side`, and what the run printed. The profile is left for
/// `callgrind_annotate`.
fn count(case: Case, side: &str) -> (f64, String) {
    let profile = format!("{}/callgrind.{case}.{side}", env!("CARGO_TARGET_TMPDIR"));
    let output = Command::new("timeout")
        .args([
            "300",
            "valgrind",
            "-q",
            "--tool=callgrind",
            // Otherwise a spinning thread starves the one that maps its ring.
            "--fair-sched=yes",
            "--compress-strings=no",
            "--compress-pos=no",
        ])
        .arg(format!("--toggle-collect=instructions::counted::{side}*"))
        .arg(format!("--callgrind-out-file={profile}"))
        .arg(env::current_exe().unwrap())
        .args(["--run", &case.to_string()])
        .env("EAGERLINK_LIBIBVERBS", standin::library(standin::Release::Current))
        .envs((case.0 == Link::Mlx5Channel).then_some(("EAGERLINK_USE_EAGER_RDMA", "0")))
        .output()
        .unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{case}: {}\n{errors}", output.status);
    let total = outside_the_driver(&fs::read_to_string(profile).unwrap());
    assert!(total > 0, "{case}: callgrind counted no {side}");
    (total as f64 / MESSAGES as f64, String::from_utf8(output.stdout).unwrap())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let words = match &arguments[..] {
        [run, name] if run == "--run" => {
            return exchange(Case::all().find(|case| case.to_string() == *name).unwrap());
        }
        // Only `cargo bench` passes this, and a debug build's count would mean nothing.
        [words @ .., last] if last == "--bench" => words,
        _ => return Ok(()),
    };
    let mut excesses = Vec::new();
    for case in Case::all().filter(|case| words.iter().all(|word| case.to_string().contains(word)))
    {
        let [(send, requests), (recv, _)] = ["send", "recv"].map(|side| count(case, side));
        let both = send + recv;
        println!("{case:<30} send {send:6.1}, receive {recv:6.1}, both {both:6.1}; {requests}");
        for ((what, count), limit) in
            [("send", send), ("receive", recv)].into_iter().zip(case.limits())
        {
            if count > limit {
                excesses.push(format!("{case}: {what} {count:.1}, and the limit is {limit}"));
            }
        }
    }
    assert!(excesses.is_empty(), "too many instructions:\n{}", excesses.join("\n"));
    Ok(())
}
