//! Going through a game, to find the moves that gave something away.

use itertools::Itertools;
use pentago_game::{Board, Move};
use serde_json::json;

use super::judge::{Choice, Judge};
use super::{verdict, word};
use crate::exit::Outcome;
use crate::notation::{self, QUADRANTS, SIDES};

/// Half of a move, as it was played.
struct Played {
    board: Board,
    half_move: Move,
    /// The moves that lead to the same board, this one included. A game's boards do not tell them apart.
    alike: usize,
    /// For its player, unless the board has too few stones.
    value: Option<i8>,
    /// The first of the best moves, if those are better.
    better: Option<Choice>,
}

impl Played {
    fn name(&self) -> String {
        match self.half_move {
            Move::Left(quadrant) | Move::Right(quadrant) if self.alike == 2 => {
                format!("turn {} either way", QUADRANTS[quadrant])
            }
            _ if self.alike > 2 => "a turn that moves no stone".into(),
            half_move => notation::name(half_move),
        }
    }

    /// A move has the number of its stone.
    fn number(&self) -> usize {
        self.board.stones() + usize::from(!self.board.is_middle())
    }
}

pub(super) struct Review {
    played: Vec<Played>,
    last: Board,
}

impl Review {
    pub(super) fn of(game: &[Board], judge: &mut Judge) -> Outcome<Self> {
        let mut played = Vec::new();
        for (&board, &next) in game.iter().tuple_windows() {
            let mut alike = board.moves().into_iter().filter(|&(_, after)| after == next);
            let (half_move, _) = alike.next().expect("a game's moves are legal");
            let choices = judge.choices(board)?.unwrap_or_default();
            let value =
                choices.iter().find(|choice| choice.next == next).map(|choice| choice.value);
            let best = choices.into_iter().rev().max_by_key(|choice| choice.value);
            played.push(Played {
                board,
                half_move,
                alike: 1 + alike.count(),
                value,
                better: best.filter(|best| Some(best.value) > value),
            });
        }
        Ok(Self { played, last: game[game.len() - 1] })
    }

    /// The side that has lost, or would lose with perfect play.
    fn loser(&self) -> Option<usize> {
        let last = self.played.last()?;
        let value = last.value.filter(|&value| value != 0)?;
        Some(last.board.mover() ^ usize::from(value > 0))
    }

    /// The loser's last mistake. Nothing after it has changed the result.
    fn losing_move(&self) -> Option<&Played> {
        let loser = self.loser()?;
        self.played.iter().rfind(|played| {
            played.better.is_some() && played.board.mover() == loser && played.value == Some(-1)
        })
    }

    fn conclusion(&self) -> String {
        let judged = self.played.iter().rev().take_while(|played| played.value.is_some()).last();
        match (self.losing_move(), self.loser(), judged) {
            (Some(played), Some(loser), _) => {
                format!("{} lost the game at move {}: {}", SIDES[loser], played.number(), played.name())
            }
            (_, Some(loser), Some(first)) => {
                format!("{} was lost before move {}, from which on every move is judged", SIDES[loser], first.number())
            }
            (.., Some(_)) => "no move has lost the game: it is a tie with perfect play".into(),
            (.., None) => "the last move cannot be judged: its board has too few stones, and --dir lacks its slice".into(),
        }
    }

    pub(super) fn text(&self) -> String {
        let mut text = String::new();
        for played in &self.played {
            let better = played.better.as_ref().map(|better| {
                format!("a mistake: {} {}", notation::name(better.half_move), word(better.value))
            });
            let line = format!(
                "{:>4}. {}: {:<31} {:<5}  {}",
                played.number(),
                SIDES[played.board.mover()],
                played.name(),
                played.value.map_or("?", word),
                better.unwrap_or_default()
            );
            text += &format!("{}\n", line.trim_end());
        }
        if let Some(outcome) = self.last.outcome() {
            text += &format!("{}\n", verdict(self.last, outcome));
        }
        text + &self.conclusion() + "\n"
    }

    pub(super) fn json(&self) -> serde_json::Value {
        let of_move = |played: &Played| {
            json!({
                "number": played.number(), "mover": SIDES[played.board.mover()], "move": notation::name(played.half_move),
                "value": played.value, "better": played.better.as_ref().map(Choice::json),
            })
        };
        let moves: Vec<_> = self.played.iter().map(of_move).collect();
        json!({ "board": self.last.to_string(), "review": moves, "losing_move": self.losing_move().map(of_move) })
    }
}
