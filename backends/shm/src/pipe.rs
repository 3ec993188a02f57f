//! A stream of bytes each way between two processes that do not trust each other.
//!
//! It is two [rings](crate::ring) in a sealed file of its own, beside a Unix socket. A record's mark is the length of its bytes. An
//! end that wants to sleep says in its word what it waits for, and the other then writes a byte to the socket. The socket also
//! tells when the other end has gone.
//!
//! The other end can write anything to the file, at any time. So each end keeps its own positions, checks every mark, and copies
//! bytes out before anything looks at them. The seals keep the file from shrinking under the mapping.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use bytemuck::Zeroable;
use fabric_contract::copying::Stores;
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{
    MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create,
};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recv, recvmsg, send, sendmsg,
};

use crate::distance::Distance;
use crate::record::{MARK_BYTES, body_at, lines_for, prefetch_for_next, prefetch_record};
use crate::ring::{Reader, RingMemory, Writer};
use crate::segment::{APART_BYTES, MappedRing, RING_HEADER_BYTES};

const RING_BYTES: usize = 256 << 10;
/// A long message is cut into records of this size, so that both ends copy at once.
const RECORD_BYTES: usize = (32 << 10) - MARK_BYTES;
/// Each end has its word, and then the ring that it reads.
const HALF_BYTES: usize = APART_BYTES + RING_HEADER_BYTES + RING_BYTES;
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

/// The bits of an end's word.
const WANTS_BYTES: u64 = 1;
const WANTS_ROOM: u64 = 2;

/// One end of a pipe. No call on it waits.
pub struct Pipe {
    socket: UnixStream,
    map: MmapRaw,
    /// 0 at the server, and 1 at the client.
    end: usize,
    reader: Reader,
    /// How much of the next record has been read.
    read_bytes: usize,
    writer: Writer,
    distance: Distance,
    has_hung_up: bool,
}

fn broken() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the shared memory of the connection is damaged")
}

impl Pipe {
    /// Makes a pipe, and sends its file over the socket.
    pub fn offer(socket: UnixStream) -> io::Result<Self> {
        let file = memfd_create("fabric-client", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, 2 * HALF_BYTES as u64)?;
        fcntl_add_seals(&file, SEALS)?;
        let files = [file.as_fd()];
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut room);
        control.push(SendAncillaryMessage::ScmRights(&files));
        sendmsg(
            &socket,
            &[IoSlice::new(&[0])],
            &mut control,
            SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
        )?;
        Self::map(socket, &file, 0)
    }

    /// Waits for the file that the other end offers, for as long as the socket's reads do.
    pub fn accept(socket: UnixStream) -> io::Result<Self> {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut room);
        rustix::io::retry_on_intr(|| {
            recvmsg(
                &socket,
                &mut [IoSliceMut::new(&mut [0])],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
        })?;
        let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() else {
            return Err(io::ErrorKind::UnexpectedEof.into());
        };
        let file = files.next().ok_or_else(broken)?;
        if !fcntl_get_seals(&file)?.contains(SEALS)
            || fstat(&file)?.st_size != 2 * HALF_BYTES as i64
        {
            return Err(broken());
        }
        Self::map(socket, &file, 1)
    }

    fn map(socket: UnixStream, file: &OwnedFd, end: usize) -> io::Result<Self> {
        let map = MmapOptions::new().len(2 * HALF_BYTES).map_raw(file)?;
        Ok(Self {
            socket,
            map,
            end,
            reader: Reader::default(),
            read_bytes: 0,
            writer: Writer::zeroed(),
            distance: Distance::default(),
            has_hung_up: false,
        })
    }

    #[inline]
    fn word_of(&self, end: usize) -> &AtomicU64 {
        // SAFETY: the word lies in the mapping, is aligned, and this process uses it only atomically.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(end * HALF_BYTES).cast()) }
    }

    /// The ring that an end reads. No method keeps it.
    #[inline]
    fn ring_of(&self, end: usize) -> MappedRing {
        // SAFETY: the ring lies in the mapping, which outlives every method's call.
        unsafe {
            MappedRing::new(self.map.as_mut_ptr().add(end * HALF_BYTES + APART_BYTES), RING_BYTES)
        }
    }

    /// Wakes the other end, if it waits for this.
    #[inline]
    fn wake_for(&self, reason: u64) {
        fence(Ordering::SeqCst);
        let word = self.word_of(1 - self.end);
        if word.load(Ordering::Relaxed) & reason != 0 && word.swap(0, Ordering::Relaxed) != 0 {
            // A full socket has rung already, and a closed one shows when this end next sleeps.
            _ = send(&self.socket, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
        }
    }

    /// Appends what has come to `bytes`, within their capacity, and returns how much that is.
    #[inline]
    pub fn read(&mut self, bytes: &mut Vec<u8>) -> io::Result<usize> {
        let before = self.reader;
        let len = self.read_record(bytes)?;
        if self.reader != before {
            self.wake_for(WANTS_ROOM);
        }
        if len == 0 && self.has_hung_up {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            Ok(len)
        }
    }

    #[inline]
    fn read_record(&mut self, bytes: &mut Vec<u8>) -> io::Result<usize> {
        let ring = self.ring_of(self.end);
        let Some((position, mark)) = self.reader.peek(ring) else { return Ok(0) };
        let record_bytes = usize::try_from(mark)
            .ok()
            .filter(|&len| self.read_bytes < len && len <= RECORD_BYTES)
            .ok_or_else(broken)?;
        let lines = lines_for(record_bytes);
        if (position & (ring.lines() - 1)) + lines > ring.lines() {
            return Err(broken());
        }
        prefetch_record(ring, position, lines);
        let room = bytes.spare_capacity_mut();
        let len = room.len().min(record_bytes - self.read_bytes);
        // SAFETY: the record lies in the ring. No reference is made to it, and any bytes will do. The copy fills that much room.
        unsafe {
            let unread = body_at(ring, position, record_bytes).add(self.read_bytes);
            Stores::Cached.copy_raw(room.as_mut_ptr().cast(), unread, len);
            bytes.set_len(bytes.len() + len);
        }
        self.read_bytes += len;
        if self.read_bytes == record_bytes {
            self.read_bytes = 0;
            self.reader.release(ring, lines);
        }
        Ok(len)
    }

    /// Sends the start of the pieces, and returns how many bytes there was room for.
    #[inline]
    pub fn write(&mut self, pieces: [&[u8]; 2]) -> io::Result<usize> {
        if self.has_hung_up {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let ring = self.ring_of(1 - self.end);
        let first = &pieces[0][..pieces[0].len().min(RECORD_BYTES)];
        let second = &pieces[1][..pieces[1].len().min(RECORD_BYTES - first.len())];
        let len = first.len() + second.len();
        let position = self.writer.reserve(ring, lines_for(len)).filter(|_| len > 0);
        if let Some(position) = position {
            let stores = self.distance.stores(len, || self.writer.follow_reader(ring));
            // SAFETY: the lines that were reserved are consecutive, whatever the other end has written.
            unsafe {
                let start = body_at(ring, position, len);
                start.copy_from_nonoverlapping(first.as_ptr(), first.len());
                stores.copy_raw(start.add(first.len()), second.as_ptr(), second.len());
            }
            self.writer.publish(ring, lines_for(len), len as u64);
            prefetch_for_next(ring, position, lines_for(len));
        }
        // Even a record that has found no room may have published a gap.
        self.wake_for(WANTS_BYTES);
        Ok(position.map_or(0, |_| len))
    }

    /// Has the [socket](AsFd) become readable once there are bytes, or room, as wanted. Returns `false` if that is now.
    pub fn prepare_to_sleep(&mut self, wants_bytes: bool, wants_room: bool) -> bool {
        match recv(&self.socket, &mut [0; 64], RecvFlags::DONTWAIT) {
            Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR) => {}
            _ => self.has_hung_up = true,
        }
        let wanted =
            if wants_bytes { WANTS_BYTES } else { 0 } | if wants_room { WANTS_ROOM } else { 0 };
        self.word_of(self.end).store(wanted, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let has_bytes = wants_bytes && self.reader.has_more(self.ring_of(self.end), 0);
        let has_room = wants_room
            && self.writer.reserve(self.ring_of(1 - self.end), lines_for(RECORD_BYTES)).is_some();
        if wants_room {
            self.wake_for(WANTS_BYTES);
        }
        !(has_bytes || has_room || self.has_hung_up)
    }
}

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> [Pipe; 2] {
        let (server, client) = UnixStream::pair().unwrap();
        [Pipe::offer(server).unwrap(), Pipe::accept(client).unwrap()]
    }

    #[test]
    fn bytes_arrive_in_order_and_the_end_of_the_writer_shows_only_after_them() {
        let [mut server, mut client] = pair();
        let sent: Vec<u8> = (0..1_000_000).map(|index| (index % 251) as u8).collect();
        let mut rest = &sent[..];
        let mut received = Vec::new();
        let mut read = |server: &mut Pipe| {
            let mut bytes = Vec::with_capacity(5000);
            server.read(&mut bytes).map(|_| received.append(&mut bytes))
        };
        while !rest.is_empty() {
            let (first, second) = rest.split_at(rest.len().min(7));
            rest = &rest[client
                .write([first, &second[..second.len().min(rest.len() % 30_000)]])
                .unwrap()..];
            read(&mut server).unwrap();
        }
        drop(client);
        assert!(!server.prepare_to_sleep(true, false));
        while read(&mut server).is_ok() {}
        assert!(received == sent);
    }

    #[test]
    fn whatever_the_other_end_writes_to_the_file_every_call_returns() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut refusals = 0;
        for _ in 0..200 {
            let [mut server, client] = pair();
            for word in 0..2 * HALF_BYTES / 64 {
                let value = [0, u64::MAX, random.u64(..), random.u64(..20_000), random.u64(..5000)]
                    [random.usize(..5)];
                // SAFETY: the word lies in the mapping, and no other thread has that.
                unsafe { client.map.as_mut_ptr().add(64 * word).cast::<u64>().write(value) };
            }
            for _ in 0..50 {
                refusals += usize::from(server.read(&mut Vec::with_capacity(3000)).is_err());
                server.write([&[1; 16], &[2; 9000]]).unwrap();
                server.prepare_to_sleep(true, true);
            }
        }
        assert!(refusals > 0);
    }
}
