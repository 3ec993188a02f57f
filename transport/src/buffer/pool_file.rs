//! The file behind a pool in shared memory.
//!
//! It has no name, so it goes with the last process that has it. A peer opens it through the owner's entry in `/proc`, which the
//! kernel allows only to the same user. Its front has the pool's shape and its [`Holds`], and the chunks follow.
//!
//! Few systems give shared memory huge pages by themselves, and small ones cost 15 times as much to touch, map and free. So the owner
//! asks for them, a few at a time, as it first hands chunks out. Linux grants that from 6.1 on.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use memmap2::MmapRaw;
use rustix::mm::{MapFlags, ProtFlags, mmap};
use serde::{Deserialize, Serialize};

use super::holds::Holds;
use super::shape::Shape;
use fabric_contract::copying::PAGE_BYTES;
use fabric_contract::{HUGE_PAGE_BYTES, map_pages};

const NAME: &str = "fabric-pool";
/// Huge pages are asked for in steps of this size, since each request briefly disturbs all cores.
const GROWTH_BYTES: usize = 4 * HUGE_PAGE_BYTES;

/// How a peer finds a pool's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct FileId {
    pub(crate) process: u32,
    pub(crate) descriptor: u32,
    /// Random, since descriptors are reused, and a process's id may mean another in a peer's namespace.
    pub(crate) token: u64,
}

#[repr(C)]
struct Preamble {
    token: AtomicU64,
    buffer_bytes: AtomicU64,
    count: AtomicU64,
    spares: AtomicU64,
    /// Whether the owner has dropped the pool and all its buffers.
    is_retired: AtomicU64,
}

/// A file that is mapped from the start of a huge page.
struct FileMap {
    map: Arc<MmapRaw>,
    /// Where the file starts in the mapping, and its length.
    skip: usize,
    len: usize,
}

impl FileMap {
    fn new(file: &File) -> Option<Self> {
        let len =
            usize::try_from(file.metadata().ok()?.len()).ok().filter(|&len| len >= PAGE_BYTES)?;
        let (map, skip) = map_pages(len, true).ok()?;
        let start = map.as_mut_ptr().wrapping_add(skip).cast();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: this replaces a part of `map`, which nothing refers to, and which unmaps it again. A seal keeps the file from shrinking.
        unsafe { mmap(start, len, access, MapFlags::SHARED | MapFlags::FIXED, file, 0) }.ok()?;
        Some(Self { map: map.into(), skip, len })
    }

    fn at(&self, offset: usize) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.skip + offset)
    }

    fn preamble(&self) -> &Preamble {
        // SAFETY: the file starts on a page, and fills it. All processes use the preamble atomically.
        unsafe { &*self.at(0).cast() }
    }

    /// Returns whether these whole huge pages of the file are now huge.
    #[cfg(target_os = "linux")]
    fn collapse(&self, pages: Range<usize>) -> bool {
        /// Not every C library has it.
        const MADV_COLLAPSE: libc::c_int = 25;
        // The kernel makes a huge page only where there is a small one.
        let populate =
            |page| self.map.advise_range(memmap2::Advice::PopulateRead, self.skip + page, 1);
        pages.clone().step_by(HUGE_PAGE_BYTES).try_for_each(populate).is_ok()
            // SAFETY: this advice changes no byte, and no mapping's bounds.
            && unsafe { libc::madvise(self.at(pages.start).cast(), pages.len(), MADV_COLLAPSE) } == 0
    }

    #[cfg(not(target_os = "linux"))]
    fn collapse(&self, _: Range<usize>) -> bool {
        false
    }
}

pub(super) struct PoolFile {
    mapped: FileMap,
    pub(super) shape: Shape,
    pub(super) id: FileId,
    /// Only the owner keeps it open.
    file: Option<File>,
    /// The front of the file for which huge pages have been asked.
    collapsed_bytes: AtomicUsize,
    has_huge_pages: bool,
}

impl PoolFile {
    /// `None` if the system has no such files, or no room for this one.
    pub(super) fn create(shape: Shape) -> Option<Self> {
        let file = nameless_file(Self::bytes(shape))?;
        let id = FileId {
            process: std::process::id(),
            descriptor: file.as_raw_fd() as u32,
            token: RandomState::new().hash_one(NAME),
        };
        let mapped = FileMap::new(&file)?;
        let has_huge_pages = mapped.len >= HUGE_PAGE_BYTES && mapped.collapse(0..HUGE_PAGE_BYTES);
        let preamble = mapped.preamble();
        preamble.token.store(id.token, Relaxed);
        preamble.buffer_bytes.store(shape.buffer_bytes as u64, Relaxed);
        preamble.count.store(shape.count as u64, Relaxed);
        preamble.spares.store(shape.spares as u64, Relaxed);
        let collapsed_bytes = HUGE_PAGE_BYTES.into();
        Some(Self { mapped, shape, id, file: Some(file), collapsed_bytes, has_huge_pages })
    }

    /// A peer's file, unless this process cannot reach it.
    pub(super) fn open(id: FileId) -> Option<Self> {
        let path = format!("/proc/{}/fd/{}", id.process, id.descriptor);
        // To open some other kind of file could have effects.
        let target = std::fs::read_link(&path).ok()?;
        target.to_str()?.strip_prefix("/memfd:")?.strip_prefix(NAME)?;
        let mapped = FileMap::new(&File::options().read(true).write(true).open(path).ok()?)?;
        let preamble =
            Some(mapped.preamble()).filter(|preamble| preamble.token.load(Relaxed) == id.token)?;
        let [buffer_bytes, count, spares] =
            [&preamble.buffer_bytes, &preamble.count, &preamble.spares]
                .map(|word| word.load(Relaxed) as usize);
        let shape = Shape::new(buffer_bytes, count, spares).ok()?;
        let collapsed_bytes = AtomicUsize::default();
        (mapped.len == Self::bytes(shape)).then(|| Self {
            mapped,
            shape,
            id,
            file: None,
            collapsed_bytes,
            has_huge_pages: false,
        })
    }

    /// The mapping, and the page of it in which the chunks start.
    pub(super) fn chunks(&self) -> (Arc<MmapRaw>, usize) {
        (self.mapped.map.clone(), self.mapped.skip + Self::front_bytes(self.shape))
    }

    /// The owner is about to write a chunk, perhaps for the first time.
    pub(super) fn prepare(&self, chunk: u32) {
        let end =
            Self::front_bytes(self.shape) + (chunk as usize + 1) * self.shape.stride() + PAGE_BYTES;
        let end = end
            .next_multiple_of(GROWTH_BYTES)
            .min(self.mapped.len / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES);
        if self.has_huge_pages && end > self.collapsed_bytes.load(Relaxed) {
            let start = self.collapsed_bytes.fetch_max(end, Relaxed);
            self.mapped.collapse(start.min(end)..end);
        }
    }

    /// The whole pages before those of the chunks.
    fn front_bytes(shape: Shape) -> usize {
        let holds_bytes = Holds::words(shape.chunks()) * size_of::<AtomicU64>();
        (size_of::<Preamble>() + holds_bytes).next_multiple_of(PAGE_BYTES)
    }

    /// The last buffer may end in the page that follows.
    fn bytes(shape: Shape) -> usize {
        Self::front_bytes(shape) + shape.bytes() + PAGE_BYTES
    }

    pub(super) fn is_own(&self) -> bool {
        self.file.is_some()
    }

    pub(super) fn is_retired(&self) -> bool {
        self.mapped.preamble().is_retired.load(Relaxed) != 0
    }

    pub(super) fn holds(&self) -> Holds<'_> {
        let start = self.mapped.at(size_of::<Preamble>()).cast();
        // SAFETY: the mapping has `bytes(shape)`, so these aligned words lie in its front. All processes use them atomically.
        Holds::new(unsafe { std::slice::from_raw_parts(start, Holds::words(self.shape.chunks())) })
    }
}

impl Drop for PoolFile {
    fn drop(&mut self) {
        if self.is_own() {
            self.mapped.preamble().is_retired.store(1, Relaxed);
        }
    }
}

#[cfg(target_os = "linux")]
fn nameless_file(bytes: usize) -> Option<File> {
    use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
    use rustix::process::{Resource, getrlimit};

    // To pass that limit would raise a signal.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < bytes as u64) {
        return None;
    }
    let file =
        File::from(memfd_create(NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).ok()?);
    file.set_len(bytes as u64).ok()?;
    fcntl_add_seals(&file, SealFlags::SHRINK).ok()?;
    Some(file)
}

#[cfg(not(target_os = "linux"))]
fn nameless_file(_: usize) -> Option<File> {
    None
}
