//! What several back ends need.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

use super::{Channel, Fault, MAX_TAG, Post, Ring, Span};

/// Whether `FABRIC_FORCE` lists `path`. Tests use it to reach code that only hardware would reach.
pub fn forced(path: &str) -> bool {
    std::env::var("FABRIC_FORCE").is_ok_and(|paths| paths.split(',').any(|listed| listed == path))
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

    /// Sleeps until a ring, the timeout, a signal, or until `fabric` can be read.
    pub fn wait(&mut self, fabric: Option<BorrowedFd<'_>>, timeout: Duration) {
        let own = self.listener.as_fd();
        let mut fds =
            [own, fabric.unwrap_or(own)].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let woken = rustix::event::poll(&mut fds, Timespec::try_from(timeout).ok().as_ref());
        if woken.is_ok() && !fds[0].revents().is_empty() {
            _ = self.listener.read(&mut [0; 64]);
        }
    }
}

/// The match bits of fabrics with one tag space and no reliable source: the channel above the tag.

#[derive(Clone, Copy, Debug)]
pub struct TagBits {
    /// Under `PerPeer`, this endpoint's number, which is then the tag of its packets.
    pub packets_from: Option<u32>,
}

impl TagBits {
    /// How many of the lowest bits are used.
    pub const BITS: u32 = MAX_TAG.count_ones() + 2;

    fn bits(channel: Channel, tag: u32) -> u64 {
        (channel as u64) << MAX_TAG.count_ones() | u64::from(tag)
    }

    /// The bits of a send.
    #[inline]
    pub fn of_send(self, post: Post) -> u64 {
        let from = self.packets_from.filter(|_| post.channel == Channel::Packet);
        Self::bits(post.channel, from.unwrap_or(post.tag))
    }

    /// The bits of a receive, and those among them to ignore.
    #[inline]
    pub fn of_receive(post: Post) -> (u64, u64) {
        match post.channel {
            Channel::Packet => (Self::bits(post.channel, post.peer.unwrap_or(0)), 0),
            Channel::Exact => (Self::bits(post.channel, post.tag), 0),
            Channel::Pooled => (Self::bits(post.channel, 0), MAX_TAG.into()),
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
    /// Which queue a channel uses. Exact receives are always posted.
    #[inline]
    pub fn queue(channel: Channel) -> Option<usize> {
        match channel {
            Channel::Packet => Some(0),
            Channel::Pooled => Some(1),
            Channel::Exact => None,
        }
    }

    /// Keeps the buffer, and says so, unless its receive is exact.
    #[inline]
    pub fn keep(&mut self, post: Post, span: Span<R>) -> bool {
        Self::queue(post.channel).map(|queue| self.0[queue].push_back((post, span))).is_some()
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
