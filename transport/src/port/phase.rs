//! Phases, which end by counting.
//!
//! A port that has finished, and whose requests and acknowledgements are all in and whose payloads have left,
//! joins waves that sum the deliveries sent and received. By the end of the first wave every count of
//! sent deliveries is final, so equal sums mean that none is in flight.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::{PHASE_TREE, Port};
use crate::backend::{Backend, Fault};
use crate::collective::Tree;
use crate::wire::Record;
use crate::{Collective, Error, Event, Payload, Values};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Open,
    /// Finished, with requests, acknowledgements or payloads still out.
    Settling,
    Counting,
    Ended,
}

pub(super) struct Phase {
    pub(super) state: State,
    pub(super) odd: bool,

    pub(super) unacknowledged: u64,
    /// What faster ports have sent in the next phase. Their windows bound it.
    pub(super) early: VecDeque<(u32, Record, Payload)>,
    /// How many of the early records belong to the open phase.
    pub(super) admitted: usize,
    pub(super) tree: Tree,
    waves: u32,
    pub(super) next_wave: Option<Instant>,
}

impl Phase {
    pub(super) fn new(me: u32, size: u32) -> Self {
        Self {
            state: State::Open,
            odd: false,

            unacknowledged: 0,
            early: VecDeque::new(),
            admitted: 0,
            tree: Tree::new(me, size),
            waves: 0,
            next_wave: None,
        }
    }

    #[inline]
    pub(super) fn admits(&self, record: &Record) -> bool {
        record.odd == self.odd
    }

    #[inline(always)]
    pub(super) fn check_open(&self) -> Result<(), Error> {
        if self.state == State::Open { Ok(()) } else { Err(self.not_open()) }
    }

    #[cold]
    fn not_open(&self) -> Error {
        Error::Usage(match self.state {
            State::Ended => "the phase has ended: call `begin` first".into(),
            _ => "the phase is finishing: poll for `Event::Finished`".into(),
        })
    }

    pub(super) fn begin(&mut self) -> Result<(), Error> {
        if self.state == State::Ended {
            (self.state, self.odd, self.admitted) = (State::Open, !self.odd, self.early.len());
        }
        self.check_open()
    }

    pub(super) fn finish(&mut self) -> Result<(), Error> {
        self.check_open()?;
        self.state = State::Settling;
        Ok(())
    }
}

impl<B: Backend> Port<B> {
    /// Starts counting, if this port has finished and awaits nothing more.
    #[inline]
    pub(super) fn settle(&mut self) -> Result<(), Fault> {
        if self.phase.state == State::Settling
            && self.asked.is_empty()
            && self.phase.unacknowledged == 0
            && self.grants.delivery_offers == 0
        {
            return self.start_counting();
        }
        Ok(())
    }

    pub(super) fn start_counting(&mut self) -> Result<(), Fault> {
        (self.phase.state, self.phase.waves) = (State::Counting, 0);
        self.join_wave()
    }

    pub(super) fn join_wave(&mut self) -> Result<(), Fault> {
        self.phase.next_wave = None;
        self.counters.waves += 1;
        let [sent, received] = self
            .closing
            .last_counts()
            .unwrap_or([self.counters.sent.deliveries, self.counters.received.deliveries]);
        let values = Values::new(&[sent, received, self.closing.begun.into()]).unwrap_or_default();
        self.phase.tree.start(Collective::Sum, values, &mut self.steps);
        self.take_steps(PHASE_TREE)
    }

    pub(super) fn wave_ended(&mut self, sums: &[u64]) -> Result<(), Fault> {
        let &[sent, received, closing] = sums else {
            return Err("a wave was cut".to_owned().into());
        };
        if sent == received {
            self.phase.state = State::Ended;
            self.closing.all_begun = closing == u64::from(self.size);
            self.events.push_back(Event::Finished);
        } else {
            // Pause for longer each time, so that a slow receiver keeps nobody busy.
            let pause = Duration::from_micros((1 << self.phase.waves.min(14)) - 1);
            self.phase.next_wave = Some(self.link.now() + pause);
            self.phase.waves += 1;
        }
        Ok(())
    }
}
