//! Figures with their intervals, on logarithmic scales.

use maud::{Markup, html};

use super::{Frame, GRID, percent, side_label};

/// A figure and its interval.
pub struct Dot {
    /// The figure.
    pub value: f64,
    /// The lower end of the interval.
    pub low: f64,
    /// Its upper end.
    pub high: f64,
    /// What pointing at it shows.
    pub title: String,
}

/// One row of [`dots`].
pub struct DotRow {
    /// Its name.
    pub label: String,
    /// Its colour.
    pub colour: &'static str,
    /// A figure of each series, where there is one.
    pub dots: Vec<Option<Dot>>,
}

/// One line of [`curves`].
pub struct Curve {
    /// Its colour.
    pub colour: &'static str,
    /// Whether it is dashed, and has no intervals.
    pub is_dashed: bool,
    /// Its figures, by their places across, in order.
    pub points: Vec<(f64, Dot)>,
}

/// A logarithmic scale.
struct Scale {
    low: f64,
    high: f64,
}

impl Scale {
    /// It takes in the values that are above zero, and `slack` times more at each end.
    fn over(values: impl Iterator<Item = f64>, slack: f64) -> Self {
        let positive: Vec<_> = values.filter(|&value| value > 0.0).collect();
        let [low, high] =
            [f64::min, f64::max].map(|pick| positive.iter().copied().reduce(pick).unwrap_or(1.0));
        Self { low: low / slack, high: high * slack }
    }

    fn part(&self, value: f64) -> f64 {
        ((value.max(self.low) / self.low).ln() / (self.high / self.low).ln()).min(1.0)
    }

    /// Up to five round numbers, where the range allows.
    fn ticks(&self) -> Vec<f64> {
        let with = |digits: &[u32]| -> Vec<f64> {
            let round = (-6..9).flat_map(|power| {
                digits.iter().filter_map(move |digit| format!("{digit}e{power}").parse().ok())
            });
            round.filter(|tick| (self.low..=self.high).contains(tick)).collect()
        };
        let choices: [&[u32]; 3] = [&[10, 15, 20, 30, 50, 70], &[1, 2, 5], &[1, 3]];
        choices.into_iter().map(with).find(|ticks| ticks.len() <= 5).unwrap_or_else(|| with(&[1]))
    }
}

const MARKS: [&str; 3] = ["●", "◆", "■"];

/// A row of marks for each subject, with one shape for each of up to three `series`.
pub fn dots(title: &str, unit: &str, series: &[&str], rows: &[DotRow]) -> Markup {
    const LANE: f64 = 10.0;
    let all = || rows.iter().flat_map(|row| row.dots.iter().flatten());
    let scale = Scale::over(all().flat_map(|dot| [dot.value, dot.high]), 1.4);
    let row_height = LANE * (series.len().max(1) + 1) as f64;
    let height = row_height * rows.len() as f64;
    let content = html! {
        @for (number, row) in rows.iter().enumerate() {
            @let top = row_height * number as f64;
            line x2="100%" y1=(top) y2=(top) stroke="white" {}
            (side_label(top + row_height / 2.0, &row.label))
            @for (lane, dot) in row.dots.iter().enumerate().filter_map(|(lane, dot)| Some((lane, dot.as_ref()?))) {
                @let y = top + LANE * (lane + 1) as f64;
                line x1=(percent(scale.part(dot.low))) x2=(percent(scale.part(dot.high))) y1=(y) y2=(y) stroke=(row.colour) stroke-width="2" {}
                text x=(percent(scale.part(dot.value))) y=(y + 4.0) text-anchor="middle" fill=(row.colour) { (MARKS[lane]) title { (dot.title) } }
            }
        }
        (side_label(height + 13.0, unit))
    };
    let margin = 10 + 7 * rows.iter().map(|row| row.label.len()).max().unwrap_or(0);
    let ticks = scale.ticks().into_iter().map(|tick| (scale.part(tick), tick.to_string()));
    html! {
        @if series.len() > 1 { p.legend { @for (mark, name) in MARKS.iter().zip(series) { span { (mark) " " (name) } " " } } }
        (Frame { title, margin, height }.around(ticks, content))
        p.note { "The axis is logarithmic." }
    }
}

/// Lines over a second quantity, whose ticks `name` labels.
pub fn curves(title: &str, unit: &str, curves: &[Curve], name: &dyn Fn(f64) -> String) -> Markup {
    const HEIGHT: f64 = 280.0;
    let all = || curves.iter().flat_map(|curve| &curve.points);
    let across = Scale::over(all().map(|point| point.0), 1.15);
    let up = Scale::over(all().flat_map(|(_, dot)| [dot.value, dot.high]), 1.3);
    let x = |place: f64| percent(across.part(place));
    let y = |value: f64| (HEIGHT * (1.0 - up.part(value))).round();
    let content = html! {
        (side_label(-12.0, unit))
        @for tick in up.ticks() { line x2="100%" y1=(y(tick)) y2=(y(tick)) stroke=(GRID) {} (side_label(y(tick), &tick.to_string())) }
        @for Curve { colour, is_dashed, points } in curves {
            g stroke=(colour) fill=(colour) stroke-width=(if *is_dashed { 1.5 } else { 2.0 }) stroke-dasharray=[is_dashed.then_some("5 4")] {
                @for pair in points.windows(2) { line x1=(x(pair[0].0)) y1=(y(pair[0].1.value)) x2=(x(pair[1].0)) y2=(y(pair[1].1.value)) {} }
                @for (place, dot) in points.iter().filter(|_| !is_dashed) {
                    line x1=(x(*place)) x2=(x(*place)) y1=(y(dot.low)) y2=(y(dot.high)) {}
                    circle cx=(x(*place)) cy=(y(dot.value)) r="2" { title { (dot.title) } }
                }
            }
        }
    };
    // The places that were measured, as far as their labels have room in a narrow window.
    let mut places: Vec<_> = all().map(|point| point.0).collect();
    places.sort_by(f64::total_cmp);
    places.dedup_by(|later, kept| across.part(*later) - across.part(*kept) < 0.145);
    Frame { title, margin: 44, height: HEIGHT }
        .around(places.into_iter().map(|place| (across.part(place), name(place))), content)
}
