//! Appending many small items to one of several buffers.
//!
//! An append looks at two pointers and nothing else. An appender with no buffer simply has no room.
//!
//! When items go to buffers at random, a processor cannot guess whether the load of a buffer's pointer depends on an
//! earlier store. So the load waits until the addresses of all earlier stores are known. The address of the last item comes
//! from the last such load, and appends would therefore run strictly one after another. [`Appenders`] stores a short item one
//! append late, so that two overlap. On Zen 3 that takes an append from 3.0 to 2.1 ns.

use std::ptr::{NonNull, read_volatile, write_volatile};

use super::Buffer;

/// Holds a short item.
type Words = [u64; 2];

/// Its size is a power of two, so that finding one in a row takes a shift.
#[repr(align(64))]
pub(crate) struct Appender {
    /// The room that is left in the buffer.
    next: *mut u8,
    end: *mut u8,
    /// Its length lags behind until it is taken.
    buffer: Option<Buffer>,
}

// SAFETY: the pointers lead into the buffer, which is `Send` and `Sync`, and are used only through `&mut self`.
unsafe impl Send for Appender {}
// SAFETY: as for `Send`.
unsafe impl Sync for Appender {}

impl Default for Appender {
    fn default() -> Self {
        let nowhere = NonNull::dangling().as_ptr();
        Self { next: nowhere, end: nowhere, buffer: None }
    }
}

impl Appender {
    pub(crate) fn new(buffer: Buffer) -> Self {
        let start = buffer.view().start();
        let next = start.wrapping_add(buffer.len());
        Self { next, end: start.wrapping_add(buffer.capacity()), buffer: Some(buffer) }
    }

    #[inline]
    pub(crate) fn room_bytes(&self) -> usize {
        self.end.addr() - self.next.addr()
    }

    /// Has `write` fill the start of the room, and keeps as many bytes as it returns, if it does.
    #[inline]
    pub(crate) fn append_with(&mut self, write: impl FnOnce(&mut [u8]) -> Option<usize>) -> bool {
        let room_bytes = self.room_bytes();
        // SAFETY: the buffer keeps all of its capacity mapped and initialised, and nothing else reaches it. With no
        // buffer the slice is empty.
        let room = unsafe { std::slice::from_raw_parts_mut(self.next, room_bytes) };
        let Some(written) = write(room) else { return false };
        self.next = self.next.wrapping_add(written.min(room_bytes));
        true
    }

    pub(crate) fn into_buffer(self) -> Option<Buffer> {
        let room_bytes = self.room_bytes();
        let mut buffer = self.buffer?;
        buffer.set_len(buffer.capacity() - room_bytes);
        Some(buffer)
    }
}

/// A row of appenders, and the last short item until it is stored.
pub(crate) struct Appenders {
    each: Vec<Appender>,
    /// Where `late_item` belongs. A buffer of `each` has room for all of its words there, and has no later item.
    late_place: Option<NonNull<Words>>,
    late_item: Words,
}

// SAFETY: `late_place` leads into a buffer of `each`, and is used only through `&mut self`.
unsafe impl Send for Appenders {}
// SAFETY: as for `Send`.
unsafe impl Sync for Appenders {}

impl Appenders {
    /// The longest item of [`append_short_with`](Self::append_short_with).
    pub(crate) const SHORT_BYTES: usize = size_of::<Words>();

    pub(crate) fn new(count: usize) -> Self {
        let each = (0..count).map(|_| Appender::default()).collect();
        Self { each, late_place: None, late_item: Words::default() }
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, index: usize) -> Option<&mut Appender> {
        if let Some(place) = self.late_place.take() {
            // SAFETY: the place has room for the words, and its buffer is still here: only this function gives it out.
            unsafe { place.write_unaligned(self.late_item) };
        }
        self.each.get_mut(index)
    }

    /// As [`Appender::append_with`], for items that all have `len` bytes. It fails unless the longest short item would fit.
    #[inline(always)]
    pub(crate) fn append_short_with(
        &mut self,
        index: usize,
        len: usize,
        write: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> bool {
        let Some(appender) = self.each.get_mut(index) else { return false };
        let mut item = Words::default();
        if appender.room_bytes() < Self::SHORT_BYTES
            || write(&mut bytemuck::bytes_of_mut(&mut item)[..len]) != Some(len)
        {
            return false;
        }
        let place = NonNull::new(appender.next.cast());
        appender.next = appender.next.wrapping_add(len);

        let earlier_place = std::mem::replace(&mut self.late_place, place);
        for (position, late_word) in self.late_item[..len.div_ceil(8)].iter_mut().enumerate() {
            // A load that is wider than the stores before it would stall. Volatile accesses keep each word whole and apart.
            // SAFETY: `late_word` is a reference. The earlier place has room for all words, and its buffer is still here.
            unsafe {
                if let Some(place) = earlier_place {
                    place.cast::<u64>().add(position).write_unaligned(read_volatile(late_word));
                }
                write_volatile(late_word, item[position]);
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pool;

    /// Writes `len` times this byte.
    fn repeated(byte: u8, len: usize) -> impl Fn(&mut [u8]) -> Option<usize> + Copy {
        move |room| room.get_mut(..len).map(|place| place.fill(byte)).map(|()| len)
    }

    #[test]
    fn items_are_appended_until_the_buffer_is_full() {
        assert!(!Appender::default().append_with(repeated(7, 3)));
        let mut buffer = Pool::new(9, 1).unwrap().take_empty().unwrap();
        buffer.extend_from_slice(&[1u8]);
        let mut appender = Appender::new(buffer);
        let appended = [(); 3].map(|()| appender.append_with(repeated(7, 3)));
        assert_eq!(appended, [true, true, false]);
        assert_eq!(*appender.into_buffer().unwrap(), [1, 7, 7, 7, 7, 7, 7]);
    }

    #[test]
    fn short_items_of_any_length_lie_in_order_and_stay_within_their_buffers() {
        const CAPACITY: usize = 128;
        for len in 1..=Appenders::SHORT_BYTES {
            // Neighbours in one pool, so that a store past the end of one would show in the next.
            let pool = Pool::new(CAPACITY, 3).unwrap();
            let mut appenders = Appenders::new(3);
            assert!(!appenders.append_short_with(0, len, repeated(1, len)));
            for index in 0..3 {
                *appenders.get_mut(index).unwrap() = Appender::new(pool.take_empty().unwrap());
            }
            assert!(!appenders.append_short_with(3, len, repeated(1, len)));

            let mut expected = [const { Vec::new() }; 3];
            for number in 1..2000_usize {
                let index = number * number / 5 % 3;
                let write = repeated(number as u8 | 1, len);
                let is_appended = (number % 7 != 0
                    && appenders.append_short_with(index, len, write))
                    || appenders.get_mut(index).unwrap().append_with(write);
                if is_appended {
                    expected[index].extend(std::iter::repeat_n(number as u8 | 1, len));
                }
            }
            for (index, expected) in expected.iter().enumerate() {
                let buffer = std::mem::take(appenders.get_mut(index).unwrap()).into_buffer();
                assert_eq!(expected.len(), CAPACITY / len * len);
                assert_eq!(*buffer.unwrap(), **expected, "items of {len} bytes");
            }
        }
    }
}
