//! The values of boards and moves.

use fabric_cli::output;
use indicatif::{ProgressBar, ProgressStyle};
use pentago_files::{Folder, Lookup, LookupError};
use pentago_game::{Board, Midsolve, Move};

use crate::arguments::Query;
use crate::exit::Outcome;
use crate::notation::LINE_ENDS_EARLY;

/// A board with more stones is solved before a bar could be read.
const MOST_STONES_WITH_BAR: usize = 17;
const BAR_STEPS: f64 = 1000.0;

pub(super) struct Choice {
    pub(super) half_move: Move,
    pub(super) next: Board,
    pub(super) value: i8,
}

/// Values from a folder where it has them, and else from solving the board.
pub(super) struct Judge {
    /// The latest, which also knows the turns after each placement.
    solved: Option<Midsolve>,
    lookup: Option<Lookup>,
    threads: usize,
}

impl Judge {
    pub(super) fn new(arguments: &Query) -> Outcome<Self> {
        arguments.dir.as_deref().map(Folder::join).as_ref().map_or(Ok(()), Folder::check_exists)?;
        let threads =
            arguments.threads.or(std::thread::available_parallelism().ok()).map_or(1, usize::from);
        Ok(Self { solved: None, lookup: arguments.dir.as_deref().map(Lookup::new), threads })
    }

    /// The values of these moves of a board, unless it has too few stones.
    fn solve(&mut self, board: Board, moves: &[(Move, Board)]) -> Option<Vec<i8>> {
        let values = |solved: &Midsolve| {
            moves.iter().map(|&(_, next)| solved.move_value(board, next)).collect()
        };
        if let Some(known) = self.solved.as_ref().and_then(values) {
            return Some(known);
        }
        let is_slow = (Midsolve::LEAST_STONES..=MOST_STONES_WITH_BAR).contains(&board.stones());
        let bar = if is_slow { ProgressBar::new(BAR_STEPS as u64) } else { ProgressBar::hidden() };
        let template =
            format!("solving from {} stones {{wide_bar}} {{percent:>3}}%", board.stones());
        bar.set_style(ProgressStyle::with_template(&template).expect("the template is right"));
        let memory_bytes = crate::memory::share_bytes(1, 1, self.threads, 0);
        self.solved = Midsolve::new(board, self.threads, memory_bytes, |part| {
            bar.set_position((part * BAR_STEPS) as u64)
        });
        bar.finish_and_clear();
        self.solved.as_ref().and_then(values)
    }

    /// The value of a board whose moves cannot be judged, or else what the folder lacks.
    pub(super) fn stored_value(&mut self, board: Board) -> Outcome<Result<i8, String>> {
        self.look_up(|lookup| lookup.value(board))
    }
    /// What the folder tells, or else what it lacks.
    fn look_up<T>(
        &mut self,
        ask: impl FnOnce(&mut Lookup) -> Result<T, LookupError>,
    ) -> Outcome<Result<T, String>> {
        match self.lookup.as_mut().map(ask) {
            Some(Err(LookupError::File(error))) => Err(error.into()),
            Some(found) => Ok(found.map_err(|lack| lack.to_string())),
            None => Ok(Err("no --dir is given".into())),
        }
    }

    /// Every move of a board, or else what is lacking to judge them.
    pub(super) fn choices(&mut self, board: Board) -> Outcome<Result<Vec<Choice>, String>> {
        let moves = board.moves();
        let mut values = self.look_up(|lookup| {
            moves.iter().map(|&(_, next)| lookup.move_value(board, next)).collect()
        })?;
        if moves.is_empty() {
            values = Ok(Vec::new());
        } else if values.is_err()
            && let Some(solved) = self.solve(board, &moves)
        {
            values = Ok(solved);
        }
        let choice = |(&(half_move, next), value)| Choice { half_move, next, value };
        Ok(values.map(|values| moves.iter().zip(values).map(choice).collect()))
    }

    /// Best play from a board with these choices, as far as it can be judged.
    pub(super) fn best_line(&mut self, choices: &[Choice]) -> Outcome<Vec<(Move, Board)>> {
        // A winner ends the game at once if it can, and a loser does not.
        let best = |choices: &[Choice]| {
            let rank = |choice: &&Choice| {
                (choice.value, choice.next.outcome().is_some() == (choice.value > 0))
            };
            choices.iter().rev().max_by_key(rank).map(|choice| (choice.half_move, choice.next))
        };
        let mut line = Vec::from_iter(best(choices));
        while let Some(&(_, board)) = line.last().filter(|(_, board)| board.outcome().is_none()) {
            match self.choices(board)? {
                Ok(choices) => line.extend(best(&choices)),
                Err(lack) => {
                    output::message(&format!("{LINE_ENDS_EARLY}, since {lack}"));
                    break;
                }
            }
        }
        Ok(line)
    }
}
