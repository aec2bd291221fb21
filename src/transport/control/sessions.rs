//! What the control task does for each peer, from first hello to goodbye.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    mem,
    sync::{Arc, Weak, atomic::Ordering},
    time::Duration,
};

use super::{
    Command, Control, Notice,
    assist::Assist,
    handshake::{Handshake, Remote},
    liveness::Liveness,
    packet::{Body, Counts, Hello, Ids, Packet, Purpose, UNKNOWN},
    socket::Socket,
};
use crate::{
    Error, ErrorKind, Result,
    params::GateDecision,
    transport::{
        memory::MAX_RAILS,
        peer::{Fault, Process},
        rail::Destination,
        wire::{Address, PeerId},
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
    /// By the peer's key, as are the two sets.
    sessions: BTreeMap<u64, Box<Session>>,
    timers: BTreeSet<(Time, PeerId, u64)>,
    /// Those that wait for the device to resolve something.
    unresolved: BTreeSet<(PeerId, u64)>,
    sockets: Vec<Socket>,
    control: Arc<Control>,
    assist: Assist,
    process: Process,
    gates: Vec<Arc<GateDecision>>,
    is_closing: bool,
    now: Time,
}

struct Session {
    id: PeerId,
    address: Address,
    /// The id that the peer has for us. Another one means that it has forgotten us.
    remote_id: u64,
    /// Carries probes and goodbyes.
    rail: usize,
    contacts: [Option<Destination>; MAX_RAILS],
    handshakes: Vec<Handshake>,
    /// Rails on which the worker wants window access that could not be started yet.
    wants_access: [bool; MAX_RAILS],
    generation: u32,
    wants_assist: bool,
    /// The worker has the peer in use, or has been told of it.
    is_in_use: bool,
    liveness: Liveness,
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
            sockets,
            control,
            assist,
            process,
            gates,
            is_closing: false,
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
            // Events are taken first and handled last: a goodbye precedes its sender's exit.
            let context = self.sockets[rail].port.device.context();
            let events: Vec<_> = std::iter::from_fn(|| context.next_event()).collect();
            self.sockets[rail].arm();
            drained &= (0..DATAGRAMS_PER_RUN).any(|_| !self.receive(rail));
            events.into_iter().for_each(|event| self.on_event(rail, event));
        }
        for (_, key) in mem::take(&mut self.unresolved) {
            self.with(key, Self::resume);
        }
        if self.assist.due <= now {
            match self.control.assistant.get().and_then(Weak::upgrade) {
                Some(assistant) => self.assist.run(now, self.control.has_notices(), &*assistant),
                None => self.assist = Assist::new(),
            }
        }
        while let Some(&(_, _, key)) = self.timers.first().filter(|(due, ..)| *due <= now) {
            self.with(key, Self::on_timer);
            if self.sockets[0].port.device.now() > now + TIMER_SLICE {
                return now;
            }
        }
        let next = self.timers.first().map_or(NEVER, |(due, ..)| *due).min(self.assist.due);
        if drained { next } else { now }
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
        let Some(rail) = self.rails_to(&address).next() else { return };
        let timeout = self.sockets[rail].port.device.settings().peer_timeout();
        let Address { network, local, .. } = self.control.address;
        let seed = BuildHasherDefault::<DefaultHasher>::new().hash_one((network, local, id.slot()));
        let session = Session {
            id,
            address,
            remote_id: UNKNOWN,
            rail,
            contacts: Default::default(),
            handshakes: Vec::new(),
            wants_access: Default::default(),
            generation: 0,
            wants_assist: false,
            is_in_use: false,
            liveness: Liveness::new(timeout, seed as u32, self.now),
            obstacle: None,
            state: State::Live,
        };
        self.sessions.insert(address.key, Box::new(session));
    }

    fn rails_to(&self, address: &Address) -> impl Iterator<Item = usize> {
        address.rails(self.sockets.iter().map(|socket| &socket.port.device))
    }

    /// Starts over on a later rail, since one end was refused on the first.
    fn move_to(&mut self, session: &mut Session, rail: usize) {
        let old = mem::replace(&mut session.rail, rail);
        session.handshakes.retain(|handshake| handshake.rail != old);
        (session.contacts[old], session.wants_access[old]) = (None, false);
        session.is_in_use = true;
        self.control.tell(session.id, Notice::Moved { rail });
        self.begin(session, rail, (Purpose::Messages, 0), true);
        session.liveness.ask(self.sockets[rail].port.device.settings().peer_timeout(), self.now);
        self.speak(session);
    }

    fn on_refusal(&mut self, session: &mut Session, error: Error) {
        let next = self.rails_to(&session.address).find(|&rail| rail > session.rail);
        match next.filter(|_| session.can_move()) {
            Some(rail) => self.move_to(session, rail),
            None => self.lose(session, Fault::Refused(error)),
        }
    }

    fn obey(&mut self, id: PeerId, address: Address, command: Command) {
        if let Command::Connect | Command::Access(_) = command {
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
                Command::Connect => this.begin(session, home, (Purpose::Messages, 0), true),
                Command::Access(rail) if rail < home => return,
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
        session.generation += 1;
        self.begin(session, rail, (Purpose::Access, session.generation), true);
        session.wants_access[rail] = session.handshake(rail, Purpose::Access).is_none();
    }

    fn begin(&mut self, session: &mut Session, rail: usize, role: (Purpose, u32), wants_rc: bool) {
        session.handshakes.retain(|it| (it.rail, it.hello.purpose) != (rail, role.0));
        match Handshake::start(&self.sockets[rail].port, session.id, role, self.process, wants_rc) {
            Ok(handshake) => session.handshakes.push(handshake),
            Err(error) if role.0 == Purpose::Access => {
                self.control.tell(session.id, Notice::AccessDelayed { rail, error });
            }
            Err(error) => {
                tracing::warn!(peer = %session.id, %error, "no queue pair for window access")
            }
        }
    }

    /// Sends whatever the session is waiting for an answer to.
    fn speak(&mut self, session: &mut Session) {
        if let State::Leaving(counts) = session.state {
            return self.send(session, session.rail, Body::Goodbye(counts));
        } else if session.state == State::Answering {
            return;
        }
        let unfinished = session.handshakes.iter().filter(|handshake| !handshake.hello.established);
        let hellos: Vec<_> = unfinished.map(|it| (it.rail, Body::Hello(it.hello))).collect();
        // A peer that has not met us would take a probe for a mistake. On this host none is needed.
        if hellos.is_empty() && session.remote_id != UNKNOWN {
            if session.state == State::Draining {
                self.send(session, session.rail, Body::Drain);
            } else if !self.sockets[session.rail].port.is_mapped() {
                self.send(session, session.rail, Body::Probe);
            }
        }
        hellos.into_iter().for_each(|(rail, hello)| self.send(session, rail, hello));
    }

    /// Goes on with what waited for the device to resolve something.
    fn resume(&mut self, session: &mut Session) {
        let was_mute = session.contacts[session.rail].is_none();
        let deferred =
            session.handshakes.iter_mut().filter_map(|it| Some((it.rail, it.deferred.take()?)));
        let deferred: Vec<_> = deferred.collect();
        if was_mute && deferred.is_empty() {
            self.speak(session);
        }
        deferred.iter().for_each(|(rail, hello)| self.on_hello(session, *rail, hello));
    }

    fn send(&mut self, session: &mut Session, rail: usize, body: Body) {
        if let Some(to) = self.contact(session, rail) {
            let ids = Ids { sender: session.id.to_bits(), receiver: session.remote_id };
            let (key, from) = (session.address.key, self.control.address);
            self.sockets[rail].send(to, &Packet { key, from, ids, body });
        }
    }

    fn contact(&mut self, session: &mut Session, rail: usize) -> Option<Destination> {
        if session.contacts[rail].is_none() && session.state != State::Over && rail >= session.rail
        {
            let found = self.destination(rail, &session.address);
            session.obstacle = found.as_ref().err().cloned();
            match found {
                Ok(None) => _ = self.unresolved.insert((session.id, session.address.key)),
                Ok(contact) => session.contacts[rail] = contact,
                Err(error) if error.kind() == ErrorKind::PeerFailed => {
                    self.lose(session, Fault::Gone)
                }
                Err(error) if error.kind() == ErrorKind::Rejected => {
                    session.obstacle = None;
                    self.on_refusal(session, error);
                }
                Err(_) => {}
            }
        }
        session.contacts[rail].clone()
    }

    fn destination(&mut self, rail: usize, address: &Address) -> Result<Option<Destination>> {
        let socket = &mut self.sockets[rail];
        let contact = address.contact(&socket.port.device);
        socket.destination(contact.ok_or_else(|| Error::invalid("it has no port on this network"))?)
    }

    fn lose(&mut self, session: &mut Session, fault: Fault) {
        // The counts of a peer that leaves at the same time are still of use.
        if session.is_live() || matches!(fault, Fault::Closed { .. }) {
            self.tell_lost(session, fault);
        }
        self.end(session);
    }

    fn tell_lost(&mut self, session: &Session, fault: Fault) {
        self.control.tell(session.id, Notice::Lost(fault));
        self.assist.check(self.now);
    }

    fn end(&mut self, session: &mut Session) {
        if let Ok(listing) = self.control.directory().get(session.id) {
            listing.is_over = true;
        }
        if let State::Leaving(_) = mem::replace(&mut session.state, State::Over) {
            self.control.left();
        }
        (session.contacts, session.handshakes) = Default::default();
    }

    fn on_timer(&mut self, session: &mut Session) {
        if !session.liveness.try_again(self.now) {
            let (socket, timeout) = (&self.sockets[session.rail], session.liveness.timeout());
            let contact = session.address.contact(&socket.port.device);
            let contact = contact.filter(|_| socket.port.is_mapped() && session.is_live());
            match (session.obstacle.take(), contact.map(|it| socket.resolve(&it.port, it.qpn))) {
                (Some(error), _) => return self.lose(session, Fault::Local(error)),
                (_, None) => return self.lose(session, Fault::Silent(timeout)),
                (_, Some(Err(error))) if error.kind() == ErrorKind::PeerFailed => {
                    return self.lose(session, Fault::Gone);
                }
                // Its process lives, however long it is paused.
                _ => session.liveness.heard(self.now, session.is_asking()),
            }
        }
        for rail in 0..MAX_RAILS {
            if session.wants_access[rail] && session.is_live() {
                self.begin_access(session, rail);
            }
        }
        self.speak(session);
    }

    fn on_event(&mut self, rail: usize, event: Event) {
        let device = self.sockets[rail].port.device.clone();
        tracing::debug!(device = device.name(), ?event, "asynchronous event");
        let fault = match event {
            Event::LastWqeReached(qpn) => {
                self.control.last_flushed[rail].store(qpn, Ordering::Release);
                return self.control.owner.wake();
            }
            Event::PeerGone(_) => Fault::Gone,
            Event::DeviceFatal | Event::CqError(_) | Event::SrqError(_) => {
                Fault::Local(Error::new(ErrorKind::Io, format!("the device reported {event:?}")))
            }
            _ => return,
        };
        let is_affected = |session: &Session| {
            let contact = session.address.contact(&device);
            let contact =
                contact.filter(|_| session.rail == rail || session.contacts[rail].is_some());
            contact.is_some_and(|it| !matches!(event, Event::PeerGone(gid) if gid != it.port.gid()))
        };
        let affected = self.sessions.iter().filter(|(_, session)| is_affected(session));
        let mut keys: Vec<_> = affected.map(|(&key, session)| (session.id, key)).collect();
        keys.sort_unstable();
        for (_, key) in keys {
            self.with(key, |this, session| this.lose(session, fault.clone()));
        }
    }

    /// Handles one datagram. Returns false if there was none.
    fn receive(&mut self, rail: usize) -> bool {
        let Some(packet) = self.sockets[rail].receive() else { return false };
        let Some(Packet { from, ids, body, .. }) = packet.filter(|packet| self.admits(packet))
        else {
            self.control.count_rejected();
            // On this host silence would pass for a pause. The answer does not give our key away.
            let is_mapped = self.sockets[rail].port.is_mapped();
            if let Some(packet @ Packet { body: Body::Hello(_), .. }) = packet.filter(|_| is_mapped)
            {
                self.answer(rail, &packet, Body::Goodbye(None));
            }
            return true;
        };
        if matches!(body, Body::Hello(Hello { ready: false, .. }))
            && !self.is_closing
            && self.rails_to(&from).next().is_some()
        {
            let listed = self.control.directory().add(&from).map(|(id, _)| id);
            listed.into_iter().for_each(|id| self.open(id, from));
        }
        let (mut is_live, mut is_answering) = (false, false);
        self.with(from.key, |this, session| {
            is_live = match (ids.receiver, body) {
                (UNKNOWN, Body::Hello(_)) => true,
                (UNKNOWN, _) => ids.sender == session.remote_id,
                (receiver, _) => receiver == session.id.to_bits(),
            };
            if is_live {
                this.on_packet(session, rail, ids.sender, body);
                is_answering = session.state == State::Answering;
            }
        });
        let answer = match body {
            Body::Goodbye(_) if !is_answering => Body::GoodbyeSeen,
            Body::Hello(Hello { ready: false, .. }) if !is_live && self.is_closing => {
                Body::Goodbye(Some(Counts::NONE))
            }
            Body::Hello(_) | Body::Probe | Body::Drain if !is_live => Body::Goodbye(None),
            _ => return true,
        };
        self.answer(rail, &Packet { key: self.control.address.key, from, ids, body }, answer);
        true
    }

    /// Answers outside any session, in the name that `packet` called us by.
    fn answer(&mut self, rail: usize, packet: &Packet, body: Body) {
        if let Ok(Some(to)) = self.destination(rail, &packet.from) {
            let ids = Ids { sender: packet.ids.receiver, receiver: packet.ids.sender };
            let from = Address { key: packet.key, ..self.control.address };
            self.sockets[rail].send(to, &Packet { key: packet.from.key, from, ids, body });
        }
    }

    /// An endpoint shakes hands with itself only for its own windows. Any other use of its key as
    /// the sender's would stand in the way of its messages to itself.
    fn admits(&self, Packet { key, from, body, .. }: &Packet) -> bool {
        let for_messages = matches!(body, Body::Hello(Hello { purpose: Purpose::Messages, .. }));
        let own = self.control.address;
        *key == own.key && (from.key != *key || (*from == own && !for_messages))
    }

    fn on_packet(&mut self, session: &mut Session, rail: usize, sender: u64, body: Body) {
        match body {
            Body::Goodbye(Some(counts)) => self.on_goodbye(session, counts),
            Body::Goodbye(None) => self.lose(session, Fault::Aborted),
            Body::GoodbyeSeen if matches!(session.state, State::Leaving(_)) => self.end(session),
            _ if !session.is_live() => {}
            Body::Hello(_) if ![UNKNOWN, sender].contains(&session.remote_id) => {
                self.lose(session, Fault::Aborted);
            }
            Body::Hello(hello) => {
                session.remote_id = sender;
                self.on_hello(session, rail, &hello);
            }
            Body::Probe => self.send(session, rail, Body::Alive),
            Body::Drain => {
                self.assist.drain(self.now);
                self.send(session, rail, Body::Alive);
            }
            Body::Alive | Body::GoodbyeSeen => {}
        }
        if session.is_live() {
            session.liveness.heard(self.now, session.is_asking());
        }
    }

    fn on_goodbye(&mut self, session: &mut Session, Counts { sent, received, asks }: Counts) {
        let fault = Fault::Closed { sent, received, asks };
        match session.state {
            State::Answering => {}
            State::Live | State::Draining if asks => {
                self.tell_lost(session, fault);
                session.state = State::Answering;
                session.liveness.ask(GOODBYE_TIMEOUT, self.now);
            }
            _ => {
                // Our own goodbye, if there is one, may have been lost.
                asks.then(|| self.speak(session));
                self.lose(session, fault);
            }
        }
    }

    fn on_hello(&mut self, session: &mut Session, rail: usize, theirs: &Hello) {
        let (id, address, purpose) = (session.id, session.address, theirs.purpose.opposite());
        if !session.is_live() || rail < session.rail {
            return;
        }
        if purpose == Purpose::Messages && rail != session.rail {
            if !session.can_move() {
                return self.lose(session, Fault::Violation("a hello on the wrong device"));
            }
            self.move_to(session, rail);
        }
        let known = session.handshake(rail, purpose).map(|handshake| handshake.hello.generation);
        let is_new =
            known.is_none_or(|known| purpose == Purpose::Target && theirs.generation > known);
        if is_new && purpose != Purpose::Access {
            self.begin(session, rail, (purpose, theirs.generation), theirs.offer.is_some());
            session.liveness.ask(session.liveness.timeout(), self.now);
        }
        let contact = self.contact(session, rail);
        let token =
            address.key ^ self.control.address.key ^ id.to_bits().wrapping_add(session.remote_id);
        let (slot, socket) = (PeerId::from_bits(session.remote_id).slot(), &self.sockets[rail]);
        let handshake =
            session.handshake(rail, purpose).filter(|it| it.hello.generation == theirs.generation);
        let (Some(handshake), Some(there)) = (handshake, address.contact(&socket.port.device))
        else {
            return self.send(session, rail, Body::Alive);
        };
        // After an error the peer says hello again, or is found to be gone.
        let resolved =
            handshake.needs(theirs).map_or(Ok(true), |qpn| socket.resolve(&there.port, qpn));
        let (Some(contact), Ok(true)) = (contact, &resolved) else {
            if resolved.is_ok() {
                handshake.deferred = Some(*theirs);
                self.unresolved.insert((id, address.key));
            }
            let shortage = resolved.err().filter(|error| error.kind() != ErrorKind::PeerFailed);
            return session.obstacle = shortage.or(session.obstacle.take());
        };
        let retry = self.control.directory().get(id).ok().and_then(|listing| listing.retry);
        let retry = retry.unwrap_or(socket.port.device.retry());
        let remote = Remote { port: there.port, contact: &contact, retry, token, slot };
        let tell = |notice| self.control.tell(id, notice);
        let heard = handshake.hear(&socket.port, theirs, &remote, &mut self.gates, tell);
        let mine = handshake.hello;
        session.obstacle = None;
        session.is_in_use |= purpose == Purpose::Messages;
        if mine.established && purpose == Purpose::Messages && mem::take(&mut session.wants_assist)
        {
            self.assist.check(self.now);
        }
        match heard {
            Ok(()) if theirs.established => {}
            Ok(()) => self.send(session, rail, Body::Hello(mine)),
            Err(error) => {
                self.send(session, rail, Body::Goodbye(None));
                self.lose(session, Fault::Local(error));
            }
        }
        if session.is_live() {
            session.liveness.heard(self.now, session.is_asking());
        }
    }
}

impl Session {
    fn is_live(&self) -> bool {
        matches!(self.state, State::Live | State::Draining)
    }

    /// Whether the worker has no lane yet.
    fn can_move(&self) -> bool {
        let is_linked = |it: &Handshake| it.hello.purpose == Purpose::Messages && it.hello.ready;
        self.is_live() && !self.handshakes.iter().any(is_linked)
    }

    /// Whether an answer is missing that is worth asking for again soon.
    fn is_asking(&self) -> bool {
        self.state == State::Draining
            || self.wants_access.contains(&true)
            || self.handshakes.iter().any(|handshake| !handshake.hello.established)
    }

    fn handshake(&mut self, rail: usize, purpose: Purpose) -> Option<&mut Handshake> {
        self.handshakes.iter_mut().find(|it| (it.rail, it.hello.purpose) == (rail, purpose))
    }
}
