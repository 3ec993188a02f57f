//! The plot of a question.

use fabric_cli::chart::{self, Curve, Dot, DotRow};
use itertools::Itertools;
use maud::{Markup, html};

use super::headline::Headline;
use super::questions::{Plot, Question};
use crate::ranking::{Topic, is_usual};
use crate::record::Record;

/// The palette of Okabe and Ito, which colour-blind readers can tell apart. Its yellow is darkened, to show on white.
const PALETTE: [&str; 8] =
    ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#e69f00", "#000000", "#9c9a2b"];

/// A fabric's colour, which is the same in every plot of a page with these figures.
pub(super) fn colour(record: &Record, figures: &[&Record]) -> &'static str {
    let fabrics = in_order(figures.iter().copied().unique_by(|other| other.fabric()).collect());
    let place = fabrics.take_while(|other| other.fabric() != record.fabric()).count();
    PALETTE[place % PALETTE.len()]
}

fn dot(record: &Record) -> Dot {
    let [low, high] = record.interval.unwrap_or([record.value; 2]);
    Dot {
        value: record.value,
        low,
        high,
        title: format!("{} ({})", record.shown(), record.shown_interval()),
    }
}

fn unit(record: &Record) -> String {
    record.unit.replace("us", "µs")
}

fn size(bytes: f64) -> String {
    let power = (bytes.log2() / 10.0).floor().clamp(0.0, 2.0);
    format!("{:.0} {}", bytes / 1024f64.powf(power), ["B", "KiB", "MiB"][power as usize])
}

pub(super) fn in_order(records: Vec<&Record>) -> impl Iterator<Item = &Record> {
    records
        .into_iter()
        .sorted_by_key(|record| (record.is_of_threads(), &record.provider, &record.backend))
}

fn metrics(
    title: &str,
    topic: Topic,
    metrics: &[(&'static str, &str)],
    figures: &[&Record],
) -> Option<Markup> {
    let series: Vec<_> = metrics
        .iter()
        .map(|(metric, label)| (*label, topic.with_metric(metric).by_fabric(figures)))
        .collect();
    let series: Vec<_> = series.into_iter().filter(|(_, records)| !records.is_empty()).collect();
    let all = series.iter().flat_map(|(_, records)| records.clone()).collect();
    let row = |first: &Record| {
        let own = |records: &Vec<&Record>| {
            records
                .iter()
                .find(|record| record.fabric() == first.fabric())
                .map(|record| dot(record))
        };
        DotRow {
            label: first.fabric(),
            colour: colour(first, figures),
            dots: series.iter().map(|(_, records)| own(records)).collect(),
        }
    };
    let rows: Vec<_> = in_order(all).unique_by(|record| record.fabric()).map(row).collect();
    let labels: Vec<_> = series.iter().map(|(label, _)| *label).collect();
    Some(chart::dots(title, &unit(series.first()?.1[0]), &labels, &rows))
}

/// The topic against `along` for each fabric, and `dashed` beside it. There is none if no fabric has two points.
fn curves(
    title: &str,
    [solid, dashed]: [Topic; 2],
    figures: &[&Record],
    along: fn(&Record) -> f64,
    tick: &dyn Fn(f64) -> String,
) -> Option<Markup> {
    let mut curves = Vec::new();
    let mut legend = Vec::new();
    let mut units = None;
    for (topic, is_dashed) in [(solid, false), (dashed, true)] {
        let usual = topic.all(figures).into_iter().filter(|record| is_usual(record)).collect();
        for (fabric, records) in &in_order(usual).chunk_by(|record| record.fabric()) {
            let records: Vec<_> = records
                .sorted_by(|a, b| along(a).total_cmp(&along(b)))
                .dedup_by(|a, b| along(a) == along(b))
                .collect();
            units = Some(unit(records[0]));
            let colour = colour(records[0], figures);
            legend.push((fabric, colour));
            let points = records.iter().map(|record| (along(record), dot(record))).collect();
            curves.push(Curve { colour, is_dashed, points });
        }
    }
    let plot = chart::curves(title, &units?, &curves, tick);
    curves
        .iter()
        .any(|curve| curve.points.len() > 1)
        .then(|| html! { (chart::legend(legend.into_iter().unique())) (plot) })
}

pub(super) fn plot(
    Question { title, topic, plot, .. }: &Question,
    figures: &[&Record],
) -> Option<Markup> {
    match *plot {
        Plot::Metrics(series) => metrics(title, *topic, series, figures),
        Plot::Strategies => {
            let row = |record: &Record| DotRow {
                label: format!("{} {} {}", record.backend, record.provider, record.strategy),
                colour: colour(record, figures),
                dots: vec![Some(dot(record))],
            };
            Some(chart::dots(
                title,
                "µs",
                &[],
                &in_order(topic.by_choice(figures)).map(row).collect::<Vec<_>>(),
            ))
        }
        Plot::Sizes(series) => {
            let topics =
                [series[0].0, series[1].0].map(|metric| Topic { metric, bytes: None, ..*topic });
            let by_size = curves(title, topics, figures, |record| record.bytes as f64, &size);
            by_size
                .map(|plot| noted(plot, "By the size of a message. The raw library is dashed."))
                .or_else(|| metrics(title, *topic, series, figures))
        }
        Plot::Growth(axis, dashed) => {
            let topics = [*topic, topic.with_metric(dashed.map_or("", |dashed| dashed.0))];
            let dashed =
                dashed.map(|(_, label)| format!(" {label} is dashed.")).unwrap_or_default();
            Some(noted(
                growth(title, topics, figures)?,
                &format!("By the number of {axis}.{dashed}"),
            ))
        }
    }
}

fn growth(title: &str, topics: [Topic; 2], figures: &[&Record]) -> Option<Markup> {
    curves(title, topics, figures, Record::number, &|number| number.to_string())
}

fn noted(plot: Markup, note: &str) -> Markup {
    html! { (plot) p.note { (note) " Both axes are logarithmic." } }
}

pub(super) fn headline(headline: &Headline, figures: &[&Record]) -> Option<Markup> {
    let note = format!(
        "By the number of {}. The library is solid, and this transport is dashed. {}",
        headline.counted,
        headline.caveats(figures).join(" ")
    );
    Some(noted(growth(headline.title, headline.topics, figures)?, note.trim_end()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fabric_has_a_colour_of_its_own_whatever_its_name() {
        let record = |(backend, provider): (&str, &str)| Record {
            backend: backend.into(),
            provider: provider.into(),
            ..Record::default()
        };
        let records: Vec<_> =
            itertools::iproduct!(["shm", "ofi", "unix", "local"], ["verbs", "tcp"])
                .map(record)
                .collect();
        let figures: Vec<_> = records.iter().chain(&records).collect();
        assert_eq!(
            figures.iter().map(|record| colour(record, &figures)).unique().count(),
            records.len()
        );
    }
}
