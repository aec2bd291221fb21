//! Counts the instructions of an 8-byte message, and fails above their limits.
//!
//! callgrind counts on `shm`, and the emulated ConnectX for itself, with libmlx5 included where it
//! is used. So are signalling, credits and the calls themselves. It needs valgrind and what the rig
//! does. `cargo bench --bench instructions -- shm` counts the cases with that word.
#![allow(unsafe_code)]

#[path = "../rigs/mlx5/harness.rs"]
mod mlx5_rig;

use std::{cell::Cell, env, fmt, fs, hint::black_box, mem, process::Command};

use eagerlink::{Buffer, Config, Endpoint, Envelope, Match, Path, PeerId, Request, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Link {
    ShmRing,
    DirectRing,
    DirectChannel,
    VerbsRing,
    VerbsChannel,
}

impl Link {
    fn path(self) -> Path {
        match self {
            Self::DirectChannel | Self::VerbsChannel => Path::SendRecv,
            _ => Path::EagerRdma,
        }
    }

    /// The rig single-steps, which is slower.
    fn messages(self) -> usize {
        if self == Self::ShmRing { 1 << 13 } else { 1 << 8 }
    }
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
            (DirectRing, Posted),
            (DirectRing, Blocking),
            (DirectChannel, Posted),
            (DirectChannel, Blocking),
            (VerbsRing, Posted),
            (VerbsChannel, Posted),
        ];
        let both =
            |(link, calls)| [Traffic::Stream, Traffic::PingPong].map(|it| Self(link, calls, it));
        kinds.into_iter().flat_map(both)
    }

    /// The most instructions for the send, and for the receive.
    fn limits(self) -> [f64; 2] {
        match (self.0, self.1) {
            (Link::ShmRing, Calls::Blocking) => [95.0, 240.0],
            (Link::ShmRing, _) => [196.0, 305.0],
            (Link::DirectRing, Calls::Blocking) => [176.0, 263.0],
            (Link::DirectRing, _) => [293.0, 345.0],
            (Link::DirectChannel, Calls::Blocking) => [376.0, 590.0],
            (Link::DirectChannel, _) => [425.0, 522.0],
            (Link::VerbsRing, _) => [770.0, 355.0],
            (Link::VerbsChannel, _) => [870.0, 905.0],
        }
    }

    /// One thread drives both ends, so a burst must fit in the receiver's credits.
    fn burst(self) -> usize {
        match (self.0.path(), self.2) {
            (_, Traffic::PingPong) => 1,
            (Path::SendRecv, _) => 8,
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

/// What the rig has counted of sends, or of receives.
#[derive(Default)]
struct Meter(Cell<u64>);

impl Meter {
    fn run<R>(&self, call: impl FnOnce() -> R) -> R {
        if !mlx5_rig::is_on() {
            return call();
        }
        let (mut call, mut result) = (mem::ManuallyDrop::new(call), mem::MaybeUninit::uninit());
        // SAFETY: the rig makes the call once, which gives the result.
        unsafe {
            let counts = mlx5_rig::count(|| _ = result.write(mem::ManuallyDrop::take(&mut call)()));
            self.0.set(self.0.get() + counts.instructions);
            result.assume_init()
        }
    }
}

struct End(Endpoint, PeerId);

/// Moves `count` messages.
fn burst(
    End(from, to_peer): &mut End,
    End(to, from_peer): &mut End,
    calls: Calls,
    count: usize,
    [sending, receiving]: &[Meter; 2],
) {
    let tag = || black_box(7);
    let source = if calls == Calls::PostedAny { Match::any() } else { Match::peer(*from_peer) };
    let wanted = || black_box(source.tag(7));
    let buffer = || black_box(Buffer::from(vec![0; 8]));
    let (outgoing, mut incoming) = ([0; 8], vec![[0; 8]; count]);
    let outgoing = || black_box(&outgoing[..]);
    let incoming = incoming.iter_mut().map(|bytes| black_box(&mut bytes[..]));
    let (from_peer, to_peer) = (*from_peer, *to_peer);
    let (recvs, sends): (Vec<_>, Vec<_>) = match calls {
        Calls::Blocking => {
            for (tag, bytes) in (0..count).map(|_| (tag(), outgoing())) {
                sending.run(|| counted::send(from, to_peer, tag, bytes)).unwrap();
            }
            for (tag, bytes) in incoming.map(|bytes| (tag(), bytes)) {
                receiving.run(|| counted::recv(to, from_peer, tag, bytes));
            }
            return;
        }
        Calls::Posted | Calls::PostedAny => (
            (0..count)
                .map(|_| (wanted(), buffer()))
                .map(|(wanted, buffer)| receiving.run(|| counted::recv_start(to, wanted, buffer)))
                .collect(),
            (0..count)
                .map(|_| (tag(), buffer()))
                .map(|(tag, buffer)| {
                    sending.run(|| counted::send_start(from, to_peer, tag, buffer))
                })
                .collect(),
        ),
        // SAFETY: the bytes outlive the waits below, and nothing else uses them.
        Calls::PostedRaw => unsafe {
            (
                incoming.map(|bytes| counted::recv_start_raw(to, wanted(), bytes)).collect(),
                (0..count)
                    .map(|_| counted::send_start_raw(from, to_peer, tag(), outgoing()))
                    .collect(),
            )
        },
    };
    sends.into_iter().for_each(|send| drop(sending.run(|| counted::send_wait(from, send))));
    recvs.into_iter().for_each(|recv| drop(receiving.run(|| counted::recv_wait(to, recv))));
}

fn exchange(case: Case) -> Result<()> {
    let Case(link, calls, traffic) = case;
    let devices = if link == Link::ShmRing { ["shm"; 2] } else { ["mlx5_0", "mlx5_1"] };
    let (path, messages) = (link.path(), link.messages());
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
    let (before, meters) = (totals([&a, &b]), Default::default());
    for _ in 0..messages / case.burst() {
        burst(&mut a, &mut b, calls, case.burst(), &meters);
        if traffic == Traffic::PingPong {
            mem::swap(&mut a, &mut b);
        }
    }
    let after = totals([&a, &b]);
    let [by_path, requests, doorbells] =
        [0, 1, 2].map(|at| (after[at] - before[at]) as f64 / messages as f64);
    assert_eq!(by_path, 1.0, "the share that went by {path}");
    let [sending, receiving] = meters.map(|meter| meter.0.get());
    print!("{sending} {receiving} {requests:.3} work requests, {doorbells:.3} doorbells");
    Ok(())
}

/// Runs the case under `counter`. Returns the rig's two counts, and the rest of what it printed.
fn run(case: Case, counter: &mut Command) -> ([u64; 2], String) {
    let is_direct = !matches!(case.0, Link::VerbsRing | Link::VerbsChannel);
    let output = counter
        .arg(env::current_exe().unwrap())
        .args(["--run", &case.to_string()])
        .env("EAGERLINK_DIRECT_VERBS", if is_direct { "auto" } else { "off" })
        .envs((case.0.path() == Path::SendRecv).then_some(("EAGERLINK_USE_EAGER_RDMA", "0")))
        .output()
        .unwrap();
    let [text, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{case}: {}\n{errors}", output.status);
    let mut words = text.splitn(3, ' ');
    ([(); 2].map(|()| words.next().unwrap().parse().unwrap()), words.collect())
}

/// The instructions on `side`, and what the run printed. The profile is left for `callgrind_annotate`.
fn profile(case: Case, side: &str) -> (u64, String) {
    let file = format!("{}/callgrind.{case}.{side}", env!("CARGO_TARGET_TMPDIR"));
    let mut valgrind = Command::new("timeout");
    // Without fair scheduling a spinning thread starves the one that maps its ring.
    valgrind.args(["300", "valgrind", "-q", "--tool=callgrind", "--fair-sched=yes"]);
    valgrind.arg(format!("--toggle-collect=instructions::counted::{side}*"));
    let (_, requests) = run(case, valgrind.arg(format!("--callgrind-out-file={file}")));
    let profile = fs::read_to_string(file).unwrap();
    (
        profile.lines().find_map(|line| line.strip_prefix("totals: ")?.parse().ok()).unwrap(),
        requests,
    )
}

/// The instructions of one send and of one receive, and what the run printed.
fn count(case: Case) -> ([f64; 2], String) {
    let (totals, requests) = if case.0 == Link::ShmRing {
        let [(send, requests), (recv, _)] = ["send", "recv"].map(|side| profile(case, side));
        ([send, recv], requests)
    } else {
        run(case, mlx5_rig::command("", "timeout").arg("300"))
    };
    assert!(!totals.contains(&0), "{case}: nothing was counted");
    (totals.map(|total| total as f64 / case.0.messages() as f64), requests)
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
        let ([send, recv], requests) = count(case);
        let both = send + recv;
        println!("{case:<31} send {send:6.1}, receive {recv:6.1}, both {both:6.1}; {requests}");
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
