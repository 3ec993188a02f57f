//! How boards and moves are written for players, and read from them.
//!
//! Every part of a text must be understood, since a part that is skipped may be the one that makes it another board. [`read_game`]
//! tells the form from the text's first line, and each form has its own file. [`list`] cuts a text of several boards apart.

mod answer;
mod diagram;
mod link;
mod list;
mod moves;
mod remarks;
mod spelling;
#[cfg(test)]
mod tests;

use pentago_game::{Board, BoardError, Move};

pub(crate) use answer::{BEST_LINE, LINE_ENDS_EARLY, MOVES_NOT_RANKED, VALUES};
pub(crate) use link::link;
pub(crate) use list::read_all;

/// The boards of a game, from the first that its text tells, and after each half of a move. There is at least one.
pub(crate) type Game = Vec<Board>;

pub(crate) const SIDES: [&str; 2] = ["black", "white"];
pub(crate) const QUADRANTS: [&str; 4] = ["lower left", "upper left", "lower right", "upper right"];
const LEGEND: &str = "X is black, O is white";
const SEVERAL_BOARDS: &str = "it holds several boards or games that run together. Give each its own line, or a game its own file";

pub(crate) fn draw(board: Board) -> String {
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
    let rows: String = (0..6).rev().map(row).collect();
    format!("{rows}  a b c   d e f    {LEGEND}\n\n")
}

pub(crate) fn who_moves(board: Board) -> String {
    let verb = if board.is_middle() { "turn" } else { "place" };
    format!("{} is to {verb}", SIDES[board.mover()])
}

pub(crate) fn name(half_move: Move) -> String {
    match half_move {
        Move::Place(x, y) => format!("place on {}{}", char::from(b'a' + x as u8), y + 1),
        Move::Left(q) => format!("turn {} anticlockwise", QUADRANTS[q]),
        Move::Right(q) => format!("turn {} clockwise", QUADRANTS[q]),
    }
}

/// Reads a board's number, a link, a diagram, moves from the empty board or from a number, or what `query` has printed.
/// The text is [normalized](normalize).
fn read_game(text: &str) -> Result<Game, String> {
    let (text, claim) = remarks::take_mover(text);
    let text = spelling::of_diagram(&text)?.unwrap_or(text);
    let text = text.trim();
    let mut game = if text.is_empty() {
        Err("it is empty".into())
    } else if is_number(text) {
        read_number(text).map(|board| vec![board])
    } else if let Some(linked) = link::read(text) {
        linked
    } else if let Some(plain) = without_separators(text) {
        Err(format!(
            "it is several boards, or one number in groups of digits. For that number, write {plain}"
        ))
    } else if text.starts_with('{') {
        answer::read_json(text).map(|board| vec![board])
    } else if let Some((drawing, after)) = answer::split(text) {
        answer::read(drawing, after).map(|board| vec![board])
    } else if diagram::is_diagram(text) {
        diagram::read(text).map(|board| vec![board])
    } else {
        moves::read(text)
    }?;
    claim.map_or(Ok(()), |claim| claim.apply(&mut game))?;
    Ok(game)
}

/// The text in lower case, with one kind of line end, no space but tabs and plain ones, and no comment.
fn normalize(text: &str) -> String {
    let text = text.trim_start_matches('\u{feff}').to_lowercase();
    // A word processor makes one letter of three dots.
    let text = text.replace('…', "...").replace("\r\n", "\n").replace('\r', "\n");
    let text = text.replace(|letter: char| letter.is_whitespace() && !"\n\t".contains(letter), " ");
    remarks::without_comments(&answer::without_notes(&text))
}

/// Whether the text is digits, with or without an `m`.
fn is_number(text: &str) -> bool {
    let digits = text.strip_suffix('m').unwrap_or(text).trim_end();
    !digits.is_empty() && digits.chars().all(|letter| letter.is_ascii_digit())
}

fn read_number(text: &str) -> Result<Board, String> {
    text.parse().map_err(|cause: BoardError| cause.to_string())
}

/// The plain form of a number that is written in groups of three digits.
fn without_separators(text: &str) -> Option<String> {
    let groups: Vec<_> = text.split([',', '.', '\'', '’', '_', ' ']).collect();
    let (first, rest) = groups.split_first()?;
    let is_grouped = (1..=3).contains(&first.len())
        && rest.iter().all(|group| group.trim_end_matches('m').len() == 3);
    Some(groups.concat()).filter(|plain| is_grouped && is_number(plain))
}
