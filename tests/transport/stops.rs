//! A peer may be stopped at any instruction, for any time. Nobody else notices, and no byte changes.
//!
//! A hub echoes whatever it is sent. One client, in a process of its own, is stopped again and again
//! in the middle of one protocol. During each stop a healthy client goes through the same protocol,
//! and a newcomer joins, talks and leaves. Every buffer is overwritten as soon as its send has ended.

use std::{
    collections::HashSet,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

use eagerlink::{
    Address, Buffer, Endpoint, Envelope, ErrorKind, Match, PeerId, RemoteWindow, Transport, Window,
};

use crate::support::{
    MOMENT, PATIENCE, Process, Random, STUCK, Settings, announce, config, eventually, open,
    pattern, scale, starter, stop_self,
};

const LONGEST: usize = 300_000;
/// The hub posts more receives than a stopped client can hold in mid-transfer.
const RECEIVES: usize = 12;
/// A timeout that is shorter than any stop.
const BRIEF: Duration = Duration::from_micros(300);

/// The hub echoes these at once.
const ECHO: u64 = 0;
/// The hub answers with its window's key.
const KEY: u64 = 1;
/// The hub receives that many [`HELD`] messages, which its sender has sent before.
const RELEASE: u64 = 2;
const HELD: u64 = 4;

#[derive(Clone, Copy)]
struct Protocol {
    lengths: (usize, usize),
    /// Messages that are under way at once.
    burst: usize,
    settings: Settings<'static>,
    transport: Transport,
    round: fn(&mut Client),
}

const PLAIN: Protocol = Protocol {
    lengths: (0, 8192),
    burst: 6,
    settings: &[],
    transport: Transport::Rc,
    round: |client| client.exchange(false),
};

impl Protocol {
    fn open(&self) -> Endpoint {
        // Far shorter than a test, so that a stop could be taken for death.
        let settings = [&[("peer_timeout", "50ms"), ("linger", "120s")], self.settings].concat();
        let config = config("shm", &settings).transport(self.transport);
        Endpoint::open(config.sleep_after(Duration::from_micros(30))).unwrap()
    }
}

/// Echoes until `is_over`. Each echo's side data is the number of the receive that took it.
fn serve(mut hub: Endpoint, is_over: &AtomicBool) {
    let window: Window = hub.create_window(2 * LONGEST).unwrap();
    let (mut spare, mut posted, mut receives) = (Vec::<Buffer>::new(), 0, Vec::new());
    while !is_over.load(Relaxed) {
        // Those of held messages do not count: a stopped client can leave hundreds of them waiting.
        while receives.iter().filter(|it: &&(_, _, bool)| it.2).count() < RECEIVES {
            let mut buffer = spare.pop().unwrap_or_else(|| match posted % 2 {
                0 => hub.alloc(LONGEST).unwrap(),
                _ => vec![0; LONGEST].into(),
            });
            buffer.set_len(LONGEST).unwrap();
            receives.push((hub.start_recv(Match::any().masked_tag(0, HELD), buffer), posted, true));
            posted += 1;
        }
        let Some(done) = hub.wait_any(Some(PATIENCE)) else { panic!("the hub was not woken") };
        let mut buffer = done.buffer.unwrap();
        let number =
            receives.iter().position(|it| it.0 == done.request).map(|at| receives.remove(at).1);
        match (done.result, number) {
            (Ok(status), Some(number)) => {
                let envelope = Envelope::new(status.peer, status.tag).data(number);
                buffer.set_len(status.len).unwrap();
                match status.tag {
                    KEY => _ = hub.start_send(envelope, window.key().to_vec()),
                    RELEASE => (0..status.data.unwrap()).for_each(|_| {
                        let wanted = Match::peer(status.peer).tag(HELD);
                        receives.push((hub.start_recv(wanted, vec![0; 600]), posted, false));
                        posted += 1;
                    }),
                    _ => {
                        _ = hub.start_send(envelope, std::mem::replace(&mut buffer, vec![].into()))
                    }
                }
            }
            // A send that timed out, or a client that has ended.
            (Err(error), _) => {
                assert!(error.kind() == ErrorKind::Cancelled || is_over.load(Relaxed), "{error}")
            }
            (Ok(_), None) => buffer.fill(0x55),
        }
        spare.extend((buffer.capacity() == LONGEST).then_some(buffer));
    }
}

struct Client {
    endpoint: Endpoint,
    hub: PeerId,
    protocol: Protocol,
    random: Random,
    buffers: Vec<Buffer>,
    window: Option<RemoteWindow>,
    /// Its half of the hub's window.
    offset: usize,
    calls: &'static AtomicU64,
}

impl Client {
    fn new(protocol: Protocol, hub: &Address, seed: u64) -> Self {
        let mut endpoint = protocol.open();
        let (hub, offset) = (endpoint.add_peer(hub).unwrap(), seed as usize % 2 * LONGEST);
        let calls = Box::leak(Box::default());
        Self {
            endpoint,
            hub,
            protocol,
            random: Random(seed),
            buffers: vec![],
            window: None,
            offset,
            calls,
        }
    }

    fn message(&mut self) -> Vec<u8> {
        let (shortest, longest) = self.protocol.lengths;
        pattern(self.random.next(), shortest + self.random.below(longest - shortest + 1))
    }

    /// Heap or registered memory that holds `bytes`.
    fn buffer(&mut self, bytes: &[u8]) -> Buffer {
        let room = self.protocol.lengths.1;
        let mut buffer = match self.buffers.len() {
            0 if room > 8192 && self.random.below(2) == 0 => self.endpoint.alloc(room).unwrap(),
            0 => vec![0; room].into(),
            spare => self.buffers.swap_remove(self.random.below(spare)),
        };
        buffer.set_len(bytes.len()).unwrap();
        buffer.copy_from_slice(bytes);
        buffer
    }

    /// Starts a burst of sends, and returns the messages.
    fn start_burst(&mut self, envelope: Envelope) -> Vec<Vec<u8>> {
        let messages: Vec<_> = (0..self.protocol.burst).map(|_| self.message()).collect();
        for bytes in &messages {
            let buffer = self.buffer(bytes);
            self.endpoint.start_send(envelope, buffer);
        }
        messages
    }

    /// Receives the echoes of a burst, which the hub must have matched in the order sent.
    fn finish_burst(&mut self, tag: u64, messages: &[Vec<u8>]) {
        let (mut receives, mut echoes) = (HashSet::new(), Vec::new());
        for _ in messages {
            let buffer = self.buffer(&vec![0; self.protocol.lengths.1]);
            receives.insert(self.endpoint.start_recv(Match::peer(self.hub).tag(tag), buffer));
        }
        for _ in 0..2 * messages.len() {
            let done = self.endpoint.wait_any(Some(PATIENCE)).expect("the client is held up");
            let (status, mut buffer) = (done.result.unwrap(), done.buffer.unwrap());
            if receives.remove(&done.request) {
                echoes.push((status.data, buffer[..status.len].to_vec()));
            }
            buffer.fill(0x55);
            self.buffers.push(buffer);
        }
        echoes.sort_by_key(|echo| echo.0);
        assert!(
            echoes.iter().map(|echo| &echo.1).eq(messages),
            "an echo is corrupt or out of order"
        );
    }

    fn exchange(&mut self, is_synchronous: bool) {
        let envelope = Envelope::new(self.hub, ECHO);
        let messages =
            self.start_burst(if is_synchronous { envelope.synchronous() } else { envelope });
        self.finish_burst(ECHO, &messages);
    }

    /// The last message must pass all that the hub holds back.
    fn flood(&mut self) {
        let messages = self.start_burst(Envelope::new(self.hub, HELD));
        let release = Envelope::new(self.hub, RELEASE).data(messages.len() as u64);
        self.endpoint.send_with(release, &[], Some(PATIENCE)).unwrap();
        self.finish_burst(HELD, &messages);
    }

    /// Repeats calls until they do not time out. A send that did and arrived would be echoed twice.
    fn exchange_impatiently(&mut self) {
        let bytes = self.message();
        let (mut buffer, envelope) = (self.buffer(&bytes), Envelope::new(self.hub, ECHO));
        self.persist(|endpoint, timeout| endpoint.send_with(envelope, &buffer, Some(timeout)));
        self.persist(|endpoint, timeout| {
            buffer.fill(0x55);
            endpoint.recv_timeout(Match::any(), &mut buffer, timeout).map(drop)
        });
        assert!(buffer[..] == bytes, "an echo is corrupt");
        self.buffers.push(buffer);
    }

    fn persist(&mut self, mut call: impl FnMut(&mut Endpoint, Duration) -> eagerlink::Result<()>) {
        let mut timeout = BRIEF;
        eventually(|| {
            let outcome = call(&mut self.endpoint, timeout);
            self.calls.fetch_add(1, Relaxed);
            timeout = (timeout * 2).min(MOMENT);
            outcome.map_err(|error| assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}")).ok()
        });
    }

    fn access(&mut self) {
        let Self { endpoint, hub, .. } = self;
        let window = *self.window.get_or_insert_with(|| {
            let mut key = [0; Window::KEY_LEN];
            endpoint.send(*hub, KEY, &[]).unwrap();
            endpoint.recv_timeout(Match::peer(*hub), &mut key, PATIENCE).unwrap();
            endpoint.remote_window(&key).unwrap()
        });
        let (bytes, at) = (self.message(), self.offset);
        let mut buffer = self.buffer(&bytes);
        let count = self.endpoint.fetch_add(&window, at, 1).unwrap();
        self.endpoint.put(&window, at + 8, &buffer).unwrap();
        buffer.fill(0x55);
        self.endpoint
            .flush(&window)
            .and_then(|()| self.endpoint.get(&window, at + 8, &mut buffer))
            .unwrap();
        assert!(buffer[..] == bytes, "the window is corrupt");
        assert_eq!(self.endpoint.fetch_add(&window, at, 1).unwrap(), count + 1);
        self.buffers.push(buffer);
    }

    /// Another endpoint joins the hub, talks and leaves.
    fn bring_newcomer(&mut self) {
        let hub = self.endpoint.peer_info(self.hub).unwrap().address;
        let protocol = Protocol { burst: 1, ..self.protocol };
        let mut newcomer = Self::new(protocol, &hub, self.random.next());
        newcomer.exchange(false);
        newcomer.endpoint.close(PATIENCE).unwrap();
    }
}

/// Stops `process` at random moments, and calls `meanwhile` each time.
fn stop_often(process: &Process, mut meanwhile: impl FnMut()) {
    let mut random = Random(1);
    for _ in 0..scale("EAGERLINK_TEST_STOPS", 100) {
        thread::sleep(Duration::from_micros(1 + random.below(1000) as u64));
        process.stop();
        meanwhile();
        process.resume();
    }
}

/// Ends a test's threads, also when it fails.
struct Ending<'a>(&'a AtomicBool, Option<Client>);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
        // It wakes the hub, and may have to connect first.
        self.1
            .iter_mut()
            .for_each(|it| _ = it.endpoint.send_with(Envelope::new(it.hub, KEY), &[], Some(STUCK)));
    }
}

fn a_stopped_client_holds_up_nobody(protocol: Protocol) {
    if let Some(hub) = starter() {
        let mut client = Client::new(protocol, &hub, 1);
        announce(client.endpoint.address());
        loop {
            (protocol.round)(&mut client);
        }
    }
    let (hub, is_over) = (protocol.open(), &AtomicBool::new(false));
    let (healthy, (victim, _)) =
        (Client::new(protocol, &hub.address(), 2), Process::start(hub.address()));
    thread::scope(|scope| {
        scope.spawn(|| serve(hub, is_over));
        let mut ending = Ending(is_over, Some(healthy));
        let healthy = ending.1.as_mut().unwrap();
        stop_often(&victim, || {
            (protocol.round)(healthy);
            healthy.bring_newcomer();
        });
        is_over.store(true, Relaxed);
        drop(victim);
    });
}

/// The hub is the one that is stopped, and each stop lasts until two of a client's calls have ended.
fn timeouts_are_kept_while_the_other_end_is_stopped(protocol: Protocol) {
    let is_over = &AtomicBool::new(false);
    if starter().is_some() {
        let hub = protocol.open();
        announce(hub.address());
        return serve(hub, is_over);
    }
    let (hub, address) = Process::start(open("shm", &[]).address());
    let mut client = Client::new(protocol, &address, 1);
    let calls = client.calls;
    thread::scope(|scope| {
        let talker = scope.spawn(|| {
            while !is_over.load(Relaxed) {
                client.exchange_impatiently();
            }
        });
        let _ending = Ending(is_over, None);
        stop_often(&hub, || {
            let before = calls.load(Relaxed);
            eventually(|| {
                (calls.load(Relaxed) >= before + 2 || talker.is_finished()).then_some(())
            });
        });
    });
}

macro_rules! stopped {
    ($test:ident: $($name:ident { $($field:ident: $value:expr),* })*) => {
        mod $test {
            use super::*;
            $(#[test]
            fn $name() {
                $test(Protocol { $($field: $value,)* ..PLAIN });
            })*
        }
    };
}

const PIPELINED: Settings = &[("register_threshold", "never")];
const BUFFERED: (usize, usize) = (8193, 64 << 10);
const LONG: (usize, usize) = (64 << 10, LONGEST - 8);

stopped! { a_stopped_client_holds_up_nobody:
    in_a_ring {}
    in_the_send_channel { settings: &[("use_eager_rdma", "0")] }
    over_ud { transport: Transport::Ud, lengths: (0, 40_000) }
    in_a_send_that_needs_no_receive { lengths: BUFFERED }
    in_a_read { lengths: LONG, burst: 3 }
    in_a_pipeline { lengths: LONG, burst: 3, settings: PIPELINED }
    in_a_synchronous_send { lengths: (0, 20_000), round: |client| client.exchange(true) }
    in_a_call_that_times_out { lengths: (0, LONGEST), round: Client::exchange_impatiently }
    in_a_flood { lengths: (200, 600), burst: 400, settings: &[("max_unexpected", "32K")], round: Client::flood }
    in_a_window { lengths: (0, 40_000), round: Client::access }
    in_a_handshake_or_a_close { round: Client::bring_newcomer }
}

stopped! { timeouts_are_kept_while_the_other_end_is_stopped:
    with_short_messages {}
    with_long_messages { lengths: (8193, LONGEST) }
    in_a_pipeline { lengths: (8193, LONGEST), settings: PIPELINED }
    over_ud { lengths: (0, 100_000), transport: Transport::Ud }
}

#[test]
fn a_peer_that_is_stopped_in_a_long_send_for_many_timeouts_is_not_failed() {
    if let Some(survivor) = starter() {
        let mut client = Client::new(Protocol { lengths: LONG, ..PLAIN }, &survivor, 1);
        announce(client.endpoint.address());
        client.endpoint.send(client.hub, 0, &[]).unwrap();
        let mut source = client.endpoint.alloc(LONGEST).unwrap();
        source.copy_from_slice(&pattern(1, LONGEST));
        client.endpoint.start_send(Envelope::new(client.hub, 1), source);
        stop_self();
        return client.endpoint.close(PATIENCE).unwrap();
    }
    let mut survivor = PLAIN.open();
    let (mut paused, address) = Process::start(survivor.address());
    let peer = survivor.add_peer(&address).unwrap();
    paused.await_stop();
    let recv = survivor.start_recv(Match::peer(peer).tag(1), vec![0; LONGEST]);
    let waited = survivor.recv_timeout(Match::peer(peer).tag(2), &mut [], 50 * MOMENT);
    assert_eq!(waited.unwrap_err().kind(), ErrorKind::TimedOut);
    paused.resume();
    assert!(
        survivor.wait(recv, Some(PATIENCE)).unwrap().buffer.unwrap()[..] == pattern(1, LONGEST)
    );
    assert!(paused.succeeds());
}

#[test]
fn the_first_access_to_a_stopped_owners_window_waits_for_many_timeouts() {
    if starter().is_some() {
        let hub = PLAIN.open();
        announce(hub.address());
        return serve(hub, &AtomicBool::new(false));
    }
    let (owner, address) = Process::start(open("shm", &[]).address());
    let Client { mut endpoint, hub, .. } = Client::new(PLAIN, &address, 1);
    let mut key = [0; Window::KEY_LEN];
    endpoint.send(hub, KEY, &[]).and_then(|()| endpoint.recv(Match::any(), &mut key)).unwrap();
    let window = endpoint.remote_window(&key).unwrap();
    owner.stop();
    let get = endpoint.start_get(&window, 0, vec![0; 8]);
    endpoint.wait(get, Some(50 * MOMENT)).unwrap_err();
    owner.resume();
    endpoint.wait(get, Some(PATIENCE)).unwrap().result.unwrap();
}
