//! What the page's charts have in common.

use fabric_cli::chart::{self, Frame};
use maud::{Markup, html};

use crate::display::time;

/// The room for labels to the left of each chart.
pub(super) const MARGIN: usize = 84;

/// Colours that readers with colour blindness can tell apart.
pub(super) const COLOURS: [&str; 7] =
    ["#0072b2", "#d55e00", "#e69f00", "#cc79a7", "#a9b2c1", "#009e73", "#1c2330"];

/// The ticks of a run of this length.
pub(super) fn clock(seconds: f64) -> impl Iterator<Item = (f64, String)> {
    [0.0, 0.25, 0.5, 0.75, 1.0]
        .into_iter()
        .map(move |part| (part, if part == 0.0 { "0".into() } else { time(seconds * part) }))
}

/// How many of these times, in seconds and rising, fall in each fifth of a decade.
pub(super) fn histogram(title: &str, times: &[f64]) -> Markup {
    const HEIGHT: f64 = 130.0;
    let [first, last] = [times.first(), times.last()]
        .map(|time| time.map_or(0.0, |time| time.max(1e-9).log10().floor()));
    let bins = 5 * (last - first + 1.0) as usize;
    let edge = |bin: usize| 10f64.powf(first + bin as f64 / 5.0);
    let part = |bin: usize| bin as f64 / bins as f64;
    let below = |bin| if bin == 0 { 0 } else { times.partition_point(|&time| time < edge(bin)) };
    let counts: Vec<_> = (0..bins).map(|bin| below(bin + 1) - below(bin)).collect();
    let most = counts.iter().copied().max().unwrap_or(0).max(1);
    let bars = html! {
        (chart::side_label(0.0, &most.to_string())) (chart::side_label(HEIGHT, "0"))
        @for (bin, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            // A rare, slow one must still show.
            @let height = (HEIGHT * count as f64 / most as f64).max(2.5).ceil();
            @let title = format!("{count} from {} to {}", time(edge(bin)), time(edge(bin + 1)));
            (chart::bar(part(bin)..part(bin + 1), HEIGHT, height, COLOURS[0], &title))
        }
    };
    let label = |bin| time(edge(bin) * 1.000_001).replace(".00", "").replace(".0 ", " ");
    Frame { title, margin: MARGIN, height: HEIGHT }
        .around((0..=bins).step_by(5).map(|bin| (part(bin), label(bin))), bars)
}
