//! Noticing a lost peer.
//!
//! A port watches the peers that it waits for, and its neighbours in the tree, so every port is watched by some other.
//! It pings one that has been silent for a moment, and gives it up after `peer_timeout`. Silence is counted in *ticks* at
//! which this port was polling and had read all that had arrived. So a port that was suspended, or whose program is
//! behind with its events, blames nobody, and still notices a death.
//!
//! An error of the fabric that names no peer is most likely a dead peer's doing. It is held while every contact is pinged.

use std::time::{Duration, Instant};

use super::outbound::Outbound;
use crate::backend::Fault;
use crate::wire::{Activity, Control};

/// The ticks of silence that make up the timeout.
pub(super) const TICKS: u8 = 16;
/// A peer that is silent for this many is asked for a sign of life.
const TICKS_TO_PING: u8 = 2;

/// What has been heard from one peer.
#[derive(Default)]
pub(super) struct Silence {
    /// Whether anything came since the last tick.
    pub(super) was_heard: bool,
    is_pinged: bool,
    ticks: u8,
    /// What its last pong said.
    pub(super) activity: Activity,
}

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Alive,
    Ping,
    Lost,
}

impl Silence {
    fn tick(&mut self, is_watched: bool) -> Verdict {
        if std::mem::take(&mut self.was_heard) || !is_watched {
            self.ticks = 0;
            return Verdict::Alive;
        }
        self.ticks = self.ticks.saturating_add(1);
        if self.ticks >= TICKS {
            Verdict::Lost
        } else if self.ticks >= TICKS_TO_PING && !self.is_pinged {
            Verdict::Ping
        } else {
            Verdict::Alive
        }
    }

    pub(super) fn handle_pong(&mut self, activity: Activity) {
        self.is_pinged = false;
        self.activity = activity;
    }
}

pub(super) struct FailureDetector {
    me: u32,
    timeout: Duration,
    neighbours: Vec<u32>,
    pub(super) next_tick: Instant,
    held_error: Option<String>,
}

fn ping(out: &mut Outbound, peer: u32) {
    out.peers.get(peer).silence.is_pinged = true;
    out.tell(peer, &Control::Ping { is_greeting: false, is_quiet: out.is_quiet });
}

impl FailureDetector {
    pub(super) fn new(me: u32, neighbours: Vec<u32>, timeout: Duration, now: Instant) -> Self {
        Self { me, timeout, neighbours, next_tick: now + Self::period(timeout), held_error: None }
    }

    /// Up to one tick passes before the first silent one begins.
    fn period(timeout: Duration) -> Duration {
        timeout / u32::from(TICKS + 1)
    }

    pub(super) fn neighbours(&self) -> &[u32] {
        &self.neighbours
    }

    pub(super) fn handle_unattributed_error(&mut self, out: &mut Outbound, cause: String) {
        // Peers that have closed may hang up.
        if self.held_error.is_none() && !out.is_quiet {
            self.held_error = Some(cause);
            out.peers.known.clone().into_iter().for_each(|peer| ping(out, peer));
        }
    }

    pub(super) fn tick(&mut self, out: &mut Outbound, now: Instant) -> Result<(), Fault> {
        self.next_tick = now + Self::period(self.timeout);
        for &neighbour in &self.neighbours {
            out.peers.get(neighbour);
        }
        let mut all_have_answered = true;
        for index in 0..out.peers.known.len() {
            let peer = out.peers.known[index];
            let record = out.peers.get(peer);
            let is_suspect = self.held_error.is_some() && record.silence.is_pinged;
            all_have_answered &= !is_suspect;
            let is_watched = is_suspect || record.is_awaited() || self.neighbours.contains(&peer);
            match record.silence.tick(is_watched && peer != self.me) {
                Verdict::Alive => {}
                Verdict::Ping => ping(out, peer),
                Verdict::Lost => {
                    return Err(Fault {
                        peer: Some(peer),
                        cause: format!("it has not answered for {:.1?}", self.timeout),
                    });
                }
            }
        }
        self.held_error.take_if(|_| all_have_answered).map_or(Ok(()), |cause| Err(cause.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watched_peer_is_pinged_once_and_lost_unless_it_is_heard() {
        let mut silence = Silence::default();
        assert!((0..100).all(|_| silence.tick(false) == Verdict::Alive));
        assert_eq!([silence.tick(true), silence.tick(true)], [Verdict::Alive, Verdict::Ping]);
        silence.is_pinged = true;
        silence.was_heard = true;
        assert!((0..TICKS).all(|_| silence.tick(true) == Verdict::Alive));
        assert_eq!(silence.tick(true), Verdict::Lost);
    }
}
