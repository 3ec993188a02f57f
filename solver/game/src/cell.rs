//! The nodes of one cell, as the kernel works on them.

use std::ops::{Deref, DerefMut};

use crate::{CELL_NODES, CELL_SIDE, Node};

/// Room for any cell. It dereferences to the cell's nodes, in row-major order.
pub struct Cell {
    len: [usize; 4],
    count: usize,
    /// The nodes follow a lead of zeros, so the codec can look back from any node with no check.
    pub(crate) padded: Box<[Node; Self::LEAD + CELL_NODES]>,
}

impl Cell {
    pub(crate) const LEAD: usize = CELL_NODES / CELL_SIDE;

    /// Gives the cell these lengths. Its nodes keep whatever values were there.
    #[inline]
    pub fn shape(&mut self, len: [usize; 4]) -> &mut Self {
        assert!(len.iter().all(|len| (1..=CELL_SIDE).contains(len)), "{len:?} is no cell");
        self.len = len;
        self.count = len.iter().product();
        self
    }

    #[inline]
    pub(crate) fn lengths(&self) -> [usize; 4] {
        self.len
    }
}

impl Default for Cell {
    fn default() -> Self {
        Self { len: [1; 4], count: 1, padded: bytemuck::zeroed_box() }
    }
}

impl Deref for Cell {
    type Target = [Node];

    #[inline]
    fn deref(&self) -> &[Node] {
        &self.padded[Self::LEAD..][..self.count]
    }
}

impl DerefMut for Cell {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Node] {
        &mut self.padded[Self::LEAD..][..self.count]
    }
}
