//! `eagerlink fabric discover`.

use eagerlink::{
    Result,
    fabric::{Failure, Node, NodeKind, SlowCause, Sweep, Topology},
};
use serde_json::json;

use super::{
    describe::{
        count, failure_json, first_lid, guid, node_json, or_dash, port_details_json, slow_link_json,
    },
    drawing::Drawing,
    flags::{CounterArgs, SubnetArgs},
    output::warn_about,
};
use crate::common::{List, Output, OutputFile, Table, usage, warn};

/// List the nodes and links, in the format of ibnetdiscover, or draw them
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print a table of the nodes instead
    #[arg(long)]
    list: bool,
    /// Write a graph for Graphviz, with bad links marked [default: to standard output]
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    dot: Option<OutputFile>,
    /// Draw the subnet by tiers, with bad links marked [default: to standard output]
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    svg: Option<OutputFile>,
    #[command(flatten)]
    counters: CounterArgs,
    #[command(flatten)]
    subnet: SubnetArgs,
}

pub fn run(args: &Args, out: &Output) -> Result<bool> {
    let drawings = [&args.dot, &args.svg].into_iter().flatten();
    let on_stdout = drawings.clone().filter(|path| path.is_stdout()).count();
    if on_stdout + usize::from(args.list) > 1 {
        return Err(usage("only one of --list, --dot and --svg can go to standard output"));
    }
    let criteria = args.counters.load()?;
    let (topology, client) = args.subnet.load()?;
    let sweep = client
        .filter(|_| drawings.clone().count() > 0)
        .map(|mut client| criteria.sweep(&mut client, topology.ports()))
        .transpose()?;
    warn_about(&topology);
    let unread = sweep.as_ref().map_or(&[][..], Sweep::failures);
    unread.iter().for_each(warn);
    let is_complete = topology.is_complete() && unread.is_empty();
    let summary = summary(&topology, is_complete);
    if sweep.is_none() {
        args.counters.warn_if_given("only a drawing of the live subnet reads counters");
    }

    let drawing = || Drawing::new(&topology, sweep.as_ref(), &criteria.thresholds, summary.clone());
    if let Some(path) = &args.dot {
        path.write(|file| write!(file, "{}", drawing().dot()))?;
    }
    if let Some(path) = &args.svg {
        path.write(|file| write!(file, "{}", drawing().svg()))?;
    }
    if out.is_json() {
        report_json(&topology, unread, is_complete, out)?;
    } else if args.list {
        out.text(format_args!("{}\n{summary}", table(&topology)))?;
    } else if drawings.count() == 0 {
        out.text(&topology)?;
    } else if on_stdout == 0 {
        out.text(&summary)?;
    }
    Ok(is_complete)
}

fn number_of(topology: &Topology, kind: NodeKind) -> usize {
    topology.nodes().filter(|node| node.kind() == kind).count()
}

fn summary(topology: &Topology, is_complete: bool) -> String {
    let routers = number_of(topology, NodeKind::Router);
    let parts = [
        Some(count(number_of(topology, NodeKind::Switch), "switch", "switches")),
        Some(count(number_of(topology, NodeKind::Ca), "CA", "CAs")),
        (routers > 0).then(|| count(routers, "router", "routers")),
        Some(count(topology.links().count(), "link", "links")),
        (!is_complete).then(|| "incomplete".to_owned()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn table(topology: &Topology) -> Table {
    let mut table = Table::new(["type", "guid", "lid", "ports", "links", "description"]);
    for node in topology.nodes() {
        table.row([
            node.kind().to_string(),
            guid(node.guid()),
            or_dash(first_lid(node)),
            node.ports().len().to_string(),
            node.ports().filter_map(|port| port.peer()).count().to_string(),
            node.description().to_owned(),
        ]);
    }
    table
}

fn report_json<'t>(
    topology: &'t Topology,
    unread: &[Failure<'t>],
    is_complete: bool,
    out: &Output,
) -> Result<()> {
    let with_ports = |node: Node<'_>| {
        let cabled = node.ports().filter(|port| port.peer().is_some());
        let mut object = node_json(node);
        object["ports"] = cabled.map(port_details_json).collect();
        object
    };
    let slow_links = topology.slow_links();
    let slow_links = slow_links.iter().filter(|link| link.cause != SlowCause::Policy);
    let object = json!({
        "summary": {
            "switches": number_of(topology, NodeKind::Switch),
            "cas": number_of(topology, NodeKind::Ca),
            "routers": number_of(topology, NodeKind::Router),
            "links": topology.links().count(),
        },
        "complete": is_complete,
        "warnings": topology.warnings(),
        "skipped_lines": topology.skipped_lines(),
        "query_failures": topology.failures().len() + unread.len(),
    });
    let failures = topology.failures().chain(unread.iter().cloned());
    let lists = [
        List::new("failures", failures.map(|failure| failure_json(&failure))),
        List::new("slow_links", slow_links.map(slow_link_json)),
        List::new("nodes", topology.nodes().map(with_ports)),
    ];
    out.report_with_lists(&object, &lists, "")
}
