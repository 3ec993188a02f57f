//! Deflate's canonical Huffman codes, and its order of bits.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

const LONGEST_CODE: u8 = 15;

/// The bits of a symbol, in the order in which they are written.
#[derive(Clone, Copy, Default)]
pub(super) struct Code {
    pub(super) bits: u16,
    pub(super) len: u8,
}

/// The depth of each symbol in a Huffman tree, or 0 for one that does not occur.
fn depths(counts: &[u32]) -> Vec<u8> {
    let occurring = counts.iter().enumerate().filter(|(_, count)| **count > 0);
    let mut trees: BinaryHeap<_> =
        occurring.map(|(symbol, &count)| Reverse((count, symbol))).collect();
    let mut parents = vec![None; counts.len()];
    while let (Some(Reverse(first)), Some(Reverse(second))) = (trees.pop(), trees.pop()) {
        let joined = parents.len();
        parents[first.1] = Some(joined);
        parents[second.1] = Some(joined);
        parents.push(None);
        trees.push(Reverse((first.0 + second.0, joined)));
    }
    let mut depths = vec![0; parents.len()];
    for (node, parent) in parents.into_iter().enumerate().rev() {
        depths[node] = parent.map_or(0, |parent: usize| depths[parent] + 1);
    }
    depths.truncate(counts.len());
    depths
}

/// A complete code for symbols that occur so often.
pub(super) fn codes(counts: &[u32]) -> Vec<Code> {
    let mut counts = counts.to_vec();
    // A tree needs two leaves.
    counts[..2].iter_mut().for_each(|count| *count = (*count).max(1));
    let mut lens = depths(&counts);
    while lens.iter().any(|&len| len > LONGEST_CODE) {
        counts.iter_mut().for_each(|count| *count = count.div_ceil(4));
        lens = depths(&counts);
    }

    let mut codes = vec![Code::default(); lens.len()];
    let mut next = 0u32;
    for len in 1..=LONGEST_CODE {
        for (code, _) in codes.iter_mut().zip(&lens).filter(|(_, its)| **its == len) {
            *code = Code { bits: (next.reverse_bits() >> (32 - len)) as u16, len };
            next += 1;
        }
        next *= 2;
    }
    codes
}

/// Writes bits, the lowest first. Every write stores a whole word, since a branch on whether one is due would be mispredicted.
pub(super) struct BitWriter<'a> {
    room: &'a mut [u8],
    /// The bytes that are complete, and the bits after them.
    whole_bytes: usize,
    pending: u64,
    pending_bits: u8,
}

impl<'a> BitWriter<'a> {
    /// `room` has a word to spare.
    pub(super) fn new(room: &'a mut [u8]) -> Self {
        Self { room, whole_bytes: 0, pending: 0, pending_bits: 0 }
    }

    /// `len` is 56 at most.
    #[inline(always)]
    pub(super) fn write(&mut self, bits: u64, len: u8) {
        self.pending |= bits << self.pending_bits;
        self.pending_bits += len;
        self.room[self.whole_bytes..][..8].copy_from_slice(&self.pending.to_le_bytes());
        self.whole_bytes += usize::from(self.pending_bits / 8);
        self.pending >>= self.pending_bits & !7;
        self.pending_bits %= 8;
    }

    /// The number of bytes, of which the last is filled with zeros.
    pub(super) fn finish(self) -> usize {
        self.whole_bytes + usize::from(self.pending_bits > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_is_complete_and_short_enough_however_uneven_the_counts() {
        for counts in [vec![0; 30], (0..30).map(|power| 1 << power).collect()] {
            let lens = codes(&counts).into_iter().map(|code| code.len).filter(|&len| len > 0);
            assert_eq!(
                lens.map(|len| 1u32 << (LONGEST_CODE - len)).sum::<u32>(),
                1 << LONGEST_CODE
            );
        }
    }
}
