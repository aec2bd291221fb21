//! The verdict, and the params that follow from it.

use std::fmt;

use serde::Serialize;

use super::{check::Check, side::Side, traffic::Traffic};
use crate::common::{End, Table, printable, section::section};

#[derive(Serialize)]
pub struct Report {
    pub ok: bool,
    verdict: String,
    version: &'static str,
    simulated: bool,
    device: Option<End>,
    peer: Option<End>,
    checks: Vec<Check>,
    latency_ns: Option<f64>,
    bytes_per_s: Option<f64>,
    params: String,
}

impl Report {
    /// `sides` are this end and any other. There is no `traffic` unless both were usable.
    pub fn new(mut sides: Vec<Side>, traffic: Option<Traffic>) -> Self {
        let is_whole = traffic.is_some();
        let Traffic { checks: between, latency_ns, bytes_per_s } = traffic.unwrap_or_default();
        let mut checks = Vec::new();
        for (side, prefix) in sides.iter_mut().zip(["", "peer: "]) {
            side.checks.iter_mut().for_each(|check| check.name.insert_str(0, prefix));
            checks.append(&mut side.checks);
        }
        checks.extend(between);
        let failed = checks.iter().filter(|check| !check.ok).count();
        let ok = is_whole && failed == 0;
        let verdict = match (ok, is_whole) {
            (true, _) => format!("Passed all {} checks.", checks.len()),
            (_, true) => format!("Failed {failed} of {} checks.", checks.len()),
            _ => "Failed: the other checks cannot run until that is mended.".into(),
        };
        let [device, peer] = [0, 1].map(|at| sides.get(at)?.end.clone());
        let simulated = device.as_ref().is_some_and(|end| end.provider == "sim");
        let (version, params) = (env!("CARGO_PKG_VERSION"), sections(&sides, ok));
        Self {
            ok,
            verdict,
            version,
            simulated,
            device,
            peer,
            checks,
            latency_ns,
            bytes_per_s,
            params,
        }
    }
}

/// One for each kind of device that was watched for torn writes.
fn sections(sides: &[Side], passed: bool) -> String {
    let ids = |side: &Side| side.end.as_ref().map(|end| (end.vendor_id, end.vendor_part_id));
    let mut sections = Vec::new();
    for alike in sides.chunk_by(|a, b| ids(a) == ids(b)) {
        let sum = |count: fn(&Side) -> u64| alike.iter().map(count).fold(0, u64::saturating_add);
        let (torn, writes) = (sum(|side| side.torn), sum(|side| side.writes));
        let Some(end) = alike[0].end.as_ref().filter(|_| writes > 0) else { continue };
        let strictest = alike.iter().find(|side| side.placement == "never").unwrap_or(&alike[0]);
        let mut section = section("qualify", &strictest.placement, end, torn, writes);
        if end.vendor_id != 0 {
            if passed && torn == 0 && alike.iter().all(|side| side.lacks_only_permission) {
                section += "use_eager_rdma = 1\n";
            }
            if alike.iter().any(|side| side.failed_self_test) {
                section += "direct_verbs = off\n";
            }
        }
        sections.push(section);
    }
    sections.join("\n")
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.device.is_some() {
            let ends = [("here", &self.device), ("peer", &self.peer)].into_iter();
            writeln!(
                f,
                "{}",
                End::table(ends.filter_map(|(role, end)| Some((role, end.as_ref()?))))
            )?;
        }
        let mut table = Table::new(["check", "result", "detail"]);
        self.checks.iter().for_each(|check| table.row(check.row()));
        writeln!(f, "{table}\n{}", printable(&self.verdict))?;
        if self.simulated {
            writeln!(f, "The device is simulated: the figures describe a model, not an adapter.")?;
        }
        if !self.params.is_empty() {
            write!(f, "\nFor /etc/eagerlink/hca-params.ini:\n\n{}", self.params)?;
        }
        Ok(())
    }
}
