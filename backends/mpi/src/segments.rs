//! The files through which MPI passes messages within a node.
//!
//! They are sparse. One that does not fit in `/dev/shm` is made all the same, and SIGBUS kills the rank that touches a
//! page too many. So Open MPI, and UCX under any MPI, are pointed to another folder if `/dev/shm` is small. Where
//! MPI cannot be steered, the job is refused.
//!
//! By default Open MPI passes only 4 KiB through a segment, and has the kernel copy anything longer. That call costs more than
//! the copies of 64 KiB do. So in a job that uses only Open MPI's shared memory, its *fragments* are lengthened to hold our largest packet.

use std::ops::Range;
use std::path::{Path, PathBuf};

use fabric_launch::{make_room_for_segments, make_room_for_ucx, set_default};

use crate::alias::page_bytes;
use crate::provider::open_mpi_version;

/// How the names of Open MPI's segments start. They end with the owner's rank on its node.
const OPEN_MPI_NAMES: [&str; 2] = ["vader_segment.", "sm_segment."];
const MPICH_NAME: &str = "mpich_sh";

const FRAGMENT_BYTES: u64 = 64 << 10;
/// This is Open MPI 5's default. It holds twice as many long fragments as a port has packets in flight.
const SEGMENT_BYTES: u64 = 16 << 20;

/// The variables that shape Open MPI's segments.
struct Variables {
    folder: &'static str,
    /// Each with the value that long fragments need.
    sizes: [(&'static str, u64); 3],
}

impl Variables {
    fn of(library: &str) -> Option<Self> {
        macro_rules! of_component {
            ($prefix:literal) => {
                Self {
                    folder: concat!($prefix, "backing_directory"),
                    sizes: [
                        (concat!($prefix, "eager_limit"), FRAGMENT_BYTES),
                        (concat!($prefix, "max_send_size"), FRAGMENT_BYTES),
                        (concat!($prefix, "segment_size"), SEGMENT_BYTES),
                    ],
                }
            };
        }
        Some(match open_mpi_version(library)? {
            [..5, _, _] => of_component!("OMPI_MCA_btl_vader_"),
            _ => of_component!("OMPI_MCA_btl_sm_"),
        })
    }
}

/// Before Open MPI starts, asks for long fragments, unless the user has set one of their sizes.
pub(crate) fn lengthen_fragments(library: &str) {
    let Some(Variables { sizes, .. }) = Variables::of(library) else { return };
    if sizes.iter().all(|(name, _)| std::env::var_os(name).is_none()) {
        sizes.iter().for_each(|(name, bytes)| set_default(name, &bytes.to_string()));
    }
}

pub(crate) fn has_long_fragments(library: &str) -> bool {
    let is_set = |&(name, bytes): &(&str, u64)| std::env::var(name) == Ok(bytes.to_string());
    Variables::of(library).is_some_and(|variables| variables.sizes.iter().all(is_set))
}

/// Before MPI starts, finds its segments a folder with room.
pub(crate) fn make_room(library: &str, ranks_on_node: u32) -> Result<(), String> {
    make_room_for_ucx(ranks_on_node);
    let Some(variables) = Variables::of(library).filter(|_| ranks_on_node > 1) else {
        return Ok(());
    };
    // The one segment more is room for the library's smaller files.
    make_room_for_segments(variables.folder, (u64::from(ranks_on_node) + 1) * SEGMENT_BYTES)
}

/// The addresses and the path of each shared file that this process has mapped.
fn shared_files() -> Vec<(Range<usize>, PathBuf)> {
    let parse = |line: &str| {
        let (addresses, rest) = line.split_once(" rw-s ")?;
        let (start, end) = addresses.split_once('-')?;
        let [start, end] = [start, end].map(|digits| usize::from_str_radix(digits, 16).ok());
        Some((start?..end?, rest[rest.find('/')?..].into()))
    };
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().filter_map(parse).collect()
}

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn is_of_open_mpi(path: &Path) -> bool {
    OPEN_MPI_NAMES.iter().any(|start| name_of(path).starts_with(start))
}

/// This rank's segment of Open MPI's, which a launcher that is killed leaves.
pub(crate) fn own_segment(rank_on_node: u32) -> Option<PathBuf> {
    let mut paths = shared_files().into_iter().map(|(_, path)| path);
    paths.find(|path| is_of_open_mpi(path) && name_of(path).ends_with(&format!(".{rank_on_node}")))
}

/// The bytes of `/dev/shm` that MPI has mapped and not touched yet. Each rank maps all segments of its node.
pub(crate) fn promised_bytes() -> u64 {
    let is_segment = |path: &Path| {
        path.starts_with("/dev/shm")
            && (is_of_open_mpi(path) || name_of(path).starts_with(MPICH_NAME))
    };
    let segments = shared_files().into_iter().filter(|(_, path)| is_segment(path));
    segments.map(|(addresses, _)| untouched_bytes(addresses) as u64).sum()
}

fn untouched_bytes(addresses: Range<usize>) -> usize {
    let mut pages = vec![0u8; addresses.len().div_ceil(page_bytes())];
    let start = std::ptr::without_provenance_mut(addresses.start);
    // SAFETY: the call touches no byte of the range, and writes one byte a page.
    let is_known = unsafe { libc::mincore(start, addresses.len(), pages.as_mut_ptr().cast()) } == 0;
    pages.iter().filter(|&&page| is_known && page & 1 == 0).count() * page_bytes()
}
