//! The all-to-all, whose parts have any lengths.
//!
//! A member sends all its short parts at once, and the long ones to one member at a time. Among a few members, the short
//! parts travel with the calls and the lengths, in one step.

use bytemuck::Pod;

use super::movement::counts_of;
use super::opening::SHORT_BYTES;
use super::parts::Parts;
use super::team::{Team, Wires, overwrite};
use crate::Error;

/// Up to so many members start an all-to-all with a message to each, in place of the rounds of the first exchange.
const FEW_MEMBERS: usize = 8;

impl<W: Wires> Team<W> {
    /// Bruck's all-to-all of one number: a number whose way has a given bit moves on by that distance.
    async fn transpose(&mut self, counts: &[u64]) -> Result<Vec<u64>, Error> {
        let mut by_way: Vec<_> =
            (0..self.size).map(|way| counts[self.after(self.me, way)]).collect();
        for distance in self.doublings() {
            let moving: Vec<_> = (0..self.size).filter(|way| way & distance != 0).collect();
            let outgoing: Vec<_> = moving.iter().map(|&way| by_way[way]).collect();
            let mut incoming = outgoing.clone();
            let target = self.after(self.me, distance);
            let source = self.before(self.me, distance);
            self.exchange((target, &outgoing), (source, &mut incoming), overwrite).await?;
            moving.into_iter().zip(incoming).for_each(|(way, number)| by_way[way] = number);
        }
        Ok((0..self.size).map(|member| by_way[self.before(self.me, member)]).collect())
    }

    pub(crate) async fn all_to_all<T: Pod>(
        &mut self,
        parts: &[impl AsRef<[T]>],
        received: &mut Parts<T>,
    ) -> Result<(), Error> {
        let is_among_few = self.size <= FEW_MEMBERS && parts.len() == self.size;
        if is_among_few {
            self.meet_each(parts, received).await?;
        } else {
            self.agree().await?;
            self.check_parts(parts.len())?;
            received.lay_out(&self.transpose(&counts_of(parts)).await?)?;
            self.post_short_parts(parts).await?;
        }
        received.of_mut(self.me).copy_from_slice(parts[self.me].as_ref());
        for distance in 1..self.size {
            let target = self.after(self.me, distance);
            let source = self.before(self.me, distance);
            let outgoing = bytemuck::cast_slice::<T, u8>(parts[target].as_ref());
            let outgoing = if outgoing.len() > SHORT_BYTES { outgoing } else { &[] };
            let incoming = bytemuck::cast_slice_mut(received.of_mut(source));
            let incoming =
                if is_among_few && incoming.len() <= SHORT_BYTES { &mut [] } else { incoming };
            self.exchange((target, outgoing), (source, incoming), overwrite).await?;
        }
        Ok(())
    }

    /// Members whose parts for each other are empty never meet.
    async fn post_short_parts<T: Pod>(&mut self, parts: &[impl AsRef<[T]>]) -> Result<(), Error> {
        for distance in 1..self.size {
            let target = self.after(self.me, distance);
            let bytes = bytemuck::cast_slice::<T, u8>(parts[target].as_ref());
            if (1..=SHORT_BYTES).contains(&bytes.len()) {
                self.post(target, bytes).await?;
            }
        }
        Ok(())
    }

    /// Sends each member the call, the count of its part and, if that is short, its items. Makes room for all that comes,
    /// and puts the short parts in their places.
    async fn meet_each<T: Pod>(
        &mut self,
        parts: &[impl AsRef<[T]>],
        received: &mut Parts<T>,
    ) -> Result<(), Error> {
        let me = self.me;
        let others = (0..self.size).filter(|&member| member != me);
        let short_bytes = |count: u64| {
            Some(count as usize * size_of::<T>()).filter(|&len| len <= SHORT_BYTES).unwrap_or(0)
        };
        for member in others.clone() {
            let items = parts[member].as_ref();
            let count = items.len() as u64;
            self.send_with_call(member, |message| {
                message.extend_from_slice(&count.to_ne_bytes());
                message.extend_from_slice(&bytemuck::cast_slice(items)[..short_bytes(count)]);
            })
            .await?;
        }
        let mut counts = [parts[me].as_ref().len() as u64; FEW_MEMBERS];
        let mut short_parts = std::mem::take(&mut self.message);
        short_parts.clear();
        for member in others.clone() {
            self.receive_with_call(member, |message, _| {
                let Some((&count, bytes)) = message.split_first_chunk() else { return false };
                counts[member] = u64::from_ne_bytes(count);
                short_parts.extend_from_slice(bytes);
                bytes.len() == short_bytes(counts[member])
            })
            .await?;
        }
        received.lay_out(&counts[..self.size])?;
        let mut rest = &short_parts[..];
        for member in others {
            let (bytes, later) = rest.split_at(short_bytes(counts[member]));
            bytemuck::cast_slice_mut(received.of_mut(member))[..bytes.len()].copy_from_slice(bytes);
            rest = later;
        }
        self.message = short_parts;
        Ok(())
    }
}
