//! What a large job costs one rank that talks to all the others, on `sim`.
//!
//! Times are on the virtual clock, which counts packets and polls but no system call.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use eagerlink::{Config, Endpoint, Envelope, Match, Result, params::Params, sim::Fabric};

use super::HEAP;

const MESSAGES: usize = 16;
const LEN: usize = 1024;
const IDLE: Duration = Duration::from_secs(300);
const MIB: f64 = (1 << 20) as f64;

struct Job {
    root: Endpoint,
    others: Vec<Endpoint>,
    fabric: Fabric,
}

fn open_all(fabric: &Fabric, ranks: usize) -> Result<Vec<Endpoint>> {
    let params = Params::builder().ignore_environment().set("linger", "0ms").load()?;
    let config = Config::default().device(fabric.device_name()).params(params);
    (0..ranks).map(|_| Endpoint::open(config.clone())).collect()
}

/// Gives each rank its turns, and returns how many operations have ended.
fn turn(ranks: &mut [Endpoint]) -> Result<usize> {
    let mut ended = 0;
    for rank in ranks {
        // One empty poll of each takes one step of the clock in all, as if they ran side by side.
        while let Some(completion) = rank.test_any() {
            ended += completion.result.map(|_| 1)?;
        }
    }
    Ok(ended)
}

impl Job {
    /// All others send to the root at once. Returns how long that takes.
    fn gather(&mut self, each: usize) -> Result<Duration> {
        let start = self.fabric.now();
        for other in &mut self.others {
            let root = other.add_peer(&self.root.address())?;
            for _ in 0..each {
                other.start_send(Envelope::new(root, 0), vec![0; LEN]);
            }
        }
        let mut left = each * self.others.len();
        while left != 0 {
            turn(&mut self.others)?;
            let before = left;
            while self.root.progress() {}
            while left != 0 && self.root.probe(Match::any())?.is_some() {
                self.root.recv(Match::any(), &mut [0; LEN])?;
                left -= 1;
            }
            // Spares the benchmark the empty turns of a wait for a timeout.
            if left == before {
                self.fabric.advance((self.fabric.now() - start) / 64);
            }
        }
        Ok(self.fabric.now() - start)
    }

    fn resent(&self) -> u64 {
        let by_ud = self.others.iter().map(|other| other.counters().retransmissions);
        by_ud.sum::<u64>() + self.fabric.counters().retransmitted
    }
}

fn measure(ranks: usize, limit: &str, options: &str) -> Result<()> {
    let fabric = Fabric::new(options)?;
    let mut others = open_all(&fabric, ranks)?;
    let mut job = Job { root: others.swap_remove(0), others, fabric };
    let start_up = job.gather(1)?;
    let resent_first = job.resent();
    job.gather(MESSAGES)?;
    let resent = (job.resent() - resent_first) as f64 / (MESSAGES * job.others.len()) as f64;

    let Job { root, others, fabric } = job;
    let lid = root.devices().next().expect("it has a device").lid();
    let held = fabric.resources(lid)?;
    // Cut off, so that its going frees nothing at the others.
    fabric.set_link(lid, false)?;
    let with_root = HEAP.load(Relaxed);
    drop(root);
    let heap = with_root - HEAP.load(Relaxed);
    println!(
        "{ranks:5} {limit:>9} {:11} {:10.1} {:8.1} {:11.2} {:13.1} {:13.1}",
        held.queue_pairs,
        held.locked_bytes as f64 / MIB,
        heap as f64 / MIB,
        start_up.as_secs_f64() * 1e3,
        resent_first as f64 / others.len() as f64 * 100.0,
        resent * 100.0,
    );
    Ok(())
}

/// Every rank has talked to every other.
fn idle_traffic(count: usize) -> Result<()> {
    let fabric = Fabric::new("")?;
    let mut ranks = open_all(&fabric, count)?;
    let addresses: Vec<_> = ranks.iter().map(Endpoint::address).collect();
    for rank in &mut ranks {
        for address in &addresses {
            let peer = rank.add_peer(address)?;
            rank.start_send(Envelope::new(peer, 0), vec![]);
            rank.start_recv(Match::peer(peer), vec![]);
        }
    }
    let mut left = 2 * count * count;
    while left != 0 {
        left -= turn(&mut ranks)?;
    }
    let before = fabric.counters().sent;
    for _ in 0..IDLE.as_secs() {
        fabric.advance(Duration::from_secs(1));
        turn(&mut ranks)?;
    }
    let rate = (fabric.counters().sent - before) as f64 / count as f64 / IDLE.as_secs_f64();
    println!("{count:5} idle ranks that all know each other: {rate:.2} packets a second each");
    Ok(())
}

pub fn report() -> Result<()> {
    println!(
        "On sim, for one rank to which all others send 1 and then {MESSAGES} messages of {LEN} bytes:"
    );
    println!(
        "ranks ulimit -l queue pairs locked MiB heap MiB start-up ms % first resent % later resent"
    );
    for (limit, options) in [("8 MiB", "locked_memory=8M"), ("unlimited", "")] {
        [256, 2048].into_iter().try_for_each(|ranks| measure(ranks, limit, options))?;
    }
    [16, 64, 256].into_iter().try_for_each(idle_traffic)
}
