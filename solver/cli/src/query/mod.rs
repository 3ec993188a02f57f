//! `pentago query`.

mod input;
mod judge;
mod review;

use fabric_cli::output;
use pentago_game::{Board, Midsolve, Move};
use serde_json::json;

use crate::arguments::Query;
use crate::exit::{Exit, Outcome};
use crate::notation::{self, BEST_LINE, MOVES_NOT_RANKED, SIDES, VALUES, who_moves};
use judge::{Choice, Judge};
use review::Review;

const PUBLISHED_SLICES: &str = "https://github.com/girving/pentago#data";

fn word(value: i8) -> &'static str {
    VALUES[(value + 1) as usize]
}

fn verdict(board: Board, value: i8) -> String {
    match board.outcome() {
        Some(0) => "the game is over, and tied".into(),
        Some(value) => format!(
            "the game is over, and {} has won",
            SIDES[board.mover() ^ usize::from(value < 0)]
        ),
        None => format!("{}, and {} with perfect play", who_moves(board), word(value)),
    }
}

/// Where to get the value of a board that has too few stones.
fn advice(board: Board, lack: &str) -> String {
    format!(
        "a board of {} needs a solved slice, and {lack}. From {} stones on, none is needed. The site {} has its value. \
         Slices 0 to 18 are published, and --dir reads them: {PUBLISHED_SLICES} says how to get them",
        crate::display::counted(board.stones() as u64, "stone"),
        Midsolve::LEAST_STONES,
        notation::link(&[board])
    )
}

impl Choice {
    fn wins_at_once(&self) -> bool {
        self.value > 0 && self.next.outcome().is_some()
    }

    fn json(&self) -> serde_json::Value {
        json!({ "board": self.next.to_string(), "move": notation::name(self.half_move), "value": self.value, "ends": self.next.outcome().is_some() })
    }
}

fn describe(game: &[Board], value: i8, mut choices: Vec<Choice>, line: &[(Move, Board)]) -> String {
    let board = game[game.len() - 1];
    let mut text = format!(
        "{}{board}: {}\n{}\n",
        notation::draw(board),
        verdict(board, value),
        notation::link(game)
    );
    choices.sort_by_key(|choice| (-choice.value, !choice.wins_at_once()));
    for choice @ Choice { half_move, next, value } in &choices {
        let mark = if choice.wins_at_once() { ", and the game is won" } else { "" };
        text +=
            &format!("  {:<5}  {next:>21}  {}{mark}\n", word(*value), notation::name(*half_move));
    }
    let Some(&(_, last)) = line.last() else { return text };
    text += &format!("\n{BEST_LINE}\n");
    for whole in line.chunk_by(|before, _| before.1.is_middle()) {
        let stones = whole[0].1.stones();
        let names: Vec<_> = whole.iter().map(|&(half_move, _)| notation::name(half_move)).collect();
        text += &format!("  {stones:>2}. {}: {}\n", SIDES[1 - stones % 2], names.join(", "));
    }
    if let Some(outcome) = last.outcome() {
        text += &format!("{last}: {}\n", verdict(last, outcome));
    }
    text
}

fn answer(game: &[Board], judge: &mut Judge, arguments: &Query) -> Outcome {
    let board = game[game.len() - 1];
    let judged = judge.choices(board)?;
    let best = judged.iter().flatten().map(|choice| choice.value).max();
    let value = match board.outcome().or(best) {
        Some(value) => value,
        None => judge.stored_value(board)?.map_err(|lack| {
            if !arguments.json {
                output::result(&format!(
                    "{}{board}: {}\n",
                    notation::draw(board),
                    who_moves(board)
                ));
            }
            Exit::wrong(advice(board, &lack))
        })?,
    };
    let choices = judged.unwrap_or_else(|lack| {
        output::message(&format!("{MOVES_NOT_RANKED}, since {lack}"));
        Vec::new()
    });
    let line = if arguments.line { judge.best_line(&choices)? } else { Vec::new() };
    if !arguments.json {
        output::result(&describe(game, value, choices, &line));
        return Ok(());
    }
    let moves: Vec<_> = choices.iter().map(Choice::json).collect();
    let mut answer = json!({
        "board": board.to_string(), "mover": SIDES[board.mover()], "link": notation::link(game), "value": value, "moves": moves,
    });
    if arguments.line {
        let step = |&(half_move, next): &(Move, Board)| json!({ "move": notation::name(half_move), "board": next.to_string() });
        answer["line"] = line.iter().map(step).collect();
    }
    output::result(&format!("{answer}\n"));
    Ok(())
}

fn review(game: &[Board], judge: &mut Judge, arguments: &Query) -> Outcome {
    if let [board] = game {
        return Err(Exit::wrong(format!(
            "--review needs the moves or the link of a game, and board {board} has none"
        )));
    }
    let review = Review::of(game, judge)?;
    output::result(&if arguments.json { format!("{}\n", review.json()) } else { review.text() });
    Ok(())
}

/// A board that cannot be answered keeps no other from it.
pub(crate) fn run(arguments: &Query) -> Outcome {
    let games = input::read(&arguments.board)?;
    let mut judge = Judge::new(arguments)?;
    let mut outcome = Ok(());
    for (number, game) in games.iter().enumerate() {
        if number > 0 && !arguments.json {
            output::result("\n");
        }
        if let Err(exit) =
            if arguments.review { review } else { answer }(game, &mut judge, arguments)
        {
            outcome = Err(Exit { code: exit.tell(), cause: None });
        }
    }
    outcome
}
