//! Passing items on, at the corner of their way over the grid.
//!
//! In a batch for a relay, each item follows a header: its member in 24 bits and its length in 8. A longer item has
//! [`LONG`] there, and its length in the next 32 bits. So a relay needs no type, and works in any call.

use super::routes::Routes;
use crate::buffer::Staging;
use crate::{Buffer, Error};

const LONG: usize = 0xff;
const MEMBER_BITS: u32 = 24;

/// The header of an item for a relay.
#[inline]
pub(crate) fn header(member: usize, len: usize) -> arrayvec::ArrayVec<u8, 8> {
    let mut header = arrayvec::ArrayVec::new();
    header.extend((member as u32 | (len.min(LONG) as u32) << MEMBER_BITS).to_le_bytes());
    if len >= LONG {
        header.extend((len as u32).to_le_bytes());
    }
    header
}

/// Takes an item off the front of a batch for a relay, and returns it with its member.
#[inline]
fn next_item<'a>(batch: &mut &'a [u8]) -> Option<(usize, &'a [u8])> {
    let mut word = || Some(u32::from_le_bytes(batch.split_off(..4)?.try_into().ok()?) as usize);
    let first = word()?;
    let len = match first >> MEMBER_BITS {
        LONG => word()?,
        len => len,
    };
    Some((first & ((1 << MEMBER_BITS) - 1), batch.split_off(..len)?))
}

/// The batches that a relay is filling, one for each row of its column.
#[derive(Default)]
pub(super) struct Relay {
    open: Vec<Option<Buffer>>,
    open_rows: Vec<usize>,
    /// The tag of their items.
    pub(super) tag: u64,
    /// Whether a sizeable batch has come since all were last closed, so that more may come to fill them.
    pub(super) is_busy: bool,
}

impl Relay {
    pub(super) fn is_empty(&self) -> bool {
        self.open_rows.is_empty()
    }

    /// Sorts the items of a batch by row. Appends the batches that fill to `full`, each with its row.
    pub(super) fn split(
        &mut self,
        mut batch: &[u8],
        routes: Routes,
        memory: &mut Staging,
        full: &mut Vec<(usize, Buffer)>,
    ) -> Result<(), Error> {
        self.open.resize_with(routes.rows(), || None);
        self.is_busy |= batch.len() > super::PACKET_BYTES / 8;
        while !batch.is_empty() {
            let (member, item) = next_item(&mut batch)
                .filter(|(member, _)| *member < routes.members)
                .ok_or_else(|| Error::Fabric("a batch for a relay is malformed".into()))?;
            let row = routes.row_of(member);
            let open = &mut self.open[row];
            if open.is_none() {
                self.open_rows.push(row);
            }
            full.extend(
                open.take_if(|open| open.len() + item.len() > open.capacity())
                    .map(|batch| (row, batch)),
            );
            let open = match open {
                Some(open) => open,
                none => {
                    none.insert(super::empty_batch(memory, item.len().max(routes.batch_bytes()))?)
                }
            };
            open.extend_from_slice(item);
        }
        Ok(())
    }

    /// Appends every batch to `full`, however little it has.
    pub(super) fn close_all(&mut self, full: &mut Vec<(usize, Buffer)>) {
        self.is_busy = false;
        full.extend(self.open_rows.drain(..).filter_map(|row| Some((row, self.open[row].take()?))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_of_every_length_are_found_again() {
        let items: Vec<_> =
            [1, 254, 255, 256, 70_000].map(|len| (len % 300, vec![len as u8; len])).into();
        let batch: Vec<_> = items
            .iter()
            .flat_map(|(member, item)| [&header(*member, item.len())[..], item].concat())
            .collect();
        let mut rest = &batch[..];
        assert!(
            std::iter::from_fn(|| next_item(&mut rest))
                .map(|(member, item)| (member, item.to_vec()))
                .eq(items)
        );
    }
}
