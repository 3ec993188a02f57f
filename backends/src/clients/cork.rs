//! Short frames that follow each other share one write, which saves TCP most of its work.
//!
//! A server corks while it has further requests at hand. A client corks a request that follows an unanswered one. Either uncorks
//! before it waits. But its program may compute instead, so one thread of the process sends what has been held for [`LONGEST_CORK`].

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use fabric_contract::LARGEST_EAGER_BYTES;
use fabric_transport::internal::unless_exiting;
use rustix::event::PollFlags;

use super::stream::{ByteStream, Wants};

/// So much still fits one packet of a library's TCP.
const MOST_HELD_BYTES: usize = LARGEST_EAGER_BYTES;
/// A longer frame gains less by sharing a write than its copy costs.
const LONGEST_SHARING_BYTES: usize = MOST_HELD_BYTES / 4;
const LONGEST_CORK: Duration = Duration::from_millis(10);

/// What a stream shares with the timer.
#[derive(Default)]
struct HeldWrites {
    /// It is gone once the connection has closed.
    stream: Option<Box<dyn ByteStream>>,
    bytes: Vec<u8>,
    has_alarm: bool,
    /// The timer leaves a sleeper's stream alone. Its write may poll a library, and take the packet that is to end the sleep.
    is_asleep: bool,
}

impl HeldWrites {
    fn stream(&mut self) -> &mut dyn ByteStream {
        self.stream.as_deref_mut().expect("the connection is open")
    }

    /// Returns whether all has left.
    fn send(&mut self) -> io::Result<bool> {
        while let Some(stream) = self.stream.as_mut().filter(|_| !self.bytes.is_empty()) {
            match stream.write([&self.bytes, &[]]).inspect_err(|_| self.bytes.clear())? {
                0 => return Ok(false),
                len => _ = self.bytes.drain(..len),
            }
        }
        Ok(true)
    }
}

fn lock(held: &Mutex<HeldWrites>) -> MutexGuard<'_, HeldWrites> {
    held.lock().unwrap_or_else(PoisonError::into_inner)
}

/// All alarms are set equally far ahead, so they ring in the order in which they were set.
#[derive(Clone)]
struct CorkTimer(Sender<(Instant, Arc<Mutex<HeldWrites>>)>);

impl CorkTimer {
    fn of_process() -> io::Result<Self> {
        static TIMER: Mutex<Option<CorkTimer>> = Mutex::new(None);
        match &mut *TIMER.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(timer) => Ok(timer.clone()),
            none => Ok(none.insert(Self::start()?).clone()),
        }
    }

    fn start() -> io::Result<Self> {
        let (sender, alarms) = channel();
        let timer = Self(sender);
        let own = timer.clone();
        std::thread::Builder::new().name("fabric-cork".into()).spawn(move || {
            for (due, shared) in alarms {
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                let mut held = lock(&shared);
                let sent = (!held.is_asleep).then(|| unless_exiting(|| held.send())).flatten();
                held.has_alarm = matches!(sent, Some(Ok(false)));
                if held.has_alarm {
                    own.set_alarm(&shared);
                }
            }
        })?;
        Ok(timer)
    }

    fn set_alarm(&self, held: &Arc<Mutex<HeldWrites>>) {
        _ = self.0.send((Instant::now() + LONGEST_CORK, held.clone()));
    }
}

/// A stream that holds short writes back while it is corked.
pub(super) struct Corking {
    held: Arc<Mutex<HeldWrites>>,
    descriptor: Arc<OwnedFd>,
    timer: CorkTimer,
    is_corked: bool,
    /// Whether the last call has left bytes held.
    may_hold: bool,
}

impl Corking {
    /// `descriptor` is the stream's.
    pub(super) fn wrap(
        stream: impl ByteStream + 'static,
        descriptor: Arc<OwnedFd>,
    ) -> io::Result<Box<dyn ByteStream>> {
        let held = Arc::new(Mutex::new(HeldWrites {
            stream: Some(Box::new(stream)),
            ..HeldWrites::default()
        }));
        Ok(Box::new(Self {
            held,
            descriptor,
            timer: CorkTimer::of_process()?,
            is_corked: false,
            may_hold: false,
        }))
    }

    /// Makes a call, and sets an alarm if that leaves bytes held.
    fn timed<R>(&mut self, call: impl FnOnce(&mut HeldWrites) -> R) -> R {
        let mut held = lock(&self.held);
        held.is_asleep = false;
        let result = call(&mut held);
        self.may_hold = !held.bytes.is_empty();
        if self.may_hold && !std::mem::replace(&mut held.has_alarm, true) {
            self.timer.set_alarm(&self.held);
        }
        result
    }
}

/// The stream closes here, though the timer may still have an alarm for it.
impl Drop for Corking {
    fn drop(&mut self) {
        let mut held = lock(&self.held);
        _ = held.send();
        let stream = held.stream.take();
        drop(held);
        drop(stream);
    }
}

impl AsFd for Corking {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl ByteStream for Corking {
    fn read(&mut self, bytes: &mut Vec<u8>) -> io::Result<usize> {
        self.timed(|held| held.stream().read(bytes))
    }

    fn write(&mut self, pieces: [&[u8]; 2]) -> io::Result<usize> {
        let len = pieces[0].len() + pieces[1].len();
        let is_held = self.is_corked && len <= LONGEST_SHARING_BYTES;
        self.timed(|held| {
            let joins = is_held && held.bytes.len() + len <= MOST_HELD_BYTES;
            if !joins && !held.send()? {
                return Ok(0);
            }
            if !is_held {
                return held.stream().write(pieces);
            }
            pieces.iter().for_each(|piece| held.bytes.extend_from_slice(piece));
            Ok(len)
        })
    }

    fn cork(&mut self) {
        self.is_corked = true;
    }

    fn uncork(&mut self) {
        self.is_corked = false;
        if self.may_hold {
            // A stream that has failed shows that again at its next read.
            _ = self.timed(HeldWrites::send);
        }
    }

    fn held_bytes(&self) -> usize {
        lock(&self.held).bytes.len()
    }

    fn seek_receipt(&mut self) -> u32 {
        self.timed(|held| held.stream().seek_receipt())
    }

    fn prepare_to_sleep(&mut self, wants: Wants) -> Option<PollFlags> {
        let mut held = lock(&self.held);
        let room = wants.room || !held.bytes.is_empty();
        let flags = held.stream().prepare_to_sleep(Wants { room, ..wants });
        held.is_asleep = flags.is_some();
        flags
    }
}
