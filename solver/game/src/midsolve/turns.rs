//! Sets of the 128 ways to turn a board's quadrants that have one parity.
//!
//! Each move makes one quarter turn, so the sum of the four quadrants' turns is even or odd with the number of moves. Of the
//! turn r0 of quadrant 0, only the high bit is then free. The turns (r0, r1, r2, r3) are bit `r0 / 2 + 2 r1 + 8 r2` of word r3.

use wide::u32x4;

use crate::Board;
use crate::board::FIVES;
use crate::kernel::Simd;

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

/// So many sets fill the widest vector.
pub(super) const SETS_A_VECTOR: usize = 4;

/// For each set, the turns of the other parity that are one quarter turn from some in it.
///
/// A turn of quadrant 0 or 1 stays within a byte, and is looked up a nibble at a time. A turn of another moves whole bytes.
#[inline(always)]
pub(super) fn neighbours<S: Simd>(s: S, sets: S::V) -> S::V {
    let nibble = s.splat(0x0f0f_0f0f_0f0f_0f0f);
    let low = s.look_up(s.repeat(const { within_byte(0) }), s.and(sets, nibble));
    let high = s.and(s.shr(sets, s.splat(4)), nibble);
    let high = s.look_up(s.repeat(const { within_byte(4) }), high);
    // Either quarter turn changes the low bit of a coordinate, and one of them changes its high bit too.
    let third = s.or(sets, s.look_up(sets, s.repeat(const { bytes_apart(2) })));
    let third = s.look_up(third, s.repeat(const { bytes_apart(1) }));
    let fourth = s.or(sets, s.look_up(sets, s.repeat(const { bytes_apart(8) })));
    let fourth = s.look_up(fourth, s.repeat(const { bytes_apart(4) }));
    s.or(s.or(low, high), s.or(third, fourth))
}

/// For each value of the nibble that starts at this bit, its neighbours within its byte.
const fn within_byte(first_bit: usize) -> [u8; 16] {
    let mut table = [0; 16];
    let mut entry = 0;
    while entry < 16 * 4 {
        let (value, bit) = (entry / 4, first_bit + entry % 4);
        if value >> (bit % 4) & 1 == 1 {
            // Quadrant 0 reaches either high bit, and quadrant 1 the two turns beside its own.
            table[value] |= 1 << bit | 1 << (bit ^ 1) | 1 << (bit ^ 2) | 1 << (bit ^ 6);
        }
        entry += 1;
    }
    table
}

/// The indices that exchange the bytes of a set whose positions differ in this bit.
const fn bytes_apart(bit: u8) -> [u8; 16] {
    let mut sources = [0; 16];
    let mut byte = 0;
    while byte < 16 {
        sources[byte] = byte as u8 ^ bit;
        byte += 1;
    }
    sources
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

    /// The lines that the stones of `first` may fill along with some of `most`, each with its number.
    pub(super) fn open_lines(
        first: Vec<[Turns; 5]>,
        most: &[[Turns; 5]],
    ) -> Vec<(usize, [Turns; 5])> {
        first
            .into_iter()
            .enumerate()
            .filter(|(line, first)| full(first, &most[*line]) != Turns::ZERO)
            .collect()
    }

    /// The turns in which those and the stones of another cover make five together.
    pub(super) fn of(open: &[(usize, [Turns; 5])], second: &[[Turns; 5]]) -> Turns {
        open.iter().fold(Turns::ZERO, |set, (line, first)| set | full(first, &second[*line]))
    }
}

fn full(first: &[Turns; 5], second: &[Turns; 5]) -> Turns {
    (0..5).fold(!Turns::ZERO, |set, place| set & (first[place] | second[place]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::Work;
    use crate::{Kernel, Node};

    struct Neighbours(Node);

    impl Work for Neighbours {
        type Output = [Turns; SETS_A_VECTOR];

        fn run<S: Simd>(mut self, s: S) -> Self::Output {
            let found = neighbours(s, s.load(&self.0));
            s.store(&mut self.0, found);
            bytemuck::cast(self.0)
        }
    }

    #[test]
    fn the_neighbours_of_a_turn_are_those_one_quarter_turn_away() {
        for (kernel, position, parity) in itertools::iproduct!(Kernel::available(), 0..COUNT, 0..2)
        {
            let mut words = [0; 4];
            words[position / 32] = 1 << (position % 32);
            let mut sets = [Turns::ZERO; SETS_A_VECTOR];
            sets[position % SETS_A_VECTOR] = words.into();
            let found = kernel.run(Neighbours(bytemuck::cast(sets)))[position % SETS_A_VECTOR];
            for other in 0..COUNT {
                let [from, to] = [node_bit(position, parity), node_bit(other, 1 - parity)];
                let quarters =
                    |q: usize| [0, 1, 2, 1][((from >> (2 * q)) + 4 - (to >> (2 * q) & 3)) % 4];
                assert_eq!(contains(found, other), (0..4).map(quarters).sum::<u32>() == 1);
            }
        }
    }
}
