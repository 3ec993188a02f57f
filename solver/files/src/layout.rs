//! The fixed parts of slice files and their index files. All integers are little-endian.

use bytemuck::{Pod, Zeroable};
use pentago_game::{BLOCK_SIDE, Section};

pub(crate) const SLICE_MAGIC: [u8; 20] = *b"pentago sections   \n";
pub(crate) const SECTION_MAGIC: [u8; 20] = *b"pentago supertensor\n";
const INDEX_MAGIC: [u8; 20] = *b"pentago index      \n";
pub(crate) const VERSION: u32 = 3;

/// Where a compressed stream lies in a slice file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Blob {
    /// Its size when decompressed.
    pub plain_bytes: u64,
    /// Its size in the file.
    pub stream_bytes: u64,
    /// Its distance from the file's start.
    pub offset: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SliceHead {
    pub(crate) magic: [u8; 20],
    pub(crate) version: u32,
    pub(crate) sections: u32,
    pub(crate) header_bytes: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, packed)]
pub(crate) struct SectionHeader {
    pub(crate) magic: [u8; 20],
    pub(crate) version: u32,
    pub(crate) finished: u8,
    pub(crate) stones: u32,
    pub(crate) signature: u64,
    pub(crate) shape: [u16; 4],
    pub(crate) block_side: u32,
    pub(crate) blocks: [u16; 4],
    pub(crate) filter: u32,
    pub(crate) index: Blob,
}

impl SectionHeader {
    pub(crate) fn new(section: Section, index: Blob) -> Self {
        Self {
            magic: SECTION_MAGIC,
            version: VERSION,
            finished: 1,
            stones: section.stones() as u32,
            signature: section.signature(),
            shape: section.shape().map(|len| len as u16),
            block_side: BLOCK_SIDE as u32,
            blocks: section.blocks().shape().map(|len| len as u16),
            // The original takes every restart file to be interleaved.
            filter: 1,
            index,
        }
    }
}

/// The first bytes of a slice file.
pub fn slice_head(sections: usize) -> Vec<u8> {
    let sections = sections as u32;
    let header_bytes = size_of::<SectionHeader>() as u32;
    bytemuck::bytes_of(&SliceHead { magic: SLICE_MAGIC, version: VERSION, sections, header_bytes })
        .into()
}

/// Where the header of the section at `position` starts. Streams may start after the last header.
pub fn section_header_offset(position: usize) -> u64 {
    (size_of::<SliceHead>() + position * size_of::<SectionHeader>()) as u64
}

/// The header of a finished section.
pub fn section_header(section: Section, index: Blob) -> Vec<u8> {
    bytemuck::bytes_of(&SectionHeader::new(section, index)).into()
}

/// The first bytes of an index file.
pub fn index_head(slice: usize) -> Vec<u8> {
    [&INDEX_MAGIC[..], &(slice as u32).to_le_bytes()].concat()
}

/// Where the entry of a block starts in an index file, if so many blocks come before it.
pub fn index_entry_offset(blocks_before: u64) -> u64 {
    index_head(0).len() as u64 + 12 * blocks_before
}

/// An index file's entries for `blobs`.
pub fn index_entries(blobs: &[Blob]) -> Vec<u8> {
    let entry = |blob: &Blob| {
        blob.offset.to_le_bytes().into_iter().chain((blob.stream_bytes as u32).to_le_bytes())
    };
    blobs.iter().flat_map(entry).collect()
}
