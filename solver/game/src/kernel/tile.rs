//! A tile: every entry of a line's input, for one cell's width of the other three axes.
//!
//! Moves read the child's entries in no useful order, so all of them must be in the cache at once. A
//! whole line takes up to 14 MB, and a tile an eighth of that. Symmetries are undone once a node,
//! while the tile is filled, which leaves a load, a shift and an OR for each move.

use arrayvec::ArrayVec;

use super::pass::Pass;
use super::permutation::Permutation;
use super::simd::{Simd, Work};
use crate::axis::Place;
use crate::{CELL_SIDE, Extent, Node};

const MAX_LANES: usize = CELL_SIDE.pow(3);

/// Where a lane starts in a cell. That depends on the cell's width along the line.
#[derive(Clone, Copy, Default)]
struct Spot {
    outer: u8,
    inner: u8,
}

impl Spot {
    #[inline(always)]
    fn offset(self, width: usize) -> usize {
        usize::from(self.outer) * width + usize::from(self.inner)
    }

    /// What one step along each axis adds to a spot, in a cell of lengths `len` on a line along
    /// `axis`; and what one step along the line adds to an offset.
    fn strides(len: [usize; 4], axis: usize) -> ([Self; 4], usize) {
        let mut strides = [Self::default(); 4];
        let mut stride = 1;
        for q in (0..4).rev().filter(|&q| q != axis) {
            *(if q < axis { &mut strides[q].outer } else { &mut strides[q].inner }) = stride as u8;
            stride *= len[q];
        }
        (strides, len[axis + 1..].iter().product())
    }

    fn stepped(self, stride: Self, steps: usize) -> Self {
        let steps = steps as u8;
        Self { outer: self.outer + stride.outer * steps, inner: self.inner + stride.inner * steps }
    }
}

/// One choice of entries on the three axes across the line.
#[derive(Clone, Copy, Default)]
struct Lane {
    parent: Spot,
    child: Spot,
    /// The shift due on each coordinate after the child's node is permuted.
    turns: [u8; 4],
}

/// Scratch space for the input of part of a line. It is made once and aimed many times.
#[derive(Default)]
pub struct Tile {
    pass: Option<Pass>,
    lanes: ArrayVec<Lane, MAX_LANES>,
    parent_step: usize,
    child_step: usize,
    /// A row of lanes for each of the child's entries.
    nodes: Vec<Node>,
}

impl Tile {
    /// The most memory that a tile takes.
    pub const MAX_BYTES: usize = 420 * MAX_LANES * size_of::<Node>();

    /// Prepares for the cells of the pass's section that lie in line with `cell`.
    pub fn aim(&mut self, pass: &Pass, cell: Extent) {
        assert!(cell.len.iter().all(|&len| len <= CELL_SIDE));
        let (parent, parent_step) = Spot::strides(cell.len, pass.axis);
        let (child, child_step) =
            Spot::strides(pass.to_child(cell.len), pass.child_axis(pass.axis));
        // The kernels trust the lanes, so a panic below must leave the tile unaimed.
        self.pass = None;
        self.parent_step = parent_step;
        self.child_step = child_step;

        self.lanes.clear();
        self.lanes.push(Lane::default());
        for q in (0..4).filter(|&q| q != pass.axis) {
            let axis = pass.section.axis(q);
            let child_stride = child[pass.child_axis(q)];
            let image_of = |step: usize| {
                let image = pass.symmetry.image(axis, cell.start[q] + step);
                let child_steps = usize::from(image.entry) - cell.start[q];
                assert!(child_steps < cell.len[q], "a cell holds both twins of a pair");
                (child_steps, image.turns)
            };
            let images: ArrayVec<_, CELL_SIDE> = (0..cell.len[q]).map(image_of).collect();
            for lane in self.lanes.take() {
                for (step, &(child_steps, turns)) in images.iter().enumerate() {
                    // As one word, since a byte that is stored and then read with its neighbours stalls the processor.
                    let turns = (u32::from_le_bytes(lane.turns) | u32::from(turns) << (8 * q))
                        .to_le_bytes();
                    self.lanes.push(Lane {
                        parent: lane.parent.stepped(parent[q], step),
                        child: lane.child.stepped(child_stride, child_steps),
                        turns,
                    });
                }
            }
        }
        let entries = pass.child().axis(pass.child_axis(pass.axis)).len();
        if self.nodes.len() < entries * self.lanes.len() {
            self.nodes.resize(entries * self.lanes.len(), Node::default());
        }
        self.pass = Some(*pass);
    }

    fn pass(&self) -> Pass {
        self.pass.expect("a tile is aimed before it is used")
    }

    /// The width along the line of a cell with this many nodes. Every lane's offset, plus up to
    /// `width − 1` steps, then lies within the cell.
    fn width(&self, cell: &[Node]) -> usize {
        let width = cell.len() / self.lanes.len();
        assert!(width <= CELL_SIDE && width * self.lanes.len() == cell.len());
        width
    }
}

pub(super) struct Spread<'a> {
    pub(super) tile: &'a mut Tile,
    pub(super) first: usize,
    pub(super) cell: &'a [Node],
}

impl Work for Spread<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let pass = self.tile.pass();
        match pass.axis {
            _ if !pass.permutes() => self.fill::<S, 0, false>(s),
            0 => self.fill::<S, 0, true>(s),
            1 => self.fill::<S, 1, true>(s),
            2 => self.fill::<S, 2, true>(s),
            _ => self.fill::<S, 3, true>(s),
        }
    }
}

impl Spread<'_> {
    #[inline(always)]
    fn fill<S: Simd, const AXIS: usize, const PERMUTE: bool>(self, s: S) {
        let Self { tile, first, cell } = self;
        let width = tile.width(cell);
        let lanes = tile.lanes.len();
        let step = tile.child_step;
        let permutation = Permutation::new(s, tile.pass().symmetry);
        let rows = &mut tile.nodes[first * lanes..][..width * lanes];
        for (index, lane) in tile.lanes.iter().enumerate() {
            let start = lane.child.offset(width);
            let shifts = (
                s.shift_by::<0>(lane.turns[0]),
                s.shift_by::<1>(lane.turns[1]),
                s.shift_by::<2>(lane.turns[2]),
                s.shift_by::<3>(lane.turns[3]),
            );
            for entry in 0..width {
                // SAFETY: `Tile::width` checked that this lies within the cell.
                let mut v = s.load(unsafe { cell.get_unchecked(start + entry * step) });
                if PERMUTE {
                    // The shift along the line is folded into the moves.
                    v = permutation.apply(s, v);
                    v = if AXIS == 0 { v } else { s.shift::<0>(v, shifts.0) };
                    v = if AXIS == 1 { v } else { s.shift::<1>(v, shifts.1) };
                    v = if AXIS == 2 { v } else { s.shift::<2>(v, shifts.2) };
                    v = if AXIS == 3 { v } else { s.shift::<3>(v, shifts.3) };
                }
                // SAFETY: `rows` has `width` rows of `lanes` nodes.
                s.store(unsafe { rows.get_unchecked_mut(entry * lanes + index) }, v);
            }
        }
    }
}

pub(super) struct Gather<'a> {
    pub(super) tile: &'a Tile,
    pub(super) first: usize,
    pub(super) cell: &'a mut [Node],
    pub(super) merge: bool,
}

impl Work for Gather<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        match self.tile.pass().axis {
            0 => self.along::<S, 0>(s),
            1 => self.along::<S, 1>(s),
            2 => self.along::<S, 2>(s),
            _ => self.along::<S, 3>(s),
        }
    }
}

impl Gather<'_> {
    #[inline(always)]
    fn along<S: Simd, const AXIS: usize>(mut self, s: S) {
        let pass = self.tile.pass();
        let width = self.tile.width(self.cell);
        let mut offsets = [0; MAX_LANES];
        for (offset, lane) in offsets.iter_mut().zip(&self.tile.lanes) {
            *offset = (lane.parent.offset(width) * size_of::<Node>()) as u16;
        }
        let each = pass.section.empty_cells(AXIS);
        for entry in 0..width {
            // Three moves' operands fit the registers of every instruction set.
            let mut threes = pass.moves[(self.first + entry) * each..][..each].chunks(3);
            if !self.merge
                && let Some(moves) = threes.next()
            {
                self.moves::<S, AXIS, false>(s, moves, entry, &offsets);
            }
            for moves in threes {
                self.moves::<S, AXIS, true>(s, moves, entry, &offsets);
            }
        }
    }

    #[inline(always)]
    fn moves<S: Simd, const AXIS: usize, const MERGE: bool>(
        &mut self,
        s: S,
        moves: &[Place],
        entry: usize,
        offsets: &[u16; MAX_LANES],
    ) {
        // Only coordinate 0 is dear enough to shift that sparing it pays for the branch.
        let unturned = moves.iter().take_while(|place| AXIS == 0 && place.turns == 0).count();
        match (moves, unturned) {
            (&[a, b, c], 0) => self.row::<S, AXIS, MERGE, 3, 0>(s, [a, b, c], entry, offsets),
            (&[a, b, c], 1) => self.row::<S, AXIS, MERGE, 3, 1>(s, [a, b, c], entry, offsets),
            (&[a, b, c], _) => self.row::<S, AXIS, MERGE, 3, 2>(s, [a, b, c], entry, offsets),
            (&[a, b], 0) => self.row::<S, AXIS, MERGE, 2, 0>(s, [a, b], entry, offsets),
            (&[a, b], _) => self.row::<S, AXIS, MERGE, 2, 1>(s, [a, b], entry, offsets),
            _ => self.row::<S, AXIS, MERGE, 1, 0>(s, [moves[0]], entry, offsets),
        }
    }

    /// Puts the OR of `N` moves into every lane of the cell's `entry`, which is below its width. The first `UNTURNED` need no shift.
    /// `offsets` are where the lanes start, in bytes.
    #[inline(always)]
    fn row<S: Simd, const AXIS: usize, const MERGE: bool, const N: usize, const UNTURNED: usize>(
        &mut self,
        s: S,
        moves: [Place; N],
        entry: usize,
        offsets: &[u16; MAX_LANES],
    ) {
        let Tile { lanes, nodes, parent_step, .. } = self.tile;
        let mut rows = [&nodes[..lanes.len()]; N];
        let mut shifts = [s.shift_by::<AXIS>(0); N];
        for m in 0..N {
            rows[m] = &nodes[usize::from(moves[m].entry) * lanes.len()..][..lanes.len()];
            shifts[m] = s.shift_by::<AXIS>(moves[m].turns);
        }
        let cell = self.cell[entry * parent_step..].as_mut_ptr();
        for (index, &offset) in offsets[..lanes.len()].iter().enumerate() {
            // SAFETY: `Tile::width` checked that this lies within the cell.
            let node = unsafe { &mut *cell.byte_add(offset.into()) };
            let mut v = if MERGE { s.load(node) } else { s.splat(0) };
            for m in 0..N {
                let offer = s.load(&rows[m][index]);
                v = s.or(v, if m < UNTURNED { offer } else { s.shift::<AXIS>(offer, shifts[m]) });
            }
            s.store(node, v);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;
    use crate::Kernel;

    /// A pass along the first axis, and the first cell of its section.
    fn pass_and_cell() -> (Pass, Extent) {
        let pass = Pass::new("22222222".parse().unwrap(), 0).unwrap();
        (pass, Extent { start: [0; 4], len: [CELL_SIDE; 4] })
    }

    #[test]
    #[should_panic(expected = "width <= CELL_SIDE")]
    fn a_cell_that_is_too_wide_is_refused() {
        let (pass, cell) = pass_and_cell();
        let mut tile = Tile::default();
        tile.aim(&pass, cell);
        let mut nodes = vec![Node::default(); (CELL_SIDE + 1) * MAX_LANES];
        Kernel::best().gather(&tile, 0, &mut nodes, false);
    }

    #[test]
    #[should_panic(expected = "a tile is aimed before it is used")]
    fn a_tile_whose_aiming_has_failed_is_refused() {
        let (pass, cell) = pass_and_cell();
        let mut tile = Tile::default();
        tile.aim(&pass, cell);
        let outside = Extent { start: [0, 0, 0, 1 << 20], ..cell };
        catch_unwind(AssertUnwindSafe(|| tile.aim(&pass, outside))).unwrap_err();
        Kernel::best().gather(&tile, 0, &mut [Node::default(); MAX_LANES], false);
    }
}
