//! Unpacking a cell of the [codec](super::codec).
//!
//! A node is its difference XOR an earlier node. If a loop loads what it has lately stored, the processor learns to hold each of
//! its loads until the store before it, which takes nine cycles a node. So the nearest nodes are kept in registers. And where the
//! registers allow, a *group* of nodes makes all its loads before any of its stores.

use super::codec::{ALL_JUST_BEFORE, PACK_SLACK_BYTES, distances, skips_halves};
use super::simd::{Simd, Work};
use crate::{CELL_NODES, Cell, Node};

const GROUP_NODES: usize = 8;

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
        let masks = masks.as_chunks().0;
        // Most cells are followed by so much of their block that no masks could lead outside it.
        if units.len() < count * size_of::<Node>() + PACK_SLACK_BYTES {
            let unit_count: u32 =
                masks.iter().map(|&mask| u32::from_le_bytes(mask).count_ones()).sum();
            units.get(..2 * unit_count as usize + PACK_SLACK_BYTES)?;
        }
        let units = units.as_ptr();
        let upcoming_step = upcoming.len().div_ceil(count);
        // An empty slice may point at no page, and each prefetch of that would walk the page tables.
        let upcoming = if upcoming.is_empty() { bytes } else { upcoming }.as_ptr();
        if skips_halves::<S>(masks) {
            Differences::<true> { masks, units, upcoming, upcoming_step }.add(s, choices, cell);
        } else {
            Differences::<false> { masks, units, upcoming, upcoming_step }.add(s, choices, cell);
        }
        Some(())
    }
}

/// How each node of a packed cell differs from the one that it is told by. `SKIPS` is what [`skips_halves`] says.
struct Differences<'a, const SKIPS: bool> {
    masks: &'a [[u8; 4]],
    /// The units of the masks that have not been expanded, and then [`PACK_SLACK_BYTES`].
    units: *const u8,
    /// The next part of the cell that is being brought into the cache, and its bytes for each node of this one.
    upcoming: *const u8,
    upcoming_step: usize,
}

impl<const SKIPS: bool> Differences<'_, SKIPS> {
    #[inline(always)]
    fn add<S: Simd>(self, s: S, choices: &[u8], cell: &mut Cell) {
        if choices.iter().fold(ALL_JUST_BEFORE, |all, four| all & four) == ALL_JUST_BEFORE {
            return self.add_to_previous(s, cell);
        }
        let [first, second, third, _] = distances(cell.lengths());
        let has_groups = S::REGISTERS >= 2 * GROUP_NODES && first.min(second) >= GROUP_NODES;
        match third {
            2 if has_groups => self.add_to_chosen::<S, GROUP_NODES, 2>(s, choices, cell),
            3 if has_groups => self.add_to_chosen::<S, GROUP_NODES, 3>(s, choices, cell),
            4 if has_groups => self.add_to_chosen::<S, GROUP_NODES, 4>(s, choices, cell),
            _ => self.add_to_chosen::<S, 1, 0>(s, choices, cell),
        }
    }

    /// # Safety
    /// `mask` is the next of the masks, or is empty.
    #[inline(always)]
    unsafe fn expand<S: Simd>(&mut self, s: S, mask: [u8; 4]) -> S::V {
        let mask = u32::from_le_bytes(mask);
        // SAFETY: the slack is a whole vector, and only the masks' own units have been passed.
        let units = unsafe { &*self.units.cast() };
        let difference = if SKIPS { s.expand_skipping(mask, units) } else { s.expand(mask, units) };
        self.units = self.units.wrapping_add(2 * mask.count_ones() as usize);
        difference
    }

    #[inline(always)]
    fn prefetch<S: Simd>(&mut self, s: S, nodes: usize) {
        s.prefetch(self.upcoming);
        self.upcoming = self.upcoming.wrapping_add(nodes * self.upcoming_step);
    }

    #[inline(always)]
    fn add_to_previous<S: Simd>(mut self, s: S, cell: &mut Cell) {
        let mut previous = s.splat(0);
        for (node, &mask) in cell.iter_mut().zip(self.masks) {
            self.prefetch(s, 1);
            // SAFETY: the masks are taken in order.
            previous = s.xor(previous, unsafe { self.expand(s, mask) });
            s.store(node, previous);
        }
    }

    /// The third candidate is `NEAR` nodes back, or is loaded if that is 0. None that is loaded is less than a `GROUP` back.
    /// The last group may write past the cell's nodes.
    #[inline(always)]
    fn add_to_chosen<S: Simd, const GROUP: usize, const NEAR: usize>(
        mut self,
        s: S,
        choices: &[u8],
        cell: &mut Cell,
    ) {
        static IS_THIRD: [u64; 4] = [0, 0, u64::MAX, 0];
        static IS_FOURTH: [u64; 4] = [0, 0, 0, u64::MAX];

        let choices = a_byte_each(choices);
        let offsets =
            load_offsets(&choices, distances(cell.lengths()), if NEAR == 0 { 3 } else { 2 });
        let nodes = cell.padded.as_mut_ptr();
        let mut recent = [s.splat(0); 4];
        for (group, masks) in self.masks.chunks(GROUP).enumerate() {
            let filled_up = |_| std::array::from_fn(|i| masks.get(i).copied().unwrap_or_default());
            let masks: [[u8; 4]; GROUP] = masks.try_into().unwrap_or_else(filled_up);
            let first = (GROUP * group).min(CELL_NODES - GROUP);
            let mut loaded = [s.splat(0); GROUP];
            for i in 0..GROUP {
                if i % 2 == 0 {
                    self.prefetch(s, GROUP.min(2));
                }
                // SAFETY: the masks are taken in order, and each offset is that of a node of the padded cell.
                loaded[i] = unsafe {
                    s.xor(
                        self.expand(s, masks[i]),
                        s.load(&*nodes.byte_add(offsets[first + i].into())),
                    )
                };
            }
            for (mut v, index) in loaded.into_iter().zip(first..) {
                let choice = usize::from(choices[index]);
                // SAFETY: a choice has two bits, and the index is below `CELL_NODES`.
                unsafe {
                    if NEAR > 0 {
                        v = s.xor_and(
                            v,
                            recent[NEAR - 1],
                            s.splat(*IS_THIRD.get_unchecked(choice)),
                        );
                    }
                    v = s.xor_and(v, recent[0], s.splat(*IS_FOURTH.get_unchecked(choice)));
                    s.store(&mut *nodes.add(Cell::LEAD + index), v);
                }
                recent = [v, recent[0], recent[1], recent[2]];
            }
        }
    }
}

#[inline(always)]
fn a_byte_each(choices: &[u8]) -> [u8; CELL_NODES] {
    let mut bytes = [0; CELL_NODES];
    for (bytes, &four) in bytes.as_chunks_mut().0.iter_mut().zip(choices) {
        let halves = u32::from(four & 15) | u32::from(four >> 4) << 16;
        *bytes = ((halves | halves << 6) & 0x0303_0303).to_le_bytes();
    }
    bytes
}

/// Where in the padded cell each node's load goes, in bytes. Unless it has chosen one of the first `loaded` candidates, that is
/// to the zeros of the lead.
#[inline(always)]
fn load_offsets(
    choices: &[u8; CELL_NODES],
    distances: [usize; 4],
    loaded: u8,
) -> [u16; CELL_NODES] {
    let [first, second, third, _] = distances.map(|distance| (Cell::LEAD - distance) as u16);
    // The compiler would choose among the distances as 64-bit words, with a quarter as many to a vector.
    let [first, second, third] = std::hint::black_box([first, second, third]);
    let mut offsets = [0; CELL_NODES];
    for ((offset, &choice), index) in offsets.iter_mut().zip(choices).zip(0..) {
        let if_chosen = |candidate, start| u16::from(choice == candidate).wrapping_neg() & start;
        let start = if_chosen(0, first) | if_chosen(1, second) | if_chosen(2, third);
        *offset = if choice < loaded { (start + index) * size_of::<Node>() as u16 } else { 0 };
    }
    offsets
}
