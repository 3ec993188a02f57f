//! The pages and the charts of both programs' reports.
//!
//! A page needs no other file and no script. A chart is inline SVG whose places across are percentages, so that it fits any
//! window and its text keeps its size, which a drawing of fixed size does not.

mod intervals;

use maud::{DOCTYPE, Markup, PreEscaped, html};

pub use intervals::{Curve, Dot, DotRow, curves, dots};

const INK: &str = "#1c2330";
const FLOOR: &str = "#f2f4f8";
const GRID: &str = "#d3d8e0";

/// A whole page.
pub fn page(title: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { h1 { (title) } (body) }
        }
    };
    page.into_string()
}

/// Names, each after a patch of its colour.
pub fn legend<'a>(entries: impl Iterator<Item = (impl AsRef<str>, &'a str)>) -> Markup {
    html! { p.legend { @for (name, colour) in entries { span { i style={ "background:" (colour) } {} (name.as_ref()) } " " } } }
}

fn percent(part: f64) -> String {
    format!("{:.2}%", 100.0 * part)
}

/// The outline of a chart. Sizes are in pixels.
pub struct Frame<'a> {
    /// What a reader who cannot see the chart is told.
    pub title: &'a str,
    /// The room for the labels on its left.
    pub margin: usize,
    /// The height of the plot.
    pub height: f64,
}

impl Frame<'_> {
    /// The chart, with `ticks` under it, each at its part of the width.
    pub fn around(&self, ticks: impl Iterator<Item = (f64, String)>, content: Markup) -> Markup {
        html! {
            div.chart style={ "padding-left:" (self.margin) "px" } {
                svg height=(self.height) role="img" aria-label=(self.title) {
                    rect width="100%" height=(self.height) fill=(FLOOR) {}
                    @for (part, label) in ticks {
                        line x1=(percent(part)) x2=(percent(part)) y2=(self.height + 4.0) stroke=(GRID) {}
                        text x=(percent(part)) y=(self.height + 17.0) text-anchor="middle" { (label) }
                    }
                    (content)
                }
            }
        }
    }
}

/// A label to the left of the plot, at this height.
pub fn side_label(y: f64, label: &str) -> Markup {
    html! { text x="-8" y=(format!("{:.0}", y + 4.0)) text-anchor="end" { (label) } }
}

/// A line down the chart, with a label above it.
pub fn marker(part: f64, height: f64, label: &str) -> Markup {
    html! {
        line x1=(percent(part)) x2=(percent(part)) y1="-14" y2=(height) stroke=(INK) stroke-width=".5" {}
        text x=(percent(part)) dx="3" y="-4" { (label) }
    }
}

/// A bar that stands on `floor`, across a range of the width.
pub fn bar(
    across: std::ops::Range<f64>,
    floor: f64,
    height: f64,
    colour: &str,
    title: &str,
) -> Markup {
    html! {
        rect x=(percent(across.start)) width=(percent(across.end - across.start)) y=(floor - height) height=(height) fill=(colour) stroke=(FLOOR) {
            title { (title) }
        }
    }
}

/// Series over equal steps, each on top of the last, in a band of heights that stands for `full`.
pub fn stack(
    series: &[Vec<f64>],
    colours: &[&str],
    full: f64,
    band: std::ops::Range<f64>,
) -> Markup {
    let steps = series.first().map_or(0, Vec::len);
    // Each area reaches down to the floor, so the highest is drawn first. Heights are in hundredths, from the top.
    let outline = |count: usize| {
        let sum = |step: usize| series[..count].iter().map(|one| one[step]).sum::<f64>();
        let levels: Vec<_> = (0..steps)
            .map(|step| 100.0 - (100.0 * sum(step) / full).clamp(0.0, 100.0).round())
            .collect();
        let runs: String =
            levels.chunk_by(f64::eq).map(|run| format!("V{}h{}", run[0], run.len())).collect();
        format!("M0 100{runs}V100z")
    };
    html! {
        svg y=(band.start) height=(band.end - band.start) viewBox={ "0 0 " (steps) " 100" } preserveAspectRatio="none" {
            @for count in (1..=series.len()).rev() { path fill=(colours[count - 1]) d=(outline(count)) {} }
        }
    }
}
