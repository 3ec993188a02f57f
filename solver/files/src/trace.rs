//! A rank's trace: what its threads did, and when, on its own clock.

use std::io::Read;
use std::path::{Path, PathBuf};

use bytemuck::{Pod, Zeroable};

use crate::{Draft, FileError};

const MAGIC: [u8; 20] = *b"pentago trace      \n";
const VERSION: u32 = 1;

/// What a [`Span`] tells of. The numbers are those in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::FromRepr)]
#[repr(u8)]
#[non_exhaustive]
pub enum Activity {
    /// The rank's clock read `start_ns` when rank 0's read `block`, to within half the length.
    Clock = 0,
    /// The rank took part in a slice.
    Slice = 1,
    /// A thread computed `line`.
    Line = 2,
    /// `block` was asked of `peer`, for `line`. A request has 8 bytes, and a get those of the block.
    Request = 3,
    /// `block` was sent to `peer`, for that rank's `line`.
    Serve = 4,
    /// `block` came from `peer`, for `line`.
    Response = 5,
    /// `block`, from `line`, was delivered to `peer`.
    Deliver = 6,
    /// `block` was delivered by `peer`, for `line`.
    Arrival = 7,
    /// Counts and samples were gathered, and slice files completed.
    Results = 8,
    /// A checkpoint was written or read.
    Checkpoint = 9,
    /// A thread had no work, since requests were unanswered.
    AwaitInput = 10,
    /// A thread had no work, since the stage before was not done.
    AwaitPartials = 11,
    /// A thread had no work, since deliveries could not leave.
    AwaitRoom = 12,
    /// A thread had no work, since the rank's part of the slice was all taken.
    AwaitEnd = 13,
}

/// One thing that a thread did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    /// When it began.
    pub start_ns: u64,
    /// How long it took. For a message, that is the time inside the call that sent or took it.
    pub length_ns: u64,
    /// The name of a block at a stage, the same at both ends of a message.
    pub block: u64,
    /// The number of a line among those of its rank and slice.
    pub line: u32,
    /// The other rank.
    pub peer: u32,
    /// The size of the message.
    pub bytes: u32,
    /// The thread. Thread 0 also drives the transport.
    pub thread: u16,
    /// The number of an [`Activity`].
    pub activity: u8,
    /// The slice in hand.
    pub slice: u8,
}

/// Writes a trace.
pub struct TraceWriter {
    draft: Draft,
    bytes: u64,
}

impl TraceWriter {
    /// Starts the trace of one of `ranks` ranks, which has this many threads.
    pub fn create(path: PathBuf, ranks: u32, threads: u32) -> Result<Self, FileError> {
        let head = [&MAGIC[..], bytemuck::bytes_of(&[VERSION, ranks, threads])].concat();
        let draft = Draft::create(path)?;
        draft.write(0, &head).map(|()| Self { draft, bytes: head.len() as u64 })
    }

    /// Adds spans.
    pub fn append(&mut self, spans: &[Span]) -> Result<(), FileError> {
        self.draft.write(self.bytes, bytemuck::cast_slice(spans))?;
        self.bytes += size_of_val(spans) as u64;
        Ok(())
    }

    /// Gives the trace its name.
    pub fn finish(self) -> Result<(), FileError> {
        self.draft.finish()
    }
}

/// One rank's trace.
#[derive(Debug)]
#[non_exhaustive]
pub struct Trace {
    /// The ranks of the job.
    pub ranks: u32,
    /// This rank's threads.
    pub threads: u32,
    /// In no order. Each has a known activity, a thread and a peer that exist, and times below 2⁶⁰.
    pub spans: Vec<Span>,
}

impl Trace {
    /// Reads a trace. A last span that a dying rank left unfinished is dropped.
    pub fn read(path: &Path) -> Result<Self, FileError> {
        let error = |cause: &dyn std::fmt::Display| FileError::new(path, cause);
        let mut bytes = Vec::new();
        crate::open_file(path)?.0.read_to_end(&mut bytes).map_err(|cause| error(&cause))?;
        let parts = bytes.strip_prefix(&MAGIC).and_then(|rest| rest.split_at_checked(12));
        let (head, spans) = parts.ok_or_else(|| error(&"this is no trace of a solve"))?;
        let [version, ranks, threads]: [u32; 3] = bytemuck::pod_read_unaligned(head);
        if version != VERSION {
            return Err(error(&format!("it is of version {version}, and only {VERSION} is known")));
        }
        let spans: Vec<Span> =
            spans.chunks_exact(size_of::<Span>()).map(bytemuck::pod_read_unaligned).collect();
        let is_sane = |span: &Span| {
            Activity::from_repr(span.activity).is_some()
                && (span.start_ns | span.length_ns | span.block) >> 60 == 0
                && u32::from(span.thread) < threads
                && span.peer < ranks
        };
        match ranks > 0 && (1..=u16::MAX.into()).contains(&threads) && spans.iter().all(is_sane) {
            true => Ok(Self { ranks, threads, spans }),
            false => Err(error(&"the trace is damaged")),
        }
    }
}
