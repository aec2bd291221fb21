//! Nodes, ports, counters and routes in words and in JSON, the same for every command.

use std::fmt::Display;

use eagerlink::fabric::{
    Counter, Failure, Node, Outcome, Port, PortState, Reading, SlowCause, SlowLink, Thresholds,
    Trace,
};
use serde_json::{Value, json};

/// A string, because many readers of JSON round integers this large.
pub fn guid(guid: u64) -> String {
    format!("{guid:#018x}")
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

pub fn or_null(value: Option<impl Display>) -> Value {
    value.map(|value| value.to_string()).into()
}

/// `1 link`, `2 links`.
pub fn count(number: usize, singular: &str, plural: &str) -> String {
    format!("{number} {}", if number == 1 { singular } else { plural })
}

/// The fields of two objects in one.
pub fn joined(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}

pub fn node_json(node: Node<'_>) -> Value {
    json!({
        "description": node.description(),
        "type": node.kind().to_string(),
        "guid": guid(node.guid()),
        "system_guid": guid(node.system_guid()),
        "vendor_id": node.vendor_id(),
        "device_id": node.device_id(),
        "lid": first_lid(node),
        "port_count": node.ports().len(),
        "directed_path": or_null(node.directed_path()),
    })
}

pub fn first_lid(node: Node<'_>) -> Option<u16> {
    node.ports().find_map(Port::lid).map(|lid| lid.get())
}

/// What names a port.
pub fn port_json(port: Port<'_>) -> Value {
    json!({
        "node": port.node().description(),
        "guid": guid(port.node().guid()),
        "lid": port.lid().map(|lid| lid.get()),
        "port": port.number(),
    })
}

/// A port, and the other end of its cable.
pub fn link_json(port: Port<'_>) -> Value {
    joined(port_json(port), json!({ "peer": port.peer().map(port_json) }))
}

/// A port within its node.
pub fn port_details_json(port: Port<'_>) -> Value {
    json!({
        "port": port.number(),
        "state": or_null(port.state()),
        "physical_state": or_null(port.physical_state()),
        "rate": or_null(port.rate()),
        "guid": (port.guid() != 0).then(|| guid(port.guid())),
        "lid": port.lid().map(|lid| lid.get()),
        "lmc": port.lmc(),
        "peer": port.peer().map(port_json),
    })
}

pub fn failure_json(failure: &Failure<'_>) -> Value {
    json!({
        "node": failure.node().description(),
        "guid": guid(failure.node().guid()),
        "port": failure.port().map(Port::number),
        "reason": failure.reason(),
    })
}

/// A port with its LID, since descriptions need not be unique.
pub fn place(port: Port<'_>) -> String {
    let name = if port.number() == 0 { port.node().to_string() } else { port.to_string() };
    port.lid().map_or_else(|| name.clone(), |lid| format!("{name} (LID {lid})"))
}

pub fn nonzero(reading: &Reading<'_>) -> impl Iterator<Item = Counter> {
    Counter::ALL.iter().copied().filter(|&counter| reading.count(counter) > 0)
}

pub fn counts_json(reading: &Reading<'_>, counters: impl Iterator<Item = Counter>) -> Value {
    counters.map(|counter| (counter.name(), reading.count(counter))).collect()
}

pub fn counts_text(reading: &Reading<'_>, counters: impl Iterator<Item = Counter>) -> String {
    let one = |counter| {
        let note = if reading.is_saturated(counter) { " (saturated)" } else { "" };
        format!("{counter}={}{note}", reading.count(counter))
    };
    counters.map(one).collect::<Vec<_>>().join(" ")
}

/// A port, with its counters that have reached their thresholds.
pub fn bad_port_json(reading: &Reading<'_>, thresholds: &Thresholds) -> Value {
    let exceeded = || reading.exceeded(thresholds);
    let totals = exceeded().map(|counter| (counter.name(), reading.total(counter)));
    let saturated = exceeded().filter(|&counter| reading.is_saturated(counter));
    let counters = json!({
        "counters": counts_json(reading, exceeded()),
        "totals": totals.collect::<Value>(),
        "saturated": saturated.map(Counter::name).collect::<Value>(),
    });
    joined(link_json(reading.port()), counters)
}

/// The name of a slow link's cause, and what to make of it.
pub fn slow_cause(link: &SlowLink<'_>) -> (&'static str, &'static str) {
    match link.cause {
        SlowCause::Training => ("training", "it trained low: suspect the cable"),
        SlowCause::Configuration => ("configuration", "an end has that rate disabled"),
        SlowCause::Policy => ("policy", "that rate is disabled on most links"),
        _ => ("unknown", "it is slower than most links"),
    }
}

pub fn slow_link_json(link: &SlowLink<'_>) -> Value {
    let rates = json!({
        "rate": link.rate.to_string(),
        "expected_rate": link.expected.to_string(),
        "cause": slow_cause(link).0,
    });
    joined(link_json(link.ends[0]), rates)
}

/// The port that a route was sent to and could not leave by.
pub fn blocked_port<'t>(trace: &Trace<'t>) -> Option<Port<'t>> {
    match trace.outcome() {
        Outcome::NoLink { port, .. } | Outcome::InactiveLink { port, .. } => {
            trace.last_node().port(port)
        }
        _ => None,
    }
}

/// The name of a trace's outcome, and a clause that says how the route ends.
pub fn outcome(trace: &Trace<'_>) -> (&'static str, String) {
    let (node, lid) = (trace.last_node(), trace.lid());
    let hops = count(trace.hops().len(), "hop", "hops");
    match trace.outcome() {
        Outcome::Delivered => {
            match trace.minimal_hops().filter(|&least| least < trace.hops().len()) {
                Some(least) => ("delivered", format!("arrives in {hops}, where {least} would do")),
                None => ("delivered", format!("arrives in {hops}")),
            }
        }
        Outcome::Loop => ("loop", format!("loops: it is back at {node} after {hops}")),
        Outcome::NoRoute => {
            ("no_route", format!("ends at {node}, which has no entry for LID {lid}"))
        }
        Outcome::NoLink { port, .. } => {
            let states = blocked_port(trace).map(|port| (port.state(), port.physical_state()));
            let trouble = match states {
                None => "does not exist".to_owned(),
                Some((Some(PortState::Down), Some(physical))) => format!("is down ({physical})"),
                Some((Some(_), Some(_))) => "leads to a node that does not answer".to_owned(),
                Some(_) => "has no link".to_owned(),
            };
            ("no_link", format!("ends at {node} port {port}, which {trouble}"))
        }
        Outcome::InactiveLink { port, .. } => (
            "inactive_link",
            format!("ends at {node} port {port}, whose link no subnet manager has activated"),
        ),
        Outcome::WrongNode => {
            ("wrong_node", format!("ends at {node}, which does not have LID {lid}"))
        }
        _ => ("unknown", format!("cannot be followed past {node}, whose entry was not read")),
    }
}
