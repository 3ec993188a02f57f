//! `report.html`: one page that needs nothing else, and no script.

use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use plotters::prelude::*;

use crate::compare::Results;
use crate::findings;
use crate::record::{Record, figure};

const STYLE: &str = "body{font:15px/1.5 system-ui,sans-serif;max-width:62rem;margin:2rem auto;padding:0 1rem;color:#1c2330}\
h2{margin:1.6rem 0 .3rem;font-size:1.15rem}ul{margin:0;padding-left:1.2rem}svg{max-width:100%;height:auto}\
table{border-collapse:collapse;font-size:13px}td,th{padding:.1rem .6rem;text-align:left}tr:nth-child(even){background:#f2f4f8}\
.bar{display:inline-block;height:.7rem;margin-right:.4rem;background:#0072b2}.note{color:#5a6475}";

/// Colours that readers with colour blindness can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 0, 0),
    RGBColor(0, 114, 178),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
];

fn size(bytes: &f64) -> String {
    let power = (bytes.log2() / 10.0).floor().clamp(0.0, 2.0);
    format!("{:.0} {}", bytes / 1024f64.powf(power), ["B", "KiB", "MiB"][power as usize])
}

/// A metric against the size of a message, for each fabric, with the raw library's dashed.
fn plot(results: &Results, scenario: &str, metric: &str, axis: &str) -> Option<Markup> {
    let raw = format!("raw_{metric}");
    let records =
        results.records().filter(|record| record.scenario == scenario && record.value > 0.0);
    let (low, high) = records.clone().map(|record| record.value).minmax().into_option()?;
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (900, 420)).into_drawing_area();
        area.fill(&WHITE).ok()?;
        let sizes = (8.0..4_194_304.0).log_scale().base(2.0);
        let values = (low / 1.5..high * 1.5).log_scale();
        let mut chart = ChartBuilder::on(&area)
            .margin(24)
            .x_label_area_size(44)
            .y_label_area_size(64)
            .build_cartesian_2d(sizes, values)
            .ok()?;
        let mut mesh = chart.configure_mesh();
        mesh.light_line_style(WHITE)
            .label_style(("sans-serif", 15))
            .x_label_formatter(&size)
            .y_label_formatter(&|value| value.to_string());
        mesh.x_desc("message size (solid: this transport; dashed: the raw library)")
            .y_desc(axis)
            .draw()
            .ok()?;
        for (fabric, colour) in
            records.clone().map(Record::fabric).unique().zip(COLOURS.into_iter().cycle())
        {
            let line = |metric: &str| {
                let own = records
                    .clone()
                    .filter(|record| record.metric == metric && record.fabric() == fabric);
                own.unique_by(|record| record.bytes)
                    .map(|record| (record.bytes as f64, record.value))
                    .collect::<Vec<_>>()
            };
            chart.draw_series(DashedLineSeries::new(line(&raw), 5, 4, colour.into())).ok()?;
            let drawn =
                chart.draw_series(LineSeries::new(line(metric), colour.stroke_width(2))).ok()?;
            drawn.label(&fabric).legend(move |(x, y)| {
                PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2))
            });
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(if scenario == "stream" {
                SeriesLabelPosition::LowerRight
            } else {
                SeriesLabelPosition::UpperLeft
            })
            .label_font(("sans-serif", 15))
            .background_style(WHITE.mix(0.85))
            .draw()
            .ok()?;
    }
    // The drawing library escapes the text in it.
    Some(PreEscaped(svg))
}

fn wildcard_bars(results: &Results, bytes: usize) -> Markup {
    let costs = findings::wildcard_costs(results, bytes);
    let most = costs.iter().map(|(ours, exact)| ours.value / exact.value).fold(1.0, f64::max);
    html! {
        @if !costs.is_empty() {
            h2 { "Each strategy over exactly pre-posted receives, at " (size(&(bytes as f64))) }
            table {
                @for (ours, exact) in costs {
                    @let ratio = ours.value / exact.value;
                    tr {
                        td { (ours.fabric()) } td { (ours.strategy) } td { (figure(ours.value)) " µs" }
                        td { span.bar style={ "width:" ((400.0 * ratio / most).round()) "px" } {} (format!("{ratio:.2}×")) }
                    }
                }
            }
        }
    }
}

fn table(records: &[Record]) -> Markup {
    let optional = |value: Option<f64>| value.map(figure).unwrap_or_default();
    html! {
        table {
            tr { @for name in ["bytes", "case", "metric", "median", "unit", "p99", "spread %", "processor µs"] { th { (name) } } }
            @for record in records {
                tr {
                    td { (record.bytes) } td { (record.case) } td { (record.metric) } td { (figure(record.value)) } td { (record.unit) }
                    @for value in [record.p99, record.spread.map(|spread| 100.0 * spread), record.cpu_us] { td { (optional(value)) } }
                }
            }
        }
    }
}

pub(crate) fn render(results: &Results) -> String {
    let plots = [
        ("Round trip", "pingpong", "round_trip", "round trip, µs"),
        ("Bandwidth", "stream", "bandwidth", "GB/s"),
    ];
    let libraries = results
        .records()
        .unique_by(|record| record.fabric())
        .sorted_by_key(|record| record.fabric());
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head { meta charset="utf-8"; title { "Fabric comparison" } style { (PreEscaped(STYLE)) } }
            body {
                h1 { "Fabric comparison" }
                p.note {
                    "A difference inside the spread of the repeats, or below 5%, is called a tie. "
                    "An oversubscribed case had more busy threads than cores, so its wall time also measures the scheduler."
                    @if results.records().all(|record| record.one_node) { " All ranks ran on one node, so nothing here shows a network." }
                }
                @for (title, sentences) in findings::all(results) { h2 { (title) } ul { @for sentence in sentences { li { (sentence) } } } }
                @for (title, scenario, metric, axis) in plots {
                    @if let Some(svg) = plot(results, scenario, metric, axis) { h2 { (title) } (svg) }
                }
                (wildcard_bars(results, 8)) (wildcard_bars(results, 256 << 10))
                h2 { "Machine and libraries" }
                ul {
                    li { (results.machine) ", at " (results.date) }
                    @for record in libraries { li { (record.fabric()) ": " (record.library) } }
                }
                h2 { "Every figure" }
                @for (name, case) in results.cases.iter().filter(|(_, case)| !case.records.is_empty()) {
                    details { summary { code { (name) } } (table(&case.records)) }
                }
            }
        }
    };
    page.into_string()
}
