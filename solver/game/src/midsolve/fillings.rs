//! The ways to put new stones on half of a board's empty cells.

use std::collections::HashMap;

/// The new stones of black and of white, each as a bit for each cell of the half.
pub(super) type Filling = [u16; 2];
/// How many each side has.
pub(super) type Counts = [usize; 2];

/// The sets of a half's cells, of which there are ten at most.
pub(super) const MOST_SETS: usize = 1 << 10;
/// The links of a filling that are its places.
pub(super) const PLACES: usize = 2;

/// The fillings with the same counts.
#[derive(Default)]
pub(super) struct Class {
    pub(super) fillings: Vec<Filling>,
    /// For each mover and each filling, its *links*. The first two are its places: where the mover's set and the other side's are in
    /// [`Half::sets`]. The others are its moves, one for each cell that it leaves empty: the position, in its own class, of the
    /// filling with one more stone there.
    links: [Vec<u16>; 2],
    pub(super) empty_cells: usize,
}

impl Class {
    /// The links of every filling, end to end.
    #[inline(always)]
    pub(super) fn all_links(&self, mover: usize) -> &[u16] {
        &self.links[mover]
    }

    #[inline(always)]
    fn links(&self, mover: usize, filling: usize) -> &[u16] {
        let count = PLACES + self.empty_cells;
        &self.links[mover][filling * count..][..count]
    }

    #[inline(always)]
    pub(super) fn places(&self, mover: usize, filling: usize) -> [u16; PLACES] {
        *self.links(mover, filling).first_chunk().expect("every filling has its places")
    }

    #[inline(always)]
    pub(super) fn moves(&self, mover: usize, filling: usize) -> &[u16] {
        &self.links(mover, filling)[PLACES..]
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
        let mut places = vec![0; sets.len()];
        (0..).zip(&sets).for_each(|(place, &set)| places[usize::from(set)] = place);
        let disjoint =
            itertools::iproduct!(&sets, &sets).filter(|&(black, white)| black & white == 0);
        for filling in disjoint.map(|(&black, &white)| [black, white]) {
            let class = classes.entry(filling.map(|set| set.count_ones() as usize)).or_default();
            positions[key(filling)] = class.fillings.len() as u16;
            class.fillings.push(filling);
        }
        for (counts, class) in &mut classes {
            class.empty_cells = cells.len() - counts[0] - counts[1];
            for (&filling, mover) in itertools::iproduct!(&class.fillings, 0..2) {
                let links = &mut class.links[mover];
                links.extend([mover, 1 - mover].map(|side| places[usize::from(filling[side])]));
                for cell in
                    (0..cells.len()).filter(|cell| (filling[0] | filling[1]) >> cell & 1 == 0)
                {
                    let mut after = filling;
                    after[mover] |= 1 << cell;
                    links.push(positions[key(after)]);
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
