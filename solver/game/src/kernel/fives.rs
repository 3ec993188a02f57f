//! Five in a row, for all 256 turns of a node at once, from tables by axis.
//!
//! Each of the 32 lines crosses two or three quadrants. A table gives the turns of an axis's entry in
//! which its part of a line is filled, and a line's set is the AND of its parts. The lines between
//! two quadrants are ORed once for a pair of entries, which a cell shares among 16 nodes.

use std::array::from_fn;
use std::sync::{LazyLock, OnceLock};

use itertools::{Itertools, iproduct};

use super::simd::Simd;
use crate::quadrant::Colour;
use crate::{CELL_SIDE, Extent, Node, Section, axis};

/// The lines that cross one quadrant.
const PARTS: usize = 17;

/// The two quadrants of each kind of pair.
pub(super) const PAIRS: [[usize; 2]; 6] = [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]];

/// Where a quadrant's parts are listed: first of the lines shared with each other quadrant alone, in
/// the quadrants' order, then of the three-quadrant lines, in the order of the one that they miss.
const fn pair_parts(q: usize, other: usize) -> std::ops::Range<usize> {
    const fn lines(q: usize, other: usize) -> usize {
        // Neighbours share three rows of two fives, and opposite quadrants one long diagonal.
        if q == other {
            0
        } else if q + other == 3 {
            2
        } else {
            6
        }
    }
    let mut start = 0;
    let mut earlier = 0;
    while earlier < other {
        start += lines(q, earlier);
        earlier += 1;
    }
    start..start + lines(q, other)
}

/// Where quadrant `q` lists its part of the line that crosses every quadrant but `missed`.
pub(super) const fn triple_part(q: usize, missed: usize) -> usize {
    14 + missed - (missed > q) as usize
}

/// For each quadrant, the cells of its parts, as bit `3x + y`.
static PART_CELLS: LazyLock<[Vec<u16>; 4]> = LazyLock::new(|| {
    let mut lines = Vec::new();
    for (x, y, (dx, dy)) in iproduct!(0..6, 0..6, [(1, 0), (0, 1), (1, 1), (1, -1)]) {
        if (0..6).contains(&(x + 4 * dx)) && (0..6).contains(&(y + 4 * dy)) {
            let mut parts = [0u16; 4];
            for (x, y) in (0..5).map(|i: i32| (x + i * dx, y + i * dy)) {
                parts[(2 * (x / 3) + y / 3) as usize] |= 1 << (3 * (x % 3) + y % 3);
            }
            lines.push(parts);
        }
    }
    from_fn(|q| {
        let order = |parts: &&[u16; 4]| {
            let triple = parts.iter().filter(|&&cells| cells != 0).count() == 3;
            (triple, (0..4).find(|&other| other != q && (parts[other] == 0) == triple))
        };
        let crossing = lines.iter().filter(|parts| parts[q] != 0);
        crossing.sorted_by_key(order).map(|parts| parts[q]).collect()
    })
});

/// For each part, the turns in which black fills it and those in which white does, as four bits each.
type Filled = [[u8; 2]; PARTS];

fn filled(section: Section, q: usize) -> &'static [Filled] {
    static TABLES: [OnceLock<Vec<Filled>>; 4 * axis::IDS] = [const { OnceLock::new() }; _];
    TABLES[4 * axis::id(section.counts(q)) + q].get_or_init(|| {
        let of_entry = |entry: &axis::Entry| {
            let turns = entry.quadrant.turns();
            let stones = [Colour::Black, Colour::White].map(|c| turns.map(|q| q.stones(c)));
            from_fn(|part| {
                let cells = PART_CELLS[q][part];
                stones.map(|turns| (0..4).map(|r| u8::from(turns[r] & cells == cells) << r).sum())
            })
        };
        section.axis(q).iter().map(of_entry).collect()
    })
}

/// For each quadrant and each set of its turns, the boards of a node that have it so turned.
static BOARDS: [[[u64; 4]; 16]; 4] = {
    let mut table = [[[0; 4]; 16]; 4];
    let mut i = 0;
    while i < 4 * 16 * 256 {
        let q = i / 4096;
        let turns = i / 256 % 16;
        let bit = i % 256;
        table[q][turns][bit / 64] |= (turns as u64 >> (bit >> (2 * q) & 3) & 1) << (bit % 64);
        i += 1;
    }
    table
};

/// The tables for one cell. Each node holds the mover's set and then the opponent's.
pub(super) struct Fives {
    filled: [&'static [Filled]; 4],
    mover: usize,
    /// The entries that `parts` holds, as a start and a length for each axis.
    held: [Option<(usize, usize)>; 4],
    pub(super) parts: [[[Node; PARTS]; CELL_SIDE]; 4],
    /// In the order of [`PAIRS`].
    pub(super) pairs: [[[Node; CELL_SIDE]; CELL_SIDE]; 6],
}

impl Fives {
    pub(super) fn new() -> Self {
        let (parts, pairs) = bytemuck::Zeroable::zeroed();
        Self { filled: [&[]; 4], mover: 0, held: [None; 4], parts, pairs }
    }

    pub(super) fn aim(&mut self, section: Section) {
        self.filled = from_fn(|q| filled(section, q));
        self.mover = section.stones() % 2;
        self.held = [None; 4];
    }

    /// Brings the tables up to date for `cell`. Along a line, only one axis changes.
    #[inline(always)]
    pub(super) fn focus<S: Simd>(&mut self, s: S, cell: Extent) {
        let mut changed = [false; 4];
        for q in 0..4 {
            let wanted = Some((cell.start[q], cell.len[q]));
            changed[q] = std::mem::replace(&mut self.held[q], wanted) != wanted;
            if changed[q] {
                let entries = &self.filled[q][cell.start[q]..][..cell.len[q]];
                for (parts, filled) in self.parts[q].iter_mut().zip(entries) {
                    for (part, turns) in parts.iter_mut().zip(filled) {
                        let mine = &BOARDS[q][usize::from(turns[self.mover & 1] & 15)];
                        let theirs = &BOARDS[q][usize::from(turns[!self.mover & 1] & 15)];
                        s.store(part, s.join(mine, theirs));
                    }
                }
            }
        }
        self.pair::<S, 0>(s, changed, cell);
        self.pair::<S, 1>(s, changed, cell);
        self.pair::<S, 2>(s, changed, cell);
        self.pair::<S, 3>(s, changed, cell);
        self.pair::<S, 4>(s, changed, cell);
        self.pair::<S, 5>(s, changed, cell);
    }

    #[inline(always)]
    fn pair<S: Simd, const PAIR: usize>(&mut self, s: S, changed: [bool; 4], cell: Extent) {
        let [a, b] = PAIRS[PAIR];
        if !changed[a] && !changed[b] {
            return;
        }
        let of_a = const { pair_parts(PAIRS[PAIR][0], PAIRS[PAIR][1]) };
        let of_b = const { pair_parts(PAIRS[PAIR][1], PAIRS[PAIR][0]) };
        for (row, left) in self.pairs[PAIR].iter_mut().zip(&self.parts[a][..cell.len[a]]) {
            for (pair, right) in row.iter_mut().zip(&self.parts[b][..cell.len[b]]) {
                let mut five = s.splat(0);
                for (left, right) in left[of_a.clone()].iter().zip(&right[of_b.clone()]) {
                    five = s.or(five, s.and(s.load(left), s.load(right)));
                }
                s.store(pair, five);
            }
        }
    }
}
