//! The output of `ibnetdiscover -p`: a line for each port, node after node, highest port first.
//!
//! ```text
//! SW  2  8 0x0000000000000020 4x SDR                                   'leaf'
//! SW  2  7 0x0000000000000020 4x HDR - CA  1  1 0x0000000000000011 ( 'leaf' - 'node1' )
//! ```

use super::{
    Lines,
    port_rows::{End, Row, Rows},
    scan::{self, Scan, physical_port},
};
use crate::{
    Result,
    fabric::{
        NodeKind,
        model::{Model, printable},
    },
};

const KINDS: [(&str, NodeKind); 3] =
    [("SW", NodeKind::Switch), ("CA", NodeKind::Ca), ("RT", NodeKind::Router)];

pub(super) fn recognises(line: &str) -> bool {
    let mut scan = Scan(line);
    scan.one_of(&KINDS).and_then(|_| scan.decimal::<u64>()).and_then(|_| scan.until("0x")).is_some()
}

fn end(scan: &mut Scan<'_>) -> Option<End> {
    let (kind, lid, number) = (scan.one_of(&KINDS)?, scan.decimal()?, scan.decimal()?);
    let number = physical_port(number)?;
    Some(End { kind, lid, number, guid: scan.hex()?, description: String::new() })
}

fn row(text: &str, line: usize) -> Option<Row> {
    let mut scan = Scan(text);
    let mut near = end(&mut scan)?;
    let rate = scan::rate(scan.word()?, scan.word()?)?;
    if scan.literal("'").is_some() {
        near.description = printable(scan.0.strip_suffix('\'')?);
        return Some(Row { line, near, state: None, rate: None, far: None });
    }
    scan.literal("-")?;
    let mut far = end(&mut scan)?;
    scan.literal("(")?;
    scan.literal("'")?;
    let names = scan.0.strip_suffix(')')?.trim_end().strip_suffix('\'')?;
    let (near_name, far_name) = names.split_once("' - '")?;
    (near.description, far.description) = (printable(near_name), printable(far_name));
    Some(Row { line, near, state: None, rate, far: Some(far) })
}

pub(super) fn read(lines: &mut Lines<'_>) -> Result<Model> {
    let mut rows = Rows::default();
    while lines.advance()? {
        match row(lines.text(), lines.number()) {
            Some(row) => rows.push(lines, row)?,
            None => lines.skip_foreign("a line of `ibnetdiscover -p`")?,
        }
    }
    let (is_excerpt, is_cut) = (is_excerpt(&rows.rows), stops_inside_a_switch(&rows.rows));
    let (mut assembly, origin) = rows.assemble(lines)?;
    if is_excerpt {
        assembly.allow_one_sided_links(lines, "the file is an excerpt, not a whole subnet");
    }
    let model = assembly.finish(lines, origin)?;
    if is_cut && !is_excerpt {
        return Err(lines.error("the file is cut short: it ends before port 1 of this switch"));
    }
    Ok(model)
}

/// Whether somebody picked these lines out, as with `grep`. The tool itself lists each switch down
/// to port 1 before it goes on to another node, however early its output is cut.
fn is_excerpt(rows: &[Row]) -> bool {
    rows.windows(2).any(|pair| {
        let (this, next) = (&pair[0].near, &pair[1].near);
        this.kind == NodeKind::Switch && this.number > 1 && next.key() != this.key()
    })
}

fn stops_inside_a_switch(rows: &[Row]) -> bool {
    let [.., Row { near: before, .. }, Row { near: last, .. }] = rows else { return false };
    last.kind == NodeKind::Switch
        && before.key() == last.key()
        && (2..before.number).contains(&last.number)
}
