//! A sweep as JSON, as CSV and as a table.

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    conclusion::Conclusion,
    row::{Load, Row, Run, Sweep},
    words::{load, rate, time},
};
use crate::{
    common::{Table, csv_row},
    lab::evidence::{Counts, accumulate},
};

fn measured(run: &Run, load: &Load) -> Value {
    let latency = |index: usize| run.latency_ns.map(|quantiles| quantiles[index]);
    let mut fields = json!({
        "sent": run.link.sent,
        "delivered": run.delivered,
        "lost": run.lost(),
        "corrupt": run.corrupt,
        "acknowledged": run.link.completed,
        "retry_exceeded": run.link.retry_exceeded,
        "rnr_retry_exceeded": run.link.rnr_retry_exceeded,
        "other_errors": run.link.other_errors,
        "flushed": run.link.flushed,
        "unreachable": run.link.unreachable,
        "reconnects": run.link.reconnects,
        "abandoned": run.abandoned,
        "bytes_per_s": run.bytes_per_s(load.size).round(),
        "p50_ns": latency(0),
        "p99_ns": latency(1),
        "max_ns": latency(2),
        "failed": run.link.failed(),
        "errors": run.errors,
    });
    accumulate(&mut fields, &run.counts.fields().into());
    fields
}

fn load_fields(load: &Load) -> Value {
    json!({
        "senders": load.senders,
        "size": load.size,
        "window": load.window,
        "receiver_delay_ns": load.delay.as_nanos() as u64,
    })
}

/// A row's settings and load, with the figures of `run`.
fn fields(row: &Row, run: &Run) -> Value {
    let mut fields = json!({
        "retry_cnt": row.retry.retry_cnt.get(),
        "rnr_retry": row.retry.rnr_retry.get(),
        "ack_timeout": row.retry.ack_timeout.get(),
        "min_rnr_timer": row.retry.min_rnr_timer.get(),
    });
    accumulate(&mut fields, &measured(run, &row.load));
    accumulate(&mut fields, &load_fields(&row.load));
    fields
}

pub fn json(sweep: &Sweep, conclusion: &Conclusion) -> Value {
    let result = |row: &Row| {
        let run = |run: &Run| {
            let mut fields = json!({ "seed": run.seed });
            accumulate(&mut fields, &measured(run, &row.load));
            fields
        };
        let mut result = fields(row, &row.total);
        result["runs"] = row.runs.iter().map(run).collect();
        result
    };
    let verdicts = sweep.by_load().zip(&conclusion.verdicts).map(|(rows, verdict)| {
        let mut fields = load_fields(&rows[0].load);
        fields["cured_by"] = json!(verdict.cured_by);
        fields["not_cured_by"] = json!(verdict.not_cured_by);
        fields["conclusion"] = verdict.sentences.join(" ").into();
        fields
    });
    json!({
        "device": sweep.setup.sender.device,
        "simulated": sweep.setup.seed.is_some(),
        "setup": sweep.setup,
        "messages": sweep.rows[0].load.messages,
        "size": sweep.fixed(|load| load.size),
        "window": sweep.fixed(|load| load.window),
        "receiver_delay_ns": sweep.fixed(|load| load.delay.as_nanos() as u64),
        "receiver_depth": sweep.rows[0].load.depth,
        "repeat": sweep.rows[0].runs.len(),
        "results": sweep.rows.iter().map(result).collect::<Vec<_>>(),
        "loads": verdicts.collect::<Vec<_>>(),
        "cured_by": conclusion.cured_by(),
        "not_cured_by": conclusion.not_cured_by(),
        "conclusion": conclusion.sentences(sweep).join(" "),
    })
}

/// One line for each run. Every line carries the setup, so that several files can be joined.
pub fn csv(sweep: &Sweep) -> String {
    let cells = |value: &Value, prefix: &str| -> Vec<(String, String)> {
        let entries = value.as_object().into_iter().flatten().filter(|(_, it)| !it.is_object());
        let text = |it: &Value| match it {
            Value::String(text) => text.clone(),
            Value::Null => String::new(),
            other => other.to_string(),
        };
        entries.map(|(key, it)| (format!("{prefix}{key}"), text(it))).collect()
    };
    let setup = json!(sweep.setup);
    let ends = ["sender", "receiver"].map(|end| cells(&setup[end], &format!("{end}_")));
    let line = |row: &Row, (run, number): (&Run, u32)| {
        let (mut fields, mut setup) = (fields(row, run), setup.clone());
        (fields["errors"], fields["run"]) = (errors(run).into(), number.into());
        setup["seed"] = run.seed.into();
        [cells(&fields, ""), ends.concat(), cells(&setup, "")].concat()
    };
    let lines: Vec<_> = sweep
        .rows
        .iter()
        .flat_map(|row| row.runs.iter().zip(1..).map(|run| line(row, run)))
        .collect();
    let headings = csv_row(lines[0].iter().map(|(heading, _)| heading));
    let lines = lines.iter().map(|line| csv_row(line.iter().map(|(_, cell)| cell)));
    std::iter::once(headings).chain(lines).collect::<Vec<_>>().join("\n")
}

pub fn text(sweep: &Sweep, conclusion: &Conclusion) -> String {
    let mut text = sweep.setup.text();
    for (rows, verdict) in sweep.by_load().zip(&conclusion.verdicts) {
        let sentences = verdict.sentences.join("\n");
        text += &format!("\n{}\n\n{}\n{sentences}\n", load(&rows[0]), table(rows));
    }
    conclusion.notes.iter().fold(text, |text, note| text + note + "\n")
}

/// It leaves out the counts that the device does not keep, and the spread of a single run.
fn table(rows: &[Row]) -> Table {
    let cells = |row: &Row| {
        let (total, all) = (&row.total, fields(row, &row.total));
        let count = |(heading, key): (&'static str, &str)| (heading, all[key].to_string());
        let mut cells = Vec::from(
            [
                ("retry_cnt", "retry_cnt"),
                ("rnr_retry", "rnr_retry"),
                ("ack_timeout", "ack_timeout"),
                ("rnr_timer", "min_rnr_timer"),
                ("sent", "sent"),
                ("delivered", "delivered"),
                ("failed", "failed"),
            ]
            .map(count),
        );
        cells.push(("goodput", rate(row.bytes_per_s())));
        if row.runs.len() > 1 {
            let speeds = row.runs.iter().map(|run| run.bytes_per_s(row.load.size) as u64);
            cells.push(("goodput of a run", spread(speeds, |it| rate(it as f64))));
            cells.push((
                "lost in a run",
                spread(row.runs.iter().map(Run::lost), |it| it.to_string()),
            ));
        }
        let p99 = total.latency_ns.map(|[_, p99, _]| time(Duration::from_nanos(p99)));
        cells.push(("p99", p99.unwrap_or("-".into())));
        let kept =
            Counts::KEYS.into_iter().filter(|key| rows[0].total.counts.fields()[*key].is_u64());
        cells.extend(kept.map(|key| count((key, key))));
        let abandoned = if total.abandoned { " abandoned" } else { "" };
        cells.push(("errors", (errors(total) + abandoned).trim().into()));
        cells
    };
    let mut table = Table::new(cells(&rows[0]).into_iter().map(|(heading, _)| heading));
    rows.iter().for_each(|row| table.row(cells(row).into_iter().map(|(_, cell)| cell)));
    table
}

fn spread(values: impl Iterator<Item = u64> + Clone, show: impl Fn(u64) -> String) -> String {
    let [least, most] = [values.clone().min(), values.max()].map(|it| show(it.unwrap_or(0)));
    if least == most { least } else { format!("{least} to {most}") }
}

fn errors(run: &Run) -> String {
    let each = run.errors.iter().map(|(status, count)| format!("{status}:{count}"));
    each.collect::<Vec<_>>().join(" ")
}
