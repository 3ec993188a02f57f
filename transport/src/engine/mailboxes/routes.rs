//! The way that an item takes.
//!
//! In a small job it goes straight to its member. In a large one, a batch for each member would take too much memory, and
//! would leave nearly empty. So the members form a grid, and an item first goes along its sender's row, whose
//! members are consecutive and mostly share a node. From that *relay* it goes down its destination's column.
//!
//! A *lane* is a way out of one member. The first lanes lead to each row of its column, and the others to each column's relay.
//! An outbox sorts its items by *way out*: in a small job that is their member, and in a large one their column.

use super::PACKET_BYTES;

use fabric_contract::{Capabilities, EAGER_BYTES};

/// What all open batches may come to, unless each would then be less than a packet.
const OPEN_BYTES: usize = 1 << 20;
const LARGEST_BATCH_BYTES: usize = 128 << 10;

#[derive(Clone, Copy)]
pub(crate) struct Routes {
    pub(crate) members: usize,
    me: usize,
    width: usize,
    rows: usize,
    largest_batch_bytes: usize,
}

impl Routes {
    pub(crate) fn new(me: usize, members: usize, width: usize) -> Self {
        Self {
            members,
            me,
            width,
            rows: members.div_ceil(width),
            largest_batch_bytes: LARGEST_BATCH_BYTES,
        }
    }

    /// With batches that suit the fabric, and the mailbox's limit.
    pub(crate) fn within(mut self, fabric: &Capabilities, limit_bytes: usize) -> Self {
        if fabric.stream_bytes.is_some() {
            self.largest_batch_bytes = fabric.eager_bytes;
        }
        // Closing all batches at once must stay well within the limit.
        self.largest_batch_bytes = self.largest_batch_bytes.min(limit_bytes / 2 / self.lanes());
        self
    }

    /// Whether each member has the lane of its own number.
    #[inline]
    pub(crate) fn is_direct(&self) -> bool {
        self.width == 1
    }

    pub(crate) fn lanes(&self) -> usize {
        if self.is_direct() { self.rows } else { self.rows + self.width }
    }

    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    pub(crate) fn row_of(&self, member: usize) -> usize {
        member / self.width
    }

    pub(crate) fn ways_out(&self) -> usize {
        if self.is_direct() { self.members } else { self.width }
    }

    pub(crate) fn way_to(&self, member: usize) -> usize {
        if self.is_direct() { member } else { member % self.width }
    }

    /// The lane that a way out takes. It has none if this member is its own relay.
    pub(crate) fn lane_of_way(&self, way: usize) -> Option<usize> {
        if self.is_direct() {
            return Some(way);
        }
        (way != self.me % self.width).then_some(self.rows + way)
    }

    pub(crate) fn lane_to_relay(&self, relay: usize) -> usize {
        self.rows + relay % self.width
    }

    /// The usual capacity of a batch.
    pub(crate) fn batch_bytes(&self) -> usize {
        let share = 1 << (OPEN_BYTES / self.lanes()).max(PACKET_BYTES).ilog2();
        let whole_packets = (share / PACKET_BYTES).max(1) * PACKET_BYTES;
        (if share <= EAGER_BYTES { whole_packets } else { share }).min(self.largest_batch_bytes)
    }

    pub(crate) fn leads_to_relay(&self, lane: usize) -> bool {
        lane >= self.rows
    }

    pub(crate) fn is_own(&self, lane: usize) -> bool {
        lane == self.me / self.width
    }

    /// The members that can be at the end of a lane, the usual one first. Any member of its column can stand in for a relay.
    pub(crate) fn ends_of(self, lane: usize) -> impl Iterator<Item = usize> {
        let usual = self.end_of(lane);
        let rows = if self.leads_to_relay(lane) { self.rows } else { 1 };
        let ends =
            (0..rows).map(move |step| (usual + step * self.width) % (self.rows * self.width));
        ends.filter(move |&end| end < self.members)
    }

    /// The usual member at the end of a lane.
    fn end_of(&self, lane: usize) -> usize {
        let own_column = self.me % self.width;
        let Some(column) = lane.checked_sub(self.rows) else {
            return lane * self.width + own_column;
        };
        let relay = self.me - own_column + column;
        // The last row may be short. Its members then borrow a relay, each from another row.
        if relay < self.members {
            relay
        } else {
            own_column % (self.rows - 1) * self.width + column
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::channel::mailbox_width;

    #[test]
    fn every_member_is_reached_in_two_hops_of_which_the_second_is_final() {
        for members in [1, 2, 256, 257, 272, 273, 289, 290, 500] {
            for (from, to) in (0..members).flat_map(|from| (0..members).map(move |to| (from, to))) {
                let routes_of = |member| Routes::new(member, members, mailbox_width(members, None));
                let first = routes_of(from);
                assert!(first.lanes() <= 256);
                let after_one =
                    first.lane_of_way(first.way_to(to)).map_or(from, |lane| first.end_of(lane));
                if first.is_direct() {
                    assert_eq!(after_one, to);
                    continue;
                }
                assert!(after_one < members);
                let relay = routes_of(after_one);
                assert!(!relay.leads_to_relay(relay.row_of(to)));
                assert_eq!(relay.end_of(relay.row_of(to)), to);
            }
        }
    }
}
