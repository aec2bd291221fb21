//! What a device's asynchronous events mean for the sessions on it.

use std::{mem, sync::Arc};

use super::{Session, Sessions};
use crate::{
    Error, ErrorKind,
    transport::{
        control::{
            Notice,
            packet::{Body, Ends, Hello, Purpose},
            routes::Change,
        },
        peer::Fault,
        wire::Place,
    },
    verbs::raw::Event,
};

impl Sessions {
    pub(super) fn on_event(&mut self, rail: usize, event: Event) {
        let device = self.sockets[rail].port.device.clone();
        tracing::debug!(device = device.name(), ?event, "asynchronous event");
        match event {
            Event::LastWqeReached(qpn) => self.control.note_flushed(rail, qpn),
            Event::PeerGone(gid) => {
                let is_gone = |it: &Session| {
                    it.route.is_some_and(|it| {
                        it.rail == rail && it.remote.place.port(&device).gid() == gid
                    })
                };
                self.each(is_gone, |this, session| this.lose(session, Fault::Gone));
            }
            Event::PortActive(port) | Event::PortDown(port) | Event::PortChanged(port) => {
                // Two ports of one adapter share its events, and either rail may have taken this one.
                for rail in self.rails_of(rail) {
                    if self.sockets[rail].port.device.port_number() == port {
                        self.on_port_event(rail);
                    }
                }
            }
            Event::DeviceFatal | Event::CqError(_) | Event::SrqError(_) => {
                let what = match event {
                    Event::DeviceFatal => "has failed or was removed".into(),
                    _ => format!("reported {event:?}"),
                };
                let message =
                    format!("{} {what}; open the endpoint again once it is back", device.name());
                for rail in self.rails_of(rail) {
                    self.on_failure(rail, Error::new(ErrorKind::Io, &message));
                }
            }
            _ => {}
        }
    }

    /// Those on the same device as `rail`.
    fn rails_of(&self, rail: usize) -> Vec<usize> {
        let context = |rail: usize| self.sockets[rail].port.device.context();
        (0..self.sockets.len()).filter(|&it| Arc::ptr_eq(context(it), context(rail))).collect()
    }

    /// Runs `act` on the sessions that `is_wanted`, in an order that does not depend on random keys.
    pub(super) fn each(
        &mut self,
        is_wanted: impl Fn(&Session) -> bool,
        act: impl Fn(&mut Self, &mut Session),
    ) {
        let wanted = self.sessions.iter().filter(|(_, session)| is_wanted(session));
        let mut keys: Vec<_> = wanted.map(|(&key, session)| (session.id, key)).collect();
        keys.sort_unstable();
        keys.into_iter().for_each(|(_, key)| self.with(key, &act));
    }

    fn on_failure(&mut self, rail: usize, error: Error) {
        let socket = &mut self.sockets[rail];
        if mem::replace(&mut socket.is_dead, true) {
            return;
        }
        // The descriptors of a device that is gone are readable for ever.
        self.control.task.forget(&socket.channel, Some(socket.port.device.context()));
        self.atomics_rail.take_if(|it| *it == rail);
        self.control.routes.write().fail(rail, error.clone());
        self.control.notify(Notice::RailFailed { rail, error: error.clone() });
        self.each(|it| it.uses(rail), |this, it| this.lose(it, Fault::Local(error.clone())));
    }

    fn on_port_event(&mut self, rail: usize) {
        let name = self.sockets[rail].port.device.name().to_owned();
        let change = self.control.routes.write().refresh(rail);
        let change = change.inspect_err(|error| tracing::warn!(%error, "cannot read a port again"));
        let Change { stale, is_repartitioned } = change.ok().flatten().unwrap_or_default();
        if is_repartitioned {
            self.sockets[rail].restart();
            self.control.notify(Notice::Repartitioned { rail });
        }
        if !stale.is_empty() {
            self.sockets[rail].handles.clear();
        }
        let review =
            |this: &mut Self, session: &mut Session| this.review(session, rail, &name, &stale);
        self.each(|session| session.uses(rail) || session.route.is_none(), review);
    }

    /// Gives up a connection that the port's change has broken, and starts over one that was only begun.
    fn review(&mut self, session: &mut Session, rail: usize, name: &str, stale: &[Place]) {
        let is_stale = |place: &Place| stale.iter().any(|it| it.is_at(place));
        session.destinations.retain(|(it, _)| it.rail != rail || !is_stale(&it.local.place));
        let broken = session.handshakes.extract_if(.., |it| {
            // A refused access fails the target's queue pair too, and the peer then asks for another.
            let has_failed = || it.hello.purpose != Purpose::Target && it.has_failed();
            it.route.rail == rail && (is_stale(&it.route.local.place) || has_failed())
        });
        // They are dropped here, so that a new one can have their place under `max_connections`.
        let broken: Vec<_> = broken.map(|it| (it.route, it.hello, it.is_linked())).collect();
        for (old, Hello { purpose, generation, ready, .. }, is_linked) in broken {
            let renewed =
                self.control.routes().reverse(rail, Ends { from: old.remote, to: old.local });
            match (purpose, renewed) {
                _ if !session.is_live() => {}
                (Purpose::Messages, _) if generation != 0 && !is_stale(&old.local.place) => {
                    self.begin(session, old, (purpose, generation), false);
                }
                (Purpose::Messages, Some(route)) if !is_linked => {
                    self.settle(session, route, "");
                    self.begin(session, route, (purpose, 0), true);
                }
                (Purpose::Messages, None) if !is_linked => {
                    self.pick(session);
                    self.connect(session);
                }
                (Purpose::Access, Some(route)) if !ready => {
                    session.windows = Some(route);
                    self.begin_access(session, rail);
                }
                _ => {
                    renewed
                        .into_iter()
                        .for_each(|route| self.send(session, route, Body::Goodbye(None)));
                    let what = match is_stale(&old.local.place) {
                        true => "has another LID, GID or P_Key now",
                        false => "failed its queue pairs when its link went down",
                    };
                    let error = Error::new(ErrorKind::Unavailable, format!("{name} {what}"));
                    self.lose(session, Fault::Local(error));
                }
            }
        }
        if session.is_live() && session.is_asking() {
            self.speak(session);
        }
    }
}
