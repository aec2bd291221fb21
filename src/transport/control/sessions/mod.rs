//! What the control task does for each peer, from first hello to goodbye.

mod events;
mod hearing;
mod routing;

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    mem,
    sync::{Arc, Weak, atomic::Ordering},
    time::Duration,
};

use super::{
    Command, Control, News, Notice,
    assist::Assist,
    handshake::Handshake,
    liveness::{Liveness, crowd},
    packet::{Body, Counts, Ids, Packet, Purpose, Quest, UNKNOWN},
    routes::Route,
    socket::{POOL, Socket},
};
use crate::{
    Error, ErrorKind,
    params::GateDecision,
    transport::{
        memory::MAX_RAILS,
        peer::{Fault, Process},
        rail::Destination,
        wire::{Address, PeerId},
    },
    verbs::raw::{NEVER, Time},
};

/// How long a goodbye is repeated. A peer that misses it finds out by its probes.
const GOODBYE_TIMEOUT: Duration = Duration::from_millis(250);
/// Timers give way to datagrams after this long, since resolving an address can block.
const TIMER_SLICE: Duration = Duration::from_millis(10);
/// Datagrams handled in one run, so that a flood does not hold up the timers.
const DATAGRAMS_PER_RUN: usize = 1024;

pub(super) struct Sessions {
    /// By the peer's key, as are the two sets.
    sessions: BTreeMap<u64, Box<Session>>,
    timers: BTreeSet<(Time, PeerId, u64)>,
    /// Those that wait for the device to resolve something.
    unresolved: BTreeSet<(PeerId, u64)>,
    /// Answers outside any session, which wait for the same.
    answers: Vec<(Route, Packet)>,
    /// The adapter by which this endpoint's windows take atomics, once a peer has asked.
    atomics_rail: Option<usize>,
    sockets: Vec<Socket>,
    control: Arc<Control>,
    assist: Assist,
    process: Process,
    gates: Vec<Arc<GateDecision>>,
    is_closing: bool,
    /// How often a queue was so full that it may have dropped a packet.
    overflows: u32,
    /// When to ask the worker which peers it waits for, once a probe may have been put off.
    next_census: Time,
    now: Time,
}

struct Session {
    id: PeerId,
    address: Address,
    /// The id that the peer has for us. Another one means that it has forgotten us.
    remote_id: u64,
    /// The rail that the worker has it on.
    rail: usize,
    /// Carries messages, probes and goodbyes.
    route: Option<Route>,
    /// Carries our access to its windows through an adapter, if there was a choice.
    windows: Option<Route>,
    /// Since when each of the two has been sought, by [`Quest`].
    seeking: [Option<Time>; 2],
    /// `shm` does not join the two ends.
    is_refused: bool,
    /// How long it had been silent when it began to seem out of reach.
    doubted_from: Option<Duration>,
    destinations: Vec<(Route, Destination)>,
    /// Routes that have none yet.
    awaited: Vec<Route>,
    handshakes: Vec<Handshake>,
    /// Rails on which the worker wants window access that could not be started yet.
    wants_access: [bool; MAX_RAILS],
    generation: u32,
    wants_assist: bool,
    /// The worker has the peer in use, or has been told of it.
    is_in_use: bool,
    liveness: Liveness,
    /// What its last packet said of how many peers it has.
    crowd: u16,
    /// [`Sessions::overflows`] when it was last heard.
    overflows: u32,
    /// Why the last packet could not be sent.
    obstacle: Option<Error>,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Live,
    /// The peer is asked to take in our last messages.
    Draining,
    /// The peer has left, and waits for the counts that our worker has yet to give.
    Answering,
    Leaving(Option<Counts>),
    Over,
}

impl Sessions {
    pub fn new(sockets: Vec<Socket>, control: Arc<Control>) -> Self {
        let (sessions, timers, unresolved, gates) = Default::default();
        let (assist, process, now) = (Assist::new(), Process::this(), Time::ZERO);
        Self {
            sessions,
            timers,
            unresolved,
            answers: Vec::new(),
            atomics_rail: None,
            sockets,
            control,
            assist,
            process,
            gates,
            is_closing: false,
            overflows: 0,
            next_census: NEVER,
            now,
        }
    }

    pub fn run(&mut self, now: Time) -> Time {
        self.now = now;
        // Read first, so that every command that came before it is obeyed before it.
        let is_closing = self.control.is_closing.load(Ordering::Acquire);
        while let Some((id, address, command)) = self.control.commands.pop() {
            self.obey(id, address, command);
        }
        if is_closing && !mem::replace(&mut self.is_closing, true) {
            self.refuse_newcomers();
        }
        let mut drained = true;
        for rail in 0..self.sockets.len() {
            if self.sockets[rail].is_dead {
                continue;
            }
            self.sockets[rail].handles.collect(now);
            // Events are taken first and handled last: a goodbye precedes its sender's exit.
            let context = self.sockets[rail].port.device.context();
            let events: Vec<_> = std::iter::from_fn(|| context.next_event()).collect();
            self.sockets[rail].arm();
            let taken = (0..DATAGRAMS_PER_RUN).take_while(|_| self.receive(rail)).count();
            drained &= taken < DATAGRAMS_PER_RUN;
            self.overflows = self.overflows.wrapping_add(u32::from(taken >= POOL.most));
            events.into_iter().for_each(|event| self.on_event(rail, event));
        }
        for (route, packet) in mem::take(&mut self.answers) {
            self.post(route, packet);
        }
        for (_, key) in mem::take(&mut self.unresolved) {
            self.with(key, Self::resume);
        }
        if self.assist.due <= now {
            match self.control.assistant.get().and_then(Weak::upgrade) {
                Some(assistant) => self.assist.run(
                    now,
                    self.control.has_notices(),
                    &self.control.hold,
                    &*assistant,
                ),
                None => self.assist = Assist::new(),
            }
        }
        while let Some(&(_, _, key)) = self.timers.first().filter(|(due, ..)| *due <= now) {
            self.with(key, Self::on_timer);
            if self.sockets[0].port.device.now() > now + TIMER_SLICE {
                return now;
            }
        }
        if self.next_census <= now {
            self.take_census();
        }
        let next = self.timers.first().map_or(NEVER, |(due, ..)| *due).min(self.assist.due);
        if drained { next.min(self.next_census) } else { now }
    }

    /// Often enough that a peer which is waited for fails within `peer_timeout`.
    fn take_census(&mut self) {
        let timeouts = self.sockets.iter().map(|it| it.port.device.settings().peer_timeout());
        self.next_census = match crowd(self.sessions.len()) {
            0 => NEVER,
            _ => self.now + timeouts.min().unwrap_or_default() / 8,
        };
        if self.next_census == NEVER {
            // No census will recall the probes that were put off while there were more.
            return self.each(|_| true, |this, session| session.liveness.watch(this.now));
        }
        // They are not to pile up for an owner that computes.
        if !self.control.has_notices() {
            self.control.notify(Notice::Census);
        }
    }

    /// As [`crowd`], from within [`Sessions::with`], which has taken one session out.
    fn crowd(&self) -> u16 {
        crowd(self.sessions.len() + 1)
    }

    /// Says goodbye to those whose handshakes have only begun.
    fn refuse_newcomers(&mut self) {
        let newcomers = self.sessions.values().filter(|it| it.is_live() && !it.is_in_use);
        for (id, address) in newcomers.map(|it| (it.id, it.address)).collect::<Vec<_>>() {
            self.control.command(id, &address, Command::Leave(Some(Counts::NONE)));
        }
        self.control.left();
    }

    /// Runs `act` on a session, if there is one, and then files it under its new timer.
    fn with(&mut self, key: u64, act: impl FnOnce(&mut Self, &mut Session)) {
        let Some(mut session) = self.sessions.remove(&key) else { return };
        self.timers.remove(&(session.liveness.due, session.id, key));
        act(self, &mut session);
        if session.state != State::Over {
            self.timers.insert((session.liveness.due, session.id, key));
            self.sessions.insert(key, session);
        }
    }

    /// Starts a session with `id`, in place of any with an earlier holder of the address.
    fn open(&mut self, id: PeerId, address: Address) {
        if self.sessions.get(&address.key).is_some_and(|session| session.id == id)
            || self.control.directory().get(id).map_or(true, |listing| listing.is_over)
        {
            return;
        }
        self.with(address.key, Self::end);
        let rail = self.control.first_rail(&address);
        let timeout = self.sockets[rail].port.device.settings().peer_timeout();
        let mut own = self.control.address();
        // Without its random key, so that a simulated run repeats.
        own.key = 0;
        let seed = BuildHasherDefault::<DefaultHasher>::new().hash_one((own, id.slot()));
        let mut session = Session {
            id,
            address,
            remote_id: UNKNOWN,
            rail,
            route: None,
            windows: None,
            seeking: [None; 2],
            is_refused: false,
            doubted_from: None,
            destinations: Vec::new(),
            awaited: Vec::new(),
            handshakes: Vec::new(),
            wants_access: Default::default(),
            generation: 0,
            wants_assist: false,
            is_in_use: false,
            liveness: Liveness::new(timeout, seed as u32, self.now),
            crowd: 0,
            overflows: self.overflows,
            obstacle: None,
            state: State::Live,
        };
        self.pick(&mut session);
        self.sessions.insert(address.key, Box::new(session));
    }

    fn obey(&mut self, id: PeerId, address: Address, command: Command) {
        if let Command::Connect | Command::FindWindows | Command::Access(_) = command {
            self.open(id, address);
        }
        let mut owes_word = matches!(command, Command::Leave(_));
        self.with(address.key, |this, session| {
            let answers = session.state == State::Answering && owes_word;
            if session.id != id || !session.is_live() && !answers {
                return;
            }
            session.is_in_use = true;
            let (mut timeout, home) = (session.liveness.timeout(), session.rail);
            let is_connected =
                session.handshake(home, Purpose::Messages).map(|it| it.hello.established);
            match command {
                Command::Connect if is_connected.is_some() => return,
                Command::Connect => this.connect(session),
                Command::Upgrade(generation) => {
                    let known = session.handshake(home, Purpose::Messages);
                    // The peer may have asked first, and another may have taken the connection.
                    let is_due = known.is_some_and(|it| it.hello.generation < generation)
                        && this.sockets[home].port.connections.left() != 0;
                    let Some(route) = session.route.filter(|_| is_due) else { return };
                    this.begin(session, route, (Purpose::Messages, generation), true);
                }
                Command::Prompt => {
                    return session
                        .route
                        .into_iter()
                        .for_each(|it| this.send(session, it, Body::Drain));
                }
                Command::Watch => return session.liveness.watch(this.now),
                Command::FindWindows => this.find_windows(session),
                Command::Access(rail) => this.begin_access(session, rail),
                Command::Assist if is_connected == Some(true) => {
                    return this.assist.insist(this.now);
                }
                Command::Assist => return session.wants_assist = true,
                Command::Drain => session.state = State::Draining,
                Command::Leave(counts) => {
                    (session.state, timeout, owes_word) =
                        (State::Leaving(counts), GOODBYE_TIMEOUT, false);
                }
            }
            session.liveness.ask(timeout, this.now);
            this.speak(session);
        });
        if owes_word {
            self.control.left();
        }
    }

    fn begin_access(&mut self, session: &mut Session, rail: usize) {
        let sole = self.control.routes().sole(&session.address);
        let mut routes = [session.windows, session.route, sole].into_iter().flatten();
        session.generation += 1;
        if let Some(route) = routes.find(|route| route.rail == rail) {
            self.begin(session, route, (Purpose::Access, session.generation), true);
        }
        session.wants_access[rail] = session.handshake(rail, Purpose::Access).is_none();
    }

    fn begin(&mut self, session: &mut Session, route: Route, role: (Purpose, u32), wants_rc: bool) {
        let (rail, port) = (route.rail, &*self.sockets[route.rail].port);
        session.handshakes.retain(|it| (it.route.rail, it.hello.purpose) != (rail, role.0));
        session.handshakes.reserve_exact(1);
        match Handshake::start((port, route), session.id, role, self.process, wants_rc) {
            Ok(handshake) => session.handshakes.push(handshake),
            Err(error) if role.0 == Purpose::Access => {
                self.control.tell(session.id, News::Access { rail, queue: Err(error) });
            }
            Err(error) => {
                tracing::warn!(peer = %session.id, %error, "no queue pair for window access")
            }
        }
    }

    /// Sends whatever the session is waiting for an answer to.
    fn speak(&mut self, session: &mut Session) {
        if let State::Leaving(counts) = session.state {
            return match session.route {
                Some(route) => self.send(session, route, Body::Goodbye(counts)),
                // No hello was said.
                None => self.end(session),
            };
        } else if !session.is_live() {
            return;
        }
        for quest in [Quest::Messages, Quest::Windows] {
            session.seeking[quest as usize]
                .into_iter()
                .for_each(|it| self.seek(session, quest, it));
        }
        let unfinished = session.handshakes.iter().filter(|handshake| !handshake.hello.established);
        let hellos: Vec<_> = unfinished.map(|it| (it.route, Body::Hello(it.hello))).collect();
        // A peer that has not met us would take these for a mistake.
        if let Some(route) = session.route.filter(|_| session.remote_id != UNKNOWN) {
            // On this host a probe serves only to ask for a goodbye that may have been dropped.
            let needs_probe = !route.local.is_local() || session.overflows != self.overflows;
            if session.state == State::Draining {
                self.send(session, route, Body::Drain);
            } else if needs_probe && hellos.is_empty() {
                self.send(session, route, Body::Probe);
            }
        }
        hellos.into_iter().for_each(|(route, hello)| self.send(session, route, hello));
    }

    /// Goes on with what waited for the device to resolve something.
    fn resume(&mut self, session: &mut Session) {
        let awaited = mem::take(&mut session.awaited);
        awaited.iter().for_each(|&route| _ = self.destination(session, route));
        let deferred =
            session.handshakes.iter_mut().filter_map(|it| Some((it.route, it.deferred.take()?)));
        let deferred: Vec<_> = deferred.collect();
        if session.awaited.len() < awaited.len() && deferred.is_empty() {
            self.speak(session);
        }
        deferred.iter().for_each(|(route, hello)| self.on_hello(session, *route, hello));
    }

    fn send(&mut self, session: &mut Session, route: Route, body: Body) {
        if let Some(to) = self.destination(session, route) {
            let ids = Ids { sender: session.id.to_bits(), receiver: session.remote_id };
            let (key, from, ends) = (session.address.key, self.control.address(), route.ends());
            let packet = Packet { key, from, ends, ids, crowd: self.crowd(), body };
            self.sockets[route.rail].send(to, &packet);
        }
    }

    fn lose(&mut self, session: &mut Session, fault: Fault) {
        // The counts of a peer that leaves at the same time are still of use.
        if session.is_live() || matches!(fault, Fault::Closed { .. }) {
            self.tell_lost(session, fault);
        }
        self.end(session);
    }

    fn tell_lost(&mut self, session: &Session, fault: Fault) {
        self.control.tell(session.id, News::Lost(fault));
        self.assist.check(self.now);
    }

    fn end(&mut self, session: &mut Session) {
        if let Ok(listing) = self.control.directory().get(session.id) {
            listing.is_over = true;
        }
        if let State::Leaving(_) = mem::replace(&mut session.state, State::Over) {
            self.control.left();
        }
        (session.destinations, session.handshakes) = Default::default();
    }

    fn on_timer(&mut self, session: &mut Session) {
        if session.liveness.put_off(self.now, session.crowd.min(self.crowd())) {
            if self.next_census == NEVER {
                self.next_census = self.now;
            }
            return;
        }
        if !session.liveness.try_again(self.now) {
            match self.verdict(session) {
                Some(fault) => return self.lose(session, fault),
                None => session.liveness.heard(self.now, session.is_asking()),
            }
        } else if let Some(error) = self.despair(session) {
            return self.lose(session, Fault::Refused(error));
        }
        // On this host the peer may only be paused, so an obstacle counts if it lasts to the end.
        if session.route.is_some_and(|route| route.local.is_local())
            && session.liveness.silence() < session.liveness.timeout() / 4 * 3
        {
            session.obstacle = None;
        }
        for rail in 0..MAX_RAILS {
            if session.wants_access[rail] && session.is_live() {
                self.begin_access(session, rail);
            }
        }
        self.speak(session);
    }

    /// What it means that the peer has been silent for too long.
    fn verdict(&self, session: &mut Session) -> Option<Fault> {
        // An outage fails the accesses to its own windows, and never the endpoint as its own peer.
        if session.is_live() && session.address.key == self.control.address().key {
            let (rail, obstacle) = (session.rail, session.obstacle.take());
            if session.is_asking() {
                let message = "this endpoint made no connection to its own windows: its link may \
                               be down, or its process short of descriptors";
                let error = obstacle.unwrap_or(Error::new(ErrorKind::TimedOut, message));
                self.control.tell(session.id, News::Access { rail, queue: Err(error) });
            }
            return None;
        }
        let (routes, timeout) = (self.control.routes(), session.liveness.timeout());
        let on_host = session.route.filter(|route| route.local.is_local() && session.is_live());
        match (routes.outage(session.rail).or(session.obstacle.take()), on_host) {
            (Some(error), None) if error.kind() == ErrorKind::PeerFailed => {
                let message = format!("its port could not be found for {timeout:?}: {error}");
                Some(Fault::Refused(Error::new(error.kind(), message)))
            }
            (Some(error), _) => Some(Fault::Local(error)),
            (_, None) => Some(Fault::Silent(timeout)),
            // If its process lives, it may be paused for any time.
            (_, Some(route)) => {
                let context = self.sockets[route.rail].port.device.context();
                let found =
                    routes.path(&route).and_then(|it| context.resolve(&it, route.remote.qpn));
                found.is_err_and(|it| it.kind() == ErrorKind::PeerFailed).then_some(Fault::Gone)
            }
        }
    }
}

impl Session {
    fn is_live(&self) -> bool {
        matches!(self.state, State::Live | State::Draining)
    }

    /// Whether the worker has no lane yet.
    fn can_move(&self) -> bool {
        self.is_live() && !self.handshakes.iter().any(Handshake::is_linked)
    }

    /// Whether an answer is missing that is worth asking for again soon.
    fn is_asking(&self) -> bool {
        self.state == State::Draining
            || self.wants_access.contains(&true)
            || self.seeking != [None; 2]
            || self.handshakes.iter().any(|handshake| !handshake.hello.established)
    }

    fn uses(&self, rail: usize) -> bool {
        let handshakes = self.handshakes.iter().map(|handshake| handshake.route);
        handshakes.chain(self.route).chain(self.windows).any(|route| route.rail == rail)
    }

    fn handshake(&mut self, rail: usize, purpose: Purpose) -> Option<&mut Handshake> {
        self.handshakes.iter_mut().find(|it| (it.route.rail, it.hello.purpose) == (rail, purpose))
    }
}
