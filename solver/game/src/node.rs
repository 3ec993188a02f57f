//! Nodes, and counts of the wins in them.

use bytemuck::{Pod, Zeroable};

/// Two sets of 256 boards. Bit `r0 + 4 r1 + 16 r2 + 64 r3` of a set is the node's board with each
/// quadrant q turned left `rq` times.
///
/// In a node of *values* the sets are black's wins and white's wins. In a node of *offers* they are
/// the boards in which the player who placed the last stone wins, and does not lose, by the best turn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Node(pub [[u64; 4]; 2]);

impl Node {
    /// Whether no board is in both sets, as in every node of values.
    pub fn is_disjoint(&self) -> bool {
        self.0[0].iter().zip(self.0[1]).all(|(black, white)| black & white == 0)
    }
}

/// How many distinct boards each side wins with perfect play.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wins {
    /// Boards that black wins.
    pub black: u64,
    /// Boards that white wins.
    pub white: u64,
}

impl std::ops::AddAssign for Wins {
    fn add_assign(&mut self, other: Self) {
        self.black += other.black;
        self.white += other.white;
    }
}
