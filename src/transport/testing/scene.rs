//! The endpoint under test, its two peers, and what must hold whatever the rogue does.
#![allow(unsafe_code)]

use std::{sync::OnceLock, time::Duration};

use super::{
    LENGTHS, PAUSES, TAGS,
    rogue::{Forgery, MEANT_FOR_THE_ROGUE, Rogue, Route},
};
use crate::{
    Config, Endpoint, Envelope, Error, Match, PeerId, Request, fuzz::Choices, params::Params,
    sim::Fabric, transport::wire::PACKET_ROOM, verbs::Device,
};

const PEER_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_UNEXPECTED: usize = 32 << 10;
/// Eager packets that a peer can send before it must have heard of a flood.
pub(super) const MOST_IN_FLIGHT: usize = 256;
/// Packets and calls in one run, which bounds its time.
const STEPS: usize = 1200;
/// Follows each buffer that the rogue can reach, and must stay as it is.
const GUARD: [u8; 64] = [0xc3; 64];
/// A receive that takes any peer names a tag below this, so it never takes the honest peer's.
const HONEST_TAG: u64 = 100;

#[derive(Clone, Copy)]
pub(super) struct Setup {
    pub rogue_wants_rc: bool,
    pub shared_receives: bool,
    /// Both peers are on UD, since the endpoint makes no connections.
    pub datagrams_only: bool,
}

impl Setup {
    pub fn choose(choices: &mut Choices<'_>) -> Self {
        let way = choices.below(8);
        Self {
            rogue_wants_rc: way != 6,
            shared_receives: !matches!(way, 4 | 5),
            datagrams_only: way == 7,
        }
    }
}

/// The endpoint drops before the memory that it was lent.
pub(super) struct Scene {
    pub endpoint: Endpoint,
    honest: Endpoint,
    pub rogue: Rogue,
    fabric: Fabric,
    /// The honest peer's id at the endpoint, and the endpoint's there.
    ids: (PeerId, PeerId),
    /// The requests of honest messages at those two ends, and the length of each.
    owed: [Vec<(Request, usize)>; 2],
    /// Requests that the rogue can hold up.
    at_risk: Vec<Request>,
    lent: Vec<Vec<u8>>,
    steps: usize,
}

impl Scene {
    pub fn new(setup: Setup) -> Self {
        let fabric = Fabric::new(if setup.shared_receives { "" } else { "srq=no" }).unwrap();
        let config = Config::default().device(fabric.device_name()).params(params());
        let transport =
            if setup.datagrams_only { crate::Transport::Ud } else { Default::default() };
        let config = config.transport(transport).sleep_after(Duration::from_micros(10));
        let [mut endpoint, mut honest] = [(); 2].map(|()| Endpoint::open(config.clone()).unwrap());
        let device = Device::options().params(params()).open(&fabric.device_name()).unwrap();
        Self {
            rogue: Rogue::new(device, endpoint.address(), setup.rogue_wants_rc),
            ids: (
                endpoint.add_peer(&honest.address()).unwrap(),
                honest.add_peer(&endpoint.address()).unwrap(),
            ),
            endpoint,
            honest,
            fabric,
            owed: Default::default(),
            at_risk: Vec::new(),
            lent: Vec::new(),
            steps: 0,
        }
    }

    /// Lets the rogue shake hands as an honest peer would.
    pub fn connect(&mut self) {
        let hello = self.rogue.caller.first_hello();
        self.rogue.call(&hello);
        (0..4).for_each(|_| self.exchange());
        let peer = self.suspects().pop().expect("the rogue is listed");
        assert!(self.endpoint.peer_info(peer).unwrap().transport.is_some());
    }

    pub fn is_spent(&mut self) -> bool {
        self.steps += 1;
        self.steps > STEPS
    }

    /// The rogue, under each name that it has used.
    pub fn suspects(&self) -> Vec<PeerId> {
        self.endpoint.peers().into_iter().filter(|&peer| peer != self.ids.0).collect()
    }

    /// Why the endpoint has given up on a peer, if it has.
    pub fn failure(&self) -> Option<Error> {
        self.endpoint
            .peers()
            .into_iter()
            .find_map(|peer| self.endpoint.peer_info(peer).unwrap().failure)
    }

    /// Lets packets cross the fabric, and everybody handle them.
    pub fn exchange(&mut self) {
        self.fabric.advance(Duration::from_micros(5));
        self.endpoint.progress();
        self.honest.progress();
        self.rogue.listen();
        self.check_memory();
    }

    pub fn flood(&mut self, packet: &Forgery, route: Route, count: usize) {
        for _ in 0..count {
            if self.is_spent() || self.failure().is_some() {
                return;
            }
            self.rogue.send(packet, route, &mut Choices(&[]));
            self.exchange();
        }
    }

    /// A run of small messages that the owner receives at once.
    pub fn converse(&mut self, choices: &mut Choices<'_>) {
        let Some(peer) = self.suspect(choices) else { return };
        let (route, replies) = (Route::choose(choices), choices.flip());
        // Older messages would be received first.
        while self.endpoint.unexpected_bytes() > 0 && self.receive(peer) {}
        for _ in 0..choices.below(12) {
            self.steps += 1;
            self.rogue.send(&Forgery::eager(choices.pick(&LENGTHS[..5])), route, choices);
            self.fabric.advance(PAUSES[0]);
            if self.receive(peer) && replies {
                let _ = self.endpoint.try_send(Envelope::new(peer, 0), &[MEANT_FOR_THE_ROGUE; 8]);
            }
            self.rogue.listen();
        }
    }

    fn receive(&mut self, peer: PeerId) -> bool {
        let mut memory = [GUARD; 2];
        let received = self.endpoint.recv_timeout(Match::peer(peer), &mut memory[0], PAUSES[0]);
        assert_eq!(memory[1], GUARD, "a buffer overflowed");
        received.is_ok()
    }

    /// The rogue sends a control packet.
    pub fn call(&mut self, choices: &mut Choices<'_>) {
        let others = [self.endpoint.address(), self.honest.address()];
        if let Some(packet) = self.rogue.caller.forge(choices, &others) {
            self.rogue.call(&packet);
        }
    }

    pub fn add_the_rogue(&mut self) {
        // Refused if the rogue has used its key with another address.
        let _ = self.endpoint.add_peer(&self.rogue.caller.address);
    }

    pub fn remove_a_suspect(&mut self, choices: &mut Choices<'_>) {
        if let Some(peer) = self.suspect(choices) {
            remove(&mut self.endpoint, peer);
        }
    }

    fn suspect(&self, choices: &mut Choices<'_>) -> Option<PeerId> {
        let suspects = self.suspects();
        suspects.get(choices.below(suspects.len().max(1))).copied()
    }

    /// The endpoint's owner makes a call. Whether it succeeds is up to the rogue.
    pub fn work(&mut self, choices: &mut Choices<'_>) {
        let (call, len, tag) =
            (choices.below(16), choices.pick(&LENGTHS), choices.below(TAGS) as u64);
        let Some(peer) = self.suspect(choices).filter(|_| call >= 3) else {
            return self.send_honestly(len, call == 2);
        };
        let wanted =
            choices.pick(&[Match::peer(peer), Match::peer(peer).tag(tag), Match::any().tag(tag)]);
        let envelope = Envelope::new(peer, tag);
        let envelope = choices.pick(&[
            envelope,
            envelope.acknowledged(),
            envelope.data(1),
            envelope.synchronous(),
        ]);
        let start = self.lend(len);
        // SAFETY: the scene keeps the memory until after the endpoint, and lends it only once.
        let (endpoint, bytes) =
            (&mut self.endpoint, unsafe { std::slice::from_raw_parts_mut(start, len) });
        match call {
            // SAFETY: as above.
            3..6 => self.at_risk.push(unsafe { endpoint.start_recv_raw(wanted, start, len) }),
            // SAFETY: as above.
            6..9 => self.at_risk.push(unsafe { endpoint.start_send_raw(envelope, start, len) }),
            9 => drop(endpoint.try_send(envelope, bytes)),
            10 | 11 => drop(endpoint.recv_timeout(wanted, bytes, PAUSES[0])),
            12 => {
                let Ok(Some((claim, _))) = endpoint.claim(wanted) else { return };
                self.exchange();
                // SAFETY: as above.
                self.at_risk
                    .push(unsafe { self.endpoint.start_recv_claimed_raw(claim, start, len) });
            }
            13 => drop(self.at_risk.last().map(|&request| endpoint.cancel(request))),
            14 => drop(endpoint.send_with(envelope, bytes, Some(PAUSES[0]))),
            _ => {
                let never = Match::peer(self.ids.0).tag(0);
                assert!(endpoint.recv_timeout(never, bytes, choices.pick(&PAUSES)).is_err());
                self.exchange();
            }
        }
    }

    fn lend(&mut self, len: usize) -> *mut u8 {
        let mut memory = vec![MEANT_FOR_THE_ROGUE; len];
        memory.extend(GUARD);
        self.lent.push_mut(memory).as_mut_ptr()
    }

    fn send_honestly(&mut self, len: usize, outwards: bool) {
        let (ends, ids) = ([&mut self.endpoint, &mut self.honest], [self.ids.0, self.ids.1]);
        let (from, to) = if outwards { (0, 1) } else { (1, 0) };
        let send = ends[from].start_send(Envelope::new(ids[from], HONEST_TAG), pattern(len));
        let receive = ends[to].start_recv(Match::peer(ids[to]).tag(HONEST_TAG), vec![0; len]);
        self.owed[from].push((send, len));
        self.owed[to].push((receive, len));
    }

    /// Payload stays under its cap, and answers do not pile up behind a peer that will not listen.
    fn check_memory(&self) {
        let in_flight = self.endpoint.peers().len() * MOST_IN_FLIGHT * (PACKET_ROOM + 160);
        assert!(self.endpoint.unexpected_bytes() <= MAX_UNEXPECTED + in_flight);
        for remote in self.endpoint.view().unwrap().remotes() {
            let answers =
                remote.peer.signals().iter().filter(|signal| !signal.concerns_a_message());
            assert!(answers.count() <= MOST_IN_FLIGHT, "signals pile up");
        }
    }

    /// The honest peer is served while the rogue is there, and nothing waits once it has gone.
    pub fn finish(mut self, dies_in_silence: bool) {
        for (len, outwards) in [(8, false), (8, true), (9000, false)] {
            self.send_honestly(len, outwards);
        }
        self.serve_the_honest_peer();
        self.endpoint.add_peer(&self.endpoint.address()).expect("nobody has taken its name");

        if !dies_in_silence {
            let goodbye = self.rogue.caller.goodbye();
            self.rogue.call(&goodbye);
        }
        for request in std::mem::take(&mut self.at_risk) {
            self.endpoint.cancel(request);
            self.endpoint.wait(request, Some(2 * PEER_TIMEOUT)).expect("it ends with its peer");
        }
        for peer in self.suspects() {
            remove(&mut self.endpoint, peer);
        }
        self.send_honestly(8, false);
        self.serve_the_honest_peer();
        assert_eq!(self.endpoint.unexpected_bytes(), 0);
        assert!(self.lent.iter().all(|memory| memory.ends_with(&GUARD)), "a buffer overflowed");
    }

    fn serve_the_honest_peer(&mut self) {
        let deadline = self.fabric.now() + PEER_TIMEOUT;
        while self.owed.iter().any(|owed| !owed.is_empty()) {
            assert!(self.fabric.now() < deadline, "the honest peer is held up");
            self.exchange();
            for (end, owed) in
                [&mut self.endpoint, &mut self.honest].into_iter().zip(&mut self.owed)
            {
                while let Some(&(request, len)) = owed.last()
                    && let Some(done) = end.test(request).unwrap()
                {
                    assert_eq!(done.result.unwrap().len, len);
                    assert!(
                        done.buffer.unwrap()[..] == pattern(len),
                        "an honest message is damaged"
                    );
                    owed.pop();
                }
            }
        }
    }
}

/// The rogue may have left messages unconfirmed, which is an error that removes it all the same.
fn remove(endpoint: &mut Endpoint, peer: PeerId) {
    let _ = endpoint.remove_peer(peer);
    assert!(endpoint.peer_info(peer).is_err());
}

fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = [len as u8, 1, 2, 3, 4, 5, 6].repeat(len.div_ceil(7));
    bytes.truncate(len);
    bytes
}

/// Small limits, so that a short input reaches them.
fn params() -> Params {
    static PARAMS: OnceLock<Params> = OnceLock::new();
    let load = || {
        let builder = Params::builder().ignore_environment().set("max_connections", 4);
        let builder = builder.set("eager_rdma_num", 8).set("eager_rdma_threshold", 2);
        let builder = builder
            .set("max_unexpected", MAX_UNEXPECTED)
            .set("register_threshold", "32K")
            .set("rendezvous_threshold", "24K");
        builder
            .set("peer_timeout", format!("{PEER_TIMEOUT:?}"))
            .set("linger", "1ms")
            .load()
            .unwrap()
    };
    PARAMS.get_or_init(load).clone()
}
