//! Boxes of nodes, and the grids that cut a section into blocks and a block into cells.

use std::array::from_fn;

/// The most entries that a block spans on each axis. Blocks are owned, stored and sent.
pub const BLOCK_SIDE: usize = 8;
/// The most entries that a cell spans on each axis. A cell fits the first-level cache.
pub const CELL_SIDE: usize = 4;
/// The most nodes in a cell.
pub const CELL_NODES: usize = CELL_SIDE.pow(4);

/// A box of nodes within a section. Its nodes are always listed in row-major order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The first entry on each axis.
    pub start: [usize; 4],
    /// The number of entries on each axis.
    pub len: [usize; 4],
}

impl Extent {
    /// The number of nodes.
    #[inline]
    pub fn nodes(&self) -> usize {
        self.len.iter().product()
    }

    /// Whether the section's node `at` lies in this box.
    #[inline]
    pub fn contains(&self, at: [usize; 4]) -> bool {
        (0..4).all(|q| (self.start[q]..self.start[q] + self.len[q]).contains(&at[q]))
    }

    /// The position in this box's list of the section's node `at`, which must lie in the box.
    #[inline]
    pub fn offset(&self, at: [usize; 4]) -> usize {
        (0..4).fold(0, |offset, q| offset * self.len[q] + at[q] - self.start[q])
    }

    /// This box cut into pieces of at most `side` entries on each axis.
    #[inline]
    pub fn grid(self, side: usize) -> Grid {
        Grid { whole: self, side, shape: self.len.map(|len| len.div_ceil(side)) }
    }

    /// The first node of each run of `len[3]` nodes along the last axis.
    pub fn rows(&self) -> impl Iterator<Item = [usize; 4]> + use<> {
        let [a, b, c, d] = self.start;
        let [m, n, o, _] = self.len;
        itertools::iproduct!(a..a + m, b..b + n, c..c + o).map(move |(a, b, c)| [a, b, c, d])
    }
}

/// An [`Extent`] cut into equal pieces, with shorter ones at the far ends.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    whole: Extent,
    side: usize,
    shape: [usize; 4],
}

impl Grid {
    /// The number of pieces on each axis.
    #[inline]
    pub fn shape(&self) -> [usize; 4] {
        self.shape
    }

    /// The number of pieces.
    #[inline]
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The row-major index of the piece at these coordinates.
    #[inline]
    pub fn index(&self, piece: [usize; 4]) -> usize {
        (0..4).fold(0, |index, q| index * self.shape[q] + piece[q])
    }

    /// The coordinates of the piece with this row-major index.
    #[inline]
    pub fn piece(&self, mut index: usize) -> [usize; 4] {
        let mut piece = [0; 4];
        for q in (0..4).rev() {
            (index, piece[q]) = (index / self.shape[q], index % self.shape[q]);
        }
        piece
    }

    /// The coordinates of the piece that holds the section's node `at`.
    #[inline]
    pub fn piece_of(&self, at: [usize; 4]) -> [usize; 4] {
        from_fn(|q| (at[q] - self.whole.start[q]) / self.side)
    }

    /// The nodes of the piece at these coordinates.
    #[inline]
    pub fn extent(&self, piece: [usize; 4]) -> Extent {
        Extent {
            start: from_fn(|q| self.whole.start[q] + piece[q] * self.side),
            len: from_fn(|q| self.side.min(self.whole.len[q] - piece[q] * self.side)),
        }
    }

    /// Every piece, in row-major order.
    pub fn extents(self) -> impl Iterator<Item = Extent> {
        (0..self.count()).map(move |index| self.extent(self.piece(index)))
    }
}
