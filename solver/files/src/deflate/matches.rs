//! Finding the longest repeat that starts at a byte.
//!
//! A general encoder spends its time on indexing every byte. In a block, nearly every repeat lies at one of a few
//! distances: within the node, or at a neighbouring node. One pass notes where the bytes differ at each of those, so that the
//! length of such a repeat is a count of zero bits. One more distance comes from a table in which only the starts of tokens are entered.

use std::hint::select_unpredictable;

use pentago_game::{BLOCK_SIDE, Node};
use wide::u8x16;

const NODE_BYTES: usize = size_of::<Node>();
/// To the turn before within a node, to its other half, and to the nodes before on the last two axes.
const DISTANCES: [usize; 4] = [4, NODE_BYTES / 2, NODE_BYTES, BLOCK_SIDE * NODE_BYTES];
const WINDOW_BYTES: usize = 32 << 10;
pub(super) const LONGEST_MATCH: usize = 258;
/// So many bytes are compared at once, for a word of bits.
const STRETCH_BYTES: usize = u64::BITS as usize;
const TABLE_BITS: u32 = 13;

/// Among repeats, the greatest is the longest, and then the nearest, which takes the fewest bits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Match(usize);

impl Match {
    #[inline(always)]
    fn new(len: usize, distance: usize) -> Self {
        Self(len.min(LONGEST_MATCH) << 16 | (WINDOW_BYTES - distance))
    }

    #[inline(always)]
    pub(super) fn len(self) -> usize {
        self.0 >> 16
    }

    #[inline(always)]
    pub(super) fn distance(self) -> usize {
        WINDOW_BYTES - (self.0 & 0xffff)
    }
}

/// How a stretch of bytes compares with those at each of the [`DISTANCES`].
#[derive(Clone, Copy, Default)]
struct Stretch {
    /// A bit for each byte that differs, or that has no counterpart.
    differing: [u64; 4],
    /// The position of the first such byte after the stretch.
    next_differing: [u32; 4],
}

/// It keeps its memory from one block to the next.
#[derive(Default)]
pub(super) struct Memory {
    stretches: Vec<Stretch>,
    table: Vec<u32>,
}

pub(super) struct Matcher<'a> {
    plain: &'a [u8],
    stretches: &'a [Stretch],
    /// By the hash of eight bytes, the last token that started with them.
    table: &'a mut [u32; 1 << TABLE_BITS],
}

#[inline(always)]
fn differing(own: &[u8; STRETCH_BYTES], earlier: &[u8; STRETCH_BYTES]) -> u64 {
    let pairs = own.as_chunks().0.iter().zip(earlier.as_chunks().0);
    let equal = pairs.rfold(0, |equal, (&own, &earlier)| {
        equal << 16 | u64::from(u8x16::new(own).simd_eq(u8x16::new(earlier)).to_bitmask())
    });
    !equal
}

/// The same for a stretch that lies partly outside `plain`, or whose counterpart does.
#[cold]
fn differing_at_edge(plain: &[u8], start: usize, distance: usize) -> u64 {
    let is_equal = |at: usize| at >= distance && plain.get(at) == plain.get(at - distance);
    let bytes = (start..plain.len()).take(STRETCH_BYTES);
    !bytes.rfold(0, |equal, at| equal << 1 | u64::from(is_equal(at)))
}

impl<'a> Matcher<'a> {
    /// `plain` is shorter than 4 GiB.
    pub(super) fn new(plain: &'a [u8], Memory { stretches, table }: &'a mut Memory) -> Self {
        stretches.resize(plain.len().div_ceil(STRETCH_BYTES), Stretch::default());
        let mut next_differing = [plain.len() as u32; 4];
        for (index, stretch) in stretches.iter_mut().enumerate().rev() {
            const FARTHEST: usize = DISTANCES[3];
            let start = index * STRETCH_BYTES;
            let with_history =
                start.checked_sub(FARTHEST).and_then(|first| plain[first..].first_chunk());
            stretch.next_differing = next_differing;
            stretch.differing = match with_history {
                Some::<&[u8; FARTHEST + STRETCH_BYTES]>(bytes) => {
                    let back =
                        |distance| bytes[FARTHEST - distance..].first_chunk().expect("it has room");
                    let [a, b, c, d] = DISTANCES;
                    [
                        differing(back(0), back(a)),
                        differing(back(0), back(b)),
                        differing(back(0), back(c)),
                        differing(back(0), back(d)),
                    ]
                }
                None => DISTANCES.map(|distance| differing_at_edge(plain, start, distance)),
            };
            for (next, bits) in next_differing.iter_mut().zip(stretch.differing) {
                *next =
                    select_unpredictable(bits == 0, *next, start as u32 + bits.trailing_zeros());
            }
        }
        table.clear();
        table.resize(1 << TABLE_BITS, 0);
        Self { plain, stretches, table: table.first_chunk_mut().expect("it has that length") }
    }

    /// The longest repeat from `at`, which is not 0, and is where the next token starts.
    #[inline(always)]
    pub(super) fn longest(&mut self, at: usize) -> Match {
        let stretch = &self.stretches[at / STRETCH_BYTES];
        let mut best = Match(0);
        for (index, distance) in DISTANCES.into_iter().enumerate() {
            let bits = stretch.differing[index] >> (at % STRETCH_BYTES);
            let to_next = stretch.next_differing[index] as usize - at;
            // With a bit that is always set, the compiler picks the quicker instruction.
            let to_first = (bits | 1 << 63).trailing_zeros() as usize;
            let len = select_unpredictable(bits == 0, to_next, to_first);
            best = best.max(Match::new(len, distance));
        }
        // The processor goes on to the next token meanwhile, unless the table's repeat has to be measured.
        let Some(distance) = self.enter(at) else { return best };
        let ending = at + best.len().saturating_sub(3);
        let four_at = |start: usize| self.plain.get(start..).and_then(<[u8]>::first_chunk::<4>);
        if four_at(ending) != four_at(ending - distance) {
            return best;
        }
        best.max(self.measure(at, distance))
    }

    /// Enters a token in the table. Returns the distance to the one that it replaces.
    #[inline(always)]
    fn enter(&mut self, at: usize) -> Option<usize> {
        let word = *self.plain[at..].first_chunk()?;
        let hash =
            u64::from_le_bytes(word).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - TABLE_BITS);
        let before = std::mem::replace(&mut self.table[hash as usize], at as u32) as usize;
        Some((at - before).min(WINDOW_BYTES))
    }

    #[inline(always)]
    fn measure(&self, at: usize, distance: usize) -> Match {
        let own = self.plain[at..].as_chunks().0;
        let earlier = self.plain[at - distance..].as_chunks().0;
        let mut len = 0;
        for (own, earlier) in own.iter().zip(earlier) {
            let bits = differing(own, earlier);
            len += bits.trailing_zeros() as usize;
            if bits != 0 || len >= LONGEST_MATCH {
                break;
            }
        }
        Match::new(len, distance)
    }
}
