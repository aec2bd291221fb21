//! `eagerlink fabric ports`.

use eagerlink::{
    Result,
    fabric::{DirectedPath, Node, Port, Topology},
    units::Lid,
};
use serde_json::{Value, json};

use super::{
    describe::{failure_json, guid, joined, node_json, or_dash, place, port_details_json},
    flags::SubnetArgs,
    output::warn_about,
};
use crate::common::{Output, Table, printable, usage};

/// Show the state of each port of one node
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The node's LID
    #[arg(long, conflicts_with = "path")]
    lid: Option<Lid>,
    /// A directed route to the node, such as 0,1,5; 0 is the local node
    #[arg(long, value_name = "ROUTE", default_value = "0")]
    path: DirectedPath,
    #[command(flatten)]
    subnet: SubnetArgs,
}

pub fn run(args: &Args, out: &Output) -> Result<bool> {
    let is_live = args.subnet.topology.is_none();
    let names = args.subnet.names()?;
    let mut topology = match (&args.subnet.topology, args.lid) {
        (Some(file), _) => Topology::read(file)?,
        (None, Some(lid)) => args.subnet.client()?.inspect_lid(lid)?,
        (None, None) => args.subnet.client()?.inspect_path(&args.path)?,
    };
    topology.rename(&names);
    let node = match args.lid {
        _ if is_live => follow(&topology, &DirectedPath::default())?,
        Some(lid) => {
            let port = topology.port_with_lid(lid);
            port.ok_or_else(|| usage(format!("no port in the file has LID {lid}")))?.node()
        }
        None => follow(&topology, &args.path)?,
    };
    warn_about(&topology);

    // An adapter's other ports may be in another subnet, where their LIDs mean something else.
    let is_ours = |port: &Port<'_>| topology.ports().any(|ours| ours == *port);
    let lid = node.ports().filter(is_ours).find_map(Port::lid);
    let mut table = Table::new(["port", "state", "physical", "rate", "remarks"]);
    for port in node.ports() {
        let remarks = match (port.peer(), port.lid()) {
            (Some(peer), _) => format!("cabled to {}", place(peer)),
            _ if is_live && port.state().is_none() => "no answer".to_owned(),
            (None, Some(lid)) if !is_ours(&port) => format!("LID {lid}, perhaps of another subnet"),
            _ => String::new(),
        };
        let (state, physical) = (or_dash(port.state()), or_dash(port.physical_state()));
        table.row([port.number().to_string(), state, physical, or_dash(port.rate()), remarks]);
    }
    let json = json!({
        "node": joined(node_json(node), json!({ "lid": lid.map(Lid::get) })),
        "ports": node.ports().map(port_details_json).collect::<Value>(),
        "complete": node.is_complete(),
        "skipped_lines": topology.skipped_lines(),
        "query_failures": topology.failures().len(),
        "failures": topology.failures().map(|failure| failure_json(&failure)).collect::<Value>(),
    });
    let (kind, guid, lid) = (node.kind(), guid(node.guid()), or_dash(lid));
    out.report(
        &json,
        format_args!("{kind} {}, GUID {guid}, LID {lid}\n\n{table}", printable(node)),
    )?;
    Ok(node.is_complete())
}

fn follow<'t>(topology: &'t Topology, path: &DirectedPath) -> Result<Node<'t>> {
    let origin = topology.origin();
    let origin =
        origin.ok_or_else(|| usage("the file does not say where it was made; use --lid"))?;
    path.ports().iter().try_fold(origin.node(), |node, &number| {
        let peer = node.port(number).and_then(|port| port.peer());
        let peer =
            peer.ok_or_else(|| usage(format!("in the file, {node} has no link at port {number}")))?;
        Ok(peer.node())
    })
}
