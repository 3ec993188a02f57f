//! The eight ways to turn and mirror the whole board.

use crate::axis::{Entry, Place};
use crate::quadrant::Quadrant;

/// An optional mirror, (x, y) → (5−y, 5−x), and then left turns of the whole board.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Symmetry(u8);

impl Symmetry {
    pub(crate) const COUNT: usize = 8;
    pub(crate) const IDENTITY: Self = Self(0);

    /// All eight, the identity first.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    pub(crate) fn index(self) -> usize {
        self.0.into()
    }

    pub(crate) fn mirrors(self) -> bool {
        self.0 >= 4
    }

    fn turns(self) -> u8 {
        self.0 % 4
    }

    /// Where quadrant `q` of a board lies in the board's image.
    pub(crate) fn place(self, q: usize) -> usize {
        let mirrored = if self.mirrors() { [3, 1, 2, 0][q] } else { q };
        (0..self.turns()).fold(mirrored, |q, _| [2, 0, 3, 1][q])
    }

    /// A quadrant's stones in the board's image.
    pub(crate) fn apply(self, quadrant: Quadrant) -> Quadrant {
        if self.mirrors() { quadrant.mirrored() } else { quadrant }.turns()
            [usize::from(self.turns())]
    }

    /// The entry that stands for `axis[index]` in the image, and the shift that is still due along
    /// its coordinate once the image's node has been permuted back.
    ///
    /// Turn r of the entry is turn `k + r` of its image, or `k + t − r` under a mirror, where k is
    /// the board's turns and t the twin's. The permutation reverses a mirrored coordinate, r → 3 − r.
    pub(crate) fn image(self, axis: &[Entry], index: usize) -> Place {
        if self.mirrors() {
            let twin = axis[index].twin;
            Place { entry: twin.entry, turns: (11 - self.turns() - twin.turns) % 4 }
        } else {
            Place { entry: index as u16, turns: self.turns() }
        }
    }
}
