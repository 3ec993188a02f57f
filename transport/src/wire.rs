//! The bytes of a packet: a header, then records. All numbers are little-endian.
//!
//! The header is the sender (`u32`), the packet's length (`u16`) and the version (`u16`). It names the
//! sender because some fabrics do not, and the length because some cut a message silently. A record
//! is its kind (`u8`), flags (`u8`) and payload length (`u16`), then those fields that are not
//! zero, then the payload. An 8-byte delivery so makes a packet of 20 bytes, which providers inject.

pub(crate) const VERSION: u16 = 1;
pub(crate) const HEADER_BYTES: usize = 8;
/// The most that a record adds to its payload.
pub(crate) const RECORD_BYTES: usize = 4 + 8 + 4 * 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub(crate) enum Kind {
    /// `tag`; `id` is 1 to ask for an acknowledgement. Large: `bulk` and `offer`.
    #[default]
    Delivery,
    /// `tag`, `id`; `size` is one more than the capacity of the answer's buffer, if it has one.
    /// Large: `bulk` and `offer`.
    Request,
    /// `id`; `size` is 0, or the code of a failure.
    Response,
    /// `id`.
    Cancel,
    /// `offer` may be sent with the tag `id`.
    Grant,
    /// `offer` is not wanted, since its receiver is closing.
    Decline,
    /// `size` bytes of the delivery window are free again.
    Credit,
    /// `tag`.
    Acknowledge,
    /// `id` is 1 for `connect`, and comes back in the pong.
    Ping,
    Pong,
    /// A subtree's values in the payload; `id` tells the tree and `size` the collective.
    Up,
    /// The result in the payload; `id` tells the tree.
    Down,
    /// The sender's subtree has closed.
    Bye,
    /// The peer `id` is lost, for the cause in the payload.
    Abort,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) kind: Kind,
    /// Whether the sender's phase is odd. No rank is more than one phase ahead of another.
    pub(crate) odd: bool,
    pub(crate) tag: u64,
    pub(crate) id: u32,
    pub(crate) size: u32,
    /// The length of a payload that waits at the sender.
    pub(crate) bulk: u32,
    /// The sender's name for that payload.
    pub(crate) offer: u32,
}

const ODD: u8 = 1;
const TAG: u8 = 2;
const FIELDS: [u8; 4] = [4, 8, 16, 32];

impl Record {
    #[inline]
    pub(crate) fn new(kind: Kind) -> Self {
        Self { kind, ..Self::default() }
    }

    /// Writes the record at the start of `bytes`, which must hold [`RECORD_BYTES`] and the payload.
    /// Returns the length used.
    #[inline(always)]
    pub(crate) fn write(&self, payload: &[u8], bytes: &mut [u8]) -> usize {
        let head: &mut [u8; RECORD_BYTES] = bytes.first_chunk_mut().expect("room for a record");
        let (mut flags, mut used) = (u8::from(self.odd), 4);
        if self.tag != 0 {
            head[4..12].copy_from_slice(&self.tag.to_le_bytes());
            (flags, used) = (flags | TAG, 12);
        }
        for (flag, field) in FIELDS.into_iter().zip([self.id, self.size, self.bulk, self.offer]) {
            if field != 0 {
                head[used..used + 4].copy_from_slice(&field.to_le_bytes());
                (flags, used) = (flags | flag, used + 4);
            }
        }
        let [low, high] = (payload.len() as u16).to_le_bytes();
        head[..4].copy_from_slice(&[self.kind as u8, flags, low, high]);
        let room = &mut bytes[used..][..payload.len()];
        // A call to `memcpy` costs more than these few words do.
        match (payload.first_chunk::<8>(), payload.last_chunk::<8>()) {
            (Some(first), Some(last)) if payload.len() <= 16 => {
                room[..8].copy_from_slice(first);
                room[payload.len() - 8..].copy_from_slice(last);
            }
            _ => room.copy_from_slice(payload),
        }
        used + payload.len()
    }

    /// Takes a record and its payload off the front of `bytes`, unless they are malformed.
    #[inline(always)]
    pub(crate) fn read<'a>(bytes: &mut &'a [u8]) -> Option<(Self, &'a [u8])> {
        let [kind, flags, low, high] = take(bytes)?;
        let tag = if flags & TAG != 0 { u64::from_le_bytes(take(bytes)?) } else { 0 };
        let mut fields = [0; 4];
        for (flag, field) in FIELDS.into_iter().zip(&mut fields) {
            if flags & flag != 0 {
                *field = u32::from_le_bytes(take(bytes)?);
            }
        }
        let [id, size, bulk, offer] = fields;
        let payload = bytes.split_off(..usize::from(u16::from_le_bytes([low, high])))?;
        let (kind, odd) = (Kind::from_repr(kind)?, flags & ODD != 0);
        Some((Self { kind, odd, tag, id, size, bulk, offer }, payload))
    }
}

#[inline(always)]
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}

/// Fills in the header at the start of a whole packet.
#[inline]
pub(crate) fn seal(sender: u32, packet: &mut [u8]) {
    let header = u64::from(sender) | (packet.len() as u64) << 32 | u64::from(VERSION) << 48;
    packet[..HEADER_BYTES].copy_from_slice(&header.to_le_bytes());
}

/// The sender of a packet, if the packet is whole and of this version.
#[inline]
pub(crate) fn sender(packet: &[u8]) -> Option<u32> {
    let header = u64::from_le_bytes(*packet.first_chunk()?);
    let whole = usize::from((header >> 32) as u16) == packet.len();
    (whole && (header >> 48) as u16 == VERSION).then_some(header as u32)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_record_reads_back_and_a_cut_one_is_refused(
            kind in 0..=Kind::Abort as u8,
            odd: bool,
            tag in prop_oneof![Just(0), any::<u64>()],
            fields in proptest::array::uniform4(prop_oneof![Just(0), any::<u32>()]),
            payload in vec(any::<u8>(), 0..100),
        ) {
            let [id, size, bulk, offer] = fields;
            let record = Record { kind: Kind::from_repr(kind).unwrap(), odd, tag, id, size, bulk, offer };
            let mut bytes = vec![0; RECORD_BYTES + payload.len()];
            let used = record.write(&payload, &mut bytes);
            let mut rest = &bytes[..used];
            prop_assert_eq!(Record::read(&mut rest), Some((record, &payload[..])));
            prop_assert!(rest.is_empty());
            for cut in 0..used {
                prop_assert_eq!(Record::read(&mut &bytes[..cut]), None);
            }
        }
    }

    #[test]
    fn a_packet_that_lost_its_end_has_no_sender() {
        let mut packet = [0; 20];
        seal(7, &mut packet);
        assert_eq!((sender(&packet), sender(&packet[..19])), (Some(7), None));
    }
}
