//! How an idle port passes the time: it spins, then yields, then sleeps.

use std::time::{Duration, Instant};

use fabric_contract::{Capabilities, Config, forced};

/// A wait that has nothing else to do starts with so many polls, in which it looks at nothing else. They take a microsecond or two.
const FIRST_TRIES: u32 = 32;
const FIRST_QUICK_TRIES: u32 = 512;
/// Two ranks that spin on one core take a time slice a message, unless they yield.
const BEFORE_YIELDING: Duration = Duration::from_micros(5);
/// How long to spin while a payload is in flight, which some fabrics move only when polled.
const TRANSFER_SPIN: Duration = Duration::from_millis(1);
/// A poll that takes this long has moved part of a payload, though nothing has completed.
const BUSY_POLL: Duration = Duration::from_micros(50);
/// When no arrival ends a sleep, a port naps for an eighth of the time that it has been idle, within these bounds.
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(4);
/// A bound on every sleep, against a fabric's lost wake-up.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// A yield that takes this long has let another thread run. The next so many waits then yield at once, with no spin.
const SWITCH: Duration = Duration::from_nanos(1500);
const WAITS_ON_A_SHARED_CORE: u32 = 64;
/// A yield that takes this long has lost a whole time slice to a thread that computes.
const LOST_SLICE: Duration = Duration::from_micros(500);
/// For this long afterwards the port naps instead, since a thread that wakes is let in at once.
const CROWDED_FOR: Duration = Duration::from_millis(50);
/// A peer whose accesses need this port's polling says so at each tick of its coarse clock. This outlasts such a tick.
const ROUSED_FOR: Duration = Duration::from_millis(20);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Rest {
    Spin,
    Yield,
    /// A sleep that no arrival ends.
    Nap(Duration),
    Sleep(Duration),
    /// In tests of waking, a sleep that no tick ends.
    SleepEndlessly,
}

pub(super) struct Pace {
    spin: Duration,
    first_tries: u32,
    /// The waits that are left before it is tried again whether a spin pays.
    unspun_waits: u32,
    /// Whether ports outnumber the cores. A slice that is lost has then gone to a peer that had use for it.
    is_oversubscribed: bool,
    /// Whether an arrival ends a sleep.
    wakes: bool,
    /// In tests of waking, no bound ends an idle sleep.
    sleeps_endlessly: bool,
    /// When the clock was first read with no completion since.
    idle_since: Option<Instant>,
    /// When the last yield or sleep ended, if one poll has followed it.
    rested_at: Option<Instant>,
    /// Until when the core is taken to be shared with a thread that computes.
    crowded_until: Option<Instant>,
    /// Until when the fabric is taken to be serving peers, which no completion shows.
    roused_until: Option<Instant>,
}

impl Pace {
    fn new(spin: Duration, wakes: bool) -> Self {
        Self {
            spin,
            first_tries: if spin.is_zero() { 1 } else { FIRST_TRIES },
            unspun_waits: 0,
            is_oversubscribed: false,
            wakes,
            sleeps_endlessly: forced("endless-sleep"),
            idle_since: None,
            rested_at: None,
            crowded_until: None,
            roused_until: None,
        }
    }

    pub(super) fn on_fabric(fabric: &Capabilities, config: &Config) -> Self {
        let mut pace = Self::new(config.spin, fabric.wakes);
        if fabric.polls_quickly && pace.spins() {
            pace.first_tries = FIRST_QUICK_TRIES;
        }
        pace.is_oversubscribed = fabric.ranks_on_node * config.ports > fabric.cores_on_node;
        pace
    }

    #[inline]
    pub(super) fn spins(&self) -> bool {
        !self.spin.is_zero() && self.unspun_waits == 0
    }

    #[inline]
    pub(super) fn first_tries(&self) -> u32 {
        if self.unspun_waits == 0 { self.first_tries } else { 1 }
    }

    #[inline]
    pub(super) fn note_work(&mut self) {
        self.idle_since = None;
        self.rested_at = None;
    }

    pub(super) fn note_rested(&mut self, now: Instant) {
        self.rested_at = Some(now);
    }

    pub(super) fn note_yield(&mut self, start: Instant, end: Instant) {
        if end - start > SWITCH && self.is_oversubscribed && self.unspun_waits == 0 {
            self.unspun_waits = WAITS_ON_A_SHARED_CORE;
        }
        if end - start > LOST_SLICE && !self.is_oversubscribed {
            self.crowded_until = Some(end + CROWDED_FOR);
        }
    }

    pub(super) fn rouse(&mut self, now: Instant) {
        self.roused_until = Some(now + ROUSED_FOR);
    }

    pub(super) fn is_roused(&self, now: Instant) -> bool {
        self.roused_until.is_some_and(|until| now <= until)
    }

    /// `is_moving` means that something is on its way which no arrival might announce.
    pub(super) fn rest(&mut self, now: Instant, is_moving: bool) -> Rest {
        let was_poll_busy = self.rested_at.take().is_some_and(|at| now - at > BUSY_POLL);
        if was_poll_busy && is_moving && !self.spin.is_zero() {
            self.note_work();
        }
        if self.idle_since.is_none() {
            self.unspun_waits = self.unspun_waits.saturating_sub(1);
        }
        let idle = now - *self.idle_since.get_or_insert(now);
        if idle < BEFORE_YIELDING.min(self.spin) && self.spins() {
            return Rest::Spin;
        }
        if self.is_roused(now) {
            self.note_work();
        }
        let spin = if is_moving && !self.spin.is_zero() {
            self.spin.max(TRANSFER_SPIN)
        } else {
            self.spin
        };
        let is_crowded = self.crowded_until.is_some_and(|until| now <= until);

        if idle < spin && !is_crowded {
            return Rest::Yield;
        }
        let nap = (idle / 8).clamp(SHORTEST_NAP, LONGEST_NAP);
        // Being woken for each message would use up the thread's share of the core, and the sender's too. So would a fabric
        // that refuses to sleep while a peer, which has lost its own core for now, holds up a send.
        if is_crowded && (idle < TRANSFER_SPIN || is_moving) {
            return Rest::Nap(nap);
        }
        if self.sleeps_endlessly && !is_moving {
            return Rest::SleepEndlessly;
        }
        if self.wakes && !is_moving {
            return Rest::Sleep(LONGEST_SLEEP);
        }
        Rest::Sleep(nap)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_has_lost_a_time_slice_by_yielding_naps_instead_for_a_while() {
        let start = Instant::now();
        let at = |us| start + Duration::from_micros(us);
        let mut pace = Pace::new(Duration::from_micros(100), false);
        assert_eq!([pace.rest(at(0), false), pace.rest(at(10), false)], [Rest::Spin, Rest::Yield]);
        pace.note_yield(at(10), at(3000));
        for (now, rest) in [(3000, Rest::Nap(SHORTEST_NAP)), (60_000, Rest::Yield)] {
            pace.note_work();
            pace.rest(at(now), false);
            assert_eq!(pace.rest(at(now + 10), false), rest);
        }
    }

    #[test]
    fn a_port_that_shares_its_core_with_peers_yields_at_once_and_now_and_then_tries_to_spin() {
        let start = Instant::now();
        let mut pace = Pace::new(Duration::from_micros(100), true);
        pace.is_oversubscribed = true;
        pace.note_yield(start, start + Duration::from_millis(3));
        let mut next_wait = || {
            pace.note_work();
            pace.rest(start, false)
        };
        assert!((1..WAITS_ON_A_SHARED_CORE).all(|_| next_wait() == Rest::Yield));
        assert_eq!(next_wait(), Rest::Spin);
    }

    #[test]
    fn a_port_does_not_sleep_while_its_polls_move_a_long_payload() {
        let start = Instant::now();
        let at = |us| start + Duration::from_micros(us);
        for (poll_us, rest) in [(1, Rest::Sleep(Duration::from_micros(1000))), (300, Rest::Spin)] {
            let mut pace = Pace::new(Duration::from_micros(100), false);
            pace.rest(at(0), true);
            pace.note_rested(at(8000 - poll_us));
            assert_eq!(pace.rest(at(8000), true), rest);
        }
    }

    #[test]
    fn on_a_crowded_core_a_port_naps_for_as_long_as_a_peer_holds_up_its_messages() {
        let start = Instant::now();
        let at = |us| start + Duration::from_micros(us);
        let mut pace = Pace::new(Duration::from_micros(100), true);
        pace.note_yield(at(0), at(3000));
        pace.rest(at(3000), true);
        assert_eq!(pace.rest(at(7000), true), Rest::Nap(Duration::from_micros(500)));
        assert_eq!(pace.rest(at(7000), false), Rest::Sleep(LONGEST_SLEEP));
    }
}
