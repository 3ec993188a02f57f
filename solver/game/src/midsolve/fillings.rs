//! The ways to put new stones on half of a board's empty cells.

use std::collections::HashMap;

/// The new stones of black and of white, each as a bit for each cell of the half.
pub(super) type Filling = [u16; 2];
/// How many each side has.
pub(super) type Counts = [usize; 2];

/// The fillings with the same counts.
#[derive(Default)]
pub(super) struct Class {
    pub(super) fillings: Vec<Filling>,
    /// For each filling, where its two sets are in [`Half::sets`].
    pub(super) places: Vec<[u16; 2]>,
    /// For each side, each filling and each cell that it leaves empty: the position, in its own class, of the filling with
    /// one more stone there.
    moves: [Vec<u16>; 2],
    pub(super) empty_cells: usize,
}

impl Class {
    /// The moves of every filling, end to end.
    #[inline(always)]
    pub(super) fn all_moves(&self, side: usize) -> &[u16] {
        &self.moves[side]
    }

    #[inline(always)]
    pub(super) fn moves(&self, side: usize, filling: usize) -> &[u16] {
        &self.moves[side][filling * self.empty_cells..][..self.empty_cells]
    }
}

pub(super) struct Half {
    /// Each as its bit among a side's stones.
    pub(super) cells: Vec<u64>,
    /// Every set of the cells, by size. So those of one class lie together, and so do their entries in a table.
    pub(super) sets: Vec<u16>,
    pub(super) classes: HashMap<Counts, Class>,
}

impl Half {
    pub(super) fn new(cells: &[u64]) -> Self {
        let mut classes = HashMap::<Counts, Class>::new();
        let key = |[black, white]: Filling| usize::from(black) << cells.len() | usize::from(white);
        let mut positions = vec![0; 1 << (2 * cells.len())];
        let mut sets: Vec<u16> = (0..1 << cells.len()).collect();
        sets.sort_by_key(|set| set.count_ones());
        let placed = (0..).zip(sets.iter().copied());
        for ((black_place, black), (white_place, white)) in
            itertools::iproduct!(placed.clone(), placed)
        {
            if black & white != 0 {
                continue;
            }
            let class =
                classes.entry([black, white].map(|set| set.count_ones() as usize)).or_default();
            positions[key([black, white])] = class.fillings.len() as u16;
            class.fillings.push([black, white]);
            class.places.push([black_place, white_place]);
        }
        for (counts, class) in &mut classes {
            class.empty_cells = cells.len() - counts[0] - counts[1];
            for (&filling, side, cell) in
                itertools::iproduct!(&class.fillings, 0..2, 0..cells.len())
            {
                if (filling[0] | filling[1]) >> cell & 1 == 0 {
                    let mut after = filling;
                    after[side] |= 1 << cell;
                    class.moves[side].push(positions[key(after)]);
                }
            }
        }
        Self { cells: cells.into(), sets, classes }
    }

    /// The stones on a set of the half's cells.
    pub(super) fn stones(&self, set: u16) -> u64 {
        (0..self.cells.len()).filter(|cell| set >> cell & 1 == 1).map(|cell| self.cells[cell]).sum()
    }
}
