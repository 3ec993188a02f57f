//! Copying between the port's memory and the program's.
//!
//! The C library copies more than 2 KiB with `rep movsb`. That is the quickest way on most processors, and twice as quick as
//! vector instructions between the cores of AMD's Zen 5. But on Zen 3 it is slow between cores. It is also 13 times as slow there
//! if the target lies 1 to 31 bytes after the source within their pages, as a large `Vec` does after a buffer. Such copies are
//! made in pieces that the library moves with vector instructions.

use std::sync::LazyLock;

use crate::LARGEST_PACKET_BYTES;

const PAGE_BYTES: usize = 4096;
const PIECE_BYTES: usize = 2048;

static IS_REP_MOVSB_SLOW: LazyLock<bool> = LazyLock::new(is_amd_before_zen_5);

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code, unused_unsafe, reason = "newer compilers make `__cpuid` safe")]
fn is_amd_before_zen_5() -> bool {
    const FAMILY_OF_ZEN_5: u32 = 0x1a;
    // SAFETY: every x86-64 has the instruction, and these two leaves.
    let [vendor, model] = [0, 1].map(|leaf| unsafe { std::arch::x86_64::__cpuid(leaf) });
    let family = (model.eax >> 8 & 0xf) + (model.eax >> 20 & 0xff);
    vendor.ebx.to_le_bytes() == *b"Auth" && family < FAMILY_OF_ZEN_5
}

#[cfg(not(target_arch = "x86_64"))]
fn is_amd_before_zen_5() -> bool {
    false
}

/// The size of the pieces in which `len` bytes are best copied. It is never 0.
#[inline]
pub(crate) fn piece_bytes(to: *const u8, from: *const u8, len: usize) -> usize {
    let lead = to.addr().wrapping_sub(from.addr()) % PAGE_BYTES;
    // What crosses between cores is no longer than a packet.
    let is_slow = || (1..32).contains(&lead) || (len <= LARGEST_PACKET_BYTES && *IS_REP_MOVSB_SLOW);
    if len <= PIECE_BYTES || is_slow() { PIECE_BYTES } else { len }
}

/// As `copy_from_slice`.
#[inline]
pub fn copy_out(to: &mut [u8], from: &[u8]) {
    if from.len() <= PIECE_BYTES { to.copy_from_slice(from) } else { copy_long(to, from) }
}

fn copy_long(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    let piece_bytes = piece_bytes(to.as_ptr(), from.as_ptr(), from.len());
    for (to, from) in to.chunks_mut(piece_bytes).zip(from.chunks(piece_bytes)) {
        to.copy_from_slice(from);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_whole_at_any_lead() {
        let from: Vec<u8> = (0..5000).map(|index| (index % 251) as u8).collect();
        let mut room = vec![0; from.len() + PAGE_BYTES];
        for start in 0..PAGE_BYTES {
            let to = &mut room[start..][..from.len()];
            copy_out(to, &from);
            assert_eq!(*to, *from);
        }
    }
}
