//! The value of a board by playing forwards. It shares no table with the kernel, so it checks a solve.

use std::collections::HashMap;

use crate::Board;

/// A forward search, which remembers what it has found. Each empty cell makes it several times slower.
#[derive(Default)]
pub struct Search {
    /// For a board and a value, whether the mover can get that much.
    known: HashMap<(Board, i8), bool>,
}

impl Search {
    /// The value for the mover with perfect play: 1 for a win, 0 for a tie and −1 for a loss.
    pub fn value(&mut self, board: Board) -> i8 {
        if self.reaches(board, 1) { 1 } else { i8::from(self.reaches(board, 0)) - 1 }
    }

    fn reaches(&mut self, board: Board, value: i8) -> bool {
        if let Some(outcome) = board.outcome() {
            return outcome >= value;
        } else if let Some(&known) = self.known.get(&(board, value)) {
            return known;
        }
        let mut moves = board.moves();
        moves.sort_by_cached_key(|(_, next)| next.outcome().is_none());
        let reached = moves.into_iter().any(|(_, next)| match next.is_middle() {
            true => self.reaches(next, value),
            false => !self.reaches(next, 1 - value),
        });
        *self.known.entry((board, value)).or_insert(reached)
    }
}
