//! Phases, which end by counting.
//!
//! A port that has called `finish` or `quiesce`, and that awaits no response, acknowledgement or payload, joins a *wave*:
//! a sum, over all ports, of the messages sent and received. Waves are repeated until one shows that none is in flight.
//!
//! - After `finish` a port sends nothing, so by the end of one wave every count of sent messages is final. Equal sums
//!   then end the phase.
//! - After `quiesce` a message can cause another, and one wave can count a late message as received before it counts it
//!   as sent. So two waves in a row must have the same, equal sums. A port joins only while its program is idle.

use std::time::{Duration, Instant};

use super::wire::Tally;
use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PhaseState {
    Open,
    Finishing,
    Quiescing,
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Wave {
    Due,
    Joined,
    PausedUntil(Instant),
}

/// The phases of one channel.
pub(super) struct Phase {
    pub(super) state: PhaseState,
    pub(super) is_odd: bool,
    /// Requests and deliveries, since the port opened.
    pub(super) sent: u64,
    pub(super) received: u64,
    /// Open requests, deliveries that are not acknowledged yet, and payloads that have not left.
    pub(super) awaited: u64,
    /// The phases that this port has started to end.
    pub(super) endings: u64,
    /// Those among them that have ended.
    pub(super) ended: u64,
    wave: Wave,
    /// The waves of this phase, and the result of the last.
    waves: u32,
    last: Option<Tally>,
}

impl Phase {
    pub(super) fn new() -> Self {
        Self {
            state: PhaseState::Open,
            is_odd: false,
            sent: 0,
            received: 0,
            awaited: 0,
            endings: 0,
            ended: 0,
            wave: Wave::Due,
            waves: 0,
            last: None,
        }
    }

    #[inline]
    pub(super) fn may_send(&self) -> bool {
        matches!(self.state, PhaseState::Open | PhaseState::Quiescing)
    }

    #[inline]
    pub(super) fn check_may_send(&self) -> Result<(), Error> {
        if self.may_send() { Ok(()) } else { Err(self.not_open()) }
    }

    #[cold]
    fn not_open(&self) -> Error {
        Error::Usage(match self.state {
            PhaseState::Ended => "the phase has ended: call `begin` first".into(),
            _ => "the phase is finishing: poll for `Event::Finished`. To let handlers send, end it with `quiesce`".into(),
        })
    }

    /// Returns whether that has opened a new phase.
    pub(super) fn begin(&mut self) -> Result<bool, Error> {
        match self.state {
            PhaseState::Open => Ok(false),
            PhaseState::Ended => {
                self.state = PhaseState::Open;
                self.is_odd = !self.is_odd;
                Ok(true)
            }
            _ => Err(self.not_open()),
        }
    }

    /// `ending` is `Finishing` or `Quiescing`.
    pub(super) fn end(&mut self, ending: PhaseState) -> Result<(), Error> {
        if self.state != PhaseState::Open {
            return Err(self.not_open());
        }
        self.endings += 1;
        self.count_again(ending);
        Ok(())
    }

    /// A port is lost, so no wave can end. Returns whether the phase was ending. It is then open again.
    pub(super) fn interrupt(&mut self) -> bool {
        self.wave = Wave::Due;
        let was_ending = self.is_ending();
        if was_ending {
            self.state = PhaseState::Open;
        }
        was_ending
    }

    /// Opens the phase after so many, which some survivor has seen end. Returns whether that is a new one here.
    pub(super) fn resume(&mut self, ended: u64) -> bool {
        self.state = PhaseState::Open;
        self.ended = ended;
        self.endings = ended;
        let is_odd = ended % 2 == 1;
        std::mem::replace(&mut self.is_odd, is_odd) != is_odd
    }

    /// Starts a series of waves.
    pub(super) fn count_again(&mut self, ending: PhaseState) {
        debug_assert_ne!(self.wave, Wave::Joined);
        self.state = ending;
        self.wave = Wave::Due;
        self.waves = 0;
        self.last = None;
    }

    #[inline]
    pub(super) fn is_ending(&self) -> bool {
        matches!(self.state, PhaseState::Finishing | PhaseState::Quiescing)
    }

    pub(super) fn next_wave(&self) -> Option<Instant> {
        if let Wave::PausedUntil(at) = self.wave { Some(at) } else { None }
    }

    pub(super) fn handle_time(&mut self, now: Instant) {
        if self.next_wave().is_some_and(|at| at <= now) {
            self.wave = Wave::Due;
        }
    }

    /// This port's part of the next wave, if it is to join one now.
    #[inline]
    pub(super) fn join(&mut self, is_program_idle: bool) -> Option<Tally> {
        let may_join = self.state == PhaseState::Finishing
            || (self.state == PhaseState::Quiescing && is_program_idle);
        if !may_join || self.wave != Wave::Due || self.awaited > 0 {
            return None;
        }
        self.wave = Wave::Joined;
        let quiescing = (self.state == PhaseState::Quiescing).into();
        Some(Tally { sent: self.sent, received: self.received, quiescing, closing: 0 })
    }

    /// Takes the result of a wave, and returns whether it has ended the phase.
    pub(super) fn handle_wave(&mut self, sums: Tally, now: Instant) -> bool {
        debug_assert_eq!(self.wave, Wave::Joined);
        self.wave = Wave::Due;
        let is_even = sums.sent == sums.received;
        let is_steady = self.last.replace(sums).is_some_and(|last| last.received == sums.sent);
        if is_even && (sums.quiescing == 0 || is_steady) {
            self.state = PhaseState::Ended;
            self.ended += 1;
            return true;
        }
        // Pause for longer each time, so that a slow receiver keeps nobody busy.
        let pause_us = if is_even { 0 } else { (1 << self.waves.min(14)) - 1 };
        self.wave = Wave::PausedUntil(now + Duration::from_micros(pause_us));
        self.waves += 1;
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each of these waves, of messages sent and received, ends the phase.
    fn verdicts<const N: usize>(ending: PhaseState, waves: [[u64; 2]; N]) -> [bool; N] {
        let now = Instant::now();
        let mut phase = Phase::new();
        phase.end(ending).unwrap();
        waves.map(|[sent, received]| {
            phase.handle_time(now + Duration::from_secs(1));
            let own = phase.join(true).unwrap();
            phase.handle_wave(Tally { sent, received, ..own }, now)
        })
    }

    #[test]
    fn one_even_wave_ends_a_finish_and_quiescence_needs_two_alike() {
        assert_eq!(verdicts(PhaseState::Finishing, [[5, 4], [5, 5]]), [false, true]);
        assert_eq!(verdicts(PhaseState::Quiescing, [[5, 5], [6, 6], [6, 6]]), [false, false, true]);
    }

    #[test]
    fn a_port_joins_only_when_it_awaits_nothing_and_a_quiescing_one_when_it_is_idle() {
        let mut phase = Phase::new();
        phase.end(PhaseState::Quiescing).unwrap();
        assert!(phase.check_may_send().is_ok() && phase.join(false).is_none());
        phase.awaited = 1;
        assert!(phase.join(true).is_none());
        phase.awaited = 0;
        assert!(phase.join(true).is_some() && phase.join(true).is_none());
    }
}
