//! Which links and nodes are slow, in words and as a matrix.

use itertools::Itertools;
use serde_json::json;

use super::Measurement;

/// A larger job has several nodes in each row and column.
const MOST_ROWS: usize = 64;
const MOST_LINES: usize = 20;

pub(super) struct Link {
    pub(super) round: u32,
    pub(super) ends: [usize; 2],
    round_trip_us: f64,
    gigabytes_a_second: f64,
}

impl Link {
    /// Each link once, with the best of its figures.
    pub(super) fn best_of(measured: &[Measurement], long_bytes: usize) -> Vec<Self> {
        let link = |tries: &[&Measurement]| {
            let least = |seconds: fn(&Measurement) -> f32| {
                tries.iter().map(|one| f64::from(seconds(one))).fold(f64::MAX, f64::min)
            };
            Self {
                round: tries[0].round,
                ends: tries[0].ends.map(|end| end as usize),
                round_trip_us: least(|one| one.short_seconds) * 1e6,
                gigabytes_a_second: 2.0 * long_bytes as f64 / least(|one| one.long_seconds) / 1e9,
            }
        };
        measured
            .iter()
            .sorted_by_key(|one| one.ends)
            .collect_vec()
            .chunk_by(|a, b| a.ends == b.ends)
            .map(link)
            .collect()
    }
}

/// The figure that a quarter of the links beat. A median would not do, since one slow node of three slows most links.
fn typical(best_first: impl ExactSizeIterator<Item = f64>) -> f64 {
    let position = best_first.len() / 4;
    { best_first }.nth(position).unwrap_or_default()
}

pub(super) struct Findings {
    names: Vec<String>,
    links: Vec<Link>,
    typical_us: f64,
    typical_gigabytes: f64,
    /// There is none if the figures tell more of the scheduler than of the links.
    factor: Option<f64>,
}

impl Findings {
    pub(super) fn new(names: Vec<String>, links: Vec<Link>, factor: Option<f64>) -> Self {
        let typical_us =
            typical(links.iter().map(|link| link.round_trip_us).sorted_by(f64::total_cmp));
        let typical_gigabytes = typical(
            links.iter().map(|link| link.gigabytes_a_second).sorted_by(f64::total_cmp).rev(),
        );
        Self { names, links, typical_us, typical_gigabytes, factor }
    }

    /// How many times as long as is typical it takes, by the worse of its figures.
    fn slowness(&self, link: &Link) -> f64 {
        (link.round_trip_us / self.typical_us).max(self.typical_gigabytes / link.gigabytes_a_second)
    }

    fn is_slow(&self, link: &Link) -> bool {
        self.factor.is_some_and(|factor| self.slowness(link) > factor)
    }

    /// The slowest first.
    pub(super) fn slow_links(&self) -> impl Iterator<Item = &Link> {
        self.links
            .iter()
            .filter(|link| self.is_slow(link))
            .sorted_by(|a, b| self.slowness(b).total_cmp(&self.slowness(a)))
    }

    /// The nodes of which several links are slow, and most.
    fn slow_nodes(&self) -> Vec<usize> {
        let all = self.links.iter().flat_map(|link| link.ends).counts();
        let slow = self.slow_links().flat_map(|link| link.ends).counts();
        slow.into_iter()
            .filter(|(node, slow)| *slow > 1 && 2 * slow > all[node])
            .map(|(node, _)| node)
            .sorted()
            .collect()
    }

    fn matrix(&self) -> String {
        let each = self.names.len().div_ceil(MOST_ROWS);
        let rows = self.names.len().div_ceil(each);
        let mut marks = vec![vec![' '; rows]; rows];
        for link in &self.links {
            let [a, b] = link.ends.map(|end| end / each);
            let mark = if self.is_slow(link) || marks[a][b] == '#' { '#' } else { '.' };
            (marks[a][b], marks[b][a]) = (mark, mark);
        }
        let width =
            self.names.iter().step_by(each).map(|name| name.chars().count()).max().unwrap_or(0);
        let lines = self
            .names
            .iter()
            .step_by(each)
            .zip(marks)
            .map(|(name, marks)| format!("{name:>width$} |{}|", String::from_iter(marks)));
        let scale =
            if each > 1 { format!(" Each stands for {each} nodes.") } else { String::new() };
        format!(
            "{}\nColumns are in the order of rows.{scale} `#` is slow, `.` is not, and a gap was not measured.\n",
            { lines }.join("\n")
        )
    }

    pub(super) fn text(&self) -> String {
        let nodes = self.names.len();
        let mut text = format!(
            "{} of the {} links among {nodes} nodes were measured. Typical are a round trip of {:.2} µs, and {:.3} GB/s.\n\n{}\n",
            self.links.len(),
            nodes * (nodes - 1) / 2,
            self.typical_us,
            self.typical_gigabytes,
            self.matrix()
        );
        let figures = |link: &Link| {
            format!("{:.2} µs, {:.3} GB/s", link.round_trip_us, link.gigabytes_a_second)
        };
        let slow_nodes = self.slow_nodes();
        let slow_links = self.slow_links().collect_vec();
        let of_node = |&node: &usize| {
            let own = slow_links.iter().filter(|link| link.ends.contains(&node)).collect_vec();
            format!(
                "slow node {}: {} slow links, the worst with {}\n",
                self.names[node],
                own.len(),
                figures(own[0])
            )
        };
        let others = slow_links
            .iter()
            .filter(|link| link.ends.iter().all(|end| slow_nodes.binary_search(end).is_err()));
        let of_link = |link: &&Link| {
            format!(
                "slow link from {} to {}: {}\n",
                self.names[link.ends[0]],
                self.names[link.ends[1]],
                figures(link)
            )
        };
        let outliers = slow_nodes.len() + others.clone().count();
        text.extend(slow_nodes.iter().map(of_node).chain(others.map(of_link)).take(MOST_LINES));
        match (outliers, self.factor) {
            (_, None) => text + "No link is judged, since the ranks share cores.\n",
            (0, _) if self.links.len() == 1 => {
                text + "One link has no other to be judged against.\n"
            }
            (0, Some(factor)) => {
                text + &format!("No link takes more than {factor} times as long as is typical.\n")
            }
            (..=MOST_LINES, _) => text,
            _ => text + &format!("{} more are in --json.\n", outliers - MOST_LINES),
        }
    }

    pub(super) fn json(&self) -> serde_json::Value {
        let link = |link: &Link| {
            json!({
                "ends": link.ends.map(|end| &self.names[end]), "round_trip_us": link.round_trip_us,
                "gigabytes_a_second": link.gigabytes_a_second, "is_slow": self.is_slow(link),
            })
        };
        let slow_nodes = self.slow_nodes().into_iter().map(|node| &self.names[node]);
        json!({ "nodes": self.names, "slow_nodes": slow_nodes.collect_vec(), "links": self.links.iter().map(link).collect_vec() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_link_blames_neither_node_and_noise_in_one_try_blames_nothing() {
        let try_of =
            |ends, long_seconds| Measurement { round: 0, ends, short_seconds: 1e-6, long_seconds };
        let mut measured = (0..4)
            .tuple_combinations()
            .map(|(a, b)| try_of([a, b], if b == 3 && a < 2 { 9.0 } else { 1.0 }))
            .collect_vec();
        measured.push(try_of([0, 3], 1.1));
        let text = Findings::new(
            ["a", "b", "c", "d"].map(String::from).into(),
            Link::best_of(&measured, 1000),
            Some(2.0),
        )
        .text();
        assert!(
            text.contains("slow link from b to d") && text.matches("slow ").count() == 1,
            "{text}"
        );
        assert!(text.contains("b |. .#|"), "{text}");
    }
}
