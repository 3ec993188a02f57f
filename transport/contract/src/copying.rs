//! Copying from the port's memory into the program's.
//!
//! The C library copies more than 2 KiB with `rep movsb`. On AMD's Zen 3 that is 13 times as slow if the target lies 1 to
//! 31 bytes after the source within their pages. A large `Vec` starts 16 bytes into a page, and a buffer at the start of
//! one, so this is the usual case. Such a copy is made in pieces that the library moves with vector instructions.

const PAGE_BYTES: usize = 4096;
const PIECE_BYTES: usize = 2048;

/// The size of the pieces in which `len` bytes are best copied. It is never 0.
#[inline]
pub(crate) fn piece_bytes(to: *const u8, from: *const u8, len: usize) -> usize {
    let lead = to.addr().wrapping_sub(from.addr()) % PAGE_BYTES;
    if len <= PIECE_BYTES || (1..32).contains(&lead) { PIECE_BYTES } else { len }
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
