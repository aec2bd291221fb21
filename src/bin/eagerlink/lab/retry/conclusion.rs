//! What the rows of a sweep say, in words.

use eagerlink::units::Retry;
use serde_json::Value;

use super::{report::rate, trial::Row};

const SOFT_ROCE: u32 = 0xff_ffff;

type Count = fn(&Row) -> u64;

/// One of the four settings.
struct Knob {
    name: &'static str,
    code: fn(&Retry) -> u8,
    /// The errors that it has a say in. If others vanish as it changes, that is chance.
    errors: Count,
}

const TIMEOUTS: Count = |row| row.link.retry_exceeded;
const NOT_READY: Count = |row| row.link.rnr_retry_exceeded;

const KNOBS: [Knob; 4] = [
    Knob { name: "retry_cnt", code: |retry| retry.retry_cnt.get(), errors: TIMEOUTS },
    Knob { name: "rnr_retry", code: |retry| retry.rnr_retry.get(), errors: NOT_READY },
    Knob { name: "ack_timeout", code: |retry| retry.ack_timeout.get(), errors: TIMEOUTS },
    Knob { name: "min_rnr_timer", code: |retry| retry.min_rnr_timer.get(), errors: NOT_READY },
];

#[derive(Default)]
pub struct Conclusion {
    pub sentences: Vec<String>,
    /// Settings that, changed alone, turn a row with errors into one without.
    pub cured_by: Vec<&'static str>,
    /// Settings that were varied and never do.
    pub not_cured_by: Vec<&'static str>,
}

impl Conclusion {
    /// Explains a result that is known to come from the receiving device and not from the load.
    pub fn with_known_quirks(mut self, receiver: &Value) -> Self {
        let both = ["retry_cnt", "rnr_retry"].iter().all(|name| self.cured_by.contains(name));
        if both && receiver["vendor_id"] == SOFT_ROCE {
            let quirk = "Soft-RoCE follows an RNR NAK with a sequence NAK, so on it rnr_retry \
                         needs a retry_cnt of at least 1 even when nothing is lost.";
            self.sentences.push(quirk.into());
        }
        self
    }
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
        ((self.errors)(lossy) > 0 || lossy.abandoned)
            && KNOBS.iter().all(|knob| same(knob) != (knob.name == self.name))
    }
}

pub fn draw(rows: &[Row]) -> Conclusion {
    let mut conclusion = Conclusion::default();
    let (clean, lossy): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.is_clean());
    let sentences = &mut conclusion.sentences;
    if !rows.iter().all(Row::is_accounted_for) {
        sentences.push("Packets were damaged, repeated, or acknowledged and never delivered: suspect the device.".into());
    }
    if rows.iter().all(|row| row.link.connects == 0) {
        sentences
            .push("No connection could be made: the two devices do not reach each other.".into());
        return conclusion;
    }
    if lossy.is_empty() {
        sentences.push("Every setting delivered every packet without an error, so this load does not tell them apart.".into());
        return conclusion;
    }
    sentences.extend(causes(&lossy));
    let Some(best) = clean.iter().rev().max_by(|a, b| a.bytes_per_s.total_cmp(&b.bytes_per_s))
    else {
        let best = lossy.iter().max_by_key(|row| row.tally.delivered).unwrap_or(&lossy[0]);
        let (delivered, sent) = (best.tally.delivered, best.link.sent);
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
        format!("{name} {verb}: every run at {bad} had errors, and at {good} some had none.")
    }));
    sentences.push(format!(
        "Fastest without errors, at {}: {}.",
        rate(best.bytes_per_s),
        best.retry
    ));
    conclusion
}

fn causes(lossy: &[&Row]) -> impl Iterator<Item = String> {
    let kinds: [(Count, &str); 4] = [
        (NOT_READY, "the receiver had no buffer posted (RNR_RETRY_EXC_ERR)"),
        (TIMEOUTS, "packets were lost or acknowledged too late (RETRY_EXC_ERR)"),
        (|row| row.link.other_errors, "of errors that no retry setting covers"),
        (|row| row.abandoned.into(), "the connection hung or could not be made again"),
    ];
    kinds.into_iter().filter_map(|(count, cause)| {
        let settings = lossy.iter().filter(|row| count(row) > 0).count();
        let noun = if settings == 1 { "setting" } else { "settings" };
        (settings > 0).then(|| format!("With {settings} {noun}, sends failed because {cause}."))
    })
}

fn list(values: &[u8]) -> String {
    values.iter().map(u8::to_string).collect::<Vec<_>>().join(", ")
}
