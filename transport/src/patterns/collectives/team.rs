//! The members of one collective call, and the transfers between them.

use bytemuck::Pod;

use super::{Group, Members};
use crate::patterns::fail_job;
use crate::patterns::matching::{Class, Link, SMALL_BACKLOG_BYTES, Session};
use crate::{Address, Error, Payload, Transport};

/// Long data travels in chunks of this size, so that copying it out, moving it and copying it in overlap.
pub(super) const CHUNK_BYTES: usize = 128 << 10;
/// An exchange sends so many chunks more than it has received. They must come to a small backlog, or a ring of members
/// could all wait to send.
const CHUNKS_AHEAD: usize = 3;
const _: () = assert!(CHUNKS_AHEAD * CHUNK_BYTES < SMALL_BACKLOG_BYTES);

pub(super) const fn chunk_items<T>() -> usize {
    if size_of::<T>() < CHUNK_BYTES { CHUNK_BYTES / size_of::<T>() } else { 1 }
}

/// Members are named by their position in the group.
pub(super) struct Team<'a, P: Transport> {
    pub(super) session: Session<'a, P>,
    group: Option<&'a Group>,
    pub(super) me: usize,
    pub(super) size: usize,
}

impl<P: Transport> Team<'_, P> {
    /// Runs a collective. Its messages have left when this returns, so the program can compute and keep nobody waiting.
    #[inline(always)]
    pub(super) fn run<R>(
        members: &mut impl Members<Port = P>,
        body: impl FnOnce(&mut Team<'_, P>) -> Result<R, Error>,
    ) -> Result<R, Error> {
        let (port, group) = members.port_and_group();
        let me = group.map_or(port.info().index(), Group::index);
        let size = group.map_or(port.info().members(), Group::members);
        if group.is_some_and(|group| group.members[me] as usize != port.info().index()) {
            return Err(Error::Usage("a group is used on the port that it was made for".into()));
        }
        let mut team = Team { session: Session::new(port)?, group, me, size };
        let result = body(&mut team)?;
        while let Some(partner) = team.session.matcher().partners.pop() {
            team.session.await_departure(partner)?;
        }
        Ok(result)
    }

    #[inline(always)]
    pub(super) fn group_hash(&self) -> u32 {
        self.group.map_or(0, |group| group.hash)
    }

    #[inline(always)]
    pub(super) fn link(&mut self, position: usize) -> Link {
        let peer = self.group.map_or(position, |group| group.members[position] as usize);
        let partners = &mut self.session.matcher().partners;
        if !partners.iter().rev().take(4).any(|&partner| partner == peer) {
            partners.push(peer);
        }
        Link { peer, class: Class::Collective }
    }

    pub(super) fn address(&mut self, position: usize) -> Address {
        let peer = self.link(position).peer;
        self.session.port.info().address_of(peer)
    }

    /// The member so many places on, around the ring.
    pub(super) fn after(&self, position: usize, distance: usize) -> usize {
        (position + distance) % self.size
    }

    pub(super) fn before(&self, position: usize, distance: usize) -> usize {
        (position + self.size - distance) % self.size
    }

    #[inline(always)]
    pub(super) fn send_payload(&mut self, to: usize, payload: Payload) -> Result<(), Error> {
        let link = self.link(to);
        self.session.send(link, 0, payload)
    }

    /// The next chunk, whose length the members have agreed on.
    pub(super) fn receive_chunk(&mut self, from: usize, len: usize) -> Result<Payload, Error> {
        let link = self.link(from);
        let payload = self.session.receive(link, 0)?;
        if payload.len() == len {
            return Ok(payload);
        }
        let cause = format!(
            "{} sent {} bytes in a collective, where {len} were due",
            self.address(from),
            payload.len()
        );
        Err(fail_job(self.session.port, cause))
    }

    pub(super) fn send<T: Pod>(&mut self, to: usize, items: &[T]) -> Result<(), Error> {
        for chunk in items.chunks(chunk_items::<T>()) {
            let payload = self.session.copy(bytemuck::cast_slice(chunk), &[])?;
            self.send_payload(to, payload)?;
        }
        Ok(())
    }

    /// Receives `items`, and has `merge` put each chunk's bytes in their place.
    pub(super) fn receive<T: Pod>(
        &mut self,
        from: usize,
        items: &mut [T],
        merge: impl Fn(&mut [T], &[u8]),
    ) -> Result<(), Error> {
        self.exchange((from, &[]), (from, items), merge)
    }

    /// Sends to one member while it receives from another.
    pub(super) fn exchange<T: Pod>(
        &mut self,
        (to, outgoing): (usize, &[T]),
        (from, incoming): (usize, &mut [T]),
        merge: impl Fn(&mut [T], &[u8]),
    ) -> Result<(), Error> {
        let mut unsent = outgoing.chunks(chunk_items::<T>());
        unsent.by_ref().take(CHUNKS_AHEAD - 1).try_for_each(|chunk| self.send(to, chunk))?;
        for place in incoming.chunks_mut(chunk_items::<T>()) {
            self.send(to, unsent.next().unwrap_or_default())?;
            merge(place, &self.receive_chunk(from, size_of_val(place))?);
        }
        unsent.try_for_each(|chunk| self.send(to, chunk))
    }
}

/// The `merge` that replaces.
#[inline(always)]
pub(super) fn overwrite<T: Pod>(items: &mut [T], bytes: &[u8]) {
    crate::buffer::copy_out(bytemuck::cast_slice_mut(items), bytes);
}
