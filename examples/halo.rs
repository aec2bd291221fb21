//! A small MPI-style program: heat spreads along a rod that is split among ranks. Each step
//! exchanges the edge cells with the neighbours, and an allreduce decides when to stop.
//!
//! The ranks are threads here. Processes would differ only in how they trade addresses.

use std::{thread, time::Duration};

use eagerlink::{Address, Config, Endpoint, Envelope, Match, PeerId, Result};

/// A power of two, for the allreduce.
const RANKS: usize = 4;
const CELLS: usize = 8;
const HALO: u64 = 1;
const REDUCE: u64 = 2;

struct Rank {
    endpoint: Endpoint,
    number: usize,
    peers: Vec<PeerId>,
}

impl Rank {
    /// Gives `value` to the other rank, and returns its value.
    fn swap(&mut self, other: usize, tag: u64, value: f64) -> Result<f64> {
        let (peer, mut bytes) = (self.peers[other], [0; 8]);
        // Both ends send first, so the send must not block.
        let send = self.endpoint.start_send(Envelope::new(peer, tag), value.to_le_bytes().to_vec());
        self.endpoint.recv(Match::peer(peer).tag(tag), &mut bytes)?;
        self.endpoint.wait(send, None)?.result?;
        Ok(f64::from_le_bytes(bytes))
    }

    /// The largest of all ranks' values, by recursive doubling.
    fn allreduce_max(&mut self, value: f64) -> Result<f64> {
        (0..RANKS.ilog2()).try_fold(value, |most, bit| {
            Ok(most.max(self.swap(self.number ^ 1 << bit, REDUCE, most)?))
        })
    }

    /// Returns the steps taken and this rank's cells. The rod's ends are held at 100 and 0 degrees.
    fn solve(mut self) -> Result<(usize, Vec<f64>)> {
        let (mut cells, mut steps) = (vec![0.0; CELLS + 2], 0);
        loop {
            cells[0] =
                if self.number == 0 { 100.0 } else { self.swap(self.number - 1, HALO, cells[1])? };
            if self.number + 1 < RANKS {
                cells[CELLS + 1] = self.swap(self.number + 1, HALO, cells[CELLS])?;
            }
            let next: Vec<f64> =
                cells.windows(3).map(|around| around[0].midpoint(around[2])).collect();
            let change = next
                .iter()
                .zip(&cells[1..])
                .map(|(new, old)| (new - old).abs())
                .fold(0.0, f64::max);
            cells[1..=CELLS].copy_from_slice(&next);
            steps += 1;
            if self.allreduce_max(change)? < 1e-4 {
                return self.endpoint.close(Duration::from_secs(10)).map(|()| (steps, next));
            }
        }
    }
}

fn main() -> Result<()> {
    let endpoints: Vec<_> =
        (0..RANKS).map(|_| Endpoint::open(Config::default())).collect::<Result<_>>()?;
    let addresses: Vec<Address> = endpoints.iter().map(Endpoint::address).collect();
    let mut threads = Vec::new();
    for (number, mut endpoint) in endpoints.into_iter().enumerate() {
        let peers =
            addresses.iter().map(|address| endpoint.add_peer(address)).collect::<Result<_>>()?;
        threads.push(thread::spawn(move || Rank { endpoint, number, peers }.solve()));
    }
    for (number, thread) in threads.into_iter().enumerate() {
        let (steps, cells) = thread.join().unwrap()?;
        println!("rank {number} after {steps} steps: {cells:.1?}");
        let exact =
            |cell| 100.0 * (1.0 - (number * CELLS + cell + 1) as f64 / (RANKS * CELLS + 1) as f64);
        assert!(cells.iter().enumerate().all(|(cell, heat)| (heat - exact(cell)).abs() < 0.1));
    }
    Ok(())
}
