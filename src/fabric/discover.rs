//! Exploring a subnet breadth first by directed routes, and reading one node.

use std::collections::HashMap;

use super::{
    Client, DirectedPath, NodeKind, PortState, Topology,
    mad::{Address, Answer, Data, NodeInfo, PortInfo, Query, SwitchInfo, node_description},
    model::{FailureData, MAX_NODES, Model, NodeData, PortId},
};
use crate::{
    Error, ErrorKind, Result,
    units::{Lid, not_allowed},
};

impl Client {
    /// Finds every node and link. This needs no subnet manager.
    ///
    /// # Errors
    ///
    /// Only if the local port fails. See [`Topology::failures`] for the rest.
    pub fn discover(&mut self) -> Result<Topology> {
        self.begin("discovering the subnet");
        let mut survey = Survey::default();
        let origin = survey.start(self, Address::Directed(DirectedPath::default()))?;
        let mut frontier = vec![origin.node];
        while !frontier.is_empty() {
            survey.read_details(self)?;
            frontier = survey.cross_links(self, &frontier)?;
        }
        survey.read_details(self)?;
        Ok(survey.model.finish())
    }

    /// Reads the node at `lid` and all of its ports, as a topology of one node without links.
    ///
    /// A multi-plane subnet need not deliver such queries by LID, so a LID that does not answer is
    /// looked for by directed routes.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](ErrorKind::TimedOut) if no node answers there.
    pub fn inspect_lid(&mut self, lid: Lid) -> Result<Topology> {
        if !lid.is_unicast() {
            return Err(not_allowed(lid, "unicast LID", "1 to 49151"));
        }
        let silence = match self.inspect(Address::Lid(lid.get())) {
            Err(error) if error.kind() == ErrorKind::TimedOut => error,
            answered => return answered,
        };
        let subnet = self.discover().ok();
        let owner = subnet.as_ref().and_then(|subnet| subnet.port_with_lid(lid));
        self.inspect_path(owner.and_then(|port| port.node().directed_path()).ok_or(silence)?)
    }

    /// As [`Client::inspect_lid`], for the node at the end of `path`.
    pub fn inspect_path(&mut self, path: &DirectedPath) -> Result<Topology> {
        self.inspect(Address::Directed(path.clone()))
    }

    fn inspect(&mut self, address: Address) -> Result<Topology> {
        self.begin("reading ports");
        let mut survey = Survey::default();
        let entry = survey.start(self, address.clone())?;
        let node = &survey.model.nodes[entry.node];
        if !node.is_switch() {
            let others = (1..=node.port_count()).filter(|&number| number != entry.number);
            others.for_each(|number| survey.want(0, Query::PortInfo(address.clone(), number)));
        }
        survey.read_details(self)?;
        Ok(survey.model.finish())
    }
}

#[derive(Default)]
struct Survey {
    model: Model,
    by_guid: HashMap<u64, usize>,
    /// The queries for the next batch, and the node that each is about.
    wanted: Vec<Query>,
    subjects: Vec<usize>,
}

impl Survey {
    /// Meets the first node, and returns the port by which it was entered.
    fn start(&mut self, client: &mut Client, address: Address) -> Result<PortId> {
        let query = [Query::NodeInfo(address.clone())];
        let answer = client.ask(&query)?[0];
        let info = node_info(&query[0], answer).map_err(|reason| {
            let advice = match address {
                Address::Lid(_) => "check that the LID is assigned, or try a directed route",
                Address::Directed(_) => "check each port on the route, and the M_Key if one is set",
            };
            let kind = if answer.is_ok() { ErrorKind::PeerFailed } else { ErrorKind::TimedOut };
            Error::new(kind, format!("on {}, the {reason}; {advice}", client.device()))
        })?;
        let port = PortId { node: self.add_node(&info, &address), number: info.local_port };
        self.enter(port, &info, address);
        self.model.origin = Some(port);
        Ok(port)
    }

    fn want(&mut self, node: usize, query: Query) {
        self.wanted.push(query);
        self.subjects.push(node);
    }

    fn fail(&mut self, node: usize, port: Option<u8>, reason: String) {
        self.model.failures.push(FailureData { node, port, reason });
    }

    fn add_node(&mut self, info: &NodeInfo, address: &Address) -> usize {
        let index = self.model.nodes.len();
        let mut node = NodeData::new(info.kind, info.guid, info.port_count);
        (node.system_guid, node.vendor_id) = (info.system_guid, info.vendor_id);
        node.device_id = info.device_id;
        if let Address::Directed(path) = address {
            node.path = Some(path.clone());
        }
        self.want(index, Query::NodeDescription(address.clone()));
        if node.is_switch() {
            node.ports[0].guid = info.port_guid;
            self.want(index, Query::SwitchInfo(address.clone()));
            for number in 0..=info.port_count {
                self.want(index, Query::PortInfo(address.clone(), number));
            }
        }
        self.model.nodes.push(node);
        self.by_guid.insert(info.guid, index);
        index
    }

    /// An adapter is asked only about the port by which it was reached.
    fn enter(&mut self, port: PortId, info: &NodeInfo, address: Address) {
        if info.kind != NodeKind::Switch {
            self.model[port].guid = info.port_guid;
            self.want(port.node, Query::PortInfo(address, port.number));
        }
    }

    /// Looks through each unexplored port of `frontier`, and returns the switches that are new.
    fn cross_links(&mut self, client: &mut Client, frontier: &[usize]) -> Result<Vec<usize>> {
        let mut exits = Vec::new();
        for exit in frontier.iter().flat_map(|&node| self.exits(node)).collect::<Vec<_>>() {
            match self.model.nodes[exit.node].path.as_ref().and_then(|path| path.then(exit.number))
            {
                Some(path) => exits.push((exit, Address::Directed(path))),
                None => {
                    let reason = "its neighbour is more than 63 hops away".to_owned();
                    self.fail(exit.node, Some(exit.number), reason);
                }
            }
        }
        let queries: Vec<_> = exits.iter().map(|(_, to)| Query::NodeInfo(to.clone())).collect();
        let answers = client.ask(&queries)?;
        let known = self.model.nodes.len();
        for (((exit, address), query), answer) in exits.into_iter().zip(&queries).zip(answers) {
            let linked = node_info(query, answer).and_then(|info| self.link(exit, &info, address));
            // A port whose own state could not be read is reported already, and may well be down.
            if let (Err(reason), Some(_)) = (linked, self.model[exit].state) {
                self.fail(
                    exit.node,
                    Some(exit.number),
                    format!("the link is up, but the {reason}"),
                );
            }
        }
        let new = known..self.model.nodes.len();
        Ok(new.filter(|&node| self.model.nodes[node].is_switch()).collect())
    }

    fn exits(&self, node: usize) -> impl Iterator<Item = PortId> {
        let ports =
            (1..=self.model.nodes[node].port_count()).map(move |number| PortId { node, number });
        ports.filter(|&port| {
            let data = &self.model[port];
            self.model.is_reached(port)
                && data.peer.is_none()
                && data.state != Some(PortState::Down)
        })
    }

    fn link(&mut self, exit: PortId, info: &NodeInfo, address: Address) -> Result<(), String> {
        if info.local_port == 0 {
            return Err("neighbour says that the cable ends at its port 0".to_owned());
        }
        let node = match self.by_guid.get(&info.guid) {
            Some(&node) => node,
            None if self.model.nodes.len() < MAX_NODES => self.add_node(info, &address),
            None => return Err(format!("subnet has more than {MAX_NODES} nodes")),
        };
        let entry = PortId { node, number: info.local_port };
        let known = &self.model.nodes[node];
        let is_same_node = (known.kind, known.port_count()) == (info.kind, info.port_count);
        let was_reached = is_same_node && self.model.is_reached(entry);
        if !is_same_node || !self.model.connect(exit, entry) {
            return Err(format!("neighbour has GUID {:#018x}, as another node does", info.guid));
        }
        if !was_reached {
            self.enter(entry, info, address);
        }
        Ok(())
    }

    /// Sends the queries that new nodes and ports have called for.
    fn read_details(&mut self, client: &mut Client) -> Result<()> {
        let queries = std::mem::take(&mut self.wanted);
        let subjects = std::mem::take(&mut self.subjects);
        let answers = client.ask(&queries)?;
        // A switch's port 0 comes just before its other ports.
        let mut port0: Option<(usize, Data)> = None;
        let (mut unsure, mut vendor_queries) = (Vec::new(), Vec::new());
        for ((query, node), answer) in queries.into_iter().zip(subjects).zip(answers) {
            let subject = &mut self.model.nodes[node];
            match (query, answer) {
                (Query::NodeDescription(_), Ok(data)) => {
                    subject.description = node_description(&data)
                }
                (Query::SwitchInfo(_), Ok(data)) => {
                    subject.enhanced_port0 = SwitchInfo::decode(&data).enhanced_port0;
                }
                (Query::PortInfo(address, number), Ok(data)) => {
                    if number == 0 || !subject.is_switch() {
                        port0 = Some((node, data));
                    }
                    let capabilities = port0.as_ref().filter(|(owner, _)| *owner == node);
                    let info = PortInfo::decode(&data, capabilities.map(|(_, data)| data));
                    if number > 0 && info.may_be_fdr10(subject.vendor_id, subject.device_id) {
                        unsure.push((PortId { node, number }, info));
                        vendor_queries.push(Query::VendorPortInfo(address, number));
                    }
                    self.record(PortId { node, number }, &info);
                }
                (query, Err(cause)) => {
                    let port =
                        if let Query::PortInfo(_, number) = query { Some(number) } else { None };
                    self.fail(node, port, format!("the {query} {cause}"));
                }
                (_, Ok(_)) => {}
            }
        }
        // Firmware without the vendor's attribute refuses it, and then the link is QDR.
        for ((port, mut info), answer) in unsure.into_iter().zip(client.ask(&vendor_queries)?) {
            if let Ok(data) = answer {
                info.add_fdr10(&data);
                self.record(port, &info);
            }
        }
        Ok(())
    }

    fn record(&mut self, port: PortId, info: &PortInfo) {
        let data = &mut self.model[port];
        (data.lid, data.lmc) = (info.lid, info.lmc);
        (data.state, data.physical_state) = (info.state, info.physical_state);
        (data.rate, data.supported, data.enabled) = (info.rate, info.supported, info.enabled);
    }
}

/// The node that answered `query`, or what went wrong, to follow "the".
pub(super) fn node_info(query: &Query, answer: Answer) -> Result<NodeInfo, String> {
    let data = answer.map_err(|cause| format!("{query} {cause}"))?;
    NodeInfo::decode(&data).ok_or_else(|| format!("{query} got an impossible type or port number"))
}
