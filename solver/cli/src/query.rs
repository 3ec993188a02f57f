//! `pentago query`.

use std::path::Path;

use fabric_cli::output;
use pentago_files::{FileError, Lookup, LookupError};
use pentago_game::{Board, Move};
use serde_json::json;

use crate::exit::{Exit, Outcome};

const SIDES: [&str; 2] = ["black", "white"];
const QUADRANTS: [&str; 4] = ["lower left", "upper left", "lower right", "upper right"];

fn draw(board: Board) -> String {
    let row = |y: usize| {
        let half = |x: usize| {
            [x, x + 1, x + 2]
                .map(|x| board.stone(x, y).map_or(".", |side| ["X", "O"][side]))
                .join(" ")
        };
        format!(
            "{} {} | {}\n{}",
            y + 1,
            half(0),
            half(3),
            if y == 3 { "  ------+------\n" } else { "" }
        )
    };
    (0..6).rev().map(row).collect::<String>() + "  a b c   d e f    X is black, O is white\n\n"
}

fn name(half_move: Move) -> String {
    match half_move {
        Move::Place(x, y) => format!("place on {}{}", char::from(b'a' + x as u8), y + 1),
        Move::Left(q) => format!("turn {} anticlockwise", QUADRANTS[q]),
        Move::Right(q) => format!("turn {} clockwise", QUADRANTS[q]),
    }
}

fn word(value: i8) -> &'static str {
    ["loses", "ties", "wins"][(value + 1) as usize]
}

pub(crate) fn run(typed: &str, folder: &Path, as_json: bool) -> Outcome {
    let board = typed.parse::<Board>();
    let board = board
        .map_err(|cause| Exit::wrong(format!("`{}` is no board: {cause}", typed.escape_debug())))?;
    std::fs::read_dir(folder).map_err(|error| FileError::new(folder, error))?;
    let mut lookup = Lookup::new(folder);
    let value = lookup.value(board).map_err(Exit::wrong)?;
    let valued = board
        .moves()
        .into_iter()
        .map(|(half_move, next)| Ok((half_move, next, lookup.move_value(board, next)?)));
    let (mut moves, lack): (Vec<_>, _) = match valued.collect() {
        Ok(moves) => (moves, None),
        Err(LookupError::File(error)) => return Err(error.into()),
        Err(lack) => (Vec::new(), Some(format!("the moves are not ranked, since {lack}"))),
    };
    if as_json {
        let moves: Vec<_> = moves
            .iter()
            .map(|(_, next, value)| json!({ "board": next.to_string(), "value": value }))
            .collect();
        output::result(&format!("{}\n", json!({ "value": value, "moves": moves })));
    } else {
        let (side, verb) = (SIDES[board.mover()], if board.is_middle() { "turn" } else { "place" });
        let verdict = match board.outcome() {
            Some(0) => "the game is over, and tied".into(),
            Some(value) => format!(
                "the game is over, and {} has won",
                SIDES[board.mover() ^ usize::from(value < 0)]
            ),
            None => format!("{side} is to {verb}, and {} with perfect play", word(value)),
        };
        moves.sort_by_key(|&(.., value)| -value);
        let rows = moves.iter().map(|&(half_move, next, value)| {
            format!("  {:<5}  {next:>21}  {}\n", word(value), name(half_move))
        });
        output::result(&format!("{}{board}: {verdict}\n{}", draw(board), rows.collect::<String>()));
    }
    lack.inspect(|lack| output::message(lack));
    Ok(())
}
