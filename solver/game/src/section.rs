//! Sections: all positions with given counts of stones in each quadrant.

use std::array::from_fn;
use std::fmt;
use std::str::FromStr;

use crate::axis::{self, Entry};
use crate::extent::{BLOCK_SIDE, Extent, Grid};
use crate::symmetry::Symmetry;
use crate::{Node, Wins};

/// The numbers of black and white stones in each quadrant, written as eight digits.
///
/// Every value can occur in a game. Sections are ordered by [signature](Self::signature).
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Section(u64);

/// Why some counts are no section.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SectionError {
    /// The text is not eight digits.
    #[error(
        "a section is eight digits, the black and white stones of each quadrant, as in 44444444"
    )]
    NotEightDigits,
    /// A quadrant has more stones than cells.
    #[error("quadrant {quadrant} would hold {stones} stones, but it has 9 cells")]
    Overfull {
        /// The quadrant, from 0 to 3.
        quadrant: usize,
        /// Its stones.
        stones: usize,
    },
    /// The players did not take turns.
    #[error(
        "{black} black and {white} white stones cannot occur: \
         black moves first, so it has as many as white or one more"
    )]
    Unbalanced {
        /// Black's stones.
        black: usize,
        /// White's stones.
        white: usize,
    },
}

impl Section {
    /// The section with this [signature](Self::signature), if it can occur.
    pub fn from_signature(signature: u64) -> Result<Self, SectionError> {
        let counts: [_; 4] = from_fn(|q| Self(signature).counts(q).map(usize::from));
        if let Some(quadrant) = counts.iter().position(|[black, white]| black + white > 9) {
            return Err(SectionError::Overfull { quadrant, stones: counts[quadrant].iter().sum() });
        }
        let [black, white] = [0, 1].map(|side| counts.iter().map(|count| count[side]).sum());
        if black != white && black != white + 1 {
            return Err(SectionError::Unbalanced { black, white });
        }
        Ok(Self(signature))
    }

    /// The eight counts, as the bytes of a little-endian number.
    pub fn signature(self) -> u64 {
        self.0
    }

    pub(crate) fn counts(self, q: usize) -> [u8; 2] {
        ((self.0 >> (16 * q)) as u16).to_le_bytes()
    }

    pub(crate) fn axis(self, q: usize) -> &'static [Entry] {
        axis::entries(self.counts(q))
    }

    /// The number of stones, which is the slice that the section belongs to.
    pub fn stones(self) -> usize {
        self.0.to_le_bytes().into_iter().map(usize::from).sum()
    }

    /// The number of empty cells in quadrant `q`.
    pub fn empty_cells(self, q: usize) -> usize {
        9 - usize::from(self.counts(q).iter().sum::<u8>())
    }

    /// By how many stones one side outnumbers the other, summed over the quadrants.
    pub fn lopsidedness(self) -> usize {
        (0..4).map(|q| usize::from(self.counts(q)[0].abs_diff(self.counts(q)[1]))).sum()
    }

    /// The length of each axis.
    pub fn shape(self) -> [usize; 4] {
        from_fn(|q| self.axis(q).len())
    }

    /// The number of nodes.
    pub fn nodes(self) -> u64 {
        self.shape().iter().map(|&len| len as u64).product()
    }

    /// The number of distinct boards.
    pub fn positions(self) -> u64 {
        let boards = |q| self.axis(q).iter().map(|entry| 4 >> entry.log_repeats).sum::<u64>();
        (0..4).map(boards).product()
    }

    /// The distinct boards that each side wins among the `values` of `extent`.
    pub fn count(self, extent: Extent, values: &[Node]) -> Wins {
        let (axes, mut wins): ([_; 4], _) = (from_fn(|q| self.axis(q)), Wins::default());
        for (row, at) in values.chunks(extent.len[3]).zip(extent.rows()) {
            let log_repeats: u8 = (0..3).map(|q| axes[q][at[q]].log_repeats).sum();
            for (node, entry) in row.iter().zip(&axes[3][at[3]..]) {
                let bits = |set: [u64; 4]| set.map(u64::count_ones).iter().sum::<u32>();
                let [black, white] =
                    node.0.map(|set| u64::from(bits(set) >> (log_repeats + entry.log_repeats)));
                wins += Wins { black, white };
            }
        }
        wins
    }

    /// The section cut into blocks.
    pub fn blocks(self) -> Grid {
        Extent { start: [0; 4], len: self.shape() }.grid(BLOCK_SIDE)
    }

    /// The board of the node `at`: quadrant q, in base 3, in bits 16q to 16q + 15.
    pub fn board(self, at: [usize; 4]) -> u64 {
        (0..4).map(|q| u64::from(self.axis(q)[at[q]].quadrant.0) << (16 * q)).sum()
    }

    /// The least of the section's eight images. Only standard sections are solved and stored.
    pub fn standard(self) -> Self {
        self.standardize().0
    }

    pub(crate) fn standardize(self) -> (Self, Symmetry) {
        let image = |symmetry: Symmetry| {
            let moved = |q| (self.0 >> (16 * q) & 0xffff) << (16 * symmetry.place(q));
            (Self((0..4).map(moved).sum()), symmetry)
        };
        // A tie keeps the earlier symmetry, and so the identity, which costs nothing to apply.
        Symmetry::all().map(image).fold((self, Symmetry::IDENTITY), |least, next| {
            if next.0 < least.0 { next } else { least }
        })
    }

    /// The section after a move into quadrant `q`, not made standard, unless `q` is full.
    pub(crate) fn after_move(self, q: usize) -> Option<Self> {
        (self.empty_cells(q) > 0).then(|| Self(self.0 + (1 << (16 * q + 8 * (self.stones() % 2)))))
    }

    /// The standard section that a move into quadrant `q` leads to, unless `q` is full.
    pub fn child(self, q: usize) -> Option<Self> {
        self.after_move(q).map(Self::standard)
    }

    /// The standard sections that this one depends on, in order, indexed by slice from 0 to 36.
    /// Slices with fewer stones than this section are empty.
    pub fn descendants(self) -> Vec<Vec<Self>> {
        let mut slices = vec![Vec::new(); self.stones()];
        let mut slice = vec![self.standard()];
        while !slice.is_empty() {
            let children = |&section: &Self| (0..4).filter_map(move |q| section.child(q));
            let mut next: Vec<_> = slice.iter().flat_map(children).collect();
            next.sort_unstable();
            next.dedup();
            slices.push(std::mem::replace(&mut slice, next));
        }
        slices
    }
}

impl FromStr for Section {
    type Err = SectionError;

    /// Spaces, dashes, commas and underscores may stand among the digits.
    fn from_str(text: &str) -> Result<Self, SectionError> {
        let digits = text.chars().filter(|&c| !c.is_whitespace() && !"-–,_".contains(c));
        let counts: Option<Vec<u8>> = digits.map(|c| c.to_digit(10).map(|d| d as u8)).collect();
        let counts = counts.and_then(|counts| counts.try_into().ok());
        Self::from_signature(u64::from_le_bytes(counts.ok_or(SectionError::NotEightDigits)?))
    }
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_le_bytes().iter().try_for_each(|count| write!(f, "{count}"))
    }
}

impl fmt::Debug for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn separators_among_the_digits_are_ignored() {
        let clean: Section = "81182222".parse().unwrap();
        for typed in
            ["81 18 22 22", "81-18-22-22", " 81182222\r\n", "81,18,22,22", "8118\u{a0}2222"]
        {
            assert_eq!(typed.parse(), Ok(clean), "{typed:?}");
        }
    }

    #[test]
    fn counts_that_cannot_occur_are_refused_with_the_cause() {
        let error = |text: &str| text.parse::<Section>().unwrap_err();
        assert_eq!(error("4444444"), SectionError::NotEightDigits);
        assert_eq!(error("4444444x"), SectionError::NotEightDigits);
        assert_eq!(error("00550000"), SectionError::Overfull { quadrant: 1, stones: 10 });
        assert_eq!(error("01000000"), SectionError::Unbalanced { black: 0, white: 1 });
        assert_eq!(error("20000000"), SectionError::Unbalanced { black: 2, white: 0 });
    }

    /// The figures are from Geoffrey Irving, "Pentago is a first player win" (2014).
    #[test]
    fn the_whole_game_has_the_published_size() {
        let slices = Section(0).descendants();
        assert_eq!(slices.len(), 37);
        assert_eq!(slices.iter().map(Vec::len).max(), Some(8239));
        let nodes: u64 = slices[..36].iter().flatten().map(|section| section.nodes()).sum();
        assert_eq!(nodes / 100_000_000_000, 135);
    }
}
