//! A cache of large blocks that clients fill and read with one-sided batches.
//!
//! The server lends memory that it already has. It hears of a batch only by its notice, and by
//! then every block of the batch is in place.

use std::{thread, time::Duration};

use eagerlink::{
    Batch, Block, Config, Endpoint, Envelope, Listener, Match, Result, Rights, Window,
};

const BLOCK: usize = 32 << 10;
const BLOCKS_EACH: usize = 16;
const CLIENTS: usize = 3;
const TIMEOUT: Duration = Duration::from_secs(30);

/// Tags.
const KEY: u64 = 1;
const STORED: u64 = 2;
const LOADED: u64 = 3;

fn serve(mut listener: Listener) -> Result<()> {
    let mut server = Endpoint::open(Config::default())?;
    let cache = server.expose(vec![0; CLIENTS * BLOCKS_EACH * BLOCK], Rights::ReadWrite)?;
    for number in 0..CLIENTS as u64 {
        let client = server.accept(&mut listener, TIMEOUT)?;
        server.send_with(Envelope::new(client, KEY).data(number), &cache.key(), Some(TIMEOUT))?;
    }
    for _ in 0..CLIENTS {
        let stored = server.recv_timeout(Match::any().tag(STORED), &mut [], TIMEOUT)?;
        println!("{} has stored {} blocks", stored.peer, stored.data.unwrap_or(0));
    }
    for _ in 0..CLIENTS {
        server.recv_timeout(Match::any().tag(LOADED), &mut [], TIMEOUT)?;
    }
    // No client can reach the memory now, so it is an ordinary buffer again.
    let cache = cache.close()?.expect("it was made from a buffer");
    assert!(cache.chunks(BLOCK).enumerate().all(|(slot, block)| block == [filler(slot); BLOCK]));
    println!("the cache holds {} blocks", cache.len() / BLOCK);
    server.close(TIMEOUT)
}

fn filler(slot: usize) -> u8 {
    slot as u8 + 1
}

fn client(port: &str) -> Result<()> {
    let mut client = Endpoint::open(Config::default())?;
    let (server, mut key) = (client.connect(port, TIMEOUT)?, [0; Window::KEY_LEN]);
    let welcome = client.recv_timeout(Match::peer(server).tag(KEY), &mut key, TIMEOUT)?;
    let (cache, number) = (client.remote_window(&key)?, welcome.data.unwrap_or(0) as usize);

    // Its blocks lie side by side here, and between those of the others in the cache.
    let slots = (0..BLOCKS_EACH).map(|at| at * CLIENTS + number);
    let place = |(at, slot)| Block { remote: slot * BLOCK, local: at * BLOCK, len: BLOCK };
    let blocks = slots.clone().enumerate().map(place);
    let data: Vec<u8> = slots.flat_map(|slot| [filler(slot); BLOCK]).collect();

    let notice = Envelope::new(server, STORED).data(BLOCKS_EACH as u64);
    let store = client.start_batch(&cache, Batch::put(blocks.clone()).notice(notice), data);
    let stored = client.wait(store, Some(TIMEOUT))?;
    stored.result?;

    let load = Batch::get(blocks).notice(Envelope::new(server, LOADED));
    let load = client.start_batch(&cache, load, vec![0; BLOCKS_EACH * BLOCK]);
    let loaded = client.wait(load, Some(TIMEOUT))?;
    loaded.result?;
    assert!(loaded.buffer.as_deref() == stored.buffer.as_deref());
    client.close(TIMEOUT)
}

fn main() -> Result<()> {
    let listener = Listener::bind("127.0.0.1:0")?;
    let port = listener.local_addr().to_string();
    thread::scope(|scope| {
        let clients: Vec<_> = (0..CLIENTS).map(|_| scope.spawn(|| client(&port))).collect();
        serve(listener)?;
        clients.into_iter().try_for_each(|client| client.join().expect("no client panics"))
    })
}
