//! The recurrence and the codec, written once over [`simd::Simd`] and picked at run time.
//!
//! A line of blocks is computed one [`Tile`] at a time: [`Kernel::spread`] lays the child section's
//! cells out in the parent's frame, [`Kernel::gather`] ORs each entry's moves, and
//! [`Kernel::finish`] turns the OR of all moves into values, counts and offers.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod codec;
mod finish;
mod fives;
#[cfg(target_arch = "aarch64")]
mod neon;
mod pass;
mod permutation;
mod portable;
mod shuffle;
mod simd;
mod streaming;
mod tile;
mod unpack;

pub use codec::{PACK_SLACK_BYTES, max_packed_bytes};
pub use finish::Finisher;
pub use pass::Pass;
pub use tile::Tile;

use crate::{Cell, Extent, Node, Wins};
pub(crate) use simd::{Simd, Work};
pub(crate) use streaming::StreamingWriter;

/// An instruction set that the kernel has a version for.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
    strum::VariantNames,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Isa {
    /// AVX-512 with VBMI2, VPOPCNTDQ and GFNI: Ice Lake, Zen 4 and later.
    Avx512,
    /// AVX-512 F, BW and VL alone: Skylake and Cascade Lake.
    Avx512bw,
    /// AVX2.
    Avx2,
    /// Arm's Advanced SIMD.
    Neon,
    /// Plain 64-bit words.
    Portable,
}

#[derive(Clone, Copy, Debug)]
enum Version {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512bw(avx512::Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    Portable,
}

/// A version of the kernel that this processor can run. All versions give the same bytes.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    isa: Isa,
    version: Version,
}

impl Kernel {
    /// The version for `isa`, if this processor has it.
    pub fn new(isa: Isa) -> Option<Self> {
        let version = match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => Version::Avx512(avx512::Avx512::detect()?),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512bw => Version::Avx512bw(avx512::Avx512::detect()?),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => Version::Avx2(avx2::Avx2::detect()?),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => Version::Neon(neon::Neon::detect()?),
            Isa::Portable => Version::Portable,
            _ => return None,
        };
        Some(Self { isa, version })
    }

    /// Every version that this processor can run, the fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        <Isa as strum::VariantArray>::VARIANTS.iter().copied().filter_map(Self::new)
    }

    /// The fastest version that this processor can run.
    pub fn best() -> Self {
        Self::available().next().expect("the portable version runs everywhere")
    }

    /// The instruction set in use.
    pub fn isa(self) -> Isa {
        self.isa
    }

    pub(crate) fn run<W: Work>(self, work: W) -> W::Output {
        match self.version {
            #[cfg(target_arch = "x86_64")]
            Version::Avx512(simd) => simd.run(work),
            #[cfg(target_arch = "x86_64")]
            Version::Avx512bw(simd) => simd.run(work),
            #[cfg(target_arch = "x86_64")]
            Version::Avx2(simd) => simd.run(work),
            #[cfg(target_arch = "aarch64")]
            Version::Neon(simd) => simd.run(work),
            Version::Portable => work.run(portable::Portable),
        }
    }

    /// Puts one cell of the child section's offers into `tile`. The cell is as the child stores
    /// it, and starts at entry `first` of the line's axis.
    pub fn spread(self, tile: &mut Tile, first: usize, cell: &[Node]) {
        self.run(tile::Spread { tile, first, cell });
    }

    /// Computes the OR of all moves along the tile's axis, for the parent's cell that starts at entry
    /// `first`. With `merge`, what `cell` already holds is ORed in.
    pub fn gather(self, tile: &Tile, first: usize, cell: &mut [Node], merge: bool) {
        self.run(tile::Gather { tile, first, cell, merge });
    }

    /// Counts the wins of `cell`, and turns it from the OR of all its moves into its offers, if the finisher
    /// [makes them](Finisher::makes_offers). If `values` is given, it receives black's and white's wins.
    pub fn finish(
        self,
        finisher: &mut Finisher,
        extent: Extent,
        cell: &mut [Node],
        values: Option<&mut [Node]>,
    ) -> Wins {
        self.run(finish::Finish { finisher, extent, cell, values })
    }

    /// Compresses a cell into the start of `bytes`, which must hold [`max_packed_bytes`]. Returns the
    /// length used.
    pub fn pack(self, cell: &Cell, bytes: &mut [u8]) -> usize {
        self.run(codec::Pack { cell, bytes })
    }

    /// The same in less time, and in more bytes.
    pub fn pack_quickly(self, cell: &Cell, bytes: &mut [u8]) -> usize {
        self.run(codec::PackQuickly(codec::Pack { cell, bytes }))
    }

    /// Moves bit i of each word's low half to bit 2i, and bit i of its high half to bit 2i + 1.
    pub fn shuffle_halves(self, nodes: &mut [Node]) {
        self.run(shuffle::Shuffle { nodes, is_reversed: false })
    }

    /// Reverses [`shuffle_halves`](Self::shuffle_halves).
    pub fn unshuffle_halves(self, nodes: &mut [Node]) {
        self.run(shuffle::Shuffle { nodes, is_reversed: true })
    }

    /// As `copy_from_slice`, for a target that will not be read while a cache could hold it. That is aligned as a node is.
    pub fn copy_past_cache(self, to: &mut [u8], from: &[u8]) {
        let (from, rest) = from.as_chunks();
        let (to, end) = to.split_at_mut(size_of_val(from));
        self.run(streaming::StreamingCopy { to: bytemuck::cast_slice_mut(to), from });
        end.copy_from_slice(rest);
    }

    /// Reverses [`pack`](Self::pack) for a cell of the same shape at the start of `bytes`. It may
    /// return `None` unless [`PACK_SLACK_BYTES`] of any value follow. Meanwhile `upcoming`, the cell
    /// to be unpacked next, is brought into the cache.
    pub fn unpack(self, bytes: &[u8], upcoming: &[u8], cell: &mut Cell) -> Option<()> {
        self.run(unpack::Unpack { bytes, upcoming, cell })
    }
}
