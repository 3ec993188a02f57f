//! An agreement among the survivors, which holds however many more are lost meanwhile.
//!
//! Agreements are numbered, and every port joins each. One runs over the tree of a [view](super::losses):
//!
//! 1. A port that has joined, and whose children have all reported in its own view, sends its parent a `Report`. That
//!    merges the proposals of its subtree.
//! 2. The root *decides*, and every port passes the `Decision` on to its other neighbours.
//! 3. When its view grows, a port that has not decided reports again. It also repeats its last decision to its new neighbours.
//!
//! No two survivors decide differently. A root needs a report in its view from every survivor of that view. A port that has
//! decided reports no more, and a port that has reported hears nothing more from those that its view has lost. So if an earlier
//! decision has reached a survivor, no later one is made, and step 3 spreads the earlier one instead.
//!
//! Every port has had the view of a decision. So the number of its losses is enough to tell which they are.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::losses::View;
use super::tree::Tree;

/// What a port puts into an agreement, or the merger of that over several.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Proposal {
    /// Whether every program has said yes.
    pub(super) is_unanimous: bool,
    /// Whether any port has been revoked.
    pub(super) is_revoked: bool,
    /// The latest generation of a mailbox.
    pub(super) mailbox_generation: u32,
    /// By channel, the most phases that a port has seen end.
    pub(super) ended_phases: BTreeMap<u32, u64>,
}

impl Proposal {
    fn merge(&mut self, other: &Self) {
        self.is_unanimous &= other.is_unanimous;
        self.is_revoked |= other.is_revoked;
        self.mailbox_generation = self.mailbox_generation.max(other.mailbox_generation);
        for (&channel, &ended) in &other.ended_phases {
            let own = self.ended_phases.entry(channel).or_default();
            *own = ended.max(*own);
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Decision {
    number: u64,
    pub(super) losses: u32,
    pub(super) merged: Proposal,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Report {
    number: u64,
    view: View,
    merged: Proposal,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Vote {
    Report(Report),
    Decision(Decision),
}

/// One port's part in the agreements.
#[derive(Default)]
pub(super) struct Agreement {
    last: Option<Decision>,
    /// What the program has said, while the port has joined the next.
    own: Option<bool>,
    reported_in: Option<View>,
    /// The latest report of each port that has sent any.
    reports: FxHashMap<u32, Report>,
    /// What is to be sent, and to whom.
    pub(super) outbox: Vec<(u32, Vote)>,
}

impl Agreement {
    /// The number of the next, from 1.
    pub(super) fn next_number(&self) -> u64 {
        self.last.as_ref().map_or(0, |last| last.number) + 1
    }

    pub(super) fn is_joined(&self) -> bool {
        self.own.is_some()
    }

    pub(super) fn join(&mut self, says_yes: bool) {
        self.own.get_or_insert(says_yes);
    }

    /// Reports, if that is due. `propose` gets what the program has said. At the root, returns the decision instead.
    pub(super) fn advance(
        &mut self,
        tree: &Tree,
        view: View,
        propose: impl FnOnce(bool) -> Proposal,
    ) -> Option<Decision> {
        let says_yes = self.own.filter(|_| self.reported_in != Some(view))?;
        let number = self.next_number();
        let report_of =
            |child| self.reports.get(&child).filter(|its| (its.number, its.view) == (number, view));
        let reports: Vec<_> = tree.children().map(report_of).collect::<Option<_>>()?;
        let mut merged = propose(says_yes);
        reports.iter().for_each(|report| merged.merge(&report.merged));
        let Some(parent) = tree.parent() else {
            return Some(self.adopt(tree, None, Decision { number, losses: view.losses, merged }));
        };
        self.reported_in = Some(view);
        self.outbox.push((parent, Vote::Report(Report { number, view, merged })));
        None
    }

    /// Returns the decision, if this is the first word of it.
    pub(super) fn handle_vote(&mut self, tree: &Tree, peer: u32, vote: Vote) -> Option<Decision> {
        match vote {
            Vote::Decision(decision) if decision.number == self.next_number() => {
                return Some(self.adopt(tree, Some(peer), decision));
            }
            Vote::Decision(_) => {}
            Vote::Report(report) => {
                let is_later =
                    |kept: &Report| (kept.number, kept.view) < (report.number, report.view);
                if self.reports.get(&peer).is_none_or(is_later) {
                    self.reports.insert(peer, report);
                }
            }
        }
        None
    }

    fn adopt(&mut self, tree: &Tree, from: Option<u32>, decision: Decision) -> Decision {
        self.own = None;
        self.reported_in = None;
        self.last = Some(decision.clone());
        self.repeat_decision(tree.neighbours().filter(|&neighbour| Some(neighbour) != from));
        decision
    }

    pub(super) fn repeat_decision(&mut self, peers: impl Iterator<Item = u32>) {
        if let Some(last) = &self.last {
            self.outbox.extend(peers.map(|peer| (peer, Vote::Decision(last.clone()))));
        }
    }
}
