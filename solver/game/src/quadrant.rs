//! One 3×3 quadrant, as nine base-3 digits.

/// The number of different quadrants.
pub(crate) const COUNT: usize = 3usize.pow(9);

/// A side of the game. Its value is its stone's digit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Colour {
    Black = 1,
    White = 2,
}

impl Colour {
    /// Who moves in a position with this many stones.
    pub(crate) fn to_move(stones: usize) -> Self {
        if stones.is_multiple_of(2) { Self::Black } else { Self::White }
    }
}

/// Digit `3x + y` is the cell (x, y): 0 empty, 1 black, 2 white.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Quadrant(pub(crate) u16);

const PLACE_VALUES: [u16; 9] = [1, 3, 9, 27, 81, 243, 729, 2187, 6561];

impl Quadrant {
    fn digits(self) -> [u16; 9] {
        PLACE_VALUES.map(|value| self.0 / value % 3)
    }

    fn moved(self, to: impl Fn(usize, usize) -> (usize, usize)) -> Self {
        let stones = self.digits().into_iter().enumerate().map(|(cell, digit)| {
            let (x, y) = to(cell / 3, cell % 3);
            digit * PLACE_VALUES[3 * x + y]
        });
        Self(stones.sum())
    }

    /// The quadrant after 0, 1, 2 and 3 quarter turns to the left.
    pub(crate) fn turns(self) -> [Self; 4] {
        let mut next = self;
        [(); 4].map(|()| {
            let turned = next.moved(|x, y| (2 - y, x));
            std::mem::replace(&mut next, turned)
        })
    }

    pub(crate) fn mirrored(self) -> Self {
        self.moved(|x, y| (2 - y, 2 - x))
    }

    /// The cells that hold `colour`, as bit `3x + y`.
    pub(crate) fn stones(self, colour: Colour) -> u16 {
        self.digits().iter().rev().fold(0, |bits, &d| bits << 1 | u16::from(d == colour as u16))
    }

    /// The numbers of black and of white stones.
    pub(crate) fn counts(self) -> [u8; 2] {
        [Colour::Black, Colour::White].map(|colour| self.stones(colour).count_ones() as u8)
    }

    /// Every quadrant that one more stone of `colour` makes.
    pub(crate) fn placements(self, colour: Colour) -> impl Iterator<Item = Self> {
        let empty =
            PLACE_VALUES.into_iter().filter(move |value| (self.0 / value).is_multiple_of(3));
        empty.map(move |value| Self(self.0 + value * colour as u16))
    }
}
