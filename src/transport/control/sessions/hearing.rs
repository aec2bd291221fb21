//! What each packet means for its session.

use std::mem;

use super::{GOODBYE_TIMEOUT, Session, Sessions, State};
use crate::{
    Error, ErrorKind,
    transport::{
        control::{
            News,
            handshake::Remote,
            packet::{Body, Counts, Hello, Ids, Packet, Purpose, Quest, UNKNOWN},
            routes::Route,
        },
        peer::Fault,
        wire::PeerId,
    },
};

/// Past this many, answers are dropped as the fabric might drop them.
const MOST_WAITING_ANSWERS: usize = 1024;

impl Sessions {
    /// Handles one datagram. Returns false if there was none.
    pub(super) fn receive(&mut self, rail: usize) -> bool {
        let Some(packet) = self.sockets[rail].receive() else { return false };
        match packet.and_then(|it| Some((self.control.routes().reverse(rail, it.ends)?, it))) {
            Some((route, packet)) if self.admits(&packet) => self.hear(route, &packet),
            // On this host silence would pass for a pause. The answer does not give our key away.
            Some((route, packet @ Packet { body: Body::Hello(_), .. }))
                if route.local.is_local() =>
            {
                self.control.count_rejected();
                self.answer(route, &packet, Body::Goodbye(None));
            }
            _ => self.control.count_rejected(),
        }
        true
    }

    /// `route` is the way back.
    fn hear(&mut self, route: Route, packet: &Packet) {
        let Packet { from, ids, body, .. } = *packet;
        if let Body::Seek(quest) = body {
            let has_atomics = quest == Quest::Windows
                && self.sockets[route.rail].port.device.attributes().atomics
                && *self.atomics_rail.get_or_insert(route.rail) == route.rail;
            return self.answer(route, packet, Body::Found(quest, has_atomics));
        }
        // A hello that names us by an id is of a session that exists, or of one that has ended.
        let is_first =
            matches!(body, Body::Hello(Hello { ready: false, .. })) && ids.receiver == UNKNOWN;
        if is_first && !self.is_closing {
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
                // On this host probes are too rare to be put off.
                session.crowd = if route.local.is_local() { 0 } else { packet.crowd };
                session.overflows = this.overflows;
                this.on_packet(session, route, ids.sender, body);
                is_answering = session.state == State::Answering;
            }
        });
        let answer = match body {
            Body::Goodbye(_) if !is_answering => Body::GoodbyeSeen,
            Body::Hello(Hello { ready: false, .. }) if !is_live && self.is_closing => {
                Body::Goodbye(Some(Counts::NONE))
            }
            Body::Hello(_) | Body::Probe | Body::Drain if !is_live => Body::Goodbye(None),
            _ => return,
        };
        self.answer(route, packet, answer);
    }

    /// Answers outside any session, in the name that `packet` called us by.
    fn answer(&mut self, route: Route, packet: &Packet, body: Body) {
        let ids = Ids { sender: packet.ids.receiver, receiver: packet.ids.sender };
        let mut from = self.control.address();
        from.key = packet.key;
        let (key, ends) = (packet.from.key, route.ends());
        self.post(route, Packet { key, from, ends, ids, crowd: 0, body });
    }

    pub(super) fn post(&mut self, route: Route, answer: Packet) {
        match self.resolve(route) {
            Ok(Some(to)) => self.sockets[route.rail].send(to, &answer),
            // On `shm` that can take as long as the peer is stopped, and it will ask again.
            Ok(None) if !route.local.is_local() && self.answers.len() < MOST_WAITING_ANSWERS => {
                self.answers.push((route, answer));
            }
            _ => {}
        }
    }

    /// An endpoint shakes hands with itself only for its own windows. Any other use of its key as
    /// the sender's would stand in the way of its messages to itself.
    fn admits(&self, Packet { key, from, body, .. }: &Packet) -> bool {
        let for_messages = matches!(body, Body::Hello(Hello { purpose: Purpose::Messages, .. }));
        let own = self.control.address();
        *key == own.key && (from.key != *key || (from.is_same_endpoint(&own) && !for_messages))
    }

    fn on_packet(&mut self, session: &mut Session, route: Route, sender: u64, body: Body) {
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
                self.on_hello(session, route, &hello);
            }
            Body::Found(quest, has_atomics) => self.on_found(session, route, quest, has_atomics),
            Body::Probe => self.send(session, route, Body::Alive),
            Body::Drain => {
                self.assist.drain(self.now);
                self.send(session, route, Body::Alive);
            }
            Body::Alive
                if session
                    .handshake(route.rail, Purpose::Access)
                    .is_some_and(|it| !it.hello.ready) =>
            {
                let message = format!(
                    "{} answers, but made no connection for window access: it may be short of \
                     locked memory, queue pairs or descriptors",
                    session.id
                );
                let queue = Err(Error::new(ErrorKind::TimedOut, message).about_peer(session.id));
                self.control.tell(session.id, News::Access { rail: route.rail, queue });
            }
            Body::Alive | Body::GoodbyeSeen | Body::Seek(_) => {}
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

    pub(super) fn on_hello(&mut self, session: &mut Session, route: Route, theirs: &Hello) {
        let (id, address, purpose) = (session.id, session.address, theirs.purpose.opposite());
        if !session.is_live()
            || route.local.is_local() && session.is_refused
            || purpose == Purpose::Messages && !self.follows(session, route)
        {
            return;
        }
        let rail = route.rail;
        let is_new = match (purpose, session.handshake(rail, purpose)) {
            (Purpose::Access, _) => false,
            (Purpose::Messages, None) => theirs.generation == 0,
            (Purpose::Messages, Some(known)) if !known.is_linked() => false,
            (_, known) => known.is_none_or(|known| theirs.generation > known.hello.generation),
        };
        if is_new {
            self.begin(session, route, (purpose, theirs.generation), theirs.offer.is_some());
            session.liveness.ask(session.liveness.timeout(), self.now);
            if purpose == Purpose::Messages && theirs.generation != 0 {
                // Each offer holds a connection until the worker has seen it, also if its owner computes.
                self.assist.check(self.now);
            }
        }
        let (contact, path) =
            (self.destination(session, route), self.control.routes().path(&route));
        let token =
            address.key ^ self.control.address().key ^ id.to_bits().wrapping_add(session.remote_id);
        let (slot, socket) = (PeerId::from_bits(session.remote_id).slot(), &self.sockets[rail]);
        let handshake =
            session.handshake(rail, purpose).filter(|it| it.hello.generation == theirs.generation);
        let (Some(handshake), Ok(path)) = (handshake, path) else {
            return self.send(session, route, Body::Alive);
        };
        if handshake.is_outdated_by(theirs) {
            self.send(session, route, Body::Goodbye(None));
            return self.lose(session, Fault::Aborted);
        }
        // After an error the peer says hello again, or is found to be gone.
        let resolve = |qpn| socket.port.device.context().resolve(&path, qpn);
        let resolved = handshake.needs(theirs).map_or(Ok(true), resolve);
        let (Some(contact), Ok(true)) = (contact, &resolved) else {
            if resolved.is_ok() {
                handshake.deferred = Some(*theirs);
                self.unresolved.insert((id, address.key));
            }
            let shortage = resolved.err().filter(|error| error.kind() != ErrorKind::PeerFailed);
            // Silence would pass for a pause, and the accesses would wait without end.
            match (purpose, shortage.clone()) {
                (Purpose::Access, Some(it)) => {
                    self.control.tell(id, News::Access { rail, queue: Err(it) })
                }
                (Purpose::Target, Some(_)) => self.send(session, route, Body::Alive),
                _ => {}
            }
            return session.obstacle = shortage.or(session.obstacle.take());
        };
        let retry = self.control.directory().get(id).ok().and_then(|listing| listing.retry);
        let retry = retry.unwrap_or(socket.port.device.retry());
        let remote = Remote { path, contact: &contact, retry, token, slot };
        let tell = |news| self.control.tell(id, news);
        let heard = handshake.hear(&socket.port, theirs, &remote, &mut self.gates, tell);
        let (mine, can_retry) = (handshake.hello, handshake.can_retry());
        session.obstacle = None;
        session.is_in_use |= purpose == Purpose::Messages;
        if mine.established && purpose == Purpose::Messages && mem::take(&mut session.wants_assist)
        {
            self.assist.check(self.now);
        }
        match heard {
            Ok(()) if theirs.established => {}
            Ok(()) => self.send(session, route, Body::Hello(mine)),
            Err(error) if can_retry => return session.obstacle = Some(error),
            Err(error) => {
                self.send(session, route, Body::Goodbye(None));
                self.lose(session, Fault::Local(error));
            }
        }
        if session.is_live() {
            session.liveness.heard(self.now, session.is_asking());
        }
    }
}
