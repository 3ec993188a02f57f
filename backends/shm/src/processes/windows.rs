//! Windows, whose parts are ranges of the node's file. Every port that accesses a part maps it.
//!
//! A range is never used again. Freeing a part punches a hole, which gives its memory back.

use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::Ordering;

use fabric_contract::{Attachment, Exposure, Fault, RemoteKey};
use memmap2::{MmapOptions, MmapRaw};
use rustc_hash::FxHashMap;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::process::{Resource, getrlimit};

use super::Commons;

/// Ranges start on a multiple of this, as a huge page must.
const ALIGNMENT: u64 = 2 << 20;

/// Makes the file at least so long. Only its last page takes memory.
pub(super) fn grow(file: &OwnedFd, len: u64) -> Result<(), String> {
    // The kernel would answer with a signal that ends the process.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| len > limit) {
        return Err(format!("it takes a file of {len} bytes, which is above `ulimit -f`"));
    }
    rustix::io::retry_on_intr(|| fallocate(file, FallocateFlags::empty(), len - 1, 1))
        .map_err(|error| error.to_string())
}

/// A part's key has its offset in the file, and its length. That of a published buffer has no length.
fn map(commons: &Commons, key: RemoteKey) -> std::io::Result<MmapRaw> {
    let map =
        MmapOptions::new().offset(key.address).len(key.key as usize).map_raw(&commons.file)?;
    _ = map.advise(memmap2::Advice::HugePage);
    Ok(map)
}

#[derive(Default)]
pub(super) struct Windows {
    own: FxHashMap<u32, (RemoteKey, MmapRaw)>,
    /// By the address of the mapping.
    attached: FxHashMap<usize, MmapRaw>,
}

impl Windows {
    /// Returns `None` if the file cannot take the part, so that the window is emulated.
    pub(super) fn open(&mut self, commons: &Commons, id: u32, len: usize) -> Option<Exposure> {
        let segment = &commons.segment;
        let range_bytes = (len as u64).next_multiple_of(ALIGNMENT);
        let offset = (segment.layout.bytes() as u64).next_multiple_of(ALIGNMENT)
            + segment.window_bytes().fetch_add(range_bytes, Ordering::Relaxed);
        let key = RemoteKey { address: offset, key: len as u64 };
        grow(&commons.file, offset + key.key).ok()?;
        let map = map(commons, key).ok()?;
        let start = map.as_mut_ptr();
        self.own.insert(id, (key, map));
        Some(Exposure { start, key: key.pack() })
    }

    pub(super) fn close(&mut self, commons: &Commons, id: u32) {
        let Some((key, _)) = self.own.remove(&id) else { return };
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        _ = fallocate(&commons.file, hole, key.address, key.key.next_multiple_of(ALIGNMENT));
    }

    pub(super) fn attach(
        &mut self,
        commons: &Commons,
        key: RemoteKey,
    ) -> Result<Attachment, Fault> {
        if key.key == 0 {
            return Ok(Attachment { key, mapping: None });
        }
        let map = map(commons, key).map_err(|error| format!("cannot map a window: {error}"))?;
        let mapping = NonNull::new(map.as_mut_ptr());
        self.attached.insert(map.as_ptr().addr(), map);
        Ok(Attachment { key, mapping })
    }

    pub(super) fn detach(&mut self, attachment: Attachment) {
        attachment.mapping.inspect(|start| _ = self.attached.remove(&start.addr().get()));
    }
}
