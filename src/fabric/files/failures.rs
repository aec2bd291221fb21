//! What the failed queries in a tool's output have cost the topology that follows them.

use super::{Lines, noise::Complaint};
use crate::fabric::model::{FailureData, Model, PortId, lids};

const NODE_DESCRIPTION: u16 = 0x10;
const NODE_INFO: u16 = 0x11;
const PORT_INFO: u16 = 0x15;
/// A device that lacks a vendor's attribute refuses it, which is no failure.
const FIRST_VENDOR_ATTRIBUTE: u16 = 0xff00;

/// Records each failed query whose answer the file lacks. Routes start at the node `origin`.
pub(super) fn record(model: &mut Model, origin: Option<usize>, lines: &Lines<'_>) {
    let mut is_assigned = vec![false; 1 << 16];
    for port in model.endpoints() {
        lids(model[port].lid, model[port].lmc).for_each(|lid| is_assigned[usize::from(lid)] = true);
    }
    let mut unplaced = Vec::new();
    for (complaint, &line) in &lines.messages.complaints {
        match (complaint, origin) {
            (Complaint::Route { attribute: Some((FIRST_VENDOR_ATTRIBUTE.., _)), .. }, _) => {}
            (Complaint::Route { ports, attribute }, Some(origin)) => {
                if let Err((node, port)) = find_answer(model, origin, ports, *attribute) {
                    let reason = lines.locate(line, "a query got no answer when the file was made");
                    model.failures.push(FailureData { node, port, reason });
                }
            }
            (Complaint::Lid(lid), _) if is_assigned[usize::from(*lid)] => {}
            _ => unplaced.push(line),
        }
    }
    if let Some(&line) = unplaced.iter().min() {
        model.is_partial = true;
        model.warn(lines.locate(line, "the tool reports a failure, so nodes may be missing"));
    }
}

/// Fails with the node, and perhaps the port, at which the answer is missing.
fn find_answer(
    model: &Model,
    origin: usize,
    ports: &[u8],
    attribute: Option<(u16, u32)>,
) -> Result<(), (usize, Option<u8>)> {
    let port = |node: usize, number: u8| model.nodes[node].ports.get(usize::from(number));
    let cross = |node, &number: &u8| match port(node, number).and_then(|port| port.peer) {
        Some(PortId { node, .. }) => Ok(node),
        None => Err((node, Some(number))),
    };
    let node = ports.iter().try_fold(origin, cross)?;
    match attribute {
        None | Some((NODE_INFO, _)) => Ok(()),
        Some((NODE_DESCRIPTION, _)) if !model.nodes[node].description.is_empty() => Ok(()),
        Some((PORT_INFO, 0)) if model.nodes[node].ports.iter().any(|port| port.lid != 0) => Ok(()),
        Some((PORT_INFO, number @ 1..=255)) => cross(node, &(number as u8)).map(drop),
        Some(_) => Err((node, None)),
    }
}
