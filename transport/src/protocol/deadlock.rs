//! Finding that the job can never go on, and saying where each port waits.
//!
//! A port is *stuck* when its program has been in one call for half a second, nothing but a message can end that call,
//! and no record has come or gone meanwhile. The detector surveys the tree in rounds:
//!
//! 1. A port that is stuck, and whose children have all reported, sends `Stuck` to its parent. That has its subtree's
//!    counts of records sent and received, and the calls that its ports wait in.
//! 2. The root keeps the sums, and sends `Recount` down the tree.
//! 3. If two rounds in a row have the same sums, no port has moved between its two reports. If as many records were
//!    received as sent, none is on its way either. The job is then deadlocked.
//!
//! A port that is not stuck never reports, so a job that computes sends nothing here. Every count only grows, so equal
//! sums mean equal counts on every port.

use std::fmt::Write;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::outbound::Outbound;
use super::tree::Tree;
use super::wire::{CONTROL_BYTES, Control};
use crate::Address;
use crate::message::cut;

const STUCK_AFTER: Duration = Duration::from_millis(500);

/// These bounds keep a report within one record, however large the job is.
const MOST_LINES: usize = 8;
const MOST_RANGES: usize = 6;
const TEXT_BYTES: usize = 160;
/// Ports that wait at one place in the program get up to this many lines, if their calls differ.
const MOST_VARIANTS: usize = 3;

/// What one port waits for, in words.
#[derive(Clone, Default)]
pub(crate) struct Waiting {
    /// Such as "`receive` from rank 1 with tag 7".
    pub(crate) call: String,
    /// The file and line in the program.
    pub(crate) place: String,
    /// What else may explain the wait.
    pub(crate) notes: Vec<String>,
}

/// Ports that wait in one call, or of which one note is true.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Line {
    text: String,
    /// It is `None` for a note.
    place: Option<String>,
    /// The first of the ports, in order, and how many there are in all.
    ports: Vec<RangeInclusive<u32>>,
    count: u32,
    /// Whether `text` is true of the first port only.
    is_mixed: bool,
}

impl Line {
    fn absorb(&mut self, other: Self) {
        self.is_mixed |= other.is_mixed || other.text != self.text;
        if other.ports[0].start() < self.ports[0].start() {
            self.text = other.text;
        }
        self.count += other.count;
        let mut ranges = std::mem::take(&mut self.ports);
        ranges.extend(other.ports);
        ranges.sort_by_key(|range| *range.start());
        for range in ranges {
            match self.ports.last_mut() {
                Some(last) if last.end() + 1 >= *range.start() => {
                    *last = *last.start()..=*range.end().max(last.end())
                }
                _ => self.ports.push(range),
            }
        }
        self.ports.truncate(MOST_RANGES);
    }

    /// Such as `ranks 0 and 2 to 5`. In a job of several ports a rank, they are members.
    fn who(&self, ports_a_rank: u32) -> String {
        let first = *self.ports[0].start();
        if self.count == 1 {
            return Address { rank: first / ports_a_rank, port: first % ports_a_rank }.to_string();
        }
        let mut parts = Vec::new();
        for range in &self.ports {
            match range.end() - range.start() {
                0 | 1 => parts.extend(range.clone().map(|port| port.to_string())),
                _ => parts.push(format!("{} to {}", range.start(), range.end())),
            }
        }
        let listed: u32 = self.ports.iter().map(|range| range.end() - range.start() + 1).sum();
        if listed < self.count {
            parts.push(format!("{} more", self.count - listed));
        }
        let noun = if ports_a_rank == 1 { "ranks" } else { "members" };
        match parts.split_last() {
            Some((last, others)) if !others.is_empty() => {
                format!("{noun} {} and {last}", others.join(", "))
            }
            _ => format!("{noun} {}", parts.concat()),
        }
    }
}

/// What the ports of a subtree have reported.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Survey {
    sums: Counts,
    lines: Vec<Line>,
    /// The ports whose calls have found no room among the lines.
    unlisted: u32,
}

/// What a port has done. Each only grows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Counts {
    /// The records that have left or come, but for those that only watch.
    pub(super) sent: u64,
    pub(super) received: u64,
    /// The ticks at which the program was not in the same wait as at the one before.
    pub(super) moves: u64,
}

impl Survey {
    fn of_port(port: u32, sums: Counts, waiting: Waiting) -> Self {
        let line = |text: &str, place| Line {
            text: cut(text, TEXT_BYTES).into(),
            place,
            ports: vec![port..=port],
            count: 1,
            is_mixed: false,
        };
        // The end of a path says more than its start.
        let place = &waiting.place;
        let start =
            (place.len().saturating_sub(TEXT_BYTES)..).find(|&start| place.is_char_boundary(start));
        let mut survey = Self { sums, ..Self::default() };
        survey.add(line(&waiting.call, Some(place[start.unwrap_or(0)..].into())));
        waiting.notes.iter().for_each(|note| survey.add(line(note, None)));
        survey
    }

    fn absorb(&mut self, other: Self) {
        self.sums.sent += other.sums.sent;
        self.sums.received += other.sums.received;
        self.sums.moves += other.sums.moves;
        self.unlisted += other.unlisted;
        other.lines.into_iter().for_each(|line| self.add(line));
    }

    fn add(&mut self, mut line: Line) {
        let at_place = |its: &Line| line.place.is_some() && its.place == line.place;
        let is_crowded = line.is_mixed
            || self.lines.iter().any(|its| at_place(its) && its.is_mixed)
            || self.lines.iter().filter(|its| at_place(its) && its.text != line.text).count()
                == MOST_VARIANTS;
        let joins = |its: &mut Line| {
            its.place == line.place && (its.text == line.text || is_crowded && at_place(its))
        };
        let joined: Vec<_> = self.lines.extract_if(.., joins).collect();
        joined.into_iter().for_each(|other| line.absorb(other));
        self.lines.push(line);

        // Calls come before notes, so a note is the first to be left out.
        self.lines.sort_by_key(|line| (line.place.is_none(), *line.ports[0].start()));
        let left_out = self.lines.drain(MOST_LINES.min(self.lines.len())..);
        self.unlisted +=
            left_out.filter(|line| line.place.is_some()).map(|line| line.count).sum::<u32>();
    }

    fn report(&self, ports_a_rank: u32) -> String {
        let mut text = String::from("the job is deadlocked");
        for line in &self.lines {
            let who = line.who(ports_a_rank);
            let call = &line.text;
            let verb = if line.count == 1 { "waits" } else { "wait" };
            _ = match &line.place {
                Some(place) if line.is_mixed => {
                    write!(text, "\n  {who} wait at {place}, the first of them in {call}")
                }
                Some(place) => write!(text, "\n  {who} {verb} in {call}, at {place}"),
                None => write!(text, "\n  at {who}, {call}"),
            };
        }
        if self.unlisted > 0 {
            _ = write!(text, "\n  {} more wait in other calls", self.unlisted);
        }
        text
    }
}

/// One port's part in the surveys.
#[derive(Default)]
pub(super) struct DeadlockDetector {
    /// Tells the surveys of this tree from those of one before or after a loss.
    view: u32,
    /// This port's counts at the last tick, and how long they have been the same.
    counts: Counts,
    still_for: Duration,
    /// What the children have reported in this round, and how many of them have.
    subtree: Survey,
    reports: usize,
    has_reported: bool,
    /// At the root, the sums of the last round.
    last_sums: Option<Counts>,
}

impl DeadlockDetector {
    pub(super) fn of_view(view: u32) -> Self {
        Self { view, ..Self::default() }
    }

    pub(super) fn is_of_view(&self, view: u32) -> bool {
        self.view == view
    }

    /// Counts a tick. Returns whether the port should [`report`](Self::report), if only a message can end its call.
    pub(super) fn tick(&mut self, tree: &Tree, counts: Counts, elapsed: Duration) -> bool {
        let is_still = std::mem::replace(&mut self.counts, counts) == counts;
        self.still_for = if is_still { self.still_for + elapsed } else { Duration::ZERO };
        self.still_for >= STUCK_AFTER
            && !self.has_reported
            && self.reports == tree.children().count()
    }

    /// Reports this port as stuck. At the root, returns the report of a deadlock if there is one.
    pub(super) fn report(
        &mut self,
        out: &mut Outbound,
        tree: &Tree,
        me: u32,
        ports_a_rank: u32,
        waiting: Waiting,
    ) -> Option<String> {
        let mut survey = Survey::of_port(me, self.counts, waiting);
        survey.absorb(std::mem::take(&mut self.subtree));
        if let Some(parent) = tree.parent() {
            let mut room = [0; CONTROL_BYTES];
            let survey =
                postcard::to_slice(&survey, &mut room).expect("a survey's lines are bounded");
            out.tell(parent, &Control::Stuck { view: self.view, survey });
            self.has_reported = true;
            return None;
        }
        let sums = survey.sums;
        if self.last_sums.replace(sums) == Some(sums) && sums.sent == sums.received {
            return Some(survey.report(ports_a_rank));
        }
        self.handle_recount(out, tree);
        None
    }

    /// Returns `None` if the survey is malformed.
    pub(super) fn handle_stuck(&mut self, survey: &[u8]) -> Option<()> {
        let survey: Survey = postcard::from_bytes(survey).ok()?;
        survey.lines.iter().all(|line| !line.ports.is_empty()).then_some(())?;
        self.subtree.absorb(survey);
        self.reports += 1;
        Some(())
    }

    pub(super) fn handle_recount(&mut self, out: &mut Outbound, tree: &Tree) {
        self.reports = 0;
        self.has_reported = false;
        self.still_for = Duration::ZERO;
        tree.children().for_each(|child| out.tell(child, &Control::Recount { view: self.view }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The survey of a job whose ports each wait as `waiting` says, merged as the tree merges it.
    fn survey(size: u32, port: u32, waiting: &impl Fn(u32) -> Waiting) -> Survey {
        let mut own = Survey::of_port(port, Counts::default(), waiting(port));
        for child in Tree::new(port, size).children() {
            own.absorb(survey(size, child, waiting));
        }
        own
    }

    fn waiting(call: String, line: u32) -> Waiting {
        Waiting { call, place: format!("src/main.rs:{line}"), notes: Vec::new() }
    }

    #[test]
    fn ports_that_wait_in_the_same_place_share_a_line() {
        let report = survey(16_384, 0, &|port| match port {
            0 => waiting("`barrier`".into(), 7),
            9 | 10 => waiting(format!("`send` to rank {}", port + 1), 8),
            _ => waiting(format!("`receive` from rank {}", port - 1), 9),
        });
        let expected = "the job is deadlocked
  rank 0 waits in `barrier`, at src/main.rs:7
  ranks 1 to 8 and 11 to 16383 wait at src/main.rs:9, the first of them in `receive` from rank 0
  rank 9 waits in `send` to rank 10, at src/main.rs:8
  rank 10 waits in `send` to rank 11, at src/main.rs:8";
        assert_eq!(report.report(1), expected);
    }

    #[test]
    fn the_longest_survey_fits_one_record_and_counts_every_port() {
        let survey = survey(4096, 0, &|port| Waiting {
            call: "é".repeat(500),
            place: format!("{}:{}", "é".repeat(500), port % 50),
            notes: vec!["x".repeat(500)],
        });
        assert!(postcard::to_slice(&survey, &mut [0; CONTROL_BYTES - 16]).is_ok());
        assert_eq!(survey.lines.iter().map(|line| line.count).sum::<u32>() + survey.unlisted, 4096);
    }
}
