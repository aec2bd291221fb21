//! The subnet as a picture: switches in rows by tier, and each leaf's hosts in a list below it.

use std::{
    collections::HashMap,
    fmt::{self, Display, Formatter},
};

use eagerlink::fabric::{Node, Port};

use super::{Drawing, is_switch};

const MARGIN: usize = 20;
const LINE: usize = 16;
/// The width of a character of the monospaced font, rounded up.
const CHARACTER: usize = 7;
const BOX_HEIGHT: usize = 24;
const GAP: usize = 14;
/// From the edge of a leaf to the names of its hosts.
const INDENT: usize = 26;
const LONGEST_NAME: usize = 36;
const LISTED_FINDINGS: usize = 25;
const PLAIN: &str = "#9aa5b1";
const INK: &str = "#1f2933";

fn escaped(text: impl Display) -> String {
    text.to_string().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// The start and the end of a long name, which is where hosts and their adapters differ.
fn short_name(node: Node<'_>) -> String {
    let name: Vec<_> = node.to_string().chars().collect();
    if name.len() <= LONGEST_NAME {
        return String::from_iter(name);
    }
    let half = LONGEST_NAME / 2;
    name[..half].iter().chain(&['…']).chain(&name[name.len() + 1 - half..]).collect()
}

struct Picture<'a, 't> {
    drawing: &'a Drawing<'t>,
    /// The title and the findings, each with its colour.
    heading: Vec<(String, &'static str)>,
    /// The top left corner of each box.
    corners: HashMap<Node<'t>, (usize, usize)>,
    box_width: usize,
    size: (usize, usize),
}

impl Drawing<'_> {
    pub fn svg(&self) -> impl Display {
        Picture::new(self)
    }
}

impl<'a, 't> Picture<'a, 't> {
    fn new(drawing: &'a Drawing<'t>) -> Self {
        let listed = drawing.findings.iter().take(LISTED_FINDINGS);
        let mut heading = vec![(drawing.title.clone(), INK)];
        heading.extend(listed.map(|finding| (finding.text.clone(), finding.mark.colour())));
        if let more @ 1.. = drawing.findings.len().saturating_sub(LISTED_FINDINGS) {
            heading.push((format!("and {more} more, which `eagerlink fabric errors` lists"), INK));
        }
        let characters = |text: &str| text.chars().count() * CHARACTER;
        let names = drawing.topology.nodes().map(|node| characters(&short_name(node)));
        let box_width = names.max().unwrap_or(0) + INDENT + 4 * CHARACTER;
        let columns = drawing.tiers.iter().map(Vec::len).max().unwrap_or(0);
        let text_width = heading.iter().map(|(text, _)| characters(text)).max().unwrap_or(0);
        let width = text_width.max(columns * (box_width + GAP));

        let mut picture =
            Self { drawing, heading, corners: HashMap::new(), box_width, size: (0, 0) };
        let mut top = MARGIN + (picture.heading.len() + 2) * LINE;
        let mut bottom = top;
        for tier in drawing.tiers.iter().rev() {
            for (index, &node) in tier.iter().enumerate() {
                let middle = MARGIN + (2 * index + 1) * width / (2 * tier.len());
                picture.corners.insert(node, (middle - box_width / 2, top));
            }
            let hosts = tier.iter().map(|&node| picture.host_ports(node).count()).max();
            bottom = top + BOX_HEIGHT + hosts.unwrap_or(0) * LINE;
            top = bottom + (width / 12).clamp(110, 600);
        }
        picture.size = (width + 2 * MARGIN, bottom + MARGIN);
        picture
    }

    /// The ports to list below `switch`, with their peers. Its own aggregation node is listed only
    /// if something is wrong with it.
    fn host_ports(&self, switch: Node<'t>) -> impl Iterator<Item = (Port<'t>, Port<'t>)> {
        let linked = switch.ports().filter_map(|port| Some((port, port.peer()?)));
        linked.filter(move |&(port, peer)| {
            let is_listed = peer.node().is_host() || self.drawing.finding(port).is_some();
            is_switch(switch) && !is_switch(peer.node()) && is_listed
        })
    }

    fn write_link(
        &self,
        f: &mut Formatter<'_>,
        [near, far]: [Port<'t>; 2],
        path: &str,
    ) -> fmt::Result {
        match self.drawing.finding(near) {
            Some(finding) => write!(f, r#"<path class="bad" stroke="{}""#, finding.mark.colour())?,
            None => write!(f, "<path")?,
        }
        let title = escaped(self.drawing.describe_link(near, far));
        writeln!(f, r#" d="{path}"><title>{title}</title></path>"#)
    }

    fn write_trunks(&self, f: &mut Formatter<'_>) -> fmt::Result {
        // Ports are spread along their box, so that parallel cables stay apart.
        let socket = |port: Port<'t>| {
            let &(left, top) = self.corners.get(&port.node())?;
            let along =
                self.box_width * usize::from(port.number()) / (port.node().ports().len() + 1);
            Some((top, left + along))
        };
        let mut links: Vec<_> = self.drawing.topology.links().collect();
        links.sort_by_key(|&[near, _]| self.drawing.finding(near).map(|finding| finding.mark));
        for ends in links {
            let [Some(a), Some(b)] = ends.map(socket) else { continue };
            let ((y1, x1), (y2, x2)) = (a.min(b), a.max(b));
            let path = match y1 == y2 {
                true => format!("M{x1} {y1}Q{} {} {x2} {y2}", x1.midpoint(x2), y1 - 3 * LINE),
                false => format!("M{x1} {}L{x2} {y2}", y1 + BOX_HEIGHT),
            };
            self.write_link(f, ends, &path)?;
        }
        Ok(())
    }

    fn write_node(&self, f: &mut Formatter<'_>, node: Node<'t>) -> fmt::Result {
        let ((left, top), width) = (self.corners[&node], self.box_width);
        let (spine, base) = (left + 8, top + BOX_HEIGHT);
        let mut previous = base;
        for (row, (port, host)) in self.host_ports(node).enumerate() {
            let y = base + row * LINE + 12;
            writeln!(f, r#"<path d="M{spine} {previous}V{y}"/>"#)?;
            self.write_link(f, [port, host], &format!("M{spine} {y}h14"))?;
            let style = self.drawing.finding(port).map_or(String::new(), |finding| {
                format!(r#" fill="{}" font-weight="bold""#, finding.mark.colour())
            });
            let (number, name) = (port.number(), escaped(short_name(host.node())));
            writeln!(
                f,
                r#"<text x="{}" y="{}"{style}>{number} {name}</text>"#,
                left + INDENT,
                y + 4
            )?;
            previous = y;
        }
        let mark = self.drawing.node_mark(node);
        let (stroke, thickness) = mark.map_or(("#52606d", 1), |mark| (mark.colour(), 3));
        write!(f, r#"<rect x="{left}" y="{top}" width="{width}" height="{BOX_HEIGHT}" rx="4" "#)?;
        write!(f, r##"fill="#e4ecf4" stroke="{stroke}" stroke-width="{thickness}">"##)?;
        writeln!(f, "<title>{} {:#018x}</title></rect>", escaped(node), node.guid())?;
        let (x, y, name) = (left + width / 2, top + 16, escaped(short_name(node)));
        writeln!(f, r#"<text x="{x}" y="{y}" text-anchor="middle">{name}</text>"#)
    }
}

impl Display for Picture<'_, '_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (width, height) = self.size;
        write!(f, r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" "#)?;
        write!(f, r#"viewBox="0 0 {width} {height}" fill="{INK}" "#)?;
        writeln!(f, r#"font-family="monospace" font-size="11">"#)?;
        writeln!(
            f,
            "<style>path{{fill:none}} path:not(.bad){{stroke:{PLAIN}}} .bad{{stroke-width:3}}</style>"
        )?;
        writeln!(f, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
        for (row, (text, colour)) in self.heading.iter().enumerate() {
            let y = MARGIN + row * LINE + 8;
            writeln!(f, r#"<text x="{MARGIN}" y="{y}" fill="{colour}">{}</text>"#, escaped(text))?;
        }
        self.write_trunks(f)?;
        self.drawing.tiers.iter().flatten().try_for_each(|&node| self.write_node(f, node))?;
        writeln!(f, "</svg>")
    }
}
