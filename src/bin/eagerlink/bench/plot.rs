//! Figures by message size, as SVG.

use plotters::prelude::*;

use super::report::size_text;

const COLOURS: [RGBColor; 3] = [RGBColor(0, 90, 181), RGBColor(220, 110, 0), RGBColor(90, 90, 90)];
/// Steps of the horizontal axis for each doubling. Only an integer axis takes chosen ticks.
const OCTAVE: i32 = 1000;
const FONT: &str = "sans-serif";

pub struct Plot {
    pub title: String,
    pub axis: &'static str,
    /// Each has a name, and points of size and figure.
    pub series: Vec<(&'static str, Vec<(u64, f64)>)>,
}

impl Plot {
    /// Both axes are logarithmic. An empty message is drawn one step left of one byte.
    pub fn to_svg(&self) -> Result<String, Box<dyn std::error::Error>> {
        let place =
            |&(size, figure): &(u64, f64)| ((size as f64).max(0.5).log2(), figure.max(1e-6));
        let points = || self.series.iter().flat_map(|(_, points)| points).map(place);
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
        for ((name, points), colour) in self.series.iter().zip(COLOURS) {
            let mut points: Vec<_> = points
                .iter()
                .map(place)
                .map(|(x, y)| ((x * f64::from(OCTAVE)) as i32, y))
                .collect();
            points.sort_by_key(|point| point.0);
            let style = colour.filled().stroke_width(2);
            chart
                .draw_series(LineSeries::new(points, style).point_size(3))?
                .label(*name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        if self.series.len() > 1 {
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
