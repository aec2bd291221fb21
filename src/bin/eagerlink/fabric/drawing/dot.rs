//! The subnet as a graph for Graphviz.

use std::{
    collections::HashMap,
    fmt::{self, Display},
};

use eagerlink::fabric::Node;

use super::{Drawing, is_switch};

/// A quoted string. Graphviz gives a meaning to backslashes and to HTML entities.
fn quoted(text: impl Display) -> String {
    let text = text.to_string().replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    format!("\"{text}\"")
}

impl Drawing<'_> {
    pub fn dot(&self) -> impl Display {
        fmt::from_fn(|f| self.write_dot(f))
    }

    fn write_dot(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Neither descriptions nor, in a broken subnet, GUIDs are unique.
        let ids: HashMap<Node<'_>, usize> = self.topology.nodes().zip(0..).collect();
        writeln!(f, "graph fabric {{")?;
        writeln!(f, "  graph [label={}, labelloc=t, ranksep=1.5];", quoted(&self.title))?;
        writeln!(f, "  edge [color=\"#9aa5b1\"];")?;
        for node in self.topology.nodes() {
            let shape = if is_switch(node) { "box" } else { "ellipse" };
            write!(f, "  n{} [label={}, shape={shape}", ids[&node], quoted(node))?;
            if let Some(mark) = self.node_mark(node) {
                write!(f, ", color=\"{}\", penwidth=3", mark.colour())?;
            }
            writeln!(f, ", tooltip=\"{:#018x}\"];", node.guid())?;
        }
        let mut height = HashMap::new();
        for (level, tier) in self.tiers.iter().enumerate() {
            write!(f, "  {{ rank=same;")?;
            tier.iter().try_for_each(|node| write!(f, " n{};", ids[node]))?;
            writeln!(f, " }}")?;
            height.extend(tier.iter().map(|&node| (node, level)));
        }
        for mut ends in self.topology.links() {
            // dot puts the first end of an edge above the second.
            ends.sort_by_key(|end| height.get(&end.node()));
            let [lower, upper] = ends;
            let tooltip = quoted(self.describe_link(upper, lower));
            write!(f, "  n{} -- n{} [tooltip={tooltip}", ids[&upper.node()], ids[&lower.node()])?;
            if let Some(finding) = self.finding(upper) {
                let (colour, tail, head) = (finding.mark.colour(), upper.number(), lower.number());
                write!(f, ", color=\"{colour}\", penwidth=3, taillabel={tail}, headlabel={head}")?;
            }
            writeln!(f, "];")?;
        }
        writeln!(f, "}}")
    }
}
