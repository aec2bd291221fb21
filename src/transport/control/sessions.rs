//! What the control task does for each peer, from first hello to goodbye.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use super::{
    Command, Notice, Shared,
    handshake::{Handshake, Remote},
    liveness::Liveness,
    packet::{Body, Hello, Ids, Packet, Purpose, UNKNOWN},
    socket::Socket,
};
use crate::{
    Error, ErrorKind, Result,
    transport::{
        address::Address, fault::Fault, message::PeerId, rail::MAX_RAILS, send_queue::Destination,
    },
    verbs::raw::{Event, NEVER, Time},
};

/// How long a goodbye is repeated. A peer that misses it finds out by its probes.
const GOODBYE_TIMEOUT: Duration = Duration::from_millis(250);
/// Timers give way to datagrams after this long, since resolving an address can block.
const TIMER_SLICE: Duration = Duration::from_millis(10);
/// Datagrams handled in one run, so that a flood does not hold up the timers.
const DATAGRAMS_PER_RUN: usize = 1024;

pub(super) struct Sessions {
    address: Address,
    /// By the peer's key.
    sessions: HashMap<u64, Session>,
    timers: BTreeSet<(Time, PeerId, u64)>,
    sockets: Vec<Socket>,
    shared: Arc<Shared>,
    now: Time,
}

struct Session {
    id: PeerId,
    address: Address,
    /// The id that the peer has for us. Another one means that it has forgotten us.
    remote_id: u64,
    /// Carries probes and goodbyes.
    rail: usize,
    doors: [Option<Destination>; MAX_RAILS],
    handshakes: Vec<Handshake>,
    /// Rails on which the owner wants a lane that could not be started yet.
    wanted_lanes: [bool; MAX_RAILS],
    liveness: Liveness,
    /// Why the last packet could not be sent.
    obstacle: Option<Error>,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Live,
    Leaving(Option<u64>),
    /// Remembered while the owner lists the peer, so that a late hello does not start it anew.
    Over,
}

impl Sessions {
    pub fn new(address: Address, sockets: Vec<Socket>, shared: Arc<Shared>) -> Self {
        Self {
            address,
            sessions: HashMap::new(),
            timers: BTreeSet::new(),
            sockets,
            shared,
            now: Time::ZERO,
        }
    }

    pub fn run(&mut self, now: Time) -> Time {
        self.now = now;
        while let Some((id, address, command)) = self.shared.commands.pop() {
            self.obey(id, address, command);
        }
        let mut drained = true;
        for rail in 0..self.sockets.len() {
            // Events are taken first and handled last: a goodbye precedes its sender's exit.
            let context = self.sockets[rail].port.device.context();
            let events: Vec<_> = std::iter::from_fn(|| context.next_event()).collect();
            self.sockets[rail].arm();
            drained &= (0..DATAGRAMS_PER_RUN).any(|_| !self.receive(rail));
            events.into_iter().for_each(|event| self.on_event(rail, event));
        }
        while let Some(&(_, _, key)) = self.timers.first().filter(|(due, ..)| *due <= now) {
            self.with(key, Self::on_timer);
            if self.sockets[0].port.device.now() > now + TIMER_SLICE {
                return now;
            }
        }
        if drained { self.timers.first().map_or(NEVER, |(due, ..)| *due) } else { now }
    }

    /// Runs `act` on a session, if there is one, and then files it under its new timer.
    fn with(&mut self, key: u64, act: impl FnOnce(&mut Self, &mut Session)) {
        let Some(mut session) = self.sessions.remove(&key) else { return };
        self.timers.remove(&(session.liveness.due, session.id, key));
        act(self, &mut session);
        if session.state != State::Over {
            self.timers.insert((session.liveness.due, session.id, key));
        } else if self.shared.directory.lock().get(session.id).is_err() {
            return;
        }
        self.sessions.insert(key, session);
    }

    /// Starts a session with `id`, in place of any with an earlier holder of the address.
    fn open(&mut self, id: PeerId, address: Address) {
        if self.sessions.get(&address.key).is_some_and(|session| session.id == id) {
            return;
        }
        self.with(address.key, Self::end);
        let Some(rail) = self.rail_to(&address) else { return };
        let timeout = self.sockets[rail].port.device.settings().peer_timeout();
        let seed = BuildHasherDefault::<DefaultHasher>::new().hash_one((
            self.address.network,
            self.address.local,
            id.slot(),
        )) as u32;
        let session = Session {
            id,
            address,
            remote_id: UNKNOWN,
            rail,
            doors: Default::default(),
            handshakes: Vec::new(),
            wanted_lanes: Default::default(),
            liveness: Liveness::new(timeout, seed, self.now),
            obstacle: None,
            state: State::Live,
        };
        self.sessions.insert(address.key, session);
    }

    fn rail_to(&self, address: &Address) -> Option<usize> {
        self.sockets.iter().position(|socket| address.door(&socket.port.device).is_some())
    }

    fn obey(&mut self, id: PeerId, address: Address, command: Command) {
        match command {
            Command::Connect { rail, purpose } => {
                self.open(id, address);
                self.with(address.key, |this, session| {
                    if session.state == State::Live && session.handshake(rail, purpose).is_none() {
                        this.begin(session, rail, purpose, true);
                        session.liveness.ask(session.liveness.timeout(), this.now);
                        this.speak(session);
                    }
                });
            }
            Command::Leave { received } => {
                let mut said = false;
                self.with(address.key, |this, session| {
                    said = session.id == id && session.state == State::Live;
                    if said {
                        session.state = State::Leaving(received);
                        session.liveness.ask(GOODBYE_TIMEOUT, this.now);
                        this.speak(session);
                    }
                });
                if !said {
                    self.shared.left();
                }
            }
        }
    }

    fn begin(&mut self, session: &mut Session, rail: usize, purpose: Purpose, want_rc: bool) {
        let started =
            Handshake::start(&self.sockets[rail].port, rail, session.id, purpose, want_rc);
        if purpose == Purpose::Windows {
            session.wanted_lanes[rail] = started.is_err();
        }
        match started {
            Ok(handshake) => session.handshakes.push(handshake),
            Err(error) => self.shared.tell(session.id, Notice::LaneDelayed(error)),
        }
    }

    /// Sends whatever the session is waiting for an answer to.
    fn speak(&mut self, session: &mut Session) {
        if let State::Leaving(received) = session.state {
            return self.send(session, session.rail, Body::Goodbye(received));
        }
        let unfinished = session.handshakes.iter().filter(|handshake| !handshake.hello.established);
        let hellos: Vec<_> =
            unfinished.map(|handshake| (handshake.rail, Body::Hello(handshake.hello))).collect();
        // A peer that has not met us would take a probe for a mistake.
        if hellos.is_empty() && session.remote_id != UNKNOWN {
            self.send(session, session.rail, Body::Probe);
        }
        hellos.into_iter().for_each(|(rail, hello)| self.send(session, rail, hello));
    }

    fn send(&mut self, session: &mut Session, rail: usize, body: Body) {
        if let Some(to) = self.door(session, rail) {
            let ids = Ids { sender: session.id.to_bits(), receiver: session.remote_id };
            self.sockets[rail]
                .send(to, &Packet { key: session.address.key, from: self.address, ids, body });
        }
    }

    fn door(&mut self, session: &mut Session, rail: usize) -> Option<Destination> {
        if session.doors[rail].is_none() && session.state != State::Over {
            match self.resolve(rail, &session.address) {
                Ok(door) => (session.doors[rail], session.obstacle) = (Some(door), None),
                Err(error) if error.kind() == ErrorKind::PeerFailed => {
                    self.lose(session, Fault::Gone)
                }
                Err(error) => session.obstacle = Some(error),
            }
        }
        session.doors[rail].clone()
    }

    fn resolve(&mut self, rail: usize, address: &Address) -> Result<Destination> {
        let socket = &mut self.sockets[rail];
        let door = address.door(&socket.port.device);
        socket.destination(door.ok_or_else(|| Error::invalid("it has no port on this network"))?)
    }

    fn lose(&mut self, session: &mut Session, fault: Fault) {
        if session.state == State::Live {
            self.shared.tell(session.id, Notice::Lost(fault));
        }
        self.end(session);
    }

    fn end(&mut self, session: &mut Session) {
        if let State::Leaving(_) = std::mem::replace(&mut session.state, State::Over) {
            self.shared.left();
        }
        (session.doors, session.handshakes) = Default::default();
    }

    fn on_timer(&mut self, session: &mut Session) {
        if !session.liveness.try_again(self.now) {
            let (timeout, cause) = (session.liveness.timeout(), session.obstacle.take());
            return self.lose(session, Fault::Silent { timeout, cause });
        }
        for rail in 0..MAX_RAILS {
            if session.wanted_lanes[rail] && session.state == State::Live {
                self.begin(session, rail, Purpose::Windows, true);
            }
        }
        self.speak(session);
    }

    fn on_event(&mut self, rail: usize, event: Event) {
        let device = self.sockets[rail].port.device.clone();
        tracing::debug!(device = device.name(), ?event, "asynchronous event");
        let fault = match event {
            Event::LastWqeReached(qpn) => {
                return self.shared.last_flushed[rail].store(qpn, Ordering::Release);
            }
            Event::PeerGone(_) => Fault::Gone,
            Event::DeviceFatal | Event::CqError(_) | Event::SrqError(_) => {
                Fault::Device(Error::new(ErrorKind::Io, format!("the device reported {event:?}")))
            }
            _ => return,
        };
        let affected = |session: &&Session| {
            let door = session.address.door(&device).filter(|_| session.doors[rail].is_some());
            door.is_some_and(
                |door| !matches!(event, Event::PeerGone(gid) if gid != door.port.gid()),
            )
        };
        let keys: Vec<_> =
            self.sessions.values().filter(affected).map(|session| session.address.key).collect();
        for key in keys {
            self.with(key, |this, session| this.lose(session, fault.clone()));
        }
    }

    /// Handles one datagram. Returns false if there was none.
    fn receive(&mut self, rail: usize) -> bool {
        let Some(packet) = self.sockets[rail].receive() else { return false };
        let Some(Packet { from, ids, body, .. }) = packet.filter(|packet| self.admits(packet))
        else {
            self.shared.rejected_packets.fetch_add(1, Ordering::Relaxed);
            return true;
        };
        if matches!(body, Body::Hello(Hello { ready: false, .. })) && self.rail_to(&from).is_some()
        {
            let listed = self.shared.directory.lock().add(&from, None);
            listed.into_iter().for_each(|id| self.open(id, from));
        }
        let mut live = false;
        self.with(from.key, |this, session| {
            let meant_for_it = match (ids.receiver, body) {
                (UNKNOWN, Body::Hello(_)) => true,
                (UNKNOWN, _) => ids.sender == session.remote_id,
                (receiver, _) => receiver == session.id.to_bits(),
            };
            live = meant_for_it && session.state != State::Over;
            if live {
                this.on_packet(session, rail, ids.sender, body);
            }
        });
        let answer = match body {
            Body::Goodbye(_) => Body::GoodbyeSeen,
            Body::Hello(_) | Body::Probe if !live => Body::Goodbye(None),
            _ => return true,
        };
        if let Ok(to) = self.resolve(rail, &from) {
            let ids = Ids { sender: ids.receiver, receiver: ids.sender };
            self.sockets[rail]
                .send(to, &Packet { key: from.key, from: self.address, ids, body: answer });
        }
        true
    }

    /// An endpoint shakes hands with itself only for its own windows. Any other use of its key as
    /// the sender's would stand in the way of its messages to itself.
    fn admits(&self, Packet { key, from, body, .. }: &Packet) -> bool {
        let for_messages = matches!(body, Body::Hello(Hello { purpose: Purpose::Messages, .. }));
        *key == self.address.key && (from.key != *key || (*from == self.address && !for_messages))
    }

    fn on_packet(&mut self, session: &mut Session, rail: usize, sender: u64, body: Body) {
        match (session.state, body) {
            (_, Body::Goodbye(Some(received))) => self.lose(session, Fault::Closed { received }),
            (_, Body::Goodbye(None)) => self.lose(session, Fault::Aborted),
            (State::Leaving(_), Body::GoodbyeSeen) => self.end(session),
            (State::Live, Body::Hello(_)) if ![UNKNOWN, sender].contains(&session.remote_id) => {
                self.lose(session, Fault::Aborted)
            }
            (State::Live, Body::Hello(hello)) => {
                session.remote_id = sender;
                self.on_hello(session, rail, &hello);
            }
            (State::Live, Body::Probe) => self.send(session, rail, Body::Alive),
            _ => {}
        }
        if session.state == State::Live {
            let unfinished =
                session.handshakes.iter().any(|handshake| !handshake.hello.established);
            session.liveness.heard(self.now, unfinished || session.wanted_lanes.contains(&true));
        }
    }

    fn on_hello(&mut self, session: &mut Session, rail: usize, theirs: &Hello) {
        if theirs.purpose == Purpose::Messages && rail != session.rail {
            return self.lose(session, Fault::Violation("a hello on the wrong device"));
        }
        let Some(door) = self.door(session, rail) else { return };
        if session.handshake(rail, theirs.purpose).is_none() {
            self.begin(session, rail, theirs.purpose, theirs.offer.is_some());
            session.liveness.ask(session.liveness.timeout(), self.now);
        }
        let (id, address, port) = (session.id, session.address, &self.sockets[rail].port);
        let token = address.key ^ self.address.key ^ id.to_bits().wrapping_add(session.remote_id);
        let slot = PeerId::from_bits(session.remote_id).slot();
        let (Some(handshake), Some(there)) =
            (session.handshake(rail, theirs.purpose), address.door(&port.device))
        else {
            return;
        };
        let retry = self.shared.directory.lock().get(id).ok().and_then(|listing| listing.retry);
        let retry = retry.unwrap_or(port.device.retry());
        let remote = Remote { port: there.port, door: &door, retry, token, slot };
        let heard = handshake.hear(port, theirs, &remote, |notice| self.shared.tell(id, notice));
        let mine = handshake.hello;
        match heard {
            Ok(()) if theirs.established => {}
            Ok(()) => self.send(session, rail, Body::Hello(mine)),
            Err(error) => {
                self.send(session, rail, Body::Goodbye(None));
                self.lose(session, Fault::Device(error));
            }
        }
    }
}

impl Session {
    fn handshake(&mut self, rail: usize, purpose: Purpose) -> Option<&mut Handshake> {
        self.handshakes
            .iter_mut()
            .find(|handshake| (handshake.rail, handshake.hello.purpose) == (rail, purpose))
    }
}
