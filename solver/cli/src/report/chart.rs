//! The page's charts, as inline SVG of a fixed size.

use maud::{Markup, html};

use super::findings::STEPS;
use crate::display::time;

/// The plot, and the margin to its left for labels.
const WIDTH: f64 = 840.0;
const LEFT: f64 = 120.0;

/// Colours that readers with colour blindness can tell apart.
pub(super) const COLOURS: [&str; 7] =
    ["#0072b2", "#d55e00", "#e69f00", "#cc79a7", "#a9b2c1", "#009e73", "#1c2330"];

pub(super) fn legend<'a>(names: impl Iterator<Item = &'a str>) -> Markup {
    html! { p.legend { @for (name, colour) in names.zip(COLOURS) { span { i style={ "background:" (colour) } {} (name) } " " } } }
}

/// A chart with `labels` under it, each at its part of the width.
pub(super) fn frame(
    title: &str,
    height: f64,
    labels: impl Iterator<Item = (f64, String)>,
    content: Markup,
) -> Markup {
    html! {
        svg viewBox={ (-LEFT) " -18 " (LEFT + WIDTH + 36.0) " " (height + 42.0) } role="img" aria-label=(title) {
            (content)
            @for (part, label) in labels {
                path.tick d=(format!("M{:.1} {height}v5", part * WIDTH)) {}
                text x=(format!("{:.1}", part * WIDTH)) y=(height + 19.0) text-anchor="middle" { (label) }
            }
        }
    }
}

pub(super) fn clock(seconds: f64) -> impl Iterator<Item = (f64, String)> {
    (0..=6).map(move |tick| {
        (
            f64::from(tick) / 6.0,
            if tick == 0 { "0".into() } else { time(seconds * f64::from(tick) / 6.0) },
        )
    })
}

pub(super) fn side_label(y: f64, label: &str) -> Markup {
    html! { text x="-8" y=(format!("{:.0}", y + 4.0)) text-anchor="end" { (label) } }
}

/// A line down the chart, with a label above it if there is `room` for one.
pub(super) fn marker(part: f64, room: f64, height: f64, label: usize) -> Markup {
    html! {
        path.marker d=(format!("M{:.1} -14V{height}", part * WIDTH)) {}
        @if room * WIDTH > 22.0 { text x=(format!("{:.1}", part * WIDTH + 3.0)) y="-4" { (label) } }
    }
}

/// Series over the steps of time, each on top of the last, in a band from `top` down that stands for `full`.
pub(super) fn stack(series: &[Vec<f64>], full: f64, top: f64, height: f64) -> Markup {
    // Each area reaches down to the floor, so the highest is drawn first. Heights are in hundredths.
    let outline = |count: usize| {
        let level = |step: usize| {
            (100.0 * series[..count].iter().map(|one| one[step]).sum::<f64>() / full)
                .clamp(0.0, 100.0)
                .round()
        };
        let runs = itertools::Itertools::dedup_with_count((0..STEPS).map(level));
        format!(
            "M0 0{}V0z",
            runs.map(|(steps, level)| format!("V{level}h{steps}")).collect::<String>()
        )
    };
    html! {
        rect.floor y=(top) width=(WIDTH) height=(height) {}
        g transform=(format!("translate(0 {}) scale({} {})", top + height, WIDTH / STEPS as f64, -height / 100.0)) {
            @for count in (1..=series.len()).rev() { path fill=(COLOURS[count - 1]) d=(outline(count)) {} }
        }
    }
}

/// How many of these times, in seconds and rising, fall in each fifth of a decade.
pub(super) fn histogram(title: &str, times: &[f64]) -> Markup {
    const HEIGHT: f64 = 130.0;
    let decades =
        [times.first(), times.last()].map(|time| time.map_or(0.0, |time| time.max(1e-9).log10()));
    let first = decades[0].floor();
    let bins = 5 * (decades[1].floor() - decades[0].floor() + 1.0) as usize;
    let edge = |bin: usize| 10f64.powf(first + bin as f64 / 5.0);
    let below = |bin| if bin == 0 { 0 } else { times.partition_point(|&time| time < edge(bin)) };
    let counts: Vec<_> = (0..bins).map(|bin| below(bin + 1) - below(bin)).collect();
    let most = counts.iter().copied().max().unwrap_or(0).max(1);
    let width = WIDTH / bins as f64;
    let bars = html! {
        rect.floor width=(WIDTH) height=(HEIGHT) {}
        (side_label(0.0, &most.to_string())) (side_label(HEIGHT, "0"))
        @for (bin, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            // A rare, slow one must still show.
            @let height = (HEIGHT * count as f64 / most as f64).max(1.5).ceil();
            rect fill=(COLOURS[0]) x=((bin as f64 * width).round()) y=(HEIGHT - height) width=((width - 2.0).round()) height=(height) {
                title { (count) " from " (time(edge(bin))) " to " (time(edge(bin + 1))) }
            }
        }
    };
    let label = |bin| time(edge(bin) * 1.000_001).replace(".00", "").replace(".0 ", " ");
    frame(
        title,
        HEIGHT,
        (0..=bins).step_by(5).map(|bin| (bin as f64 / bins as f64, label(bin))),
        bars,
    )
}
