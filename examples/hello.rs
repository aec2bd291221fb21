//! Two endpoints, each on its own thread, exchange a greeting.

use std::thread;

use eagerlink::{Config, Endpoint, Match};

fn main() -> eagerlink::Result<()> {
    let mut server = Endpoint::open(Config::default())?;
    let address = server.address(); // 64 bytes; hand them to other processes any way you like

    let client = thread::spawn(move || {
        let mut client = Endpoint::open(Config::default())?;
        let peer = client.add_peer(&address)?;
        client.send(peer, 7, b"hello")
    });

    let mut buffer = [0; 64];
    let status = server.recv(Match::any().tag(7), &mut buffer)?;
    println!("{} says {}", status.peer, String::from_utf8_lossy(&buffer[..status.len]));
    client.join().unwrap()
}
