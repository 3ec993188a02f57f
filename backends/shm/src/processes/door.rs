//! How the first rank of a node hands its descriptors to the others.
//!
//! Its *door* is an abstract socket, whose name it publishes in its address record. Each of the others calls there once. Both
//! ends check that the other is the same user, and the door is closed as soon as all have called.
//!
//! 1. The first rank gives each caller the descriptors, and the process of every rank of the node.
//! 2. A caller says that it is ready, once it has mapped the segment.
//! 3. When all are, the first rank tells them so. A rank that fails hangs up instead, so all of them fail or none.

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

    /// Gives the descriptors to all `ranks` but the first, which is this one.
    pub(super) fn hand_out(
        self,
        job: &Job,
        ranks: &[u32],
        descriptors: Vec<OwnedFd>,
    ) -> Result<Meeting, String> {
        let processes: Vec<_> =
            ranks.iter().map(|&rank| process_of(job, rank)).collect::<Result<_, _>>()?;
        let timeout = join_timeout()?;
        let start = Instant::now();
        let mut callers = Vec::new();
        while callers.len() < ranks.len() - 1 {
            if poll(&mut [PollFd::new(&self.listener, PollFlags::IN)], Some(&LOOK_EVERY)) == Ok(1) {
                let (mut socket, _) = self.listener.accept().map_err(|error| error.to_string())?;
                if is_same_user(&socket) {
                    (socket.set_read_timeout(Some(timeout)))
                        .and_then(|()| give(&socket, &descriptors))
                        .and_then(|()| socket.write_all(bytemuck::cast_slice(&processes)))
                        .map_err(has_failed)?;
                    callers.push(socket);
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
        Ok(Meeting { descriptors, processes, others: Others::Callers(callers) })
    }
}

/// What a rank has from the door.
pub(super) struct Meeting {
    pub(super) descriptors: Vec<OwnedFd>,
    /// The process of each rank of the node.
    pub(super) processes: Vec<Process>,
    pub(super) others: Others,
}

/// The ranks that this one is connected to.
pub(super) enum Others {
    Callers(Vec<UnixStream>),
    First(UnixStream),
}

impl Others {
    /// Waits until every rank of the node has come this far.
    pub(super) fn await_all(self) -> Result<(), String> {
        let tell = |mut socket: &UnixStream| socket.write_all(&[0]);
        let hear = |mut socket: &UnixStream| socket.read_exact(&mut [0]);
        let met = match self {
            Self::Callers(callers) => {
                callers.iter().try_for_each(hear).and_then(|()| callers.iter().try_for_each(tell))
            }
            Self::First(first) => tell(&first).and_then(|()| hear(&first)),
        };
        met.map_err(has_failed)
    }
}

fn has_failed(error: io::Error) -> String {
    match join_timeout() {
        Ok(timeout) if error.kind() == io::ErrorKind::WouldBlock => not_joined("a rank", timeout),
        _ => format!("another of them has failed: {error}"),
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

/// Calls at the door of the first of `ranks`, for so many descriptors.
pub(super) fn call(job: &Job, ranks: &[u32], count: usize) -> Result<Meeting, String> {
    let first = ranks[0];
    process_of(job, first)?;
    let failed = |error| format!("rank {first} has not handed it out: {error}");
    let mut socket = SocketAddr::from_abstract_name(job.door(first)?)
        .and_then(|name| UnixStream::connect_addr(&name))
        .map_err(failed)?;
    if !is_same_user(&socket) {
        return Err(format!("rank {first} runs as another user"));
    }
    socket.set_read_timeout(Some(join_timeout()?)).map_err(failed)?;
    let descriptors = take(&socket, count).map_err(failed)?;
    let mut processes = vec![Process::default(); ranks.len()];
    socket.read_exact(bytemuck::cast_slice_mut(&mut processes)).map_err(failed)?;
    Ok(Meeting { descriptors, processes, others: Others::First(socket) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_ranks_meet_or_none() {
        for has_one_failed in [false, true] {
            let (callers, mut firsts): (Vec<_>, Vec<_>) =
                (0..3).map(|_| UnixStream::pair().unwrap()).unzip();
            firsts.truncate(3 - usize::from(has_one_failed));
            let ranks = firsts.into_iter().map(Others::First).chain([Others::Callers(callers)]);
            let waits: Vec<_> =
                ranks.map(|others| std::thread::spawn(|| others.await_all())).collect();
            for wait in waits {
                assert_eq!(wait.join().unwrap().is_err(), has_one_failed);
            }
        }
    }
}
