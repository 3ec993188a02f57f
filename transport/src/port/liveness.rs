//! Noticing a lost peer, and telling the others.
//!
//! A port watches the peers that it has work pending with, and its neighbours in the tree, so every
//! port is watched by some other. Silence is counted in ticks at which this port was polling, so a
//! port that was itself suspended blames nobody.

use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::Port;
use crate::backend::{Backend, Fault};
use crate::wire::{Kind, Record};
use crate::{Error, Event};

/// The ticks of silence that make up the timeout.
const TICKS: u8 = 16;
/// A peer that is silent for this many is asked for a sign of life.
const TICKS_TO_PING: u8 = 2;
/// How long a failing port tries to get its last word out.
const LAST_WORD: Duration = Duration::from_millis(200);

pub(super) struct Watch {
    tick: Duration,
    pub(super) next_tick: Instant,
    /// Answers that `connect` is waiting for.
    greetings: usize,
    /// An error of the fabric that names no peer. It is held until every contact has answered a ping.
    held_error: Option<String>,
}

impl Watch {
    pub(super) fn new(timeout: Duration, now: Instant) -> Self {
        // Up to one tick passes before the first silent one begins.
        let tick = timeout / u32::from(TICKS + 1);
        Self { tick, next_tick: now + tick, greetings: 0, held_error: None }
    }
}

impl<B: Backend> Port<B> {
    pub(super) fn greet(&mut self, peers: &[u32]) -> Result<(), Fault> {
        self.watch.greetings += peers.len();
        if self.watch.greetings == 0 {
            self.events.push_back(Event::Connected);
        }
        peers.iter().try_for_each(|&peer| {
            self.peers.get(peer).due += 1;
            self.tell(peer, Record { id: 1, ..Record::new(Kind::Ping) })
        })
    }

    pub(super) fn handle_watch(
        &mut self,
        peer: u32,
        record: &Record,
        text: &[u8],
    ) -> Result<(), Fault> {
        match record.kind {
            Kind::QuietPing => self.tell(peer, Record::new(Kind::QuietPong))?,
            Kind::Ping if self.closing.is_quiet() => {
                self.tell(peer, Record::new(Kind::QuietPong))?
            }
            Kind::QuietPong => self.peers.get(peer).pinged = false,
            Kind::Ping => self.tell(peer, Record { kind: Kind::Pong, ..*record })?,
            Kind::Pong if record.id == 0 => self.peers.get(peer).pinged = false,
            Kind::Pong => {
                self.arrived_from(peer)?;
                self.watch.greetings = self.watch.greetings.saturating_sub(1);
                self.greet(&[])?;
            }
            _ => {
                self.closing.is_doomed = true;
                let cause = String::from_utf8_lossy(text).into_owned();
                return Err(Fault { peer: Some(record.id.min(self.size - 1)), cause });
            }
        }
        Ok(())
    }

    /// Asks all contacts for a sign of life after an error that names no peer, and fails with it if all give one.
    fn look_into_errors(&mut self) -> Result<(), Fault> {
        let contacts = self.link.contacts().to_vec();
        if let Some(cause) = &self.watch.held_error {
            let all_are_alive = contacts.iter().all(|&peer| !self.peers.get(peer).pinged);
            return if all_are_alive { Err(cause.clone().into()) } else { Ok(()) };
        }
        // Peers that have closed may hang up.
        self.watch.held_error = self.link.unattributed_error().filter(|_| !self.closing.is_quiet());
        for peer in
            contacts.into_iter().filter(|_| self.watch.held_error.is_some()).collect::<Vec<_>>()
        {
            self.peers.get(peer).pinged = true;
            self.tell(peer, Record::new(Kind::Ping))?;
        }
        Ok(())
    }

    pub(super) fn tick(&mut self, now: Instant) -> Result<(), Fault> {
        self.watch.next_tick = now + self.watch.tick;
        self.repeat_cancels()?;
        self.look_into_errors()?;
        let neighbours: ArrayVec<_, 33> = self.tree.neighbours().collect();
        let is_behind = self.link.has_unread() && !self.closing.is_quiet();
        for &peer in neighbours.iter().chain(self.link.contacts()) {
            self.peers.know(peer);
        }
        for index in 0..self.peers.known.len() {
            let peer = self.peers.known[index];
            let (sending, state) = (self.link.is_sending_to(peer), self.peers.get(peer));
            // Their pings may be queued behind data that a slow program has yet to poll for.
            if is_behind && (state.heard || state.credit_owed > 0 || neighbours.contains(&peer)) {
                self.tell(peer, Record::new(Kind::Pong))?;
            }
            let state = self.peers.get(peer);
            let pending = state.refused || state.request_debt + state.offers + state.due > 0;
            let pending = pending || (state.pinged && self.watch.held_error.is_some());
            let watched = peer != self.me && (pending || sending || neighbours.contains(&peer));
            if std::mem::take(&mut state.heard) || !watched {
                state.silent_ticks = 0;
                continue;
            }
            // Its answer may be among the unread.
            state.silent_ticks += u8::from(!is_behind);
            if state.silent_ticks >= TICKS {
                self.closing.is_doomed = true;
                let cause = format!("it has not answered for {:.1?}", self.config.peer_timeout);
                return Err(Fault { peer: Some(peer), cause });
            }
            if state.silent_ticks >= TICKS_TO_PING && !state.pinged {
                state.pinged = true;
                let kind = if self.closing.is_quiet() { Kind::QuietPing } else { Kind::Ping };
                self.tell(peer, Record::new(kind))?;
            }
        }
        Ok(())
    }

    /// Tells the neighbours who is lost: the peer that this port has lost, or else this port. They
    /// fail in turn, and tell theirs.
    pub(super) fn abort(&mut self) {
        let (lost, cause) = match &self.failure {
            Some(Error::PeerLost { peer, cause }) => {
                (self.number(*peer).unwrap_or(self.me), cause.clone())
            }
            Some(error) => (self.me, error.to_string()),
            None => (self.me, "it stopped without closing".to_owned()),
        };
        let cause = &cause.as_bytes()[..cause.len().min(self.info.eager_bytes)];
        // A peer that only saw this port hang up would blame it, so all in contact are told.
        let in_contact = self.link.contacts().iter().copied();
        let mut neighbours: Vec<_> = self.tree.neighbours().chain(in_contact).collect();
        neighbours.sort_unstable();
        neighbours.dedup();
        neighbours.retain(|&peer| peer != lost && peer != self.me);
        // The port is past reporting errors. A neighbour that hears nothing times out.
        for &peer in &neighbours {
            _ = self.send(peer, Record { id: lost, ..Record::new(Kind::Abort) }, cause, false);
        }
        let start = self.link.now();
        // A send that is over may still lie in the provider's buffer.
        let is_out = |port: &Self| !neighbours.iter().any(|&peer| port.link.is_sending_to(peer));
        while !neighbours.is_empty()
            && self.link.now() - start < if is_out(self) { LAST_WORD / 10 } else { LAST_WORD }
        {
            _ = self.link.progress(1);
            while self.link.next_record().is_some() || matches!(self.link.next(), Ok(Some(_))) {}
            self.link.yield_now();
        }
    }
}
