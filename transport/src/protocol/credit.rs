//! Flow control: what a peer may send unasked, on one channel.
//!
//! A message takes its cost out of the sender's *window*, and the receiver gives it back as credit once its program has
//! had the message. Half of a port's budget is shared out evenly as every peer's *base* window. In a large job that is
//! a few hundred bytes, so the other half is lent, in equal *loans*, to the peers that are sending:
//!
//! 1. A sender that has run out sends `Borrow`, and holds its messages.
//! 2. The receiver sends `Lend` if it has a loan to spare. The sender keeps that for as long as nobody else needs it.
//! 3. Otherwise the receiver sends `Recall` to its oldest borrower, and queues the new one.
//! 4. That borrower goes back to its base, and sends `Repay` once its debt fits that.
//!
//! Any two of these may overtake each other. Invariant: a sender's debt never exceeds its base and its loan, and a
//! receiver never has more loans out than its budget covers.

use std::collections::VecDeque;

use super::page::Page;

/// What a message is charged beyond its payload, for its record and the fabric's own bookkeeping.
const OVERHEAD_BYTES: usize = 32;
const LEAST_WINDOW: usize = 512;
const USUAL_WINDOW: usize = 256 << 10;
const LARGEST_LOAN: usize = 64 << 10;

/// What a message with this much payload takes of a window.
#[inline]
pub(super) fn cost(payload_bytes: usize) -> u32 {
    (payload_bytes + OVERHEAD_BYTES) as u32
}

/// The sizes that all ports of a job agree on.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub(super) base: u32,
    /// Zero if the base is as large as a loan would be.
    pub(super) loan: u32,
    loans: usize,
    /// The most that one message, or one page of held messages, costs.
    pub(super) largest_cost: u32,
}

impl Terms {
    /// If the budget allows, a window holds two messages of `burst_bytes`.
    pub(super) fn new(
        budget_bytes: usize,
        peers: u32,
        eager_bytes: usize,
        burst_bytes: usize,
    ) -> Self {
        let largest_cost = cost(eager_bytes);
        // Credit comes back by the quarter window, so a cost of up to half a window always gets its turn.
        let loan = (budget_bytes / 2).min(LARGEST_LOAN).max(2 * largest_cost as usize);
        let base = (budget_bytes / 2 / peers as usize)
            .clamp(LEAST_WINDOW, USUAL_WINDOW.max(2 * burst_bytes));
        let loans = (budget_bytes / 2 / loan).max(1);
        Self {
            base: base as u32,
            loan: if base < loan { loan as u32 } else { 0 },
            loans,
            largest_cost,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Loan {
    #[default]
    None,
    Asked,
    /// The recall has overtaken the loan.
    AskedAndRecalled,
    Granted,
    /// The loan may not be drawn on any more, and is repaid as soon as the debt allows.
    Recalled,
}

/// The sender's side.
#[derive(Default)]
pub(super) struct SendWindow {
    /// The cost of messages sent, until it comes back as credit.
    debt: u32,
    loan: Loan,
    /// Whether the loan also covers payloads that are sent ahead.
    loan_covers_ahead: bool,
    /// Messages that were accepted, and wait for credit.
    pub(super) held: VecDeque<Page>,
    pub(super) held_cost: u32,
    /// The cost of all that has been held, and has left since.
    released_cost: u64,
}

impl SendWindow {
    #[inline]
    fn size(&self, terms: &Terms) -> u32 {
        terms.base + if self.loan == Loan::Granted { terms.loan } else { 0 }
    }

    /// Whether a message of this cost may leave now.
    #[inline]
    pub(super) fn covers(&self, cost: u32, terms: &Terms) -> bool {
        self.held_cost == 0 && self.debt + cost <= self.size(terms)
    }

    /// The same, and if so it takes the cost.
    #[inline]
    pub(super) fn try_spend(&mut self, cost: u32, terms: &Terms) -> bool {
        let is_covered = self.covers(cost, terms);
        if is_covered {
            self.debt += cost;
        }
        is_covered
    }

    /// The cost of all that was accepted, and has not come back as credit.
    pub(super) fn outstanding(&self) -> u32 {
        self.debt + self.held_cost
    }

    /// What is held now has left once [`ever_released`](Self::ever_released) reaches this.
    pub(super) fn ever_held(&self) -> u64 {
        self.released_cost + u64::from(self.held_cost)
    }

    pub(super) fn ever_released(&self) -> u64 {
        self.released_cost
    }

    pub(super) fn has_loan_for_ahead(&self) -> bool {
        self.loan == Loan::Granted && self.loan_covers_ahead
    }

    /// The next held page, if the window now covers it.
    pub(super) fn release(&mut self, terms: &Terms) -> Option<Page> {
        let cost = self.held.front()?.cost;
        if self.debt + cost > self.size(terms) {
            return None;
        }
        self.debt += cost;
        self.held_cost -= cost;
        self.released_cost += u64::from(cost);
        self.held.pop_front()
    }

    /// The peer is lost. Returns the pages that were held, which count as having left.
    pub(super) fn write_off(&mut self) -> VecDeque<Page> {
        std::mem::replace(self, Self { released_cost: self.ever_held(), ..Self::default() }).held
    }

    #[inline]
    pub(super) fn would_borrow(&self, terms: &Terms) -> bool {
        terms.loan > 0 && self.loan == Loan::None
    }

    /// Returns whether to send `Borrow`.
    pub(super) fn borrow(&mut self, terms: &Terms) -> bool {
        let asks = self.would_borrow(terms);
        if asks {
            self.loan = Loan::Asked;
        }
        asks
    }

    /// Returns whether to send `Repay`.
    pub(super) fn repay(&mut self, terms: &Terms) -> bool {
        debug_assert!(
            self.debt <= terms.base + if self.loan == Loan::None { 0 } else { terms.loan }
        );
        let repays = self.loan == Loan::Recalled && self.debt <= terms.base;
        if repays {
            self.loan = Loan::None;
        }
        repays
    }

    /// Returns `None` if that is more than is owed.
    pub(super) fn handle_credit(&mut self, cost: u32) -> Option<()> {
        self.debt = self.debt.checked_sub(cost)?;
        Some(())
    }

    /// Returns whether the loan has been recalled already. It is then drawn on once, so that each loan moves something.
    pub(super) fn handle_lend(&mut self, covers_ahead: bool) -> Option<bool> {
        let was_recalled = match self.loan {
            Loan::Asked => false,
            Loan::AskedAndRecalled => true,
            _ => return None,
        };
        self.loan = Loan::Granted;
        self.loan_covers_ahead = covers_ahead;
        Some(was_recalled)
    }

    pub(super) fn handle_recall(&mut self) -> Option<()> {
        self.loan = match self.loan {
            Loan::Asked => Loan::AskedAndRecalled,
            Loan::Granted => Loan::Recalled,
            _ => return None,
        };
        Some(())
    }
}

/// The receiver's side.
#[derive(Default)]
pub(super) struct ReceiveWindow {
    /// The cost of messages consumed, until it is sent back as credit.
    owed: u32,
    loan: Loan,
    /// The sender's next `Borrow` has overtaken its `Repay`.
    borrows_again: bool,
}

impl ReceiveWindow {
    /// Returns the credit to send, if enough is owed.
    #[inline]
    pub(super) fn consume(&mut self, cost: u32, terms: &Terms) -> Option<u32> {
        (!self.consume_quietly(cost, terms)).then(|| std::mem::take(&mut self.owed) + cost)
    }

    /// The same, unless enough would then be owed. Returns whether it has.
    #[inline]
    pub(super) fn consume_quietly(&mut self, cost: u32, terms: &Terms) -> bool {
        let size = terms.base + if self.loan == Loan::Granted { terms.loan } else { 0 };
        let is_quiet = self.owed + cost < size / 4;
        if is_quiet {
            self.owed += cost;
        }
        is_quiet
    }

    pub(super) fn is_recalled(&self) -> bool {
        self.loan == Loan::Recalled
    }

    pub(super) fn lend(&mut self) {
        debug_assert_eq!(self.loan, Loan::Asked);
        self.loan = Loan::Granted;
    }

    /// Returns the credit to send with the recall.
    pub(super) fn recall(&mut self) -> u32 {
        debug_assert_eq!(self.loan, Loan::Granted);
        self.loan = Loan::Recalled;
        std::mem::take(&mut self.owed)
    }

    /// Returns whether the sender joins the queue for a loan now.
    pub(super) fn handle_borrow(&mut self) -> Option<bool> {
        match self.loan {
            Loan::None => self.loan = Loan::Asked,
            Loan::Recalled => self.borrows_again = true,
            _ => return None,
        }
        Some(self.loan == Loan::Asked)
    }

    /// Returns whether the sender joins the queue for a loan again.
    pub(super) fn handle_repay(&mut self) -> Option<bool> {
        if self.loan != Loan::Recalled {
            return None;
        }
        let again = std::mem::take(&mut self.borrows_again);
        self.loan = if again { Loan::Asked } else { Loan::None };
        Some(again)
    }
}

/// What a [`Lender`] does next, and to which peer.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Lending {
    Lend(u32),
    Recall(u32),
}

/// The loans of one channel of a receiver.
#[derive(Default)]
pub(super) struct Lender {
    /// Oldest first.
    borrowers: VecDeque<u32>,
    recalled: usize,
    waiting: VecDeque<u32>,
}

impl Lender {
    pub(super) fn enqueue(&mut self, peer: u32) {
        self.waiting.push_back(peer);
    }

    pub(super) fn handle_repay(&mut self) {
        self.recalled -= 1;
    }

    /// Takes back the loan of a peer that is lost, whose window this is.
    pub(super) fn write_off(&mut self, peer: u32, window: ReceiveWindow) {
        self.borrowers.retain(|&borrower| borrower != peer);
        self.waiting.retain(|&borrower| borrower != peer);
        self.recalled -= usize::from(window.is_recalled());
    }

    /// Recalls one loan for each peer that waits, and no more.
    pub(super) fn poll(&mut self, terms: &Terms) -> Option<Lending> {
        let out = self.borrowers.len() + self.recalled;
        debug_assert!(out <= terms.loans);
        if out < terms.loans {
            let peer = self.waiting.pop_front()?;
            self.borrowers.push_back(peer);
            return Some(Lending::Lend(peer));
        }
        if self.waiting.len() <= self.recalled {
            return None;
        }
        let peer = self.borrowers.pop_front()?;
        self.recalled += 1;
        Some(Lending::Recall(peer))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::page::Contents;

    #[test]
    fn a_small_job_needs_no_loans_and_a_large_one_keeps_to_its_budget() {
        assert_eq!(Terms::new(8 << 20, 2, 3956, 0).loan, 0);
        let large = Terms::new(8 << 20, 16_384, 3956, 0);
        assert_eq!([large.base, large.loan, large.loans as u32], [512, 64 << 10, 64]);
    }

    #[test]
    fn a_loan_whose_recall_comes_first_is_still_drawn_on_and_then_repaid() {
        let terms = Terms::new(0, 2, 3956, 0);
        let mut window = SendWindow::default();
        assert!(!window.covers(3000, &terms));
        window.held.push_back(Box::new(Contents { cost: 3000, ..Contents::default() }));
        window.held_cost = 3000;
        assert!(window.borrow(&terms) && !window.borrow(&terms));

        window.handle_recall().unwrap();
        assert_eq!(window.handle_lend(false), Some(true));
        assert!(window.release(&terms).is_some());
        window.handle_recall().unwrap();
        assert!(!window.repay(&terms));
        window.handle_credit(3000).unwrap();
        assert!(window.repay(&terms));
        assert_eq!(window.handle_credit(1), None);
    }

    #[test]
    fn the_oldest_loan_is_recalled_for_a_peer_that_waits() {
        let terms = Terms::new(256 << 10, 10_000, 3956, 0);
        let mut lender = Lender::default();
        (1..=3).for_each(|peer| lender.enqueue(peer));
        let steps: Vec<_> = std::iter::from_fn(|| lender.poll(&terms)).collect();
        assert_eq!(steps, [Lending::Lend(1), Lending::Lend(2), Lending::Recall(1)]);
        lender.handle_repay();
        assert_eq!([lender.poll(&terms), lender.poll(&terms)], [Some(Lending::Lend(3)), None]);
    }
}
