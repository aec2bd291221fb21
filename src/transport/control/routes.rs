//! An endpoint's ports as they are now, and the ways from them to a peer's.

use std::{cmp::Reverse, fmt::Write};

use super::packet::Ends;
use crate::{
    Error, ErrorKind, Result,
    transport::{
        peer::Choice,
        wire::{Address, Contact, Place},
    },
    units::Lid,
    verbs::{
        Device,
        raw::{Path, PortState, address_of},
        sources::Source,
    },
};

/// More are not tried: a port can have hundreds of GIDs.
const MOST_CANDIDATES: usize = 8;

/// From one of our contacts to one of a peer's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Route {
    pub rail: usize,
    pub local: Contact,
    pub remote: Contact,
}

impl Route {
    pub fn is_like(&self, other: &Self) -> bool {
        self.rail == other.rail
            && self.local.place.is_at(&other.local.place)
            && self.remote.place.is_at(&other.remote.place)
    }

    pub fn ends(&self) -> Ends {
        Ends { from: self.local, to: self.remote }
    }
}

/// What speaks for a route, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Prospect {
    Beside,
    Routed,
    /// It works only if two subnets share a cable, or a subnet manager has handed over.
    Doubtful,
}

pub(super) struct Routes {
    address: Address,
    /// By rail.
    ports: Vec<Port>,
}

struct Port {
    device: Device,
    /// Best first. They are the last that it had, if it has none now.
    sources: Vec<(Contact, Source)>,
    pkey_index: u16,
    /// An address keeps the first manager, so that it does not change with every handover.
    manager: Lid,
    mbit: u32,
    is_active: bool,
    failure: Option<Error>,
}

impl Port {
    fn find(&self, place: &Place) -> Option<&(Contact, Source)> {
        self.sources.iter().find(|(contact, _)| contact.place.is_at(place))
    }
}

/// What has happened to a port.
#[derive(Default)]
pub(super) struct Change {
    /// Queue pairs and address handles that were made for these are of no more use.
    pub stale: Vec<Place>,
    pub is_repartitioned: bool,
}

impl Routes {
    /// `sockets` has each rail's device, and the queue pair that takes handshakes there.
    pub fn new<'a>(key: u64, sockets: impl Iterator<Item = (&'a Device, u32)>) -> Result<Self> {
        let mut ports = Vec::<Port>::new();
        for (device, qpn) in sockets {
            let adapter = ports.iter().filter(|port| !port.sources[0].0.is_local()).count() as u8;
            let contact = |it: Source| {
                (Contact { place: Place::of(device, &it), qpn, adapter, is_common: false }, it)
            };
            let sources: Vec<_> = device.sources()?.into_iter().map(contact).collect();
            if sources.is_empty() {
                let message = format!("{} has just lost its GID", device.name());
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
            ports.push(Port {
                device: device.clone(),
                sources,
                pkey_index: device.partition().index,
                manager: device.port_attributes().sm_lid,
                mbit: (device.rate_gbit().unwrap_or(0.0) * 1000.0) as u32,
                is_active: true,
                failure: None,
            });
        }
        if let [.., first, second] = &mut ports[..]
            && second.sources[0].0.adapter == 1
        {
            let is_apart = !first.sources[0].0.place.is_beside(&second.sources[0].0.place);
            let order = |port: &Port| (Reverse(port.mbit), port.device.name().to_owned());
            let common = if is_apart && order(second) < order(first) { second } else { first };
            common.sources.iter_mut().for_each(|(contact, _)| contact.is_common = true);
        }
        Ok(Self { address: publish(key, &ports), ports })
    }

    pub fn address(&self) -> Address {
        self.address
    }

    /// The rail that a peer is taken to be on until a route is settled.
    pub fn first_rail(&self, address: &Address) -> usize {
        let adapter = self.ports.iter().position(|port| !port.sources[0].0.is_local());
        self.on_host(address).map(|route| route.rail).or(adapter).unwrap_or(0)
    }

    pub fn on_host(&self, address: &Address) -> Option<Route> {
        let route = Route { rail: 0, local: self.address.local()?, remote: address.local()? };
        route.local.place.obstacle_to(&route.remote.place).is_none().then_some(route)
    }

    /// Every pairing of an adapter's GID here with a contact there.
    fn pairings(&self, address: &Address) -> impl Iterator<Item = Route> {
        let remotes = address.network();
        let locals = self.ports.iter().enumerate().flat_map(|(rail, port)| {
            port.sources.iter().filter(|it| !it.0.is_local()).map(move |it| (rail, it.0))
        });
        locals.flat_map(move |(rail, local)| {
            remotes.clone().map(move |remote| Route { rail, local, remote })
        })
    }

    fn is_possible(&self, route: &Route) -> bool {
        self.ports[route.rail].failure.is_none()
            && route.local.place.obstacle_to(&route.remote.place).is_none()
    }

    /// Whether either end has a choice, so that the two must agree on a route.
    pub fn has_choice(&self, address: &Address) -> bool {
        [address, &self.address].iter().any(|address| address.network().count() > 1)
    }

    /// The route between adapters, if neither end has a choice.
    pub fn sole(&self, address: &Address) -> Option<Route> {
        self.pairings(address)
            .find(|route| self.is_possible(route))
            .filter(|_| !self.has_choice(address))
    }

    /// The routes between adapters that may work, best first.
    pub fn candidates(&self, address: &Address) -> Vec<Route> {
        let mut routes: Vec<_> = self.pairings(address).filter(|it| self.is_possible(it)).collect();
        routes.sort_by_cached_key(|route| {
            let (port, prospect) = (&self.ports[route.rail], self.prospect(route));
            (!port.is_active, prospect == Prospect::Doubtful, Reverse(port.mbit), prospect)
        });
        routes.truncate(MOST_CANDIDATES);
        routes
    }

    fn prospect(&self, route: &Route) -> Prospect {
        let port = &self.ports[route.rail];
        let interface = port.find(&route.local.place).and_then(|it| it.1.interface.as_ref());
        match route.remote.place {
            remote if route.local.place.is_beside(&remote) => Prospect::Beside,
            Place::InfiniBand { manager, .. } if manager == port.manager => Prospect::Beside,
            Place::Roce { gid, .. }
                if interface.is_none_or(|it| it.has_route_to(address_of(gid))) =>
            {
                Prospect::Routed
            }
            _ => Prospect::Doubtful,
        }
    }

    /// Fails if no route between adapters can work.
    pub fn check(&self, address: &Address) -> Result<()> {
        if self.pairings(address).any(|route| self.is_possible(&route)) {
            return Ok(());
        }
        let mut failures =
            self.pairings(address).filter_map(|it| self.ports[it.rail].failure.clone());
        Err(failures.next().unwrap_or_else(|| {
            self.explain(address, |route| route.local.place.obstacle_to(&route.remote.place))
        }))
    }

    /// Why the peer seems to be out of reach, if every route between adapters is doubtful.
    pub fn doubt(&self, address: &Address) -> Option<Error> {
        // A port that is down has lost its routes too.
        let is_doubtful =
            |it: &Route| self.ports[it.rail].is_active && self.prospect(it) == Prospect::Doubtful;
        let mut routes = self.pairings(address).filter(|route| self.is_possible(route));
        routes.all(|route| is_doubtful(&route)).then(|| {
            self.explain(address, |route| {
                route.local.place.obstacle_to(&route.remote.place).or(Some(
                    match route.remote.place {
                        Place::InfiniBand { .. } => {
                            "on different fabrics, by their subnet managers"
                        }
                        _ => "on different networks, with no route from one to the other",
                    },
                ))
            })
        })
    }

    fn explain(&self, address: &Address, why: impl Fn(&Route) -> Option<&'static str>) -> Error {
        let mut text = String::new();
        for route in self.pairings(address).take(MOST_CANDIDATES) {
            let (name, why) =
                (self.ports[route.rail].device.name(), why(&route).unwrap_or_default());
            let (here, there, gap) = (
                route.local.place,
                route.remote.place,
                if text.is_empty() { "" } else { ". Also, " },
            );
            let _ = write!(text, "{gap}{name} ({here}) and the peer's port ({there}) are {why}");
        }
        Error::new(ErrorKind::Unavailable, text)
    }

    /// The way back for a packet that came in on `rail`, if there is one.
    pub fn reverse(&self, rail: usize, ends: Ends) -> Option<Route> {
        let route =
            Route { rail, local: self.ports[rail].find(&ends.to.place)?.0, remote: ends.from };
        self.is_possible(&route).then_some(route)
    }

    pub fn path(&self, route: &Route) -> Result<Path> {
        let port = &self.ports[route.rail];
        let (_, source) = port.find(&route.local.place).ok_or_else(|| {
            let message = format!("{} no longer has {}", port.device.name(), route.local.place);
            Error::new(ErrorKind::Unavailable, message)
        })?;
        Ok(port.device.path_from(source.entry.index, &route.remote.place.port(&port.device)))
    }

    /// For the program. `how` tells which end took it, or after what.
    pub fn choice(&self, route: &Route, how: &'static str) -> Choice {
        let why = match (self.prospect(route), route.local.place) {
            (_, Place::Host { .. }) => "the peer is on this host",
            (Prospect::Beside, _) => "the two ports are on one subnet",
            (Prospect::Routed, _) => "this port's interface has a route to the peer's",
            (Prospect::Doubtful, _) => "no port here is on the peer's subnet or has a route to it",
        };
        let [local, remote] =
            [route.local, route.remote].map(|it| it.place.port(&self.ports[route.rail].device));
        Choice { local, remote, why, how }
    }

    /// Why this rail carries nothing just now, if it is known not to.
    pub fn outage(&self, rail: usize) -> Option<Error> {
        let Port { device, is_active, failure, .. } = &self.ports[rail];
        let down =
            || Error::new(ErrorKind::Unavailable, format!("the link of {} is down", device.name()));
        failure.clone().or_else(|| (!is_active).then(down))
    }

    pub fn fail(&mut self, rail: usize, error: Error) {
        self.ports[rail].failure = Some(error);
    }

    /// Reads a port again.
    pub fn refresh(&mut self, rail: usize) -> Result<Option<Change>> {
        let port = &mut self.ports[rail];
        let (device, (first, _)) = (&port.device, &port.sources[0]);
        let now = device.context().port(device.port_number())?;
        // Until a port is active again its LID and its tables mean nothing.
        port.is_active = now.state == PortState::Active;
        if !port.is_active {
            return Ok(None);
        }
        let partition = device.refresh_partition()?;
        let facts = (now.lid, device.port_attributes().sm_lid, partition.key);
        let contact =
            |it: Source| (Contact { place: Place::new(device, &it, facts), ..*first }, it);
        let mut sources: Vec<_> = device.sources()?.into_iter().map(contact).collect();
        if sources.is_empty() {
            return Ok(None);
        }
        // Peers have the old address, and an unchanged one can go on being compared with it.
        let place_of =
            |contact: &Contact| port.sources.iter().position(|it| it.0.place.is_at(&contact.place));
        sources.sort_by_key(|(contact, _)| place_of(contact).unwrap_or(usize::MAX));

        let is_repartitioned =
            std::mem::replace(&mut port.pkey_index, partition.index) != partition.index;
        let is_kept = |(old, source): &(Contact, Source)| {
            !is_repartitioned && sources.iter().any(|it| (it.0, it.1.entry) == (*old, source.entry))
        };
        let stale = port.sources.iter().filter(|it| !is_kept(it)).map(|it| it.0.place).collect();
        (port.sources, port.manager) = (sources, now.sm_lid);
        self.address = publish(self.address.key, &self.ports);
        Ok(Some(Change { stale, is_repartitioned }))
    }
}

/// An address with each adapter's best GID. One adapter alone also gives its best on another subnet.
fn publish(key: u64, ports: &[Port]) -> Address {
    let (local, adapters): (Vec<_>, Vec<_>) =
        ports.iter().partition(|port| port.sources[0].0.is_local());
    let best = |ports: &[&Port], at: usize| ports.get(at).map(|port| port.sources[0].0);
    let second = best(&adapters, 1).or_else(|| {
        let ((first, _), rest) = adapters.first()?.sources.split_first()?;
        rest.iter().map(|it| it.0).min_by_key(|it| it.place.is_beside(&first.place))
    });
    Address::new(key, best(&local, 0), [best(&adapters, 0), second])
}
