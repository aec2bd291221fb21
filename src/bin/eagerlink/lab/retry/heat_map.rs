//! The packets delivered and the sends that failed with each setting, as SVG.

use std::time::Duration;

use eagerlink::{Error, ErrorKind, Result, units::Retry};
use plotters::{
    coord::Shift,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::{
    conclusion::Conclusion,
    row::{Row, Sweep},
    words::{self, rate, time},
};
use crate::common::printable;

const CELL: (i32, i32) = (200, 88);
/// Where a panel's first cell is, from its corner.
const GRID: (i32, i32) = (220, 56);
/// The height of the title.
const TITLE: i32 = 64;
/// The width of one entry of the legend.
const KEY: i32 = 110;
const MARGIN: i32 = 20;
const LINE: i32 = 19;
const LEAST_WIDTH: i32 = 820;
/// A generous width of one character of the notes.
const CHARACTER: i32 = 8;

const CLEAN: RGBColor = RGBColor(178, 212, 236);
const FEW_LOST: RGBColor = RGBColor(254, 232, 170);
const ALL_LOST: RGBColor = RGBColor(226, 92, 62);

type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;
type Label = [String; 2];

/// `retry_cnt`, `rnr_retry`, `ack_timeout` and `min_rnr_timer`.
fn captions(retry: &Retry) -> [String; 4] {
    let (timeout, timer) = (retry.ack_timeout, retry.min_rnr_timer);
    [
        format!("retry_cnt {}", retry.retry_cnt),
        format!("rnr_retry {}", retry.rnr_retry),
        format!("ack_timeout {timeout} ({})", timeout.duration().map_or("never".into(), time)),
        format!("min_rnr_timer {timer} ({})", time(timer.duration())),
    ]
}

/// The distinct labels, and each row's place among them.
fn axis(rows: &[Row], settings: [usize; 2]) -> (Vec<Label>, Vec<i32>) {
    let mut labels = Vec::new();
    let mut place = |label| {
        labels.iter().position(|known| *known == label).unwrap_or_else(|| {
            labels.push(label);
            labels.len() - 1
        }) as i32
    };
    let label = |retry| settings.map(|setting| captions(retry)[setting].clone());
    let places = rows.iter().map(|row| place(label(&row.retry))).collect();
    (labels, places)
}

/// One panel for each load. Without a `conclusion` it has no captions.
pub fn draw(sweep: &Sweep, conclusion: Option<&Conclusion>) -> Result<String> {
    let settings = sweep.by_load().next().unwrap_or_default();
    // Counts go down and timers across, unless that would leave a single column.
    let timers_vary = axis(settings, [2, 3]).0.len() > 1;
    let (rows, ys) = axis(settings, if timers_vary { [0, 1] } else { [0, 2] });
    let (columns, xs) = axis(settings, if timers_vary { [2, 3] } else { [1, 3] });
    let least_width = if conclusion.is_some() { LEAST_WIDTH } else { GRID.0 + 4 * KEY };
    let width = least_width.max(GRID.0 + columns.len() as i32 * CELL.0 + MARGIN);
    let letters = ((width - 2 * MARGIN) / CHARACTER) as usize;
    let wrapped = |lines: Option<Vec<String>>| -> Vec<_> {
        lines.iter().flatten().flat_map(|line| wrap(line, letters)).collect()
    };
    let one_load = settings.len() == sweep.rows.len();
    let load = wrapped(conclusion.filter(|_| one_load).map(|_| vec![words::load(&settings[0])]));
    let verdict = wrapped(conclusion.map(|it| it.sentences(sweep)));
    let record = wrapped(conclusion.map(|_| sweep.setup.text().lines().map(Into::into).collect()));
    let top = conclusion.map_or(0, |_| TITLE + (load.len() as i32 - 1) * LINE);
    let panel = GRID.1 + rows.len() as i32 * CELL.1;
    let legend = top + sweep.by_load().count() as i32 * panel + MARGIN;
    let notes = legend + 2 * MARGIN;
    let height = match conclusion {
        Some(_) => notes + (verdict.len() + record.len() + 1) as i32 * LINE + MARGIN,
        None => legend + MARGIN,
    };

    let paint = |canvas: Canvas<'_>| -> Drawn {
        canvas.fill(&WHITE)?;
        let title =
            conclusion.map(|_| "Packets delivered and sends failed, by retry setting".into());
        write(&canvas, title.as_slice(), (MARGIN, 26), 24, HPos::Left)?;
        write(&canvas, &load, (MARGIN, 52), 16, HPos::Left)?;
        for (corner, results) in (top..).step_by(panel as usize).zip(sweep.by_load()) {
            let (name, first) = (words::varied(sweep, &results[0].load), corner + GRID.1);
            let name = wrap(&name, ((GRID.0 - MARGIN) / CHARACTER) as usize);
            write(&canvas, &name, (MARGIN, first - 2 * LINE + 4), 17, HPos::Left)?;
            for (x, label) in (0..).zip(&columns) {
                let at = (GRID.0 + x * CELL.0 + CELL.0 / 2, first - 2 * LINE + 4);
                write(&canvas, label, at, 15, HPos::Center)?;
            }
            for (y, label) in (0..).zip(&rows) {
                let at = (GRID.0 - 12, first + y * CELL.1 + (CELL.1 - LINE) / 2);
                write(&canvas, label, at, 15, HPos::Right)?;
            }
            for ((row, x), y) in results.iter().zip(&xs).zip(&ys) {
                cell(&canvas, row, (GRID.0 + x * CELL.0, first + y * CELL.1))?;
            }
        }
        let key = [
            (CLEAN, "no errors"),
            (shade(1.0), "few failed"),
            (shade(0.5), "half failed"),
            (shade(0.0), "all failed"),
        ];
        for (x, (colour, meaning)) in (GRID.0..).step_by(KEY as usize).zip(key) {
            canvas
                .draw(&Rectangle::new([(x, legend - 7), (x + 14, legend + 7)], colour.filled()))?;
            write(&canvas, &[meaning.into()], (x + 20, legend), 15, HPos::Left)?;
        }
        write(&canvas, &verdict, (MARGIN, notes), 16, HPos::Left)?;
        let style = ("monospace", 14).into_font().color(&RGBColor(90, 90, 90));
        for (index, line) in (verdict.len() as i32..).zip(&record) {
            // SVG would collapse the runs of spaces that align the table.
            canvas.draw_text(
                &line.replace(' ', "\u{a0}"),
                &style,
                (MARGIN, notes + index * LINE + 8),
            )?;
        }
        canvas.present()
    };
    let mut svg = String::new();
    paint(SVGBackend::with_string(&mut svg, (width as u32, height as u32)).into_drawing_area())
        .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot draw the heat map: {cause}")))?;
    Ok(svg)
}

/// A send can fail and still be delivered, so the colour follows those that succeeded.
fn cell(canvas: &Canvas<'_>, row: &Row, (x, y): (i32, i32)) -> Drawn {
    let (total, planned) = (&row.total, row.planned() as f64);
    let succeeded = total.link.completed.min(total.delivered) as f64 / planned;
    let colour = if row.is_clean() { CLEAN } else { shade(succeeded) };
    canvas.draw(&Rectangle::new([(x, y), (x + CELL.0 - 3, y + CELL.1 - 3)], colour.filled()))?;
    // Each is rounded to the bad side, so that one packet never vanishes in the rounding.
    let delivered = (total.delivered as f64 * 1e3 / planned).floor() / 10.0;
    let failed = match total.link.failed() {
        0 => "no send failed".into(),
        failed => {
            let share = (failed as f64 * 1e3 / total.link.sent as f64).ceil() / 10.0;
            format!("{share:.1}% of sends failed")
        }
    };
    let middle = x + CELL.0 / 2;
    write(
        canvas,
        &[format!("{delivered:.1}% delivered"), failed],
        (middle, y + 14),
        18,
        HPos::Center,
    )?;
    let detail = match total.latency_ns {
        _ if total.abandoned => "abandoned".into(),
        Some([_, p99, _]) if row.is_clean() => format!("p99 {}", time(Duration::from_nanos(p99))),
        _ => format!("{} reconnects", total.link.reconnects),
    };
    write(canvas, &[rate(row.bytes_per_s()), detail], (middle, y + 54), 15, HPos::Center)
}

fn shade(succeeded: f64) -> RGBColor {
    let mix = |none: u8, all: u8| {
        (f64::from(none) + (f64::from(all) - f64::from(none)) * succeeded) as u8
    };
    RGBColor(mix(ALL_LOST.0, FEW_LOST.0), mix(ALL_LOST.1, FEW_LOST.1), mix(ALL_LOST.2, FEW_LOST.2))
}

fn write(
    canvas: &Canvas<'_>,
    lines: &[String],
    (x, y): (i32, i32),
    size: u32,
    side: HPos,
) -> Drawn {
    let style = ("sans-serif", size).into_font().color(&BLACK).pos(Pos::new(side, VPos::Center));
    (0..)
        .zip(lines)
        .try_for_each(|(index, line)| canvas.draw_text(line, &style, (x, y + index * LINE)))
}

/// Breaks `text` at spaces into lines of about `letters`, with nothing in them that XML forbids.
fn wrap(text: &str, letters: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in printable(text).replace(['\u{fffe}', '\u{ffff}'], "?").split_inclusive(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() <= letters => line.push_str(word),
            _ => lines.push(word.into()),
        }
    }
    lines
}
