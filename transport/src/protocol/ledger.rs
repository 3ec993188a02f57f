//! Counting records, for the sums that show that none is in flight.
//!
//! A lost port's part of such a sum is gone. So in a job that outlives its ranks, a port also counts by peer, and leaves out
//! all that it has exchanged with the lost ones.

use rustc_hash::FxHashMap;

use super::ChannelIndex;
use super::wire::Control;

/// What is counted.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Book {
    /// Messages, and most control records. Both closing and the search for a deadlock count them.
    Records,
    /// The records that can end no call, which only closing counts.
    Watching,
    /// What can end a call, and goes on while closing counts: waves, votes, and answers that go to a posted receive.
    Signals,
    /// The requests and deliveries of a channel, whose phase has the totals.
    Phase(ChannelIndex),
}

impl Book {
    pub(super) fn of(control: &Control<'_>) -> Option<Self> {
        match (control.is_counted(), control.is_progress()) {
            (true, true) => Some(Self::Records),
            (true, false) => Some(Self::Watching),
            (false, true) => Some(Self::Signals),
            (false, false) => None,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Balance {
    pub(super) sent: u64,
    pub(super) received: u64,
}

impl std::ops::Add for Balance {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { sent: self.sent + other.sent, received: self.received + other.received }
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    records: Balance,
    watching: Balance,
    signals: Balance,
    by_peer: Option<FxHashMap<(u32, Book), Balance>>,
    lost: Vec<u32>,
}

impl Ledger {
    pub(super) fn new(counts_by_peer: bool) -> Self {
        Self { by_peer: counts_by_peer.then(FxHashMap::default), ..Self::default() }
    }

    #[inline(always)]
    fn note(&mut self, peer: u32, book: Book, entry: Balance) {
        #[cold]
        fn note_by_peer(
            by_peer: &mut FxHashMap<(u32, Book), Balance>,
            key: (u32, Book),
            entry: Balance,
        ) {
            let balance = by_peer.entry(key).or_default();
            *balance = *balance + entry;
        }
        match book {
            Book::Records => self.records = self.records + entry,
            Book::Watching => self.watching = self.watching + entry,
            Book::Signals => self.signals = self.signals + entry,
            Book::Phase(_) => {}
        }
        if let Some(by_peer) = &mut self.by_peer {
            note_by_peer(by_peer, (peer, book), entry);
        }
    }

    #[inline(always)]
    pub(super) fn note_sent(&mut self, peer: u32, book: Book) {
        self.note(peer, book, Balance { sent: 1, received: 0 });
    }

    #[inline(always)]
    pub(super) fn note_received(&mut self, peer: u32, book: Book) {
        self.note(peer, book, Balance { sent: 0, received: 1 });
    }

    pub(super) fn write_off(&mut self, peer: u32) {
        self.lost.push(peer);
    }

    /// The book's total, less what was exchanged with the lost.
    pub(super) fn among_survivors(&self, book: Book, total: Balance) -> Balance {
        let of_lost =
            self.lost.iter().filter_map(|&peer| self.by_peer.as_ref()?.get(&(peer, book)));
        let of_lost = of_lost.fold(Balance::default(), |sum, balance| sum + *balance);
        Balance { sent: total.sent - of_lost.sent, received: total.received - of_lost.received }
    }

    /// What must have arrived before an endpoint closes.
    pub(super) fn for_closing(&self) -> Balance {
        self.among_survivors(Book::Records, self.records)
            + self.among_survivors(Book::Watching, self.watching)
    }

    /// What can lead to the end of a call.
    pub(super) fn of_progress(&self) -> Balance {
        self.among_survivors(Book::Records, self.records)
            + self.among_survivors(Book::Signals, self.signals)
    }
}
