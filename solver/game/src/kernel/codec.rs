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

/// The choices of four nodes that are each told by the node just before.
pub(super) const ALL_JUST_BEFORE: u8 = 0xff;

/// So many nodes are compared before they are packed. Their candidates then stay in the first-level cache.
const BATCH_NODES: usize = 64;

const fn head_bytes(nodes: usize) -> usize {
    nodes.div_ceil(4) + 4 * nodes
}

/// The room that packing a cell of this many nodes needs.
pub const fn max_packed_bytes(nodes: usize) -> usize {
    head_bytes(nodes) + nodes * size_of::<Node>() + PACK_SLACK_BYTES
}

/// How far back the four candidates lie: one step on each axis, and always the node just before. An
/// axis that has no step of its own takes a second step on the next. None is above [`Cell::LEAD`].
#[inline(always)]
pub(super) fn distances([n0, n1, n2, n3]: [usize; 4]) -> [usize; 4] {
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
        let count = cell.len().min(CELL_NODES);
        let (head, units) = bytes[..max_packed_bytes(count)].split_at_mut(head_bytes(count));
        let (choices, masks) = head.split_at_mut(count.div_ceil(4));
        let distances = distances(cell.lengths());
        let mut used = 0;
        let mut equal = [[0; BATCH_NODES]; 4];
        for first in (0..count).step_by(BATCH_NODES) {
            let nodes = &cell[first..count.min(first + BATCH_NODES)];
            let back = |candidate: usize| {
                &cell.padded[Cell::LEAD + first - distances[candidate]..][..nodes.len()]
            };
            let [a, b, c, d] = [back(0), back(1), back(2), back(3)];

            // Comparing, choosing and packing are three loops, so that none waits for the latency of another.
            for (index, (node, a, b, c, d)) in izip!(nodes, a, b, c, d).enumerate() {
                // Meanwhile the bytes that such nodes typically fill are fetched.
                s.prefetch(units.as_ptr().wrapping_add(used + index * 32));
                let v = s.load(node);
                for (equal, base) in equal.iter_mut().zip([a, b, c, d]) {
                    equal[index] = s.equal_units(v, s.load(base));
                }
            }

            let chosen = choose::<S>(&mut equal, nodes.len());
            let differing = &equal[0][..nodes.len()];
            masks[4 * first..][..4 * nodes.len()].copy_from_slice(bytemuck::cast_slice(differing));
            for (byte, &four) in choices[first / 4..].iter_mut().zip(chosen.as_chunks().0) {
                *byte = (u32::from_le_bytes(four).wrapping_mul(0x0104_1040) >> 24) as u8;
            }

            let starts = [a.as_ptr(), b.as_ptr(), c.as_ptr(), d.as_ptr()];
            // SAFETY: each candidate is as long as `nodes`.
            let bases = chosen[..nodes.len()]
                .iter()
                .enumerate()
                .map(|(index, &choice)| unsafe { &*starts[usize::from(choice & 3)].add(index) });
            let compared = Compared { nodes, bases, masks: bytemuck::cast_slice(differing) };
            used += compared.write_units(s, &mut units[used..]);
        }
        head_bytes(count) + used
    }
}

/// Packs in less time and in more bytes, by always choosing the node just before.
pub(super) struct PackQuickly<'a>(pub(super) Pack<'a>);

impl Work for PackQuickly<'_> {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> usize {
        let Pack { cell, bytes } = self.0;
        let count = cell.len().min(CELL_NODES);
        let (head, units) = bytes[..max_packed_bytes(count)].split_at_mut(head_bytes(count));
        let (choices, masks) = head.split_at_mut(count.div_ceil(4));
        choices.fill(ALL_JUST_BEFORE);
        let masks = masks.as_chunks_mut().0;

        let mut before = s.splat(0);
        for (index, (node, mask)) in cell.iter().zip(&mut *masks).enumerate() {
            s.prefetch(units.as_ptr().wrapping_add(index * 32));
            let v = s.load(node);
            *mask = s.equal_units(v, before).to_le_bytes();
            before = v;
        }
        for mask in &mut *masks {
            *mask = (!S::in_order(u32::from_le_bytes(*mask))).to_le_bytes();
        }

        let just_before = cell.padded[Cell::LEAD - 1..].iter();
        head_bytes(count)
            + Compared { nodes: cell, bases: just_before, masks }.write_units(s, units)
    }
}

#[inline(always)]
pub(super) fn has_second_half(mask: u32) -> bool {
    mask >> 16 != 0
}

/// Whether it pays to branch on each node's second half. In much of the game few nodes differ there, and elsewhere the branch would
/// be mispredicted.
#[inline(always)]
pub(super) fn skips_halves<S: Simd>(masks: &[[u8; 4]]) -> bool {
    let with_second =
        masks.iter().map(|&mask| u32::from(has_second_half(u32::from_le_bytes(mask))));
    S::SKIPS_HALVES && 6 * with_second.sum::<u32>() < masks.len() as u32
}

/// Nodes, the one that each is told by, and the masks of the units in which the two differ.
struct Compared<'a, B> {
    nodes: &'a [Node],
    bases: B,
    masks: &'a [[u8; 4]],
}

impl<'a, B: Iterator<Item = &'a Node>> Compared<'a, B> {
    /// Writes the units that differ. Returns their bytes.
    #[inline(always)]
    fn write_units<S: Simd>(self, s: S, units: &mut [u8]) -> usize {
        if skips_halves::<S>(self.masks) {
            self.compress::<S, true>(s, units)
        } else {
            self.compress::<S, false>(s, units)
        }
    }

    #[inline(always)]
    fn compress<S: Simd, const SKIPS: bool>(self, s: S, units: &mut [u8]) -> usize {
        assert!(units.len() >= size_of_val(self.nodes));
        let mut used = 0;
        for (node, base, &mask) in izip!(self.nodes, self.bases, self.masks) {
            let mask = u32::from_le_bytes(mask);
            let difference = s.xor(s.load(node), s.load(base));
            // SAFETY: each node before this one has used at most 64 bytes, and `units` has that many for every node.
            let room = unsafe { &mut *units.as_mut_ptr().add(used).cast() };
            if SKIPS {
                s.compress_skipping(difference, mask, room);
            } else {
                s.compress(difference, mask, room);
            }
            used += 2 * mask.count_ones() as usize;
        }
        used
    }
}

/// For each node, the first candidate with the most equal units. The masks of the units that differ from it replace
/// `equal[0]`. The compiler turns this loop into vector code.
#[inline(always)]
fn choose<S: Simd>(equal: &mut [[u32; BATCH_NODES]; 4], count: usize) -> [u8; BATCH_NODES] {
    const AT_ONCE: usize = 16;
    let mut chosen = [0; BATCH_NODES];
    for first in (0..count.min(BATCH_NODES)).step_by(AT_ONCE) {
        let first = first.min(BATCH_NODES - AT_ONCE);
        for index in first..first + AT_ONCE {
            let mut choice = 0u32;
            let mut best = equal[0][index];
            let mut most = best.count_ones();
            for candidate in 1..4u32 {
                let mask = equal[candidate as usize][index];
                let is_better = mask.count_ones() > most;
                choice = if is_better { candidate } else { choice };
                best = if is_better { mask } else { best };
                most = most.max(mask.count_ones());
            }
            equal[0][index] = !S::in_order(best);
            chosen[index] = choice as u8;
        }
    }
    chosen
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
        ([1..=4usize, 1..=4, 1..=4, 1..=4], any::<u64>(), 0..=16u32, any::<bool>()).prop_map(
            |(len, seed, bits, has_few_second_halves)| {
                let mut random = fastrand::Rng::with_seed(seed);
                let mut cell = vec![Node::default(); len.iter().product()];
                let units: &mut [u16] = bytemuck::cast_slice_mut(&mut cell);
                units.fill_with(|| (random.u32(..) >> 16 >> bits << bits) as u16);
                for Node([_, second]) in &mut cell {
                    if has_few_second_halves && random.u32(..16) > 0 {
                        *second = [0; 4];
                    }
                }
                (len, cell)
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_version_packs_the_same_bytes_and_reads_them_back((len, nodes) in cells(), is_quick: bool) {
            let mut first = None;
            let mut cell = Cell::default();
            cell.shape(len).copy_from_slice(&nodes);
            for kernel in Kernel::available() {
                let mut bytes = vec![0; max_packed_bytes(cell.len())];
                let mut back = Cell::default();
                let used = if is_quick { kernel.pack_quickly(&cell, &mut bytes) } else { kernel.pack(&cell, &mut bytes) };
                prop_assert!(kernel.unpack(&bytes[..used + PACK_SLACK_BYTES], &[], back.shape(len)).is_some());
                prop_assert_eq!(&back[..], &nodes[..]);
                prop_assert!(kernel.unpack(&bytes[..used - 1], &[], &mut back).is_none());
                bytes.truncate(used);
                prop_assert_eq!(&*first.get_or_insert(bytes.clone()), &bytes);
            }
        }
    }
}
