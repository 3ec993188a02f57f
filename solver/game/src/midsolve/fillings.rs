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
    /// For each side, each filling and each cell that it leaves empty: the position, in its own class, of the filling with
    /// one more stone there.
    moves: [Vec<u16>; 2],
    pub(super) empty_cells: usize,
}

impl Class {
    /// Each filling's moves. `MOVES` is the number of empty cells.
    #[inline(always)]
    pub(super) fn moves<const MOVES: usize>(
        &self,
        side: usize,
    ) -> std::slice::Iter<'_, [u16; MOVES]> {
        assert_eq!(MOVES, self.empty_cells);
        self.moves[side].as_chunks().0.iter()
    }
}

pub(super) struct Half {
    /// Each as its bit among a side's stones.
    pub(super) cells: Vec<u64>,
    pub(super) classes: HashMap<Counts, Class>,
}

impl Half {
    pub(super) fn new(cells: &[u64]) -> Self {
        let mut classes = HashMap::<Counts, Class>::new();
        let mut positions = HashMap::new();
        let sets = 0..1u16 << cells.len();
        for (black, white) in
            itertools::iproduct!(sets.clone(), sets).filter(|(black, white)| black & white == 0)
        {
            let class =
                classes.entry([black, white].map(|set| set.count_ones() as usize)).or_default();
            positions.insert([black, white], class.fillings.len() as u16);
            class.fillings.push([black, white]);
        }
        for (counts, class) in &mut classes {
            class.empty_cells = cells.len() - counts[0] - counts[1];
            for (&filling, side, cell) in
                itertools::iproduct!(&class.fillings, 0..2, 0..cells.len())
            {
                if (filling[0] | filling[1]) >> cell & 1 == 0 {
                    let mut after = filling;
                    after[side] |= 1 << cell;
                    class.moves[side].push(positions[&after]);
                }
            }
        }
        Self { cells: cells.into(), classes }
    }

    /// The stones on a set of the half's cells.
    pub(super) fn stones(&self, set: u16) -> u64 {
        (0..self.cells.len()).filter(|cell| set >> cell & 1 == 1).map(|cell| self.cells[cell]).sum()
    }
}
