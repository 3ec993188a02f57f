//! A client's stream on a library's TCP, whose requests share packets.
//!
//! A corked request waits for the next ones, but the program may compute instead of making them. On a socket of our own the kernel then
//! sends it. Here a thread does, which sleeps for as long as nothing is corked.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use rustix::event::PollFlags;

use super::packets::PacketStream;
use super::stream::{ByteStream, Wants};

const LONGEST_CORK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum CorkTimer {
    Idle,
    Running,
    Closed,
}

struct Corked {
    stream: PacketStream,
    timer: CorkTimer,
}

struct CorkLock {
    corked: Mutex<Corked>,
    /// Tells the thread that the timer has changed.
    changed: Condvar,
}

impl CorkLock {
    fn lock(&self) -> MutexGuard<'_, Corked> {
        self.corked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn uncork_until_closed(&self) -> Option<()> {
        let mut corked = self.lock();
        while corked.timer != CorkTimer::Closed {
            if corked.timer == CorkTimer::Idle {
                corked = self.changed.wait(corked).ok()?;
                continue;
            }
            corked = self.changed.wait_timeout(corked, LONGEST_CORK).ok()?.0;
            if corked.timer != CorkTimer::Running {
                continue;
            }
            corked.stream.uncork();
            corked.stream.drive();
            if !corked.stream.has_corked_bytes() {
                corked.timer = CorkTimer::Idle;
            }
        }
        Some(())
    }
}

pub(super) struct TimedCork {
    shared: Arc<CorkLock>,
    /// A copy of the stream's.
    descriptor: OwnedFd,
    thread: Option<JoinHandle<()>>,
}

impl TimedCork {
    pub(super) fn new(stream: PacketStream) -> io::Result<Self> {
        let descriptor = stream.as_fd().try_clone_to_owned()?;
        let corked = Mutex::new(Corked { stream: stream.corking(), timer: CorkTimer::Idle });
        let shared = Arc::new(CorkLock { corked, changed: Condvar::new() });
        let own = shared.clone();
        let thread = Builder::new()
            .name("fabric-cork".into())
            .spawn(move || _ = own.uncork_until_closed())?;
        Ok(Self { shared, descriptor, thread: Some(thread) })
    }

    /// Makes a call, and starts the timer if that leaves bytes corked.
    fn with_timer<R>(&self, call: impl FnOnce(&mut PacketStream) -> R) -> R {
        let mut corked = self.shared.lock();
        let result = call(&mut corked.stream);
        if corked.timer == CorkTimer::Idle && corked.stream.has_corked_bytes() {
            corked.timer = CorkTimer::Running;
            self.shared.changed.notify_one();
        }
        result
    }
}

impl Drop for TimedCork {
    fn drop(&mut self) {
        self.shared.lock().timer = CorkTimer::Closed;
        self.shared.changed.notify_one();
        _ = self.thread.take().map(JoinHandle::join);
    }
}

impl AsFd for TimedCork {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl ByteStream for TimedCork {
    fn read(&mut self, bytes: &mut Vec<u8>) -> io::Result<usize> {
        self.with_timer(|stream| stream.read(bytes))
    }

    fn write(&mut self, pieces: [&[u8]; 2]) -> io::Result<usize> {
        self.with_timer(|stream| stream.write(pieces))
    }

    fn cork(&mut self) {
        self.shared.lock().stream.cork();
    }

    fn uncork(&mut self) {
        self.shared.lock().stream.uncork();
    }

    /// The thread must not poll meanwhile, since it would take the packet that is to wake the sleeper.
    fn prepare_to_sleep(&mut self, wants: Wants) -> Option<PollFlags> {
        let mut corked = self.shared.lock();
        corked.timer = CorkTimer::Idle;
        corked.stream.prepare_to_sleep(wants)
    }
}
