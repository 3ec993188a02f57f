//! Appending many small items to a buffer.
//!
//! An append looks at two pointers and nothing else. An appender with no buffer simply has no room.

use std::ptr::NonNull;

use super::Buffer;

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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pool;

    #[test]
    fn items_are_appended_until_the_buffer_is_full() {
        let three_bytes =
            |room: &mut [u8]| room.get_mut(..3).map(|place| place.fill(7)).map(|()| 3);
        assert!(!Appender::default().append_with(three_bytes));
        let mut buffer = Pool::new(9, 1).unwrap().take_empty().unwrap();
        buffer.extend_from_slice(&[1u8]);
        let mut appender = Appender::new(buffer);
        let appended = [(); 3].map(|()| appender.append_with(three_bytes));
        assert_eq!(appended, [true, true, false]);
        assert_eq!(*appender.into_buffer().unwrap(), [1, 7, 7, 7, 7, 7, 7]);
    }
}
