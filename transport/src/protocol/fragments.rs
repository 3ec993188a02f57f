//! Medium messages: too long for one packet, and too short to be worth a rendezvous.
//!
//! The sender cuts such a message into *fragments*, one to a packet, and sends them all at once. Each has the message's
//! envelope and says where its bytes belong, so they may arrive in any order. The first carries the cost of all, so a
//! window never holds back part of a message.

use super::out_of_turn;
use super::wire::{Envelope, Fragment, Head, total_len};
use crate::Buffer;
use fabric_contract::Fault;
use fabric_contract::copying::copy_out;

/// A message lies in so many pieces at most.
const MOST_PIECES: usize = 3;

/// The records of a message, each with up to `most_bytes` of its payload. `key` tells it from the sender's others.
pub(super) fn split<'a>(
    envelope: Envelope,
    key: u32,
    pieces: &[&'a [u8]],
    most_bytes: usize,
) -> impl Iterator<Item = (Head, [&'a [u8]; MOST_PIECES])> + use<'a> {
    let len = total_len(pieces);
    let mut rest = [&[][..]; MOST_PIECES];
    rest[..pieces.len()].copy_from_slice(pieces);
    (0..len).step_by(most_bytes).map(move |offset| {
        let mut room_bytes = most_bytes;
        let body = rest.each_mut().map(|piece| {
            let (front, back) = piece.split_at(piece.len().min(room_bytes));
            *piece = back;
            room_bytes -= front.len();
            front
        });
        (Head::Fragment(envelope, Fragment { key, offset: offset as u32, len: len as u32 }), body)
    })
}

struct Partial {
    key: u32,
    buffer: Buffer,
    missing_bytes: usize,
}

/// The messages of one peer that have arrived in part.
#[derive(Default)]
pub(super) struct Reassembly(Vec<Partial>);

impl Reassembly {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the payload, if this fragment completes it. The first to arrive calls for its `memory`.
    pub(super) fn handle_fragment(
        &mut self,
        peer: u32,
        fragment: Fragment,
        body: &[u8],
        memory: impl FnOnce() -> Result<Buffer, Fault>,
    ) -> Result<Option<Buffer>, Fault> {
        let len = fragment.len as usize;
        let position =
            self.0.iter().position(|partial| partial.key == fragment.key).unwrap_or(self.0.len());
        if position == self.0.len() {
            let mut buffer = memory()?;
            buffer.set_len(len.min(buffer.capacity()));
            self.0.push(Partial { key: fragment.key, buffer, missing_bytes: len });
        }
        let partial = &mut self.0[position];
        let offset = fragment.offset as usize;
        let place = partial
            .buffer
            .get_mut(offset..offset + body.len())
            .filter(|_| body.len() <= partial.missing_bytes);
        copy_out(place.ok_or_else(|| out_of_turn(peer))?, body);
        partial.missing_bytes -= body.len();
        if partial.missing_bytes > 0 {
            return Ok(None);
        }
        Ok(Some(self.0.swap_remove(position).buffer))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::wire::Purpose;

    #[test]
    fn the_fragments_of_two_messages_may_arrive_mixed_and_backwards() {
        let envelope =
            Envelope { purpose: Purpose::Response { id: 0 }, channel: 0, is_odd: false, tag: 0 };
        let payloads = [(0..250).collect::<Vec<u8>>(), (10..220).rev().collect()];
        let [first, second] = [0, 1].map(|key| {
            let payload = &payloads[key as usize];
            split(envelope, key, &[&payload[..8], &payload[8..200], &payload[200..]], 100)
        });
        let mixed: Vec<_> = first.zip(second).flat_map(<[_; 2]>::from).collect();
        let pool = crate::Pool::new(300, 2).unwrap();
        let mut reassembly = Reassembly::default();
        let mut whole = Vec::new();
        for (head, body) in mixed.into_iter().rev() {
            let Head::Fragment(_, fragment) = head else { panic!("{head:?}") };
            let memory = || Ok(pool.take_full().unwrap());
            whole.extend(reassembly.handle_fragment(1, fragment, &body.concat(), memory).unwrap());
        }
        assert!(reassembly.is_empty());
        assert!(whole.iter().map(|buffer| &buffer[..]).eq(payloads.iter().rev()));
    }
}
