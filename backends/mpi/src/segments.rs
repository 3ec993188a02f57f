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

use fabric_launch::{free_shared_memory, make_room_for_segments, make_room_for_ucx, set_default};

use crate::alias::page_bytes;
use crate::provider::open_mpi_version;

/// How the names of Open MPI's segments start. They end with the owner's rank on its node.
const OPEN_MPI_NAMES: [&str; 2] = ["vader_segment.", "sm_segment."];
const MPICH_NAME: &str = "mpich_sh";

/// Open MPI 5 takes the names of version 4's variables too.
const SEGMENT_VARIABLE: &str = "OMPI_MCA_btl_vader_segment_size";
/// This is Open MPI 5's default. It holds nearly twice as many long fragments as a port has packets in flight.
const LONG_SEGMENT_BYTES: u64 = 16 << 20;
/// The variables that give long fragments.
const LONG_FRAGMENTS: [(&str, u64); 4] = [
    ("OMPI_MCA_btl_vader_eager_limit", 64 << 10),
    ("OMPI_MCA_btl_vader_max_send_size", 64 << 10),
    // By default a list of fragments grows by 64, which would take a quarter of the segment.
    ("OMPI_MCA_btl_vader_free_list_inc", 8),
    (SEGMENT_VARIABLE, LONG_SEGMENT_BYTES),
];

fn number_in(variable: &str) -> Option<u64> {
    std::env::var(variable).ok()?.parse().ok()
}

/// The one segment more is room for the library's smaller files.
fn node_bytes(ranks_on_node: u32, segment_bytes: u64) -> u64 {
    (u64::from(ranks_on_node) + 1).saturating_mul(segment_bytes)
}

/// Before Open MPI starts, asks for long fragments, unless the user has a say in their sizes or they would crowd out windows.
pub(crate) fn lengthen_fragments(library: &str, ranks_on_node: u32) {
    let is_set = |name: &str| {
        [name, &name.replace("vader", "sm")].iter().any(|name| std::env::var_os(name).is_some())
    };
    let has_room = free_shared_memory() >= Some(2 * node_bytes(ranks_on_node, LONG_SEGMENT_BYTES));
    let is_steered = LONG_FRAGMENTS.iter().any(|(name, _)| is_set(name));
    if open_mpi_version(library).is_some() && has_room && !is_steered {
        LONG_FRAGMENTS.iter().for_each(|(name, value)| set_default(name, &value.to_string()));
    }
}

pub(crate) fn has_long_fragments() -> bool {
    LONG_FRAGMENTS.iter().all(|&(name, value)| number_in(name) == Some(value))
}

/// Before MPI starts, finds its segments a folder with room.
pub(crate) fn make_room(library: &str, ranks_on_node: u32) -> Result<(), String> {
    make_room_for_ucx(ranks_on_node);
    let (variable, default_bytes) = match open_mpi_version(library) {
        Some([..5, _, _]) => ("OMPI_MCA_btl_vader_backing_directory", 4 << 20),
        Some(_) => ("OMPI_MCA_btl_sm_backing_directory", LONG_SEGMENT_BYTES),
        None => return Ok(()),
    };
    if ranks_on_node == 1 {
        return Ok(());
    }
    let segment_bytes = number_in(SEGMENT_VARIABLE).unwrap_or(default_bytes);
    make_room_for_segments(variable, node_bytes(ranks_on_node, segment_bytes))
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
