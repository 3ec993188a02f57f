//! The way that an item takes.
//!
//! In a small job it goes straight to its member. In a large one, a batch for each member would take too much memory, and
//! would leave nearly empty. So the members form a square grid, and an item first goes along its sender's row, whose
//! members are consecutive and so tend to share a node. From that *relay* it goes down its destination's column.
//!
//! A *lane* is a way out of one member. The first lanes lead to each row of its column, and the others to each column's relay.

use crate::channel::mailbox_width;

#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub(super) members: usize,
    me: usize,
    width: usize,
    rows: usize,
}

impl Grid {
    pub(super) fn new(me: usize, members: usize) -> Self {
        let width = mailbox_width(members);
        Self { members, me, width, rows: members.div_ceil(width) }
    }

    /// Whether each member has the lane of its own number.
    #[inline(always)]
    pub(super) fn is_direct(&self) -> bool {
        self.width == 1
    }

    pub(super) fn lanes(&self) -> usize {
        if self.is_direct() { self.rows } else { self.rows + self.width }
    }

    pub(super) fn lane_to(&self, member: usize) -> usize {
        let column = member % self.width;
        if column == self.me % self.width { member / self.width } else { self.rows + column }
    }

    pub(super) fn leads_to_relay(&self, lane: usize) -> bool {
        lane >= self.rows
    }

    pub(super) fn is_own(&self, lane: usize) -> bool {
        lane == self.me / self.width
    }

    /// The member at the end of a lane.
    pub(super) fn end_of(&self, lane: usize) -> usize {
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

    #[test]
    fn every_member_is_reached_in_two_hops_of_which_the_second_is_final() {
        for members in [1, 2, 256, 257, 272, 273, 289, 290, 500] {
            for (from, to) in (0..members).flat_map(|from| (0..members).map(move |to| (from, to))) {
                let mut grid = Grid::new(from, members);
                assert!(grid.lanes() <= 256);
                if grid.leads_to_relay(grid.lane_to(to)) {
                    grid = Grid::new(grid.end_of(grid.lane_to(to)), members);
                }
                assert!(grid.me < members && !grid.leads_to_relay(grid.lane_to(to)));
                assert_eq!(grid.end_of(grid.lane_to(to)), to);
            }
        }
    }
}
