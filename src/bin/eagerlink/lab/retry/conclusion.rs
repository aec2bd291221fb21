//! What the rows of a sweep say, in words.

use std::collections::BTreeSet;

use eagerlink::units::Retry;

use super::{
    row::{Row, Sweep},
    words::{rate, varied},
};
use crate::{common::End, lab::record::Setup};

const SOFT_ROCE: u32 = 0xff_ffff;

type Count = fn(&Row) -> u64;

/// One of the four settings.
struct Knob {
    name: &'static str,
    code: fn(&Retry) -> u8,
    /// The errors that it has a say in. If others vanish as it changes, that is chance.
    errors: Count,
}

const TIMEOUTS: Count = |row| row.total.link.retry_exceeded;
const NOT_READY: Count = |row| row.total.link.rnr_retry_exceeded;

const KNOBS: [Knob; 4] = [
    Knob { name: "retry_cnt", code: |retry| retry.retry_cnt.get(), errors: TIMEOUTS },
    Knob { name: "rnr_retry", code: |retry| retry.rnr_retry.get(), errors: NOT_READY },
    Knob { name: "ack_timeout", code: |retry| retry.ack_timeout.get(), errors: TIMEOUTS },
    Knob { name: "min_rnr_timer", code: |retry| retry.min_rnr_timer.get(), errors: NOT_READY },
];

pub struct Conclusion {
    /// One for each load.
    pub verdicts: Vec<Verdict>,
    /// What is known to come from the devices, and not from the load.
    pub notes: Vec<&'static str>,
}

#[derive(Default)]
pub struct Verdict {
    pub sentences: Vec<String>,
    /// Settings that, changed alone, turn a row with errors into one without.
    pub cured_by: Vec<&'static str>,
    /// Settings that were varied and never do.
    pub not_cured_by: Vec<&'static str>,
}

impl Conclusion {
    /// The settings that cure some load.
    pub fn cured_by(&self) -> Vec<&'static str> {
        let cures = |name: &&str| self.verdicts.iter().any(|it| it.cured_by.contains(name));
        KNOBS.iter().map(|knob| knob.name).filter(cures).collect()
    }

    /// The settings that were found to cure none.
    pub fn not_cured_by(&self) -> Vec<&'static str> {
        let fails = |name: &&str| self.verdicts.iter().any(|it| it.not_cured_by.contains(name));
        let cured_by = self.cured_by();
        KNOBS
            .iter()
            .map(|knob| knob.name)
            .filter(|it| fails(it) && !cured_by.contains(it))
            .collect()
    }

    pub fn sentences(&self, sweep: &Sweep) -> Vec<String> {
        let mut all = Vec::new();
        for (rows, verdict) in sweep.by_load().zip(&self.verdicts) {
            let load = varied(sweep, &rows[0].load);
            all.extend((!load.is_empty()).then(|| format!("For {load}:")));
            all.extend_from_slice(&verdict.sentences);
        }
        all.extend(self.notes.iter().map(|&note| note.into()));
        all
    }
}

pub fn draw(sweep: &Sweep) -> Conclusion {
    let verdicts: Vec<_> = sweep.by_load().map(judge).collect();
    let Setup { sender, receiver, .. } = &sweep.setup;
    let needs_both =
        |it: &Verdict| ["retry_cnt", "rnr_retry"].iter().all(|name| it.cured_by.contains(name));
    let refused = |row: &Row| row.total.errors.contains_key("WR_FLUSH_ERR");
    let notes = [
        (
            receiver.vendor_id == SOFT_ROCE && verdicts.iter().any(needs_both),
            "Soft-RoCE follows an RNR NAK with a sequence NAK, so on it rnr_retry needs a retry_cnt \
             of at least 1 even when nothing is lost.",
        ),
        (
            sender.vendor_id == SOFT_ROCE && sweep.rows.iter().any(refused),
            "Soft-RoCE stops a queue pair, whatever its retry settings, when its own host refuses a \
             packet, as a full `tc tbf` queue does. Raise its limit and burst, or use netem.",
        ),
        (
            is_mlx5_roce(sender),
            "On mlx5 RoCE, adaptive retransmission changes what retry_cnt means: where it is on, \
             the adapter resends on shorter timers of its own, so retry_cnt bounds a time and not a \
             count.",
        ),
    ];
    Conclusion { verdicts, notes: notes.into_iter().filter(|it| it.0).map(|it| it.1).collect() }
}

/// mlx4 has the same vendor, and parts below Connect-IB's.
fn is_mlx5_roce(end: &End) -> bool {
    matches!(end.vendor_id, 0x02c9 | 0x15b3)
        && matches!(end.vendor_part_id, 0x1011..=0x10ff | 0x2101 | 0xa2d0..=0xa2ff)
        && end.link == "Ethernet"
}

impl Knob {
    /// Its distinct values among `rows`.
    fn values<'a>(&self, rows: impl IntoIterator<Item = &'a Row>) -> Vec<u8> {
        let mut values: Vec<_> = rows.into_iter().map(|row| (self.code)(&row.retry)).collect();
        values.sort_unstable();
        values.dedup();
        values
    }

    /// Whether changing it alone leads from `lossy` to `clean`.
    fn cures(&self, lossy: &Row, clean: &Row) -> bool {
        let same = |knob: &Knob| (knob.code)(&lossy.retry) == (knob.code)(&clean.retry);
        ((self.errors)(lossy) > 0 || lossy.total.abandoned)
            && KNOBS.iter().all(|knob| same(knob) != (knob.name == self.name))
    }
}

fn judge(rows: &[Row]) -> Verdict {
    let mut conclusion = Verdict::default();
    let (clean, lossy): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.is_clean());
    let sentences = &mut conclusion.sentences;
    if !rows.iter().all(Row::is_accounted_for) {
        sentences.push("Packets were damaged, repeated, or acknowledged and never delivered: suspect the device.".into());
    }
    if rows.iter().all(|row| row.total.link.connects == 0) {
        sentences
            .push("No connection could be made: the two devices do not reach each other.".into());
        return conclusion;
    }
    if lossy.is_empty() {
        sentences.push("Every setting delivered every packet without an error, so this load does not tell them apart.".into());
        return conclusion;
    }
    sentences.extend(causes(&lossy));
    let Some(best) = clean.iter().rev().max_by(|a, b| a.bytes_per_s().total_cmp(&b.bytes_per_s()))
    else {
        let best = lossy.iter().max_by_key(|row| row.total.delivered).unwrap_or(&lossy[0]);
        let (delivered, sent) = (best.total.delivered, best.total.link.sent);
        sentences.push(format!(
            "No setting cured it. The best delivered {delivered} of {sent}: {}.",
            best.retry
        ));
        return conclusion;
    };
    let mut needed = Vec::new();
    for knob in KNOBS.iter().filter(|knob| knob.values(rows).len() > 1) {
        let name = knob.name;
        if !lossy.iter().any(|lossy| clean.iter().any(|clean| knob.cures(lossy, clean))) {
            conclusion.not_cured_by.push(name);
            sentences.push(format!("{name} does not cure it."));
            continue;
        }
        conclusion.cured_by.push(name);
        let good = knob.values(clean.iter().copied());
        let bad: Vec<_> = knob.values(rows).into_iter().filter(|it| !good.contains(it)).collect();
        match bad.is_empty() {
            true => sentences.push(format!("{name} cures it in some combinations.")),
            false => needed.push((name, list(&bad), list(&good))),
        }
    }
    let verb = if needed.len() == 1 { "cures it" } else { "is needed, but is not enough alone" };
    sentences.extend(needed.iter().map(|(name, bad, good)| {
        format!("{name} {verb}: every row at {bad} had errors, and at {good} some had none.")
    }));
    sentences.push(format!(
        "Fastest without errors, at {}: {}.",
        rate(best.bytes_per_s()),
        best.retry
    ));
    conclusion
}

fn causes(lossy: &[&Row]) -> Vec<String> {
    let sentence = |cause: &str, applies: &dyn Fn(&Row) -> bool| {
        let settings = lossy.iter().filter(|row| applies(row)).count();
        let noun = if settings == 1 { "setting" } else { "settings" };
        (settings > 0).then(|| format!("With {settings} {noun}, sends failed because {cause}."))
    };
    let statuses: BTreeSet<_> = lossy.iter().flat_map(|row| row.total.errors.keys()).collect();
    let with_status = statuses.into_iter().map(|status| {
        let cause = match &**status {
            "RNR_RETRY_EXC_ERR" => "the receiver had no buffer posted",
            "RETRY_EXC_ERR" => "packets were lost or acknowledged too late",
            "WR_FLUSH_ERR" => "the sending device stopped the queue pair by itself",
            "LOC_QP_OP_ERR" => "the sending device could not carry them out",
            "REM_INV_REQ_ERR" | "REM_OP_ERR" | "REM_ACCESS_ERR" => {
                "the receiving device refused them"
            }
            _ => "the device reported an error",
        };
        sentence(&format!("{cause} ({status})"), &|row| row.total.errors.contains_key(status))
    });
    let unposted = |row: &Row| {
        let link = &row.total.link;
        link.retry_exceeded + link.rnr_retry_exceeded + link.other_errors
            > row.total.errors.values().sum()
    };
    let without = [
        sentence("the device would not take them", &unposted),
        sentence("the receiver closed the connection", &|row| {
            row.total.link.flushed > 0 && row.total.errors.is_empty() && !row.total.abandoned
        }),
        sentence("the connection hung or could not be made again", &|row| row.total.abandoned),
    ];
    with_status.chain(without).flatten().collect()
}

fn list(values: &[u8]) -> String {
    values.iter().map(u8::to_string).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::{
        super::row::{Load, Run},
        *,
    };

    #[test]
    fn only_an_mlx5_sender_on_ethernet_draws_the_note_on_adaptive_retransmission() {
        let notes = |vendor_part_id, link: &str| {
            let (delay, patience) = (Duration::ZERO, Duration::ZERO);
            let load =
                Load { senders: 1, messages: 1, size: 8, window: 1, delay, depth: 1, patience };
            let row =
                Row { load, retry: Retry::default(), runs: Vec::new(), total: Run::default() };
            let sender =
                End { vendor_id: 0x2c9, vendor_part_id, link: link.into(), ..End::default() };
            draw(&Sweep { setup: Setup::new(sender, End::default()), rows: vec![row] })
                .notes
                .concat()
        };
        assert!(notes(4123, "Ethernet").contains("adaptive retransmission"));
        assert_eq!([notes(4123, "InfiniBand"), notes(4099, "Ethernet")], ["", ""]);
    }
}
