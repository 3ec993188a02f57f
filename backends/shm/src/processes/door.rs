//! How the first rank of a node hands its descriptors to the others.
//!
//! Its *door* is an abstract socket, whose name it publishes in its address record. Each of the others calls there once. Both
//! ends check that the other is the same user, and the door is closed as soon as all have called.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Instant;

use fabric_contract::ProcessState;
use fabric_launch::{Job, Process, is_same_user, join_timeout, not_joined};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

/// Linux passes 253 descriptors in a message at most.
const BATCH: usize = 250;
const BATCH_BYTES: usize = rustix::cmsg_space!(ScmRights(BATCH));
/// How often the first rank asks whether the others still live, while none calls.
const LOOK_EVERY: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

pub(super) struct Door {
    listener: UnixListener,
    name: String,
}

/// The process of a rank, unless that cannot reach this one's door.
fn process_of(job: &Job, rank: u32) -> Result<Process, String> {
    let process = job.process(rank)?;
    if Process::own().site() == process.site() {
        return Ok(process);
    }
    Err(format!(
        "rank {rank} is on another node than rank {}, or in another network namespace. Name a fabric in \
         FABRIC_BACKEND, in a build with `--features mpi`, `ofi` or `ucx`",
        job.place.rank
    ))
}

impl Door {
    pub(super) fn open() -> Result<Self, String> {
        let name = format!("fabric-shm/{:016x}", RandomState::new().hash_one(std::process::id()));
        let listener =
            SocketAddr::from_abstract_name(&name).and_then(|name| UnixListener::bind_addr(&name));
        Ok(Self { listener: listener.map_err(|error| error.to_string())?, name })
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// Gives each of these ranks the descriptors.
    pub(super) fn hand_out(
        self,
        job: &Job,
        ranks: &[u32],
        descriptors: &[OwnedFd],
    ) -> Result<(), String> {
        let processes: Vec<_> =
            ranks.iter().map(|&rank| process_of(job, rank)).collect::<Result<_, _>>()?;
        let timeout = join_timeout()?;
        let start = Instant::now();
        let mut awaited = ranks.len();
        while awaited > 0 {
            if poll(&mut [PollFd::new(&self.listener, PollFlags::IN)], Some(&LOOK_EVERY)) == Ok(1) {
                let (socket, _) = self.listener.accept().map_err(|error| error.to_string())?;
                if is_same_user(&socket) {
                    give(&socket, descriptors)
                        .map_err(|error| format!("a rank has hung up: {error}"))?;
                    awaited -= 1;
                }
            } else if let Some(position) =
                processes.iter().position(|process| process.state() == ProcessState::Ended)
            {
                return Err(format!("rank {} has ended", ranks[position]));
            }
            if start.elapsed() > timeout {
                return Err(not_joined("a rank", timeout));
            }
        }
        Ok(())
    }
}

/// Waits until each batch is taken, since the kernel limits a user's descriptors in flight.
fn give(mut socket: &UnixStream, descriptors: &[OwnedFd]) -> io::Result<()> {
    for batch in descriptors.chunks(BATCH) {
        let batch: Vec<_> = batch.iter().map(AsFd::as_fd).collect();
        let mut room = [MaybeUninit::uninit(); BATCH_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut room);
        control.push(SendAncillaryMessage::ScmRights(&batch));
        rustix::io::retry_on_intr(|| {
            sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)
        })?;
        socket.read_exact(&mut [0])?;
    }
    Ok(())
}

fn take(mut socket: &UnixStream, count: usize) -> io::Result<Vec<OwnedFd>> {
    let mut descriptors = Vec::new();
    while descriptors.len() < count {
        let due = count.min(descriptors.len() + BATCH);
        let mut room = [MaybeUninit::uninit(); BATCH_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut room);
        let received = rustix::io::retry_on_intr(|| {
            recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        if let Some(RecvAncillaryMessage::ScmRights(batch)) = control.drain().next() {
            descriptors.extend(batch);
        }
        if received.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        } else if descriptors.len() != due {
            return Err(io::Error::other(fabric_launch::open_files_advice()));
        }
        socket.write_all(&[0])?;
    }
    Ok(descriptors)
}

/// Calls at the door of the rank `first`, for so many descriptors.
pub(super) fn fetch(job: &Job, first: u32, count: usize) -> Result<Vec<OwnedFd>, String> {
    process_of(job, first)?;
    let failed = |error| format!("rank {first} has not handed it out: {error}");
    let socket = SocketAddr::from_abstract_name(job.door(first)?)
        .and_then(|name| UnixStream::connect_addr(&name))
        .map_err(failed)?;
    if !is_same_user(&socket) {
        return Err(format!("rank {first} runs as another user"));
    }
    take(&socket, count).map_err(failed)
}
