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

use super::fives::{Fives, triple_part};
use super::simd::{Simd, Work};
use crate::{CELL_SIDE, Extent, Node, Section, Wins};

/// Tables for finishing the cells of one section. It is made once and aimed many times.
pub struct Finisher {
    section: Section,
    fives: Box<Fives>,
}

impl Finisher {
    /// What stands for the OR of the moves on a full board, where no five means a tie.
    pub const NO_MOVES: Node = Node([[0; 4], [u64::MAX; 4]]);

    /// Tables for `section`.
    pub fn new(section: Section) -> Self {
        let mut fives = Box::new(Fives::new());
        fives.aim(section);
        Self { section, fives }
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

impl Work for Finish<'_> {
    type Output = Wins;

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "each index runs through several tables")]
    fn run<S: Simd>(self, s: S) -> Wins {
        let Self { finisher: Finisher { section, fives }, extent, cell, mut values } = self;
        assert_eq!(cell.len(), extent.nodes());
        fives.focus(s, extent);
        let parts = &fives.parts;
        let [p01, p02, p03, p12, p13, p23] = &fives.pairs;
        let white_moves = section.stones() % 2 == 1;
        let second = s.load(&Finisher::NO_MOVES);

        // A board that k combinations of turns leave unchanged stands k times in its node. Each
        // bit is weighted by 256 / k, and the sum is divided by 256.
        let mut log_weights = [[0; CELL_SIDE]; 4];
        for q in 0..4 {
            let entries = &section.axis(q)[extent.start[q]..][..extent.len[q]];
            for (log_weight, entry) in log_weights[q].iter_mut().zip(entries) {
                *log_weight = u64::from(2 - entry.log_repeats);
            }
        }

        let [n0, n1, n2, n3] = extent.len.map(|len| len.min(CELL_SIDE));
        let mut sum = s.splat(0);
        let mut index = 0;
        for i0 in 0..n0 {
            let q0 = &parts[0][i0];
            for i1 in 0..n1 {
                let q1 = &parts[1][i1];
                let but3 = s.and(s.load(&q0[triple_part(0, 3)]), s.load(&q1[triple_part(1, 3)]));
                let but2 = s.and(s.load(&q0[triple_part(0, 2)]), s.load(&q1[triple_part(1, 2)]));
                for i2 in 0..n2 {
                    let q2 = &parts[2][i2];
                    let but1 =
                        s.and(s.load(&q0[triple_part(0, 1)]), s.load(&q2[triple_part(2, 1)]));
                    let but0 =
                        s.and(s.load(&q1[triple_part(1, 0)]), s.load(&q2[triple_part(2, 0)]));
                    let mut outer = s.or(s.load(&p01[i0][i1]), s.load(&p02[i0][i2]));
                    outer = s.or(outer, s.load(&p12[i1][i2]));
                    outer = s.or(outer, s.and(but3, s.load(&q2[triple_part(2, 3)])));
                    let mut row_sum = s.splat(0);
                    for i3 in 0..n3 {
                        let q3 = &parts[3][i3];
                        let mut five = s.or(outer, s.load(&p03[i0][i3]));
                        five = s.or(five, s.or(s.load(&p13[i1][i3]), s.load(&p23[i2][i3])));
                        five = s.or(five, s.and(but2, s.load(&q3[triple_part(3, 2)])));
                        five = s.or(five, s.and(but1, s.load(&q3[triple_part(3, 1)])));
                        five = s.or(five, s.and(but0, s.load(&q3[triple_part(3, 0)])));

                        // `five` is (mine, theirs), and `value` is (win, lose).
                        let node = &mut cell[index];
                        let other = s.swap(five);
                        let value = s.and_not(s.or(s.xor(s.load(node), second), five), other);
                        let swapped = s.swap(value);
                        let turned = s.neighbours(s.xor(swapped, second));
                        s.store(node, s.or(turned, s.and_not(other, second)));

                        let weighted = s.shl(s.count_ones(value), s.splat(log_weights[3][i3]));
                        row_sum = s.add(row_sum, weighted);
                        if let Some(values) = &mut values {
                            s.store(&mut values[index], if white_moves { swapped } else { value });
                        }
                        index += 1;
                    }
                    let log_weight = log_weights[0][i0] + log_weights[1][i1] + log_weights[2][i2];
                    sum = s.add(sum, s.shl(row_sum, s.splat(log_weight)));
                }
            }
        }

        let mut sums = Node::default();
        s.store(&mut sums, sum);
        let [win, lose] = sums.0.map(|words| words.iter().sum::<u64>() / 256);
        if white_moves {
            Wins { black: lose, white: win }
        } else {
            Wins { black: win, white: lose }
        }
    }
}
