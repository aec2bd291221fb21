//! Figures by message size, as SVG.

use plotters::prelude::*;

use super::text::size_text;

const COLOURS: [RGBColor; 2] = [RGBColor(0, 90, 181), RGBColor(220, 110, 0)];
/// Steps of the horizontal axis for each doubling. Only an integer axis takes chosen ticks.
const OCTAVE: i32 = 1000;
const FONT: &str = "sans-serif";

pub struct Plot {
    pub title: String,
    pub axis: &'static str,
    pub series: Vec<Series>,
    /// To the baseline, at each point of the first series.
    pub ratios: Vec<Option<f64>>,
}

/// Its points are of size and figure.
pub struct Series {
    pub name: &'static str,
    pub points: Vec<(u64, f64)>,
    pub baseline: Vec<(u64, f64)>,
}

impl Plot {
    /// Both axes are logarithmic. An empty message is drawn one step left of one byte.
    pub fn to_svg(&self) -> Result<String, Box<dyn std::error::Error>> {
        let place = |&(size, figure): &(u64, f64)| {
            ((size as f64).max(0.5).log2(), figure.clamp(1e-6, 1e12))
        };
        let points =
            || self.series.iter().flat_map(|it| it.points.iter().chain(&it.baseline)).map(place);
        let bounds = |axis: fn((f64, f64)) -> f64| {
            points()
                .map(axis)
                .fold((f64::MAX, f64::MIN), |(low, high), at| (low.min(at), high.max(at)))
        };
        let ((left, right), (low, high)) = (bounds(|point| point.0), bounds(|point| point.1));
        let (left, right) = (left.floor() as i32, right.ceil() as i32);
        let ticks = (left..=right).step_by((right - left) as usize / 12 + 1);
        let sizes = (left * OCTAVE - OCTAVE / 2..right * OCTAVE + OCTAVE / 2)
            .with_key_points(ticks.map(|exponent| exponent * OCTAVE).collect());
        let decade = |exponent: f64| 10f64.powf(exponent);
        let figures = decade(low.log10().floor())..decade(high.log10().floor() + 1.0);

        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, (860, 520)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(&self.title, (FONT, 20))
            .margin(16)
            .x_label_area_size(48)
            .y_label_area_size(76)
            .build_cartesian_2d(sizes, figures.log_scale())?;
        chart
            .configure_mesh()
            .label_style((FONT, 15))
            .light_line_style(BLACK.mix(0.05))
            .bold_line_style(BLACK.mix(0.15))
            .x_desc("message size")
            .x_label_formatter(&|at| size_text(f64::from(at / OCTAVE).exp2() as u64))
            .y_desc(self.axis)
            .y_label_formatter(&|&figure| (figure as f32).to_string())
            .draw()?;
        let at = |point| {
            let (x, y) = place(point);
            ((x * f64::from(OCTAVE)) as i32, y)
        };
        for (series, colour) in self.series.iter().zip(COLOURS) {
            let lines = [
                (series.name.into(), &series.points, colour.to_rgba()),
                (format!("{} of the baseline", series.name), &series.baseline, colour.mix(0.35)),
            ];
            for (name, points, colour) in lines.into_iter().filter(|line| !line.1.is_empty()) {
                let mut points: Vec<_> = points.iter().map(at).collect();
                points.sort_by_key(|point| point.0);
                let style = colour.filled().stroke_width(2);
                chart
                    .draw_series(LineSeries::new(points, style).point_size(3))?
                    .label(name)
                    .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
            }
        }
        let ratios = self.series[0].points.iter().zip(&self.ratios);
        chart.draw_series(ratios.filter_map(|(point, ratio)| {
            let label = Text::new(format!("{:.2}×", (*ratio)?), (-14, -18), (FONT, 13));
            Some(EmptyElement::at(at(point)) + label)
        }))?;
        if self.series.len() > 1 || !self.series[0].baseline.is_empty() {
            chart
                .configure_series_labels()
                .position(SeriesLabelPosition::UpperLeft)
                .label_font((FONT, 15))
                .background_style(WHITE)
                .border_style(BLACK.mix(0.3))
                .draw()?;
        }
        area.present()?;
        drop((chart, area));
        Ok(svg)
    }
}
