//! A block in memory and in a message: its cells, each packed alone, in any order.
//!
//! The bytes are the form (`u32`), a start and an end (`u32`) for each cell in row-major order, the
//! cells, and slack for the codec's last vector. A tile so unpacks only the cells that it needs.

use std::array::from_fn;
use std::ops::Range;

use arrayvec::ArrayVec;
use bytemuck::{cast_slice, cast_slice_mut};
use fabric_transport::Shared;
use pentago_game::{
    BLOCK_SIDE, CELL_NODES, CELL_SIDE, Cell, Extent, Kernel, Node, PACK_SLACK_BYTES,
    max_packed_bytes,
};

use crate::{Codec, Error};

pub(crate) const BLOCK_NODES: usize = BLOCK_SIDE.pow(4);
/// The most blocks in a line.
pub(crate) const LINE_BLOCKS: usize = 420usize.div_ceil(BLOCK_SIDE);
/// A long row is taken so many cells at a time. Only half a megabyte of blocks leaves for a peer between two polls, so longer steps
/// would keep that peer waiting for its input.
pub(crate) const CELLS_A_STEP: usize = 32;
const FORM_BYTES: usize = 4;
const BOUNDS_BYTES: usize = 8;

/// The most bytes of a block of these cells and nodes. A cell that would grow is left plain.
const fn room(cells: usize, nodes: usize) -> usize {
    FORM_BYTES + BOUNDS_BYTES * cells + nodes * size_of::<Node>() + PACK_SLACK_BYTES
}

pub(crate) const MAX_BLOCK_BYTES: usize = room(BLOCK_NODES / CELL_NODES, BLOCK_NODES);

pub(crate) fn max_bytes(block: Extent) -> usize {
    room(block.grid(CELL_SIDE).count(), block.nodes())
}

/// The cells of a section that lie in line along one axis.
pub(crate) struct Row {
    first: Extent,
    axis: usize,
    entries: usize,
    /// A cell's index in its block is `(outer * cells along the axis + step) * stride + inner`.
    outer: usize,
    inner: usize,
    stride: usize,
}

impl Row {
    /// The row of `first`, which is at the start of `axis`, in a section of this shape.
    pub(crate) fn new(shape: [usize; 4], axis: usize, first: Extent) -> Self {
        let mut row = Self { first, axis, entries: shape[axis], outer: 0, inner: 0, stride: 1 };
        for q in (0..4).filter(|&q| q != axis) {
            let within = first.start[q] % BLOCK_SIDE;
            let cells = BLOCK_SIDE.min(shape[q] - (first.start[q] - within)).div_ceil(CELL_SIDE);
            let index = if q < axis { &mut row.outer } else { &mut row.inner };
            *index = *index * cells + within / CELL_SIDE;
            row.stride *= if q < axis { 1 } else { cells };
        }
        row
    }

    /// A cell's block in the line, and its index in that block. Past the end of the row there is none.
    #[inline]
    pub(crate) fn place(&self, cell: usize) -> Option<(usize, usize)> {
        let start = Some(cell * CELL_SIDE).filter(|&start| start < self.entries)?;
        let block = start / BLOCK_SIDE;
        let cells = BLOCK_SIDE.min(self.entries - block * BLOCK_SIDE).div_ceil(CELL_SIDE);
        let step = start % BLOCK_SIDE / CELL_SIDE;
        Some((block, (self.outer * cells + step) * self.stride + self.inner))
    }

    /// These cells of the line's `blocks` and the one after them, as far as those exist.
    ///
    /// A block's bounds are seldom in the cache. Looked up together, their misses overlap.
    pub(crate) fn packed_cells<'a>(
        &self,
        cells: Range<usize>,
        blocks: &'a [Option<Shared>],
    ) -> ArrayVec<PackedCell<'a>, { CELLS_A_STEP + 1 }> {
        let packed_cell = |cell| {
            let (block, index) = self.place(cell)?;
            Some(PackedCell::new(blocks.get(block)?.as_deref()?, index))
        };
        (cells.start..=cells.end).map_while(packed_cell).collect()
    }

    #[inline]
    pub(crate) fn extent(&self, cell: usize) -> Extent {
        let start = cell * CELL_SIDE;
        // An element that is stored by its index, and then read with its neighbours, stalls the processor.
        let with = |all: [usize; 4], own| from_fn(|q| if q == self.axis { own } else { all[q] });
        Extent {
            start: with(self.first.start, start),
            len: with(self.first.len, CELL_SIDE.min(self.entries - start)),
        }
    }
}

/// How a block's cells are packed: by a codec, or not at all.
pub(crate) type Form = Option<Codec>;

const FORMS: [Form; 3] = [None, Some(Codec::Vector), Some(Codec::Snap)];

pub(crate) fn is_plain(packed: &[u8]) -> bool {
    packed.first() == Some(&0)
}

/// A block that is being packed. Its memory is reused, and touched only as far as it is filled.
pub(crate) struct Builder {
    bytes: Vec<u8>,
    used: usize,
    form: Form,
    /// Whether time matters more than size.
    pub(crate) is_quick: bool,
}

impl Builder {
    /// Enough for either codec to overshoot in the last cell.
    pub(crate) const BYTES: usize = MAX_BLOCK_BYTES + max_packed_bytes(CELL_NODES);

    pub(crate) fn new() -> Self {
        Self { bytes: vec![0; Self::BYTES], used: 0, form: None, is_quick: false }
    }

    pub(crate) fn start(&mut self, block: Extent, form: Form) {
        self.bytes[0] = FORMS.iter().position(|&known| known == form).unwrap_or_default() as u8;
        self.used = FORM_BYTES + BOUNDS_BYTES * block.grid(CELL_SIDE).count();
        self.form = form;
    }

    pub(crate) fn finish(&self) -> &[u8] {
        &self.bytes[..self.used + PACK_SLACK_BYTES]
    }
}

/// Packs and unpacks cells.
pub(crate) struct Packer {
    kernel: Kernel,
    snap: snap::raw::Encoder,
}

impl Packer {
    pub(crate) fn new(kernel: Kernel) -> Self {
        Self { kernel, snap: snap::raw::Encoder::new() }
    }

    /// Adds the cell with this `index` in its block.
    pub(crate) fn pack(&mut self, builder: &mut Builder, index: usize, cell: &Cell) {
        let plain = cast_slice(&cell[..]);
        let room = &mut builder.bytes[builder.used..];
        let packed = match builder.form {
            Some(Codec::Vector) if builder.is_quick => Some(self.kernel.pack_quickly(cell, room)),
            Some(Codec::Vector) => Some(self.kernel.pack(cell, room)),
            Some(Codec::Snap) => self.snap.compress(plain, room).ok(),
            None => None,
        };
        let bytes = packed.filter(|&bytes| bytes < plain.len()).unwrap_or_else(|| {
            room[..plain.len()].copy_from_slice(plain);
            plain.len()
        });
        let bounds = builder.used as u64 | ((builder.used + bytes) as u64) << 32;
        builder.bytes[FORM_BYTES + BOUNDS_BYTES * index..][..BOUNDS_BYTES]
            .copy_from_slice(&bounds.to_le_bytes());
        builder.used += bytes;
    }

    /// Fills `cell`, which has its shape. `upcoming` is likely to follow.
    pub(crate) fn unpack(
        &self,
        packed: &PackedCell<'_>,
        upcoming: Option<&PackedCell<'_>>,
        cell: &mut Cell,
    ) -> Result<(), Error> {
        let upcoming = upcoming.and_then(PackedCell::bytes).unwrap_or_default();
        let mut unpack = || {
            let bytes = packed.bytes()?;
            let plain = cast_slice_mut(&mut cell[..]);
            if bytes.len() == plain.len() {
                plain.copy_from_slice(bytes);
                return Some(());
            }
            match (*FORMS.get(usize::from(packed.block[0]))?)? {
                Codec::Vector => self.kernel.unpack(packed.with_slack()?, upcoming, cell),
                Codec::Snap => snap::raw::Decoder::new().decompress(bytes, plain).ok().map(drop),
            }
        };
        unpack().ok_or_else(|| Error::Broken("a block in memory or in a message is damaged".into()))
    }
}

/// One cell of a block.
pub(crate) struct PackedCell<'a> {
    block: &'a [u8],
    /// Its start and its end, unless the block is too short to tell.
    bounds: Option<[u32; 2]>,
}

impl<'a> PackedCell<'a> {
    pub(crate) fn new(block: &'a [u8], index: usize) -> Self {
        let entry = block.get(FORM_BYTES + BOUNDS_BYTES * index..).and_then(<[u8]>::first_chunk);
        let bounds = entry.map(|&entry| u64::from_le_bytes(entry));
        Self { block, bounds: bounds.map(|bounds| [bounds as u32, (bounds >> 32) as u32]) }
    }

    fn bytes(&self) -> Option<&'a [u8]> {
        let [start, end] = self.bounds?;
        self.block.get(start as usize..end as usize)
    }

    fn with_slack(&self) -> Option<&'a [u8]> {
        self.block.get(self.bounds?[0] as usize..)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_come_back_from_every_form_even_if_they_do_not_compress() {
        let block = Extent { start: [8, 0, 0, 16], len: [8, 8, 3, 5] };
        let cells: Vec<_> = block.grid(CELL_SIDE).extents().enumerate().collect();
        let nodes = |index: usize, cell: Extent| {
            let mut nodes = Cell::default();
            let words = cast_slice_mut::<_, u64>(nodes.shape(cell.len))
                .iter_mut()
                .zip(index as u64 * 9999..);
            words.for_each(|(word, i)| {
                *word = if index.is_multiple_of(2) { crate::mix(i) } else { i / 50 }
            });
            nodes
        };
        let mut packer = Packer::new(Kernel::best());
        let mut builder = Builder::new();
        for form in FORMS {
            builder.start(block, form);
            cells.iter().rev().for_each(|&(i, cell)| packer.pack(&mut builder, i, &nodes(i, cell)));
            assert_eq!(builder.finish().len() < max_bytes(block), form.is_some());
            for &(index, cell) in &cells {
                let mut back = Cell::default();
                let whole = PackedCell::new(builder.finish(), index);
                packer.unpack(&whole, None, back.shape(cell.len)).unwrap();
                assert_eq!(back[..], nodes(index, cell)[..]);
                let cut_short = PackedCell::new(&builder.finish()[..60], index);
                assert!(packer.unpack(&cut_short, None, &mut back).is_err());
            }
        }
    }
}
