//! A codec for cells: each node is told by how it differs from a neighbour.
//!
//! Nodes that are next to each other on some axis differ in few of their 32 16-bit units, but the best
//! axis changes from node to node. A packed cell is, in order: two bits a node that choose the
//! neighbour, a 32-bit mask a node of the units that differ from it, and those units.

use super::simd::{Simd, Work};
use crate::Node;

/// How many bytes past the end of a packed cell may be touched, so that every access is a whole vector.
pub const PACK_SLACK_BYTES: usize = 64;

const fn head_bytes(nodes: usize) -> usize {
    nodes.div_ceil(4) + 4 * nodes
}

/// The room that packing a cell of this many nodes needs.
pub const fn max_packed_bytes(nodes: usize) -> usize {
    head_bytes(nodes) + nodes * size_of::<Node>() + PACK_SLACK_BYTES
}

/// How far back the four candidates lie: one step on each axis. An axis of length one has no step,
/// and lends its place to a second step on another.
fn distances(len: [usize; 4]) -> [usize; 4] {
    let strides = [len[1] * len[2] * len[3], len[2] * len[3], len[3], 1];
    std::array::from_fn(|q| (strides[q] * if len[q] == 1 { 2 } else { 1 }).max(1))
}

/// The candidate `distance` before node `index`, or the first node if there is none so far back.
#[inline(always)]
fn neighbour<S: Simd>(s: S, cell: &[Node], index: usize, distance: usize) -> S::V {
    if index == 0 { s.splat(0) } else { s.load(&cell[index.saturating_sub(distance)]) }
}

pub(super) struct Pack<'a> {
    pub(super) len: [usize; 4],
    pub(super) cell: &'a [Node],
    pub(super) bytes: &'a mut [u8],
}

impl Work for Pack<'_> {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> usize {
        let Self { len, cell, bytes } = self;
        let (choices, rest) = bytes.split_at_mut(cell.len().div_ceil(4));
        let (masks, units) = rest.split_at_mut(4 * cell.len());
        let (distances, mut used, mut chosen) = (distances(len), 0, 0);
        for (index, (node, mask_bytes)) in cell.iter().zip(masks.as_chunks_mut().0).enumerate() {
            let v = s.load(node);
            // The least of these words has the fewest differences, and carries its choice and mask.
            let mut best = u64::MAX;
            for (choice, distance) in (0..).zip(distances) {
                let mask = s.differing(v, neighbour(s, cell, index, distance));
                best = best.min(u64::from(mask.count_ones() << 2 | choice) << 32 | u64::from(mask));
            }
            chosen = chosen >> 2 | ((best >> 32) as u8) << 6;
            choices[index / 4] = chosen >> (2 * (3 - index % 4));
            *mask_bytes = (best as u32).to_le_bytes();
            s.compress(v, best as u32, units[used..].first_chunk_mut().expect("room for a cell"));
            used += 2 * (best >> 34) as usize;
        }
        head_bytes(cell.len()) + used
    }
}

pub(super) struct Unpack<'a> {
    pub(super) len: [usize; 4],
    pub(super) bytes: &'a [u8],
    pub(super) cell: &'a mut [Node],
}

impl Work for Unpack<'_> {
    type Output = Option<()>;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> Option<()> {
        let Self { len, bytes, cell } = self;
        let (choices, rest) = bytes.split_at_checked(cell.len().div_ceil(4))?;
        let (masks, mut units) = rest.split_at_checked(4 * cell.len())?;
        let distances = distances(len);
        for (index, &mask) in masks.as_chunks().0.iter().enumerate() {
            let choice = choices[index / 4] >> (2 * (index % 4)) & 3;
            let base = neighbour(s, cell, index, distances[usize::from(choice)]);
            let mask = u32::from_le_bytes(mask);
            let v = s.expand(base, mask, units.first_chunk()?);
            s.store(&mut cell[index], v);
            units = &units[2 * mask.count_ones() as usize..];
        }
        Some(())
    }
}

/// Byte shuffles for eight units at a time, by mask, for instruction sets that cannot compress.
/// An index with its top bit set takes nothing.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) mod shuffles {
    const fn table(expand: bool) -> [[u8; 16]; 256] {
        let mut table = [[0x80; 16]; 256];
        let mut i = 0;
        while i < 256 * 16 {
            let (mask, byte): (usize, usize) = (i / 16, i % 16);
            if mask >> (byte / 2) & 1 == 1 {
                let packed = 2 * (mask & ((1 << (byte / 2)) - 1)).count_ones() as usize + byte % 2;
                let (to, from) = if expand { (byte, packed) } else { (packed, byte) };
                table[mask][to] = from as u8;
            }
            i += 1;
        }
        table
    }

    pub(in crate::kernel) static COMPRESS: [[u8; 16]; 256] = table(false);
    pub(in crate::kernel) static EXPAND: [[u8; 16]; 256] = table(true);

    /// Quarter `i` of a node: its part of the mask, and where its units start, which is at most 48.
    #[inline(always)]
    pub(in crate::kernel) fn quarter(mask: u32, i: usize) -> (usize, usize) {
        let before = mask & ((1 << (8 * i)) - 1);
        ((mask >> (8 * i) & 255) as usize, 2 * before.count_ones() as usize)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::Kernel;

    fn cells() -> impl Strategy<Value = ([usize; 4], Vec<Node>)> {
        ([1..=4usize, 1..=4, 1..=4, 1..=4], any::<u64>(), 0..=16u32).prop_map(
            |(len, seed, bits)| {
                let mut random = fastrand::Rng::with_seed(seed);
                let mut cell = vec![Node::default(); len.iter().product()];
                let units: &mut [u16] = bytemuck::cast_slice_mut(&mut cell);
                units.fill_with(|| (random.u32(..) >> 16 >> bits << bits) as u16);
                (len, cell)
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_version_packs_the_same_bytes_and_reads_them_back((len, cell) in cells()) {
            let mut first = None;
            for kernel in Kernel::available() {
                let mut bytes = vec![0; max_packed_bytes(cell.len())];
                let used = kernel.pack(len, &cell, &mut bytes);
                let mut back = vec![Node::default(); cell.len()];
                prop_assert!(kernel.unpack(len, &bytes[..used + PACK_SLACK_BYTES], &mut back).is_some());
                prop_assert_eq!(&back, &cell);
                prop_assert!(kernel.unpack(len, &bytes[..used - 1], &mut back).is_none());
                bytes.truncate(used);
                prop_assert_eq!(&*first.get_or_insert(bytes.clone()), &bytes);
            }
        }
    }
}
