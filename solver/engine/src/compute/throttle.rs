//! Back-pressure on partial results.
//!
//! A rank takes every partial result that arrives, or ranks could deadlock on memory. So a slow one must keep them from being made.
//! Once its waiting partial results pass half of its free memory, it sends a [`Notice`] to each rank that delivers another: start no
//! section after the oldest that waits here. It sends another when that section changes, and when the pressure is gone.
//!
//! No notice holds back the oldest section that waits anywhere. That one therefore ends, and the job moves on.

use std::collections::{BTreeSet, HashMap};

use bytemuck::{Pod, Zeroable};

/// The tag of a notice. No block has it.
pub(crate) const NOTICE_TAG: u64 = u64::MAX;
const ANY_SECTION: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Notice {
    /// Notices may overtake each other, and the highest counts.
    serial: u64,
    last_section: u64,
}

/// One rank's notices in one slice, sent and received.
#[derive(Default)]
pub(crate) struct Throttle {
    /// The ranks that this one holds back, and at which section.
    held: BTreeSet<u32>,
    held_at: Option<usize>,
    serial: u64,
    received: HashMap<u32, Notice>,
}

impl Throttle {
    pub(crate) fn is_holding(&self) -> bool {
        self.held_at.is_some()
    }

    /// Whether so many waiting bytes call for holding senders back. Once they are held, it takes half as many to let go.
    pub(crate) fn is_pressed(&self, waiting_bytes: usize, limit_bytes: usize) -> bool {
        waiting_bytes > if self.is_holding() { limit_bytes / 2 } else { limit_bytes }
    }

    /// Holds `sender`, and those held before, at `section`. With no section it lets all go. Returns whom to tell what.
    pub(crate) fn hold(
        &mut self,
        section: Option<usize>,
        sender: Option<u32>,
    ) -> Vec<(u32, Notice)> {
        let newcomer = sender.filter(|&rank| section.is_some() && self.held.insert(rank));
        let has_moved = std::mem::replace(&mut self.held_at, section) != section;
        let told: Vec<_> = if has_moved {
            self.held.iter().copied().collect()
        } else {
            newcomer.into_iter().collect()
        };
        if section.is_none() {
            self.held.clear();
        }
        self.serial += 1;
        let notice = Notice {
            serial: self.serial,
            last_section: section.map_or(ANY_SECTION, |section| section as u64),
        };
        told.into_iter().map(|rank| (rank, notice)).collect()
    }

    pub(crate) fn receive(&mut self, from: u32, notice: Notice) {
        let latest = self.received.entry(from).or_insert(notice);
        if notice.serial > latest.serial {
            *latest = notice;
        }
    }

    /// The last section that this rank may start.
    pub(crate) fn last_section(&self) -> usize {
        self.received.values().map(|notice| notice.last_section).min().unwrap_or(ANY_SECTION)
            as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sender_is_told_once_of_each_section_and_a_late_notice_does_not_hold_it_again() {
        let mut receiver = Throttle::default();
        let mut sender = Throttle::default();
        let first = receiver.hold(Some(3), Some(7));
        assert_eq!(receiver.hold(Some(3), Some(7)), []);
        sender.receive(0, first[0].1);
        assert_eq!(sender.last_section(), 3);
        let moved = receiver.hold(Some(4), None);
        let released = receiver.hold(None, None);
        sender.receive(0, released[0].1);
        sender.receive(0, moved[0].1);
        assert_eq!((released[0].0, sender.last_section()), (7, usize::MAX));
    }
}
