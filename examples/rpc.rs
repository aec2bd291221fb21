//! A server and many clients on tokio. Each client has several calls under way at once.
//!
//! A call's tag is its number, which the reply repeats.

use std::time::Duration;

use eagerlink::{AsyncEndpoint, Config, Endpoint, Envelope, Event, Listener, Match, Result};
use tokio::task::JoinSet;

const CLIENTS: usize = 8;
const CALLS: u64 = 100;
const LONGEST: usize = 1 << 20;
const SECRET: &str = "known to this job alone";
const TIMEOUT: Duration = Duration::from_secs(30);

/// Answers calls until all clients have left.
async fn serve(mut listener: Listener) -> Result<()> {
    let server = AsyncEndpoint::new(Endpoint::open(Config::default().peer_events(true))?)?;
    let (mut left, mut calls) = (0, 0);
    while left < CLIENTS {
        // The futures that lose this race are dropped, and lose nothing.
        tokio::select! {
            client = server.accept(&mut listener) => println!("{} has called", client?),
            event = server.next_event() => match event? {
                Event::Closed(peer) | Event::Failed(peer, _) => {
                    left += 1;
                    server.remove_peer(peer).await?;
                }
                _ => {}
            },
            call = server.recv_vec(Match::any(), LONGEST) => match call {
                Ok((status, text)) => {
                    calls += 1;
                    // A task for each reply, so that a slow client holds up no other.
                    let (server, to) = (server.clone(), Envelope::new(status.peer, status.tag));
                    tokio::spawn(async move { server.send(to, text.to_ascii_uppercase()).await });
                }
                Err(error) => eprintln!("a call failed: {error}"),
            },
        }
    }
    println!("answered {calls} calls of {CLIENTS} clients");
    server.close(TIMEOUT).await
}

async fn client(port: String) -> Result<()> {
    let client = AsyncEndpoint::new(Endpoint::open(Config::default())?)?;
    let server = client.connect_with_secret(&port, SECRET, TIMEOUT).await?;
    let mut calls = JoinSet::new();
    for number in 0..CALLS {
        let (client, text) = (client.clone(), "hello ".repeat(1 << (number % 15)));
        calls.spawn(async move {
            client.send(Envelope::new(server, number), text.clone().into_bytes()).await.result?;
            let (_, reply) = client.recv_vec(Match::peer(server).tag(number), LONGEST).await?;
            assert!(reply == text.to_uppercase().as_bytes());
            Ok(())
        });
    }
    calls.join_all().await.into_iter().collect::<Result<()>>()?;
    client.close(TIMEOUT).await
}

#[tokio::main]
async fn main() -> Result<()> {
    let listener = Listener::bind("127.0.0.1:0")?.secret(SECRET);
    let port = listener.local_addr().to_string();
    let mut tasks: JoinSet<_> = (0..CLIENTS).map(|_| client(port.clone())).collect();
    tasks.spawn(serve(listener));
    while let Some(ended) = tasks.join_next().await {
        ended.expect("no task panics")?;
    }
    Ok(())
}
