//! The figures of `everyday`, as a table or as JSON.

use super::Call;
use crate::arguments::Everyday;
use crate::measure::quantile;
use crate::record::{Record, figure, print};

/// One call at one size.
pub(super) struct Row {
    call: Call,
    bytes: usize,
    /// By program, ours first, and then by round. They are in microseconds.
    pub(super) times: Vec<Vec<f64>>,
}

impl Row {
    pub(super) fn new(call: Call, bytes: usize, twins: usize) -> Self {
        Self { call, bytes, times: vec![Vec::new(); 1 + twins] }
    }

    fn medians(&self) -> Vec<f64> {
        self.times.iter().map(|times| quantile(&mut times.clone(), 0.5)).collect()
    }

    /// Our time over that of the twin which is the faster in all, as the median of the rounds.
    fn ratio(&self) -> f64 {
        let medians = self.medians();
        let best = (1..medians.len())
            .min_by(|&a, &b| medians[a].total_cmp(&medians[b]))
            .expect("there is a twin");
        quantile(
            &mut Vec::from_iter(
                self.times[0].iter().zip(&self.times[best]).map(|(ours, its)| ours / its),
            ),
            0.5,
        )
    }
}

pub(super) struct Table {
    is_json: bool,
    twins: Vec<String>,
    template: Record,
    ratios: Vec<Record>,
}

impl Table {
    pub(super) fn new(arguments: &Everyday, twins: Vec<String>) -> Self {
        let ranks = arguments.fabric.ranks;
        let template = Record {
            scenario: "everyday".into(),
            provider: arguments.fabric.provider.clone().unwrap_or("default".into()),
            ranks,
            threads: 1,
            one_node: true,
            oversubscribed: super::outnumber_cores(ranks),
            ..Record::default()
        };
        Self { is_json: arguments.json, twins, template, ratios: Vec::new() }
    }

    /// Takes the back end and, after a space, its library.
    pub(super) fn name_fabric(&mut self, words: &str) {
        let (backend, library) = words.split_once(' ').unwrap_or((words, ""));
        self.template.backend = backend.into();
        self.template.library = library.into();
    }

    fn print_heads(&self) {
        let Record { backend, library, ranks, oversubscribed, .. } = &self.template;
        let crowd =
            if *oversubscribed { ", oversubscribed: the times measure the scheduler" } else { "" };
        let twins: String =
            self.twins.iter().map(|name| format!("{:>18}", format!("{name} us"))).collect();
        print(&format!("everyday on {backend} ({library}), {ranks} ranks{crowd}"));
        print(&format!("{:<16}{:>10}{:>18}{twins}{:>8}", "call", "bytes", "ours us", "ratio"));
    }

    pub(super) fn print(&mut self, row: &Row) {
        let cell = Record {
            case: row.call.to_string(),
            bytes: row.bytes,
            unit: "us".into(),
            ..self.template.clone()
        };
        let ratio =
            Record { metric: "ratio".into(), unit: "x".into(), value: row.ratio(), ..cell.clone() };
        let medians = row.medians();
        if self.is_json {
            print_json(&Record { metric: "time".into(), value: medians[0], ..cell.clone() });
            for (name, &value) in self.twins.iter().zip(&medians[1..]) {
                print_json(&Record {
                    metric: "mpi_time".into(),
                    value,
                    library: name.clone(),
                    ..cell.clone()
                });
            }
            print_json(&ratio);
        } else {
            if self.ratios.is_empty() {
                self.print_heads();
            }
            let times: String =
                medians.into_iter().map(|time| format!("{:>18}", figure(time))).collect();
            print(&format!("{:<16}{:>10}{times}{:>8.2}", cell.case, cell.bytes, ratio.value));
        }
        self.ratios.push(ratio);
    }

    pub(super) fn end(self) {
        let Some(worst) = self.ratios.iter().max_by(|a, b| a.value.total_cmp(&b.value)) else {
            return;
        };
        let mean = (self.ratios.iter().map(|ratio| ratio.value.ln()).sum::<f64>()
            / self.ratios.len() as f64)
            .exp();
        if self.is_json {
            print_json(&Record {
                metric: "mean_ratio".into(),
                unit: "x".into(),
                value: mean,
                ..self.template
            });
            print_json(&Record { metric: "worst_ratio".into(), ..worst.clone() });
            return;
        }
        let Record { value, case, bytes, .. } = worst;
        print("\nA ratio is our time over the faster MPI's, so less is better.");
        print(&format!(
            "Their geometric mean is {mean:.2}. The worst is {value:.2}, for {case} of {bytes} B."
        ));
    }
}

fn print_json(record: &Record) {
    print(&serde_json::json!(record).to_string());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_against_the_faster_twin_and_within_each_round() {
        let times = vec![vec![2.0, 30.0, 4.0], vec![9.0, 90.0, 9.0], vec![1.0, 10.0, 8.0]];
        assert_eq!(Row { call: Call::Barrier, bytes: 0, times }.ratio(), 2.0);
    }
}
