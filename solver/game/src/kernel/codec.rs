//! A codec for cells: each node is told by how it differs from a neighbour.
//!
//! Nodes that are next to each other on some axis differ in few of their 32 16-bit units, but the best
//! axis changes from node to node. A packed cell is, in order: two bits a node that choose the
//! neighbour, a 32-bit mask a node of the units that differ from it, and the XOR of each
//! such unit with the neighbour's.

use itertools::izip;

use super::simd::{Simd, Work};
use crate::{CELL_NODES, Cell, Node};

/// How many bytes past the end of a packed cell may be touched, so that every access is a whole vector.
pub const PACK_SLACK_BYTES: usize = 64;

const fn head_bytes(nodes: usize) -> usize {
    nodes.div_ceil(4) + 4 * nodes
}

/// The room that packing a cell of this many nodes needs.
pub const fn max_packed_bytes(nodes: usize) -> usize {
    head_bytes(nodes) + nodes * size_of::<Node>() + PACK_SLACK_BYTES
}

/// The choice of the node just before.
const PREVIOUS: usize = 3;

/// How far back the four candidates lie: one step on each axis, and always the node just before. An
/// axis that has no step of its own takes a second step on the next. None is above [`Cell::LEAD`].
#[inline(always)]
fn distances([n0, n1, n2, n3]: [usize; 4]) -> [usize; 4] {
    let step =
        |len: usize, stride: usize| if len == 1 || stride == 1 { 2 * stride } else { stride };
    [step(n0, n1 * n2 * n3).min(Cell::LEAD), step(n1, n2 * n3), step(n2, n3), 1]
}

pub(super) struct Pack<'a> {
    pub(super) cell: &'a Cell,
    pub(super) bytes: &'a mut [u8],
}

impl Work for Pack<'_> {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> usize {
        let Self { cell, bytes } = self;
        let (count, distances) = (cell.len(), distances(cell.lengths()));
        let (head, units) = bytes[..max_packed_bytes(count)].split_at_mut(head_bytes(count));
        let (choices, masks) = head.split_at_mut(count.div_ceil(4));
        let candidates = distances.map(|distance| &cell.padded[Cell::LEAD - distance..][..count]);
        let (mut chosen, mut used) = ([0u8; CELL_NODES], 0);

        // Choosing has a long latency and packing a chain through `used`, so they run apart.
        // Meanwhile the bytes that a typical cell fills are fetched.
        let [a, b, c, d] = candidates;
        for (index, (node, chosen, a, b, c, d)) in
            izip!(&cell[..], &mut chosen, a, b, c, d).enumerate()
        {
            s.prefetch(masks.as_ptr().wrapping_add(index * 24));
            let (v, mut best) = (s.load(node), 0);
            // The first of the best wins.
            for (rank, base) in [(3, a), (2, b), (1, c), (0, d)] {
                best = best.max(s.count_equal(v, s.load(base)) << 2 | rank);
            }
            *chosen = !best as u8 & 3;
        }
        for (byte, &four) in choices.iter_mut().zip(chosen.as_chunks().0) {
            *byte = (u32::from_le_bytes(four).wrapping_mul(0x0104_1040) >> 24) as u8;
        }
        let (masks, units) = (masks.as_chunks_mut().0, units.as_mut_ptr());
        // SAFETY: each candidate has `count` nodes.
        let base = |index: usize, choice: u8| unsafe {
            candidates[usize::from(choice & 3)].get_unchecked(index)
        };
        if S::MASKS_ARE_SLOW {
            for (index, (node, &choice, mask)) in izip!(&cell[..], &chosen, &mut *masks).enumerate()
            {
                *mask = s.differing(s.load(node), s.load(base(index, choice))).to_le_bytes();
            }
        }
        for (index, (node, &choice, mask)) in izip!(&cell[..], &chosen, masks).enumerate() {
            let (v, base) = (s.load(node), s.load(base(index, choice)));
            if !S::MASKS_ARE_SLOW {
                *mask = s.differing(v, base).to_le_bytes();
            }
            // SAFETY: each node before this one has used at most 64 bytes, and `units` has that many
            // for every node.
            let (mask, room) = (u32::from_le_bytes(*mask), unsafe { &mut *units.add(used).cast() });
            s.compress(s.xor(v, base), mask, room);
            used += 2 * mask.count_ones() as usize;
        }
        head_bytes(count) + used
    }
}

pub(super) struct Unpack<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) upcoming: &'a [u8],
    pub(super) cell: &'a mut Cell,
}

impl Work for Unpack<'_> {
    type Output = Option<()>;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> Option<()> {
        let Self { bytes, upcoming, cell } = self;
        let count = cell.len().min(CELL_NODES);
        let (choices, rest) = bytes.split_at_checked(count.div_ceil(4))?;
        let (masks, units) = rest.split_at_checked(4 * count)?;
        let last_start = units.len().checked_sub(size_of::<Node>())?;
        // The node just before is taken from a register: reading back what was just stored would put
        // the store's latency into a chain through the whole cell. Its load is masked out.
        let mut starts = distances(cell.lengths()).map(|distance| Cell::LEAD - distance);
        starts[PREVIOUS] = 0;
        static KEEP_PREVIOUS: [u64; 4] = [0, 0, 0, u64::MAX];

        // A byte a node, with its choice in the low bits.
        let mut chosen = [[0; 4]; CELL_NODES / 4];
        for (chosen, &four) in chosen.iter_mut().zip(choices) {
            let halves = u32::from(four & 15) | u32::from(four >> 4) << 16;
            *chosen = (halves | halves << 6).to_le_bytes();
        }
        let upcoming_step = upcoming.len().div_ceil(count);
        let (mut v, mut used, mut upcoming) = (s.splat(0), 0, upcoming.as_ptr());
        let nodes = cell.padded.as_mut_ptr();
        for (index, (&mask, &choice)) in
            masks.as_chunks().0.iter().zip(chosen.as_flattened()).enumerate()
        {
            s.prefetch(upcoming);
            upcoming = upcoming.wrapping_add(upcoming_step);
            let (choice, mask) = (usize::from(choice & 3), u32::from_le_bytes(mask));
            if used > last_start {
                return None;
            }
            // SAFETY: there are `count` masks, so this is a node of the cell, and a start is below
            // the lead. 64 bytes of `units` follow `used`.
            let (far, node, units) = unsafe {
                let at = nodes.add(index);
                (
                    &*at.add(starts[choice]),
                    &mut *at.add(Cell::LEAD),
                    &*units.as_ptr().add(used).cast(),
                )
            };
            let keep = s.splat(KEEP_PREVIOUS[choice]);
            v = s.xor(s.xor(s.expand(mask, units), s.and_not(s.load(far), keep)), s.and(v, keep));
            s.store(node, v);
            used += 2 * mask.count_ones() as usize;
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
        fn every_version_packs_the_same_bytes_and_reads_them_back((len, nodes) in cells()) {
            let (mut first, mut cell) = (None, Cell::default());
            cell.shape(len).copy_from_slice(&nodes);
            for kernel in Kernel::available() {
                let (mut bytes, mut back) = (vec![0; max_packed_bytes(cell.len())], Cell::default());
                let used = kernel.pack(&cell, &mut bytes);
                prop_assert!(kernel.unpack(&bytes[..used + PACK_SLACK_BYTES], &[], back.shape(len)).is_some());
                prop_assert_eq!(&back[..], &nodes[..]);
                prop_assert!(kernel.unpack(&bytes[..used - 1], &[], &mut back).is_none());
                bytes.truncate(used);
                prop_assert_eq!(&*first.get_or_insert(bytes.clone()), &bytes);
            }
        }
    }
}
