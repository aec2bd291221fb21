//! What a cache and an async server cost on `shm`, each beside its floor in the same run.

use std::{
    hint::black_box,
    thread,
    time::{Duration, Instant},
};

use eagerlink::{
    AsyncEndpoint, Batch, Block, Buffer, Config, Endpoint, Envelope, Match, PeerId, Result,
};
use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::{Builder, Runtime};

const ROUNDS: usize = 21;
const BLOCK: usize = 32 << 10;
const BLOCKS: usize = 256;
const TRIPS: usize = 20_000;

fn pair() -> Result<[(Endpoint, PeerId); 2]> {
    let open = || Endpoint::open(Config::default().device("shm"));
    let (mut a, mut b) = (open()?, open()?);
    let (to_b, to_a) = (a.add_peer(&b.address())?, b.add_peer(&a.address())?);
    Ok([(a, to_b), (b, to_a)])
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().expect("a runtime starts")
}

fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

fn report(name: &str, mut ratio: impl FnMut() -> Result<f64>) -> Result<()> {
    let mut ratios = (0..ROUNDS).map(|_| ratio()).collect::<Result<Vec<_>>>()?;
    ratios.sort_by(f64::total_cmp);
    let [low, median, high] = [1, 2, 3].map(|quarter| ratios[ROUNDS * quarter / 4]);
    println!("{name}: {median:.2} (quartiles {low:.2} and {high:.2})");
    Ok(())
}

fn batches() -> Result<()> {
    let [(mut a, _), (mut b, _)] = pair()?;
    let window = b.create_window(BLOCKS * BLOCK)?;
    let remote = a.remote_window(&window.key())?;
    let place = |at| Block { remote: at * 77 % BLOCKS * BLOCK, local: at * BLOCK, len: BLOCK };
    let mut source = Some(Buffer::from(vec![1; BLOCKS * BLOCK]));
    let (bytes, mut copy) = (vec![1_u8; BLOCKS * BLOCK], vec![0; BLOCKS * BLOCK]);
    report("a batch's bandwidth, to that of memcpy", || {
        let batched = seconds(|| {
            let batch = Batch::put((0..BLOCKS).map(place));
            let request = a.start_batch(&remote, batch, source.take().expect("it came back"));
            let ended = a.wait(request, None)?;
            source = ended.buffer;
            ended.result.map(drop)
        })?;
        let copied = seconds(|| {
            for Block { remote, local, len } in (0..BLOCKS).map(place) {
                black_box(&mut copy)[remote..][..len].copy_from_slice(&bytes[local..][..len]);
            }
            Ok(())
        })?;
        Ok(copied / batched)
    })
}

/// One end of a ping-pong. Its time leaves out the trips that connect and get the ring.
fn posted(mut end: Endpoint, peer: PeerId, serves: bool) -> Result<f64> {
    let mut buffers = [(); 2].map(|()| Some(Buffer::from(vec![0; 8])));
    let mut trips = |count| {
        for turn in 0..2 * count {
            let buffer = buffers[turn % 2].take().expect("it came back");
            let request = match (turn % 2 == 0) == serves {
                true => end.start_recv(Match::any(), buffer),
                false => end.start_send(Envelope::new(peer, 0), buffer),
            };
            let ended = end.wait(request, None)?;
            buffers[turn % 2] = ended.result.and(Ok(ended.buffer))?;
        }
        Ok(())
    };
    trips(TRIPS / 10).and_then(|()| seconds(|| trips(TRIPS)))
}

fn awaited(end: Endpoint, peer: PeerId, serves: bool) -> Result<f64> {
    let (end, runtime) = (AsyncEndpoint::new(end)?, runtime());
    let mut buffers = [(); 2].map(|()| Some(Buffer::from(vec![0; 8])));
    let mut trips = |count| {
        runtime.block_on(async {
            for turn in 0..2 * count {
                let buffer = buffers[turn % 2].take().expect("it came back");
                let ended = match (turn % 2 == 0) == serves {
                    true => end.recv(Match::any(), buffer).await,
                    false => end.send(Envelope::new(peer, 0), buffer).await,
                };
                buffers[turn % 2] = ended.result.and(Ok(ended.buffer))?;
            }
            Ok(())
        })
    };
    trips(TRIPS / 10).and_then(|()| seconds(|| trips(TRIPS)))
}

fn ping_pong(end: fn(Endpoint, PeerId, bool) -> Result<f64>) -> Result<f64> {
    let [(a, to_b), (b, to_a)] = pair()?;
    let server = thread::spawn(move || end(b, to_a, true));
    let time = end(a, to_b, false)?;
    server.join().expect("it does not panic").map(|_| time)
}

fn idle() -> Result<()> {
    let [(mut client, to_server), (server, _)] = pair()?;
    let (server, wait) = (AsyncEndpoint::new(server)?, Duration::from_secs(2));
    client.send(to_server, 0, &[])?;
    let used =
        || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).expect("it is not negative");
    runtime().block_on(async {
        server.recv_vec(Match::any(), 0).await?;
        let before = used();
        let _ = tokio::time::timeout(wait, server.recv_vec(Match::any(), 0)).await;
        let share = (used() - before).div_duration_f64(wait);
        println!("an idle server and its client: {:.2}% of a core", 100.0 * share);
        Ok(())
    })
}

fn main() -> Result<()> {
    batches()?;
    report("an async ping-pong's time, to a posted one's", || {
        Ok(ping_pong(awaited)? / ping_pong(posted)?)
    })?;
    idle()
}
