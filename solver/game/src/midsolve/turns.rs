//! Sets of the 128 ways to turn a board's quadrants that have one parity.
//!
//! Each move makes one quarter turn, so the sum of the four quadrants' turns is even or odd with the number of moves. Of the
//! turn r0 of quadrant 0, only the high bit is then free. The turns (r0, r1, r2, r3) are bit `r0 / 2 + 2 r1 + 8 r2` of word r3.

use wide::u32x4;

use crate::Board;
use crate::board::FIVES;

pub(super) type Turns = u32x4;

pub(super) const COUNT: usize = 128;

/// The turns at a position of a set, as the bit of a [`Node`](crate::Node).
pub(super) fn node_bit(position: usize, parity: usize) -> usize {
    let others = position / 2;
    let low = (parity + others + others / 4 + others / 16) % 2;
    4 * others + 2 * (position % 2) + low
}

pub(super) fn contains(set: Turns, position: usize) -> bool {
    set.to_array()[position / 32] >> (position % 32) & 1 == 1
}

/// The turns of the other parity that are one quarter turn from some in `set`.
#[inline(always)]
pub(super) fn neighbours(set: Turns) -> Turns {
    // Both quarter turns of a quadrant together exchange its even and odd turns, and join its two halves.
    let exchanged = |set: Turns, distance: u32, lower: u32| {
        (set >> distance) & Turns::splat(lower) | (set & Turns::splat(lower)) << distance
    };
    let first = set | exchanged(set, 1, 0x5555_5555);
    let second = exchanged(set | exchanged(set, 4, 0x0f0f_0f0f), 2, 0x3333_3333);
    let halves = set | set << 16 | set >> 16;
    let third = halves >> 8 | halves << 8;
    let [a, b, c, d] = set.to_array();
    first | second | third | Turns::from([b, c, d, a]) | Turns::from([d, a, b, c])
}

/// Finds the turns in which some stones make five in a row.
pub(super) struct Fives {
    /// For each line, each of its places and each cell, the turns that bring the cell there.
    lines: Vec<[[Turns; 36]; 5]>,
}

/// The bit of a side's stones that the cell with this number is.
fn stone(cell: usize) -> u64 {
    1 << (16 * (cell / 9) + cell % 9)
}

impl Fives {
    pub(super) fn new(parity: usize) -> Self {
        let bringing = |cell: usize, place: u64| {
            let mut words = [0; 4];
            for position in 0..COUNT {
                let turned = Board::turn_side(stone(cell), node_bit(position, parity));
                words[position / 32] |= u32::from(turned == place) << (position % 32);
            }
            Turns::from(words)
        };
        let by_place: Vec<[Turns; 36]> =
            (0..36).map(|place| std::array::from_fn(|cell| bringing(cell, stone(place)))).collect();
        let of_line = |line: &u64| {
            let mut places = (0..36).filter(|&place| line & stone(place) != 0);
            [(); 5].map(|()| by_place[places.next().expect("a line has five cells")])
        };
        Self { lines: FIVES.iter().map(of_line).collect() }
    }

    /// For each place of each line, the turns in which one of `stones` is there.
    pub(super) fn cover(&self, stones: u64) -> Vec<[Turns; 5]> {
        let cells = || (0..36).filter(move |&cell| stones & stone(cell) != 0);
        let covered =
            |place: &[Turns; 36]| cells().fold(Turns::ZERO, |set, cell| set | place[cell]);
        self.lines.iter().map(|line| line.each_ref().map(covered)).collect()
    }

    /// The turns in which the stones of two covers make five together.
    pub(super) fn of(first: &[[Turns; 5]], second: &[[Turns; 5]]) -> Turns {
        let full = |(first, second): (&[Turns; 5], &[Turns; 5])| {
            (0..5).fold(!Turns::ZERO, |set, place| set & (first[place] | second[place]))
        };
        first.iter().zip(second).map(full).fold(Turns::ZERO, |set, line| set | line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_neighbours_of_a_turn_are_those_one_quarter_turn_away() {
        for (position, parity) in itertools::iproduct!(0..COUNT, 0..2) {
            let mut words = [0; 4];
            words[position / 32] = 1 << (position % 32);
            let found = neighbours(Turns::from(words));
            for other in 0..COUNT {
                let [from, to] = [node_bit(position, parity), node_bit(other, 1 - parity)];
                let quarters =
                    |q: usize| [0, 1, 2, 1][((from >> (2 * q)) + 4 - (to >> (2 * q) & 3)) % 4];
                assert_eq!(contains(found, other), (0..4).map(quarters).sum::<u32>() == 1);
            }
        }
    }
}
