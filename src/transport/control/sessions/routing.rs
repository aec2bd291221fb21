//! Settling on a route to a peer.
//!
//! Where there is a choice, an end seeks on one candidate after another, and says hello only on a route
//! that has answered, or by which a hello has come. If the two ends settle on different ones, the end
//! with the lower key keeps its own, and the other follows.

use std::{mem, time::Duration};

use super::{Session, Sessions, State};
use crate::{
    Error, ErrorKind, Result,
    transport::{
        control::{
            News, WindowWay,
            packet::{Body, Purpose, Quest, UNKNOWN},
            routes::Route,
        },
        peer::Fault,
        rail::Destination,
    },
    verbs::raw::Time,
};

/// How long a candidate has to itself before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(100);
/// How long to wait for an answer that is not expected.
const SHORT_PATIENCE: Duration = Duration::from_secs(3);
/// Enough for every candidate. A peer can name any number of ports.
const MOST_ROUTES: usize = 16;

impl Sessions {
    /// Settles on a route that needs no seeking, if there is one.
    pub(super) fn pick(&mut self, session: &mut Session) {
        let routes = self.control.routes();
        let on_host = routes.on_host(&session.address).filter(|_| !session.is_refused);
        session.route = on_host.or_else(|| routes.sole(&session.address));
        drop(routes);
        session.route.into_iter().for_each(|route| self.settle(session, route, ""));
    }

    /// Starts the handshake for messages, or the search for its route.
    pub(super) fn connect(&mut self, session: &mut Session) {
        match session.route {
            Some(route) => self.begin(session, route, (Purpose::Messages, 0), true),
            None => session.seeking[Quest::Messages as usize] = Some(self.now),
        }
    }

    /// Makes `route` the one for messages, of which no lane exists yet.
    pub(super) fn settle(&mut self, session: &mut Session, route: Route, how: &'static str) {
        let (old, choice) = (
            mem::replace(&mut session.rail, route.rail),
            self.control.routes().choice(&route, how),
        );
        (session.route, session.seeking[Quest::Messages as usize]) = (Some(route), None);
        if let Ok(listing) = self.control.directory().get(session.id) {
            listing.choice = Some(Box::new(choice));
        }
        session.destinations.retain(|(known, _)| *known == route);
        if old != route.rail {
            session
                .handshakes
                .retain(|it| (it.route.rail, it.hello.purpose) != (old, Purpose::Messages));
            session.is_in_use = true;
            self.control.tell(session.id, News::Moved { rail: route.rail });
        }
        session
            .handshake(route.rail, Purpose::Messages)
            .into_iter()
            .for_each(|it| it.route = route);
        session
            .liveness
            .ask(self.sockets[route.rail].port.device.settings().peer_timeout(), self.now);
    }

    /// Whether to hear a hello for messages that came by `route`, which is then the session's.
    pub(super) fn follows(&mut self, session: &mut Session, route: Route) -> bool {
        let routes = self.control.routes();
        let leads =
            routes.has_choice(&session.address) && routes.address().key < session.address.key;
        drop(routes);
        match session.route {
            Some(own) if own == route || own.is_like(&route) && !session.can_move() => return true,
            Some(own) if own.local.is_local() && !session.can_move() => {
                self.lose(session, Fault::Violation("a hello on the wrong device"));
                return false;
            }
            Some(own)
                if !own.local.is_local()
                    && !own.is_like(&route)
                    && (leads || !session.can_move()) =>
            {
                return false;
            }
            _ => {}
        }
        session.is_refused = !route.local.is_local();
        self.settle(session, route, ", and the peer called by them");
        true
    }

    /// Starts over on the adapters, since one end was refused on `shm`.
    fn on_refusal(&mut self, session: &mut Session, error: Error) {
        if !session.can_move() || self.control.routes().check(&session.address).is_err() {
            return self.lose(session, Fault::Refused(error));
        }
        session.is_refused = true;
        session.handshakes.clear();
        self.pick(session);
        self.connect(session);
        self.speak(session);
    }

    /// Finds the adapters between which the peer's windows are accessed.
    pub(super) fn find_windows(&mut self, session: &mut Session) {
        let home =
            session.route.filter(|it| !it.local.is_local() && !session.address.has_two_adapters());
        let known = home.or_else(|| self.control.routes().sole(&session.address));
        match known {
            Some(route) => self.settle_windows(session, route, true),
            None => session.seeking[Quest::Windows as usize] = Some(self.now),
        }
    }

    fn settle_windows(&mut self, session: &mut Session, route: Route, has_atomics: bool) {
        (session.windows, session.seeking[Quest::Windows as usize]) = (Some(route), None);
        // An endpoint seeks no route for messages to itself.
        if session.address.key == self.control.address().key {
            session.route.get_or_insert(route);
        }
        let way = WindowWay { rail: route.rail, adapter: route.remote.adapter, has_atomics };
        self.control.tell(session.id, News::Windows(Ok(way)));
    }

    /// Best first.
    fn candidates(&self, session: &Session, quest: Quest) -> Vec<Route> {
        let mut routes = self.control.routes().candidates(&session.address);
        if quest == Quest::Windows {
            routes.sort_by_key(|it| {
                (!it.remote.is_common, !session.route.is_some_and(|own| own.is_like(it)))
            });
        }
        routes
    }

    /// Asks on the candidates whose turn has come.
    pub(super) fn seek(&mut self, session: &mut Session, quest: Quest, since: Time) {
        let (waited, timeout) = (self.now.saturating_sub(since), session.liveness.timeout());
        let possible = self.control.routes().check(&session.address);
        if quest == Quest::Windows && (possible.is_err() || waited >= timeout) {
            let message = format!("{} answered on no adapter within {timeout:?}", session.id);
            let error = possible.err().unwrap_or(Error::new(ErrorKind::TimedOut, message));
            session.seeking[quest as usize] = None;
            return self.control.tell(session.id, News::Windows(Err(error)));
        } else if let Err(error) = possible {
            return self.lose(session, Fault::Refused(error));
        }
        let (mut turn, mut obstacles, earlier) =
            (Duration::ZERO, Vec::new(), session.obstacle.take());
        for route in self.candidates(session, quest) {
            if turn > waited {
                break;
            }
            self.send(session, route, Body::Seek(quest));
            if session.obstacle.is_none() {
                turn += HEAD_START.min(timeout / 32);
            }
            obstacles.push(session.obstacle.take());
        }
        session.obstacle = obstacles.into_iter().next().flatten().or(earlier);
    }

    /// `route` works both ways.
    pub(super) fn on_found(
        &mut self,
        session: &mut Session,
        route: Route,
        quest: Quest,
        has_atomics: bool,
    ) {
        let Some(since) = session.seeking[quest as usize].filter(|_| !route.local.is_local())
        else {
            return;
        };
        let candidates = self.candidates(session, quest);
        session.obstacle = None;
        if quest == Quest::Messages {
            let is_best = candidates.first().is_some_and(|best| best.is_like(&route));
            self.settle(
                session,
                route,
                if is_best { "" } else { ", and a better pair did not answer" },
            );
            self.begin(session, route, (Purpose::Messages, 0), true);
            return self.speak(session);
        }
        let has_hope = self.now < since + SHORT_PATIENCE.min(session.liveness.timeout() / 2)
            && candidates.iter().any(|it| it.remote.adapter != route.remote.adapter);
        if has_atomics || !has_hope {
            self.settle_windows(session, route, has_atomics);
        }
    }

    /// Why to give up early on a peer that has never answered, if all says that it is on another fabric.
    pub(super) fn despair(&self, session: &mut Session) -> Option<Error> {
        let is_remote = session.route.is_none_or(|route| !route.local.is_local());
        let is_unheard = is_remote && session.is_live() && session.remote_id == UNKNOWN;
        let routes = self.control.routes();
        let is_proven = session.route.is_some() && routes.has_choice(&session.address);
        let doubt = (is_unheard && !is_proven).then(|| routes.doubt(&session.address)).flatten();
        let silence = session.liveness.silence();
        session.doubted_from = doubt.as_ref().and(session.doubted_from.or(Some(silence)));
        let doubt = doubt
            .filter(|_| Some(silence) >= session.doubted_from.map(|it| it + SHORT_PATIENCE))?;
        Some(Error::new(
            doubt.kind(),
            format!("it did not answer within {SHORT_PATIENCE:?}, and {doubt}"),
        ))
    }

    /// Where to send for `route`. Without that, the session has an obstacle or is woken later.
    pub(super) fn destination(
        &mut self,
        session: &mut Session,
        route: Route,
    ) -> Option<Destination> {
        if let Some((_, known)) = session.destinations.iter().find(|(known, _)| *known == route) {
            return Some(known.clone());
        } else if session.state == State::Over || route.local.is_local() && session.is_refused {
            return None;
        }
        let found = self.resolve(route);
        match found.clone() {
            Ok(Some(found)) => {
                session.destinations.truncate(MOST_ROUTES - 1);
                session.destinations.reserve_exact(1);
                session.destinations.push((route, found));
                session.obstacle = None;
            }
            Ok(None) => {
                session.awaited.retain(|known| *known != route);
                session.awaited.truncate(MOST_ROUTES - 1);
                session.awaited.push(route);
                self.unresolved.insert((session.id, session.address.key));
            }
            // On a network it means only that ARP went unanswered.
            Err(error) if error.kind() == ErrorKind::PeerFailed && route.local.is_local() => {
                self.lose(session, Fault::Gone)
            }
            Err(error) if error.kind() == ErrorKind::Rejected => self.on_refusal(session, error),
            Err(error) => session.obstacle = Some(error),
        }
        found.ok().flatten()
    }

    pub(super) fn resolve(&mut self, route: Route) -> Result<Option<Destination>> {
        let path = self.control.routes().path(&route)?;
        self.sockets[route.rail].destination(&path, route.remote.qpn, &self.control.task)
    }
}
