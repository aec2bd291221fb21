//! What peers, waiting messages and sleep cost an endpoint on `shm`.
//!
//! Latencies are taken in turn, in short rounds, and given as the median ratio to the plain case.
//! `cargo bench --bench scaling -- queues`, `peers` or `job` runs one part. The last is on `sim`.
#![allow(unsafe_code)]

mod job;
mod queues;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    env,
    io::{self, Read, Write},
    process::{Child, Command, ExitCode, Stdio},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use eagerlink::{Address, Config, Endpoint, Match, PeerId, Result, params::Params};

const IDLE_PEERS: usize = 1000;
/// Keeps each process within the usual limit on descriptors.
const IDLE_PEERS_PER_PROCESS: usize = 40;
const WAITING: u64 = 10_000;
const ROUNDS: usize = 101;
const ROUND_TRIPS: u32 = 4000;
const TAG: u64 = 1 << 20;
/// MPI libraries mark synchronous sends with a bit that receives ignore.
const MPI_MASK: u64 = !(1 << 62);

static HEAP: AtomicUsize = AtomicUsize::new(0);

struct Measuring;

// SAFETY: it hands every call to the system's allocator.
unsafe impl GlobalAlloc for Measuring {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, len: usize) -> *mut u8 {
        HEAP.fetch_add(len.wrapping_sub(layout.size()), Relaxed);
        // SAFETY: the same contract.
        unsafe { System.realloc(start, layout, len) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the same contract.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Measuring = Measuring;

fn open() -> Result<Endpoint> {
    let params = Params::builder().set("max_connections", "1024").load()?;
    Endpoint::open(Config::default().device("shm").params(params))
}

struct End {
    endpoint: Endpoint,
    peer: PeerId,
    mask: u64,
}

fn pair(mask: u64) -> Result<[End; 2]> {
    let (mut a, mut b) = (open()?, open()?);
    let (to_b, to_a) = (a.add_peer(&b.address())?, b.add_peer(&a.address())?);
    Ok([End { endpoint: a, peer: to_b, mask }, End { endpoint: b, peer: to_a, mask }])
}

impl End {
    fn wanted(&self, tag: u64) -> Match {
        Match::peer(self.peer).masked_tag(tag, self.mask)
    }

    fn ping_pong(&mut self, serves: bool) -> Result<f64> {
        let (start, mut bytes) = (Instant::now(), [0; 8]);
        for _ in 0..ROUND_TRIPS {
            if serves {
                self.endpoint.send(self.peer, TAG, &bytes)?;
            }
            self.endpoint.recv(self.wanted(TAG), &mut bytes)?;
            if !serves {
                self.endpoint.send(self.peer, TAG, &bytes)?;
            }
        }
        Ok(start.elapsed().as_secs_f64() / f64::from(2 * ROUND_TRIPS))
    }
}

fn with_posted_receives(mut ends: [End; 2]) -> [End; 2] {
    for end in &mut ends {
        (0..WAITING).for_each(|tag| _ = end.endpoint.start_recv(end.wanted(tag), vec![0; 8]));
    }
    ends
}

fn with_unexpected_messages(mut ends: [End; 2]) -> Result<[End; 2]> {
    for tag in 0..WAITING {
        for end in &mut ends {
            end.endpoint.send(end.peer, tag, &[0; 8])?;
            end.endpoint.progress();
        }
    }
    Ok(ends)
}

/// Connects idle peers to both ends. They live in other processes, until those are dropped.
fn with_idle_peers(ends: &mut [End; 2]) -> Result<Vec<Child>> {
    let addresses = ends.each_ref().map(|end| end.endpoint.address().to_bytes()).concat();
    let mut children = Vec::new();
    for _ in 0..IDLE_PEERS / IDLE_PEERS_PER_PROCESS {
        let mut command = Command::new(env::current_exe().unwrap());
        let child = command.arg("idle").stdin(Stdio::piped()).spawn().unwrap();
        child.stdin.as_ref().unwrap().write_all(&addresses).unwrap();
        children.push(child);
        for end in &mut *ends {
            (0..IDLE_PEERS_PER_PROCESS)
                .try_for_each(|_| end.endpoint.recv(Match::any(), &mut []).map(drop))?;
        }
    }
    Ok(children)
}

fn be_idle() -> Result<()> {
    let mut addresses = [0; 2 * Address::ENCODED_LEN];
    io::stdin().read_exact(&mut addresses).unwrap();
    let mut endpoints = Vec::new();
    for _ in 0..IDLE_PEERS_PER_PROCESS {
        let mut endpoint = Endpoint::open(Config::default().device("shm"))?;
        for address in addresses.chunks(Address::ENCODED_LEN) {
            let peer = endpoint.add_peer(&Address::from_bytes(address)?)?;
            endpoint.send(peer, 0, &[])?;
        }
        endpoints.push(endpoint);
    }
    io::stdin().read_to_end(&mut Vec::new()).unwrap();
    std::process::exit(0)
}

fn pin(cpu: usize) {
    // SAFETY: the set is a zeroed local.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::CPU_SET(cpu, &mut set);
        libc::sched_setaffinity(0, size_of_val(&set), &set);
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn latencies() -> Result<()> {
    let mut crowded = pair(!0)?;
    let children = with_idle_peers(&mut crowded)?;
    let cases = [
        ("two peers", pair(!0)?),
        ("1,000 idle RC peers at each end", crowded),
        ("10,000 posted receives", with_posted_receives(pair(!0)?)),
        ("10,000 unexpected messages", with_unexpected_messages(pair(!0)?)?),
        ("10,000 posted, ignoring a tag bit", with_posted_receives(pair(MPI_MASK)?)),
        ("10,000 unexpected, ignoring a tag bit", with_unexpected_messages(pair(MPI_MASK)?)?),
    ];
    let names = cases.each_ref().map(|(name, _)| *name);
    let (servers, echoes): (Vec<_>, Vec<_>) =
        cases.into_iter().map(|(_, ends)| ends.into()).unzip();
    let play = |mut ends: Vec<End>, cpu| {
        pin(cpu);
        let round = |_| ends.iter_mut().map(|end| end.ping_pong(cpu == 0)).collect();
        ((0..ROUNDS).map(round).collect::<Result<Vec<Vec<f64>>>>(), ends)
    };
    let (rounds, _ends) = thread::scope(|scope| {
        let [server, echo] =
            [(servers, 0), (echoes, 1)].map(|(ends, cpu)| scope.spawn(move || play(ends, cpu)));
        let (rounds, ends) = server.join().unwrap();
        (rounds, (ends, echo.join().unwrap()))
    });
    let rounds = rounds?;
    for (case, name) in names.iter().enumerate() {
        let latency = median(rounds.iter().map(|round| round[case] * 1e9).collect());
        let ratio = median(rounds.iter().map(|round| round[case] / round[0]).collect());
        println!("8 B latency, {name:<38} {latency:6.0} ns  {ratio:.2} x");
    }
    children.into_iter().for_each(|mut child| drop(child.wait()));
    Ok(())
}

/// The worst case over all counts, since tables grow by doubling.
fn memory_of_unused_peers() -> Result<()> {
    let mut endpoint = open()?;
    let (mut bytes, before, mut most) = (endpoint.address().to_bytes(), HEAP.load(Relaxed), 0);
    for count in 1..=200_000 {
        // Other keys make other addresses, and nothing is ever sent to them.
        bytes[2..10].copy_from_slice(&u64::to_le_bytes(count as u64));
        endpoint.add_peer(&Address::from_bytes(&bytes)?)?;
        if count >= 100 {
            most = most.max((HEAP.load(Relaxed) - before) / count);
        }
    }
    println!("heap for a known, unused peer, at worst: {most} bytes");
    Ok(())
}

fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The worst case: the sender is computing, so the ring is never suspended and must be polled.
fn cost_of_sleep() -> Result<()> {
    let [mut sleeper, mut other] = pair(!0)?;
    while !other.endpoint.peer_info(other.peer)?.sending_by_ring {
        other.endpoint.send(other.peer, TAG, &[0])?;
        sleeper.endpoint.recv(Match::any(), &mut [0])?;
        other.endpoint.progress();
    }
    let (before, asleep) = (processor_time(), Duration::from_secs(5));
    sleeper.endpoint.recv_timeout(Match::any(), &mut [], asleep).unwrap_err();
    let share = (processor_time() - before).as_secs_f64() / asleep.as_secs_f64();
    println!("a rank that sleeps for {asleep:?} with a live ring: {:.2}% of a core", share * 100.0);
    Ok(())
}

fn peers() -> Result<()> {
    memory_of_unused_peers().and_then(|()| cost_of_sleep()).and_then(|()| latencies())
}

fn main() -> Result<ExitCode> {
    let holds = match env::args().nth(1).as_deref() {
        Some("idle") => be_idle().map(|()| true)?,
        Some("peers") => peers().map(|()| true)?,
        Some("job") => job::report().map(|()| true)?,
        Some("queues") => queues::compare()?,
        Some("--bench") => {
            queues::compare()? & peers().and_then(|()| job::report()).map(|()| true)?
        }
        _ => true,
    };
    Ok(if holds { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
