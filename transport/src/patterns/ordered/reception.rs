//! A blocking receive, which takes its message a chunk at a time: in place if it can, and otherwise from the matcher.

use std::time::Duration;

use bytemuck::Pod;
use fabric_contract::copying::{Stores, copy_out};

use crate::engine::matcher::{Matcher, Preview, Selector};
use crate::engine::{Engine, Site, Subject, Wait};
use crate::message::item_type::ItemType;
use crate::patterns::matching;
use crate::{Address, Error};

pub(in crate::patterns) struct Reception<'a, T> {
    pub(super) from: Selector,
    item_type: u32,
    items: &'a mut [T],
    site: Site<'a>,
    filled_bytes: usize,
    pub(super) is_whole: bool,
    /// Whether it takes messages until its items are full, rather than one.
    fills_items: bool,
    /// The length of the message, from its first chunk until the rest has been invited.
    uninvited_bytes: usize,
    /// What its port sends meanwhile, which competes for the cache.
    pub(super) sent_bytes: usize,
}

impl<'a, T: Pod> Reception<'a, T> {
    #[inline(always)]
    pub(super) fn new(from: Selector, item_type: u32, items: &'a mut [T], site: &Site<'a>) -> Self {
        let site = site.about(Subject::Message(from, None));
        Self { fills_items: false, ..Self::filling(from, item_type, items, &site) }
    }

    /// One for a collective, whose members have agreed on the length.
    #[inline(always)]
    pub(in crate::patterns) fn filling(
        from: Selector,
        item_type: u32,
        items: &'a mut [T],
        site: &Site<'a>,
    ) -> Self {
        Self {
            from,
            item_type,
            items,
            site: *site,
            filled_bytes: 0,
            is_whole: false,
            fills_items: true,
            uninvited_bytes: 0,
            sent_bytes: 0,
        }
    }

    #[inline(always)]
    pub(super) fn count(&self) -> usize {
        self.filled_bytes / size_of::<T>()
    }

    /// Returns whether it has read the next chunk where that arrived. A message that does not fit is left for
    /// [`finish`](Self::finish).
    #[inline(always)]
    pub(super) fn take_in_place(
        &mut self,
        engine: &mut dyn Engine,
        timeout: Option<Duration>,
    ) -> bool {
        let room: &mut [u8] = bytemuck::cast_slice_mut(self.items);
        let mut take = |chunk: &[u8], whole_bytes: usize| {
            let whole_bytes = if self.fills_items { room.len() } else { whole_bytes };
            let place = room
                .get_mut(..whole_bytes)
                .filter(|_| whole_bytes.is_multiple_of(size_of::<T>()))
                .and_then(|whole| {
                    whole.get_mut(self.filled_bytes..self.filled_bytes + chunk.len())
                });
            let Some(place) = place else { return false };
            Stores::for_exchange(whole_bytes, self.sent_bytes).copy(place, chunk);
            if self.filled_bytes == 0 {
                self.uninvited_bytes = whole_bytes;
            }
            self.filled_bytes += chunk.len();
            self.is_whole = self.filled_bytes == whole_bytes;
            true
        };
        let mut wait = Wait::new(&self.site, timeout);
        engine.receive_in_place(&self.from, self.item_type, &mut wait, &mut take)
    }

    /// The next chunk, if the matcher knows of it. A message that does not fit is left for [`finish`](Self::finish).
    pub(super) fn due_chunk(&self, matcher: &Matcher) -> Option<Preview> {
        let preview = matcher.preview(self.from, self.item_type).filter(|_| !self.is_whole)?;
        let preview = self.as_part(preview);
        count_of::<T>(None, &preview, self.items.len()).is_ok().then_some(preview)
    }

    /// Gives the preview the length of all that this reception takes.
    fn as_part(&self, preview: Preview) -> Preview {
        if !self.fills_items {
            return preview;
        }
        let len = size_of_val(self.items).max(self.filled_bytes + preview.chunk_bytes);
        Preview { len, ..preview }
    }

    /// Tells the sender, once, that the rest of its message is waited for.
    fn invite(&mut self, engine: &mut (dyn Engine + 'static)) -> Result<(), Error> {
        let whole_bytes = std::mem::take(&mut self.uninvited_bytes);
        if whole_bytes == 0 || self.is_whole {
            return Ok(());
        }
        engine.call(|core| {
            core.services.matcher.invite(core.protocol, self.from, whole_bytes);
            Ok(())
        })
    }

    /// Takes the chunks that are due, until one is longer than `most_bytes`. Returns whether it has taken any.
    pub(super) fn catch_up(
        &mut self,
        engine: &mut (dyn Engine + 'static),
        most_bytes: usize,
    ) -> Result<bool, Error> {
        let before = self.filled_bytes;
        while let Some(preview) = self.due_chunk(&engine.core()?.services.matcher)
            && preview.chunk_bytes <= most_bytes
        {
            self.take_chunk(engine, &preview)?;
        }
        self.invite(engine)?;
        Ok(self.filled_bytes > before)
    }

    /// Waits for the rest of the message, and returns its number of items.
    #[inline(never)]
    pub(super) fn finish(&mut self, engine: &mut (dyn Engine + 'static)) -> Result<usize, Error> {
        while !self.is_whole {
            self.invite(engine)?;
            if self.take_in_place(engine, None) {
                continue;
            }
            let Some(preview) = matching::preview(engine, self.from, self.item_type, &self.site)?
            else {
                let received = matching::receive(engine, self.from, self.item_type, &self.site);
                return Err(received.err().expect("a receive fails once its sender has closed"));
            };
            let preview = self.as_part(preview);
            let sender = engine.core_anyway().protocol.address(self.from.peer);
            count_of::<T>(Some(sender), &preview, self.items.len())?;
            self.take_chunk(engine, &preview)?;
        }
        Ok(self.count())
    }

    fn take_chunk(
        &mut self,
        engine: &mut (dyn Engine + 'static),
        preview: &Preview,
    ) -> Result<(), Error> {
        let room =
            &mut bytemuck::cast_slice_mut(self.items)[self.filled_bytes..][..preview.chunk_bytes];
        if !engine.fetch(self.from, room, &self.site)? {
            copy_out(
                room,
                &matching::receive(engine, self.from, self.item_type, &self.site)?.payload,
            );
        }
        if self.filled_bytes == 0 {
            self.uninvited_bytes = preview.len;
        }
        self.filled_bytes += preview.chunk_bytes;
        self.is_whole = self.filled_bytes == preview.len;
        Ok(())
    }
}

/// The items in a message, if they are of this type, and there is a whole number of them and no more than `most`.
#[inline]
pub(super) fn count_of<T>(
    sender: Option<Address>,
    preview: &Preview,
    most: usize,
) -> Result<usize, Error> {
    let len = preview.len;
    let count = len / size_of::<T>();
    let fault = if let Some(foreign_type) = &preview.foreign_type {
        format!("has items of {foreign_type}, but its receive has {}", ItemType::of::<T>())
    } else if !len.is_multiple_of(size_of::<T>()) {
        format!("is no whole number of `{}`", std::any::type_name::<T>())
    } else if count > most {
        format!(
            "does not fit the {} bytes of its receive: it has {count} items, and the room {most}",
            most * size_of::<T>()
        )
    } else {
        return Ok(count);
    };
    let from = sender.map(|sender| format!(" from {sender}")).unwrap_or_default();
    Err(Error::Usage(format!("a message of {len} bytes{from} {fault}")))
}
