//! The last step of the recurrence: from the OR of a node's moves to its values, counts and offer.
//!
//! With `(w, s)` the OR of the moves, `mine` and `theirs` the boards that already hold five, and
//! `rmax` the union over all eight quarter turns:
//!
//! ```text
//! win   =  w & !(mine | theirs)  |  mine & !theirs
//! lose  = !s & !(mine | theirs)  |  theirs & !mine
//! offer = (rmax(lose) | theirs, rmax(!win))
//! ```

use itertools::izip;

use super::fives::Fives;
use super::simd::{Simd, Work};
use crate::{CELL_SIDE, Extent, Node, Section, Wins};

/// Tables for finishing the cells of one section. It is made once and aimed many times.
pub struct Finisher {
    section: Section,
    fives: Box<Fives>,
    /// It starts as true. If no slice will read the cells, they can be left as anything, in less time.
    pub makes_offers: bool,
}

impl Finisher {
    /// What stands for the OR of the moves on a full board, where no five means a tie.
    pub const NO_MOVES: Node = Node([[0; 4], [u64::MAX; 4]]);

    /// Tables for `section`.
    pub fn new(section: Section) -> Self {
        let mut fives = Box::new(Fives::new());
        fives.aim(section);
        Self { section, fives, makes_offers: true }
    }

    /// Turns the tables to `section`.
    pub fn aim(&mut self, section: Section) {
        if std::mem::replace(&mut self.section, section) != section {
            self.fives.aim(section);
        }
    }

    /// An OR of moves that finishes to these values, which gives the offer of a node read from a file.
    pub fn moves_for(&self, Node(values): Node) -> Node {
        let mover = self.section.stones() % 2;
        Node([values[mover], values[1 - mover].map(|lose| !lose)])
    }
}

pub(super) struct Finish<'a> {
    pub(super) finisher: &'a mut Finisher,
    pub(super) extent: Extent,
    pub(super) cell: &'a mut [Node],
    pub(super) values: Option<&'a mut [Node]>,
}

/// The most nodes of a cell that share their first two entries.
const SQUARE_NODES: usize = CELL_SIDE * CELL_SIDE;

impl Work for Finish<'_> {
    type Output = Wins;

    /// A cell is taken a *square* at a time, in two loops whose constants each fit the registers.
    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> Wins {
        let Self { finisher, extent, cell, mut values } = self;
        let Finisher { section, fives, makes_offers } = finisher;
        assert_eq!(cell.len(), extent.nodes());
        fives.focus(s, extent);
        let white_moves = section.stones() % 2 == 1;
        let second = s.load(&Finisher::NO_MOVES);
        let [n0, n1, n2, n3] = extent.len.map(|len| len.min(CELL_SIDE));
        let weights = Weights::new(*section, extent);

        let mut theirs = [Node::default(); SQUARE_NODES];
        let mut sum = s.splat(0);
        for i0 in 0..n0 {
            fives.enter_cube(s, i0, [n2, n3]);
            for i1 in 0..n1 {
                let first = (i0 * n1 + i1) * n2 * n3;
                let square = &mut cell[first..][..n2 * n3];

                // Each node becomes (lose, !win).
                let of_square = fives.of_square(s, [i0, i1]);
                for i2 in 0..n2 {
                    let of_row = fives.of_row(s, &of_square, i2);
                    let row = &mut square[i2 * n3..][..n3];
                    for (i3, node) in row.iter_mut().enumerate() {
                        // `five` is (mine, theirs), and `value` is (win, lose).
                        let five = fives.of_node(s, &of_square, &of_row, i3);
                        let other = s.swap(five);
                        let value = s.and_not(s.or(s.xor(s.load(node), second), five), other);
                        s.store(node, s.xor(s.swap(value), second));
                        s.store(&mut theirs[(i2 * n3 + i3) % SQUARE_NODES], other);
                    }
                }
                if let Some(values) = &mut values {
                    for (values, node) in values[first..][..n2 * n3].iter_mut().zip(&*square) {
                        let swapped = s.xor(s.load(node), second);
                        s.store(values, if white_moves { swapped } else { s.swap(swapped) });
                    }
                }

                let mut square_sum = s.splat(0);
                if *makes_offers {
                    for (node, theirs, &log_weight) in izip!(square, &theirs, &weights.in_square) {
                        let v = s.load(node);
                        square_sum = s.add(square_sum, s.count_ones(v, log_weight));
                        s.store(node, s.or(s.neighbours(v), s.and_not(s.load(theirs), second)));
                    }
                } else {
                    for (node, &log_weight) in square.iter().zip(&weights.in_square) {
                        square_sum = s.add(square_sum, s.count_ones(s.load(node), log_weight));
                    }
                }
                let log_weight = weights.by_axis[0][i0] + weights.by_axis[1][i1];
                sum = s.add(sum, s.shl(square_sum, s.splat(log_weight)));
            }
        }

        let mut sums = Node::default();
        s.store(&mut sums, sum);
        let [lose, not_win] = sums.0.map(|words| words.iter().sum::<u64>() / 256);
        let win = weights.boards - not_win;
        if white_moves {
            Wins { black: lose, white: win }
        } else {
            Wins { black: win, white: lose }
        }
    }
}

/// A board that k combinations of turns leave unchanged stands k times in its node. So each bit is weighted by 256 / k, and the
/// sum is divided by 256. These are the logarithms of the factors of that weight.
struct Weights {
    by_axis: [[u64; CELL_SIDE]; 4],
    /// Of the last two axes together.
    in_square: [u64; SQUARE_NODES],
    /// How many different boards the cell has.
    boards: u64,
}

impl Weights {
    #[inline(always)]
    fn new(section: Section, cell: Extent) -> Self {
        let mut this = Self { by_axis: [[0; _]; 4], in_square: [0; _], boards: 1 };
        for (q, log_weights) in this.by_axis.iter_mut().enumerate() {
            let entries = &section.axis(q)[cell.start[q]..][..cell.len[q]];
            let mut quadrants = 0;
            for (log_weight, entry) in log_weights.iter_mut().zip(entries) {
                *log_weight = u64::from(2 - entry.log_repeats);
                quadrants += 1 << *log_weight;
            }
            this.boards *= quadrants;
        }
        let [.., third, fourth] = this.by_axis;
        for (i2, third) in third.into_iter().enumerate() {
            // Each row overwrites what the one before has put past its end.
            let row = &mut this.in_square[i2 * cell.len[3]..][..CELL_SIDE];
            row.copy_from_slice(&fourth.map(|fourth| third + fourth));
        }
        this
    }
}
