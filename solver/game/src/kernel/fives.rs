//! Five in a row, for all 256 turns of a node at once, from tables by axis.
//!
//! Each of the 32 lines crosses two or three quadrants. A table gives the turns of an axis's entry in
//! which its part of a line is filled, and a line's set is the AND of its parts. The lines between
//! two quadrants are ORed once for a pair of entries, which a cell shares among 16 nodes.
//!
//! A cell is walked by *cubes*, *squares* and *rows*, which have their first one, two and three entries in common. Each line is
//! taken in as early on that walk as its quadrants allow.

use std::array::from_fn;
use std::sync::{LazyLock, OnceLock};

use itertools::{Itertools, iproduct};

use super::simd::Simd;
use crate::quadrant::Colour;
use crate::{CELL_SIDE, Extent, Node, Section, axis};

/// The lines that cross one quadrant.
const PARTS: usize = 17;

/// The two quadrants of each kind of pair.
const PAIRS: [[usize; 2]; 6] = [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]];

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
const fn triple_part(q: usize, missed: usize) -> usize {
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
    parts: [[[Node; PARTS]; CELL_SIDE]; 4],
    /// In the order of [`PAIRS`].
    pairs: [[[Node; CELL_SIDE]; CELL_SIDE]; 6],
    /// For the cube in hand, by the last two entries: the lines that cross both of those quadrants, and miss quadrant 1.
    of_cube: [[Node; CELL_SIDE]; CELL_SIDE],
}

/// What the nodes of a square share.
pub(super) struct OfSquare<S: Simd> {
    entries: [usize; 2],
    /// The parts in quadrants 0 and 1 of the line that misses quadrant 3.
    but3: S::V,
    /// By the last entry, the lines that miss quadrant 2.
    by_last: [Node; CELL_SIDE],
}

/// What the nodes of a row share.
pub(super) struct OfRow<S: Simd> {
    entry: usize,
    /// The parts in quadrants 1 and 2 of the line that misses quadrant 0.
    but0: S::V,
    /// The lines that cross quadrant 2, and miss quadrant 3.
    lines: S::V,
}

impl Fives {
    pub(super) fn new() -> Self {
        let (parts, pairs, of_cube) = bytemuck::Zeroable::zeroed();
        Self { filled: [&[]; 4], mover: 0, held: [None; 4], parts, pairs, of_cube }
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

    /// The part that an entry of axis `q` has in the line that misses quadrant `missed`.
    #[inline(always)]
    fn triple<S: Simd>(&self, s: S, q: usize, entry: usize, missed: usize) -> S::V {
        s.load(&self.parts[q][entry][triple_part(q, missed)])
    }

    #[inline(always)]
    pub(super) fn enter_cube<S: Simd>(&mut self, s: S, i0: usize, [n2, n3]: [usize; 2]) {
        for i2 in 0..n2 {
            let but1 = s.and(self.triple(s, 0, i0, 1), self.triple(s, 2, i2, 1));
            for i3 in 0..n3 {
                let [.., p23] = &self.pairs;
                let lines = s.or(s.load(&p23[i2][i3]), s.and(but1, self.triple(s, 3, i3, 1)));
                s.store(&mut self.of_cube[i2][i3], lines);
            }
        }
    }

    #[inline(always)]
    pub(super) fn of_square<S: Simd>(&self, s: S, [i0, i1]: [usize; 2]) -> OfSquare<S> {
        let [p01, _, p03, _, p13, _] = &self.pairs;
        let but2 = s.and(self.triple(s, 0, i0, 2), self.triple(s, 1, i1, 2));
        let mut by_last = [Node::default(); CELL_SIDE];
        for (i3, lines) in by_last.iter_mut().enumerate() {
            let pairs =
                s.or(s.load(&p01[i0][i1]), s.or(s.load(&p03[i0][i3]), s.load(&p13[i1][i3])));
            s.store(lines, s.or(pairs, s.and(but2, self.triple(s, 3, i3, 2))));
        }
        let but3 = s.and(self.triple(s, 0, i0, 3), self.triple(s, 1, i1, 3));
        OfSquare { entries: [i0, i1], but3, by_last }
    }

    #[inline(always)]
    pub(super) fn of_row<S: Simd>(&self, s: S, square: &OfSquare<S>, i2: usize) -> OfRow<S> {
        let [i0, i1] = square.entries;
        let [_, p02, _, p12, ..] = &self.pairs;
        let pairs = s.or(s.load(&p02[i0][i2]), s.load(&p12[i1][i2]));
        OfRow {
            entry: i2,
            but0: s.and(self.triple(s, 1, i1, 0), self.triple(s, 2, i2, 0)),
            lines: s.or(pairs, s.and(square.but3, self.triple(s, 2, i2, 3))),
        }
    }

    /// The boards that hold five, of a node in the cube that was last entered.
    #[inline(always)]
    pub(super) fn of_node<S: Simd>(
        &self,
        s: S,
        square: &OfSquare<S>,
        row: &OfRow<S>,
        i3: usize,
    ) -> S::V {
        let shared = s.or(s.load(&square.by_last[i3]), s.load(&self.of_cube[row.entry][i3]));
        s.or(s.or(row.lines, shared), s.and(row.but0, self.triple(s, 3, i3, 0)))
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
