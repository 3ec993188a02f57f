//! Single positions: their rules, and where a solve keeps their values.

use std::array::from_fn;
use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use itertools::iproduct;

use crate::quadrant::{self, Colour, Quadrant};
use crate::{Node, Section, SectionError, axis};

/// A position, before a move or in the middle of one.
///
/// It is written as a decimal number: quadrant q, in base 3, is in bits 16q to 16q + 15. An `m` after it
/// means that the stone is placed, and the turn is still to come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Board {
    /// Black's stones and white's: the cell (x, y) of quadrant q is bit `16q + 3x + y`.
    sides: [u64; 2],
    middle: bool,
}

/// Half of a move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    /// A stone is placed on (x, y), with (0, 0) at the lower left.
    Place(usize, usize),
    /// This quadrant is turned to the left.
    Left(usize),
    /// This quadrant is turned to the right.
    Right(usize),
}

/// Where a solve keeps the value of a board.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    /// The standard section.
    pub section: Section,
    /// The node in it.
    pub at: [usize; 4],
    /// The bit in each of the node's sets.
    pub bit: usize,
}

/// Why a text or a number is no board.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BoardError {
    /// The text is no number.
    #[error(
        "a board is a decimal number below 2^64, and an m after it if the turn is still to come"
    )]
    NotANumber,
    /// The 16 bits of this quadrant are more than nine base-3 digits.
    #[error("quadrant {0} is more than nine base-3 digits")]
    Quadrant(usize),
    /// The players did not take turns.
    #[error(transparent)]
    Stones(#[from] SectionError),
    /// The empty board has an `m`.
    #[error("no stone has been placed, so no turn is to come")]
    Unplaced,
}

const fn cell(x: usize, y: usize) -> u64 {
    1 << (16 * (2 * (x / 3) + y / 3) + 3 * (x % 3) + y % 3)
}

pub(crate) static FIVES: LazyLock<Vec<u64>> = LazyLock::new(|| {
    let five = |(x, y, (dx, dy)): (usize, usize, (isize, isize))| {
        let along = |start: usize, step| start.checked_add_signed(step).filter(|&at| at < 6);
        (0..5).map(|i| Some(cell(along(x, i * dx)?, along(y, i * dy)?))).sum::<Option<u64>>()
    };
    iproduct!(0..6, 0..6, [(1, 0), (0, 1), (1, 1), (1, -1)]).filter_map(five).collect()
});

/// One side's stones in a quadrant, after a turn to the left.
static LEFT: LazyLock<[u16; 512]> = LazyLock::new(|| {
    from_fn(|stones| (0..9).map(|i| ((stones >> i & 1) << (3 * (2 - i % 3) + i / 3)) as u16).sum())
});

impl Board {
    /// The board with this number, before a move.
    pub fn new(number: u64) -> Result<Self, BoardError> {
        let quadrants: [_; 4] = from_fn(|q| Quadrant((number >> (16 * q)) as u16));
        if let Some(q) =
            quadrants.iter().position(|quadrant| usize::from(quadrant.0) >= quadrant::COUNT)
        {
            return Err(BoardError::Quadrant(q));
        }
        let side =
            |colour| (0..4).map(|q| u64::from(quadrants[q].stones(colour)) << (16 * q)).sum();
        let board = Self { sides: [Colour::Black, Colour::White].map(side), middle: false };
        Section::from_signature(board.signature())?;
        Ok(board)
    }

    fn signature(self) -> u64 {
        u64::from_le_bytes(from_fn(|i| {
            ((self.sides[i % 2] >> (16 * (i / 2))) as u16).count_ones() as u8
        }))
    }

    fn quadrant(self, q: usize) -> Quadrant {
        let digit = |i| {
            (0..2).map(|side| (self.sides[side] >> (16 * q + i) & 1) << side).sum::<u64>() as u16
        };
        Quadrant((0..9).rev().fold(0, |digits, i| 3 * digits + digit(i)))
    }

    /// The number of stones.
    pub fn stones(self) -> usize {
        (self.sides[0] | self.sides[1]).count_ones() as usize
    }

    /// Whether the stone is placed, and the turn is still to come.
    pub fn is_middle(self) -> bool {
        self.middle
    }

    /// Who is to place or to turn: 0 for black, and 1 for white.
    pub fn mover(self) -> usize {
        (self.stones() + usize::from(self.middle)) % 2
    }

    /// Who has a stone on (x, y): 0 for black, and 1 for white.
    ///
    /// # Panics
    /// If the cell is off the board.
    pub fn stone(self, x: usize, y: usize) -> Option<usize> {
        assert!(x < 6 && y < 6, "({x}, {y}) is off the board");
        self.sides.iter().position(|side| side & cell(x, y) != 0)
    }

    /// If the game is over, its value for the mover: 1 for a win, 0 for a tie and −1 for a loss.
    pub fn outcome(self) -> Option<i8> {
        let has_five = |side: usize| FIVES.iter().any(|five| five & !self.sides[side] == 0);
        let mine = has_five(self.mover());
        let theirs = has_five(1 - self.mover());
        (mine || theirs || self.stones() == 36 && !self.middle)
            .then(|| i8::from(mine) - i8::from(theirs))
    }

    /// The board with each quadrant q turned left `bit >> 2q & 3` times: that of a node's `bit`.
    pub fn turned(self, bit: usize) -> Self {
        Self { sides: self.sides.map(|side| Self::turn_side(side, bit)), ..self }
    }

    pub(crate) fn turn_side(side: u64, bit: usize) -> u64 {
        let turn = |q: usize| {
            let stones = (0..bit >> (2 * q) & 3)
                .fold((side >> (16 * q)) as u16, |s, _| LEFT[usize::from(s)]);
            u64::from(stones) << (16 * q)
        };
        (0..4).map(turn).sum()
    }

    pub(crate) fn sides(self) -> [u64; 2] {
        self.sides
    }

    /// Each as its bit among a side's stones.
    pub(crate) fn empty_cells(self) -> Vec<u64> {
        let cells = iproduct!(0..6, 0..6).map(|(x, y)| cell(x, y));
        cells.filter(|cell| (self.sides[0] | self.sides[1]) & cell == 0).collect()
    }

    /// The board before a move that has these stones too.
    pub(crate) fn with_stones(self, added: [u64; 2]) -> Self {
        Self { sides: [0, 1].map(|side| self.sides[side] | added[side]), middle: false }
    }

    /// The board on which `stone(x, y)` tells who has a stone: 0 for black, and 1 for white.
    pub fn from_stones(
        stone: impl Fn(usize, usize) -> Option<usize>,
        middle: bool,
    ) -> Result<Self, BoardError> {
        let side = |side| {
            iproduct!(0..6, 0..6)
                .filter(|&(x, y)| stone(x, y) == Some(side))
                .map(|(x, y)| cell(x, y))
                .sum()
        };
        let board = Self { sides: [side(0), side(1)], middle };
        Section::from_signature(board.signature())?;
        if middle && board.stones() == 0 { Err(BoardError::Unplaced) } else { Ok(board) }
    }

    /// Each placement or each turn, and the board after it. A finished game has none.
    pub fn moves(self) -> Vec<(Move, Self)> {
        if self.outcome().is_some() {
            return Vec::new();
        } else if self.middle {
            let turn =
                |q: usize, times: usize| Self { middle: false, ..self.turned(times << (2 * q)) };
            return (0..4)
                .flat_map(|q| [(Move::Left(q), turn(q, 1)), (Move::Right(q), turn(q, 3))])
                .collect();
        }
        let place = |(x, y)| {
            let mut sides = self.sides;
            sides[self.mover()] |= cell(x, y);
            (Move::Place(x, y), Self { sides, middle: true })
        };
        iproduct!(0..6, 0..6).filter(|&(x, y)| self.stone(x, y).is_none()).map(place).collect()
    }

    /// Where the value of these stones, before a move, is kept.
    pub fn locate(self) -> Location {
        let section =
            Section::from_signature(self.signature()).expect("a board's counts are checked");
        let (section, symmetry) = section.standardize();
        let mut at = [0; 4];
        let mut bit = 0;
        for q in 0..4 {
            let place = axis::place(symmetry.apply(self.quadrant(q)));
            let to = symmetry.place(q);
            at[to] = place.entry.into();
            bit |= usize::from(place.turns) << (2 * to);
        }
        Location { section, at, bit }
    }
}

impl Node {
    /// In a node of values, that of board `bit` for `side`: 1 for a win, 0 for a tie and −1 for a loss.
    pub fn value(&self, bit: usize, side: usize) -> i8 {
        let wins = self.0.map(|set| (set[bit / 64] >> (bit % 64) & 1) as i8);
        wins[side] - wins[1 - side]
    }
}

impl FromStr for Board {
    type Err = BoardError;

    fn from_str(text: &str) -> Result<Self, BoardError> {
        let number = text.trim().strip_suffix(['m', 'M']);
        let board =
            Self::new(number.unwrap_or(text).trim().parse().map_err(|_| BoardError::NotANumber)?)?;
        Self::from_stones(|x, y| board.stone(x, y), number.is_some())
    }
}

impl fmt::Display for Board {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number: u64 = (0..4).map(|q| u64::from(self.quadrant(q).0) << (16 * q)).sum();
        f.pad(&format!("{number}{}", if self.middle { "m" } else { "" }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn boards_are_read_as_people_type_them() {
        for (typed, clean) in [(" 5 ", "5"), ("1m\r\n", "1m"), ("\u{a0}1 M", "1m"), ("0005", "5")] {
            assert_eq!(typed.parse::<Board>().unwrap().to_string(), clean);
        }
        let error = |text: &str| text.parse::<Board>().unwrap_err();
        assert_eq!([error("1e9"), error("-1"), error("m")], [const { BoardError::NotANumber }; 3]);
        assert_eq!((error("19683"), error("0m")), (BoardError::Quadrant(0), BoardError::Unplaced));
        assert!(matches!(error("2"), BoardError::Stones(_)));
    }

    #[test]
    fn the_empty_board_has_36_placements_and_each_has_8_turns() {
        let moves = Board::new(0).unwrap().moves();
        assert_eq!((moves.len(), FIVES.len()), (36, 32));
        let (first, placed) = moves[0];
        assert_eq!(
            (first, placed.to_string(), placed.mover()),
            (Move::Place(0, 0), "1m".into(), 0)
        );
        // A left turn takes (0, 0) to (2, 0), which is digit 6.
        let (turn, turned) = placed.moves()[0];
        assert_eq!((turn, turned.to_string(), turned.mover()), (Move::Left(0), "729".into(), 1));
    }
}
