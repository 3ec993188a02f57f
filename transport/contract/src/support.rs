//! What several back ends need.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::{Error, Fault, Lane, MAX_TAG, Post, Ring, Span};

/// What `FABRIC_FORCE` can list.
const FORCEABLE: &str = "as-cxi, as-efa, as-verbs, context, distributed, eagain, emulate, endless-sleep, endpoint-mr, \
                         fence, grant, local-mr, no-cma, pieces, route, synchronous";

fn items_of(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// Whether `FABRIC_FORCE` lists `path`. Tests use it to reach code that only hardware would reach.
pub fn forced(path: &str) -> bool {
    debug_assert!(items_of(FORCEABLE).any(|known| known == path));
    let paths = std::env::var("FABRIC_FORCE").unwrap_or_default();
    items_of(&paths).any(|listed| listed.eq_ignore_ascii_case(path))
}

/// Refuses a `FABRIC_FORCE` that lists anything unknown.
pub fn check_forced() -> Result<(), Error> {
    let paths = std::env::var("FABRIC_FORCE").unwrap_or_default();
    let is_known = |path: &str| items_of(FORCEABLE).any(|known| known.eq_ignore_ascii_case(path));
    match items_of(&paths).find(|path| !is_known(path)) {
        Some(path) => {
            Err(Error::Config(format!("FABRIC_FORCE lists `{path}`, which is none of {FORCEABLE}")))
        }
        None => Ok(()),
    }
}

/// A sleep on a fabric's file descriptor, which any thread can end.
pub struct Doorbell {
    listener: UnixStream,
    ringer: Arc<UnixStream>,
}

impl Doorbell {
    /// A bell that has not rung.
    pub fn new() -> Result<Self, Fault> {
        let pair = UnixStream::pair().and_then(|(listener, ringer)| {
            listener.set_nonblocking(true)?;
            ringer.set_nonblocking(true)?;
            Ok(Self { listener, ringer: Arc::new(ringer) })
        });
        pair.map_err(|error| format!("cannot make a socket pair: {error}").into())
    }

    /// See [`Ring`].
    pub fn ring(&self) -> Ring {
        let ringer = self.ringer.clone();
        // A full socket has rung already, and a closed one has no sleeper.
        Arc::new(move || _ = (&*ringer).write(&[0]))
    }

    /// Sleeps until a ring, the timeout, a signal, or until `fabric` or one of `also`, which are two at most, can be read.
    pub fn wait(
        &mut self,
        fabric: Option<BorrowedFd<'_>>,
        also: &[BorrowedFd<'_>],
        timeout: Duration,
    ) {
        let all = [self.listener.as_fd()].into_iter().chain(fabric).chain(also.iter().copied());
        let mut fds: ArrayVec<_, 4> =
            all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let woken = rustix::event::poll(&mut fds, Timespec::try_from(timeout).ok().as_ref());
        let has_rung = woken.is_ok() && !fds[0].revents().is_empty();
        drop(fds);
        if has_rung {
            _ = self.listener.read(&mut [0; 64]);
        }
    }
}

/// The match bits of fabrics with one tag space and no reliable source: the lane above the tag, and on
/// [`Lane::Ahead`] the sender above both.
#[derive(Clone, Copy, Debug)]
pub struct TagBits {
    /// This endpoint's number.
    pub me: u32,
    /// Under `PerPeer`, that number is the tag of its packets.
    pub is_per_peer: bool,
}

impl TagBits {
    /// How many of the lowest bits are used, but on [`Lane::Ahead`].
    pub const BITS: u32 = MAX_TAG.count_ones() + 2;

    fn bits(lane: Lane, tag: u32) -> u64 {
        (lane as u64) << MAX_TAG.count_ones() | u64::from(tag)
    }

    /// The bits of a send.
    #[inline]
    pub fn of_send(self, post: Post) -> u64 {
        match post.lane {
            Lane::Packet if self.is_per_peer => Self::bits(post.lane, self.me),
            Lane::Ahead => u64::from(self.me) << Self::BITS | Self::bits(post.lane, post.tag),
            _ => Self::bits(post.lane, post.tag),
        }
    }

    /// The bits of a receive, and those among them to ignore.
    #[inline]
    pub fn of_receive(post: Post) -> (u64, u64) {
        match post.lane {
            Lane::Packet => (Self::bits(post.lane, post.peer.unwrap_or(0)), 0),
            Lane::Exact => (Self::bits(post.lane, post.tag), 0),
            Lane::Pooled => (Self::bits(post.lane, 0), MAX_TAG.into()),
            Lane::Ahead => {
                (Self { me: post.peer.unwrap_or(0), is_per_peer: false }.of_send(post), 0)
            }
        }
    }

    /// The tag within matched bits.
    #[inline]
    pub fn tag(bits: u64) -> u32 {
        bits as u32 & MAX_TAG
    }
}

/// Buffers that wait unposted for a probe or an active message: for packets, and for pooled payloads.
pub struct Spares<R>(pub [VecDeque<(Post, Span<R>)>; 2]);

impl<R> Default for Spares<R> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<R> Spares<R> {
    /// Which queue a lane uses. Exact receives are always posted.
    #[inline]
    pub fn queue(lane: Lane) -> Option<usize> {
        match lane {
            Lane::Packet => Some(0),
            Lane::Pooled => Some(1),
            Lane::Exact | Lane::Ahead => None,
        }
    }

    /// Keeps the buffer, and says so, unless its receive is exact.
    #[inline]
    pub fn keep(&mut self, post: Post, span: Span<R>) -> bool {
        Self::queue(post.lane).map(|queue| self.0[queue].push_back((post, span))).is_some()
    }
}

/// A record for each operation, at an address that never changes, for a library to point at.
pub struct Contexts<T>(Vec<*mut T>);

impl<T> Default for Contexts<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Default> Contexts<T> {
    /// The record of `op`. It is valid until `self` is dropped.
    #[inline]
    pub fn of(&mut self, op: u32) -> *mut T {
        while self.0.len() <= op as usize {
            self.0.push(Box::into_raw(Box::default()));
        }
        self.0[op as usize]
    }

    /// Every record that has been made.
    pub fn all(&self) -> &[*mut T] {
        &self.0
    }
}

impl<T> Drop for Contexts<T> {
    fn drop(&mut self) {
        for &context in &self.0 {
            // SAFETY: each came from `Box::into_raw`, and is freed only here.
            drop(unsafe { Box::from_raw(context) });
        }
    }
}
