//! Reading back what `query` has printed.
//!
//! An answer names many boards, and stands for the one that was asked about. As text it has these parts, in this order:
//!
//! 1. The drawing, which ends with the legend. It does not show whether a turn is still to come.
//! 2. The verdict, which starts with the board's number.
//! 3. A link, and a line for each move, which starts with its value.
//! 4. The best line: numbered moves, and the verdict on the board that they lead to.
//!
//! As JSON it has the number in `board`.

use pentago_game::Board;
use serde_json::Value;

use super::{LEGEND, SEVERAL_BOARDS, SIDES, diagram, is_number, read_number};

/// The words for the values −1, 0 and 1.
pub(crate) const VALUES: [&str; 3] = ["loses", "ties", "wins"];
pub(crate) const BEST_LINE: &str = "best line:";
pub(crate) const MOVES_NOT_RANKED: &str = "the moves are not ranked";
pub(crate) const LINE_ENDS_EARLY: &str = "the line ends early";

/// Leaves out what `query` prints to the standard error, which `2>&1` saves with an answer.
pub(super) fn without_notes(text: &str) -> String {
    let is_note = |line: &str| {
        [MOVES_NOT_RANKED, LINE_ENDS_EARLY, "error: "].iter().any(|note| line.starts_with(note))
    };
    text.lines().filter(|line| !is_note(line)).collect::<Vec<_>>().join("\n")
}

/// The number of the board that a line is the verdict on.
fn verdict_number(line: &str) -> Option<&str> {
    let (number, verdict) = line.trim().split_once(": ")?;
    let is_verdict = verdict.starts_with("the game is over")
        || SIDES.iter().any(|side| verdict.starts_with(&format!("{side} is to ")));
    (is_number(number) && is_verdict).then_some(number)
}

/// If the text is an answer, its drawing and what comes after that. Either may be empty.
pub(super) fn split(text: &str) -> Option<(&str, &str)> {
    if verdict_number(text.lines().next()?).is_some() {
        return Some(("", text));
    }
    text.split_once(&LEGEND.to_lowercase())
}

/// Cuts answers apart, where each drawing starts.
pub(super) fn cut(text: &str) -> Vec<String> {
    let lines: Vec<_> = text.trim().lines().collect();
    let is_top_row = |line: &str| line.starts_with("6 ") && line.contains(" | ");
    let answers = lines.chunk_by(|_, next| !is_top_row(next));
    answers
        .map(|lines| lines.join("\n"))
        .filter(|_| text.contains(&LEGEND.to_lowercase()))
        .collect()
}

fn stray(line: &str) -> String {
    if verdict_number(line).is_some() || diagram::is_diagram(line) {
        return SEVERAL_BOARDS.into();
    }
    format!(
        "`{}` follows a board that `query` has printed. To play on, put moves after the board's number",
        line.escape_debug()
    )
}

/// Checks that only the moves and the best line come after the verdict.
fn check_rest<'a>(lines: impl Iterator<Item = &'a str>) -> Result<(), String> {
    let is_choice =
        |line: &&str| VALUES.iter().chain(&["https:"]).any(|start| line.starts_with(start));
    let is_step = |line: &&str| line.split_once(". ").is_some_and(|(number, _)| is_number(number));
    let mut lines = lines.skip_while(is_choice).peekable();
    if lines.next_if_eq(&BEST_LINE).is_some() {
        while lines.next_if(is_step).is_some() {}
        lines.next_if(|line| verdict_number(line).is_some());
    }
    lines.next().map_or(Ok(()), |line| Err(stray(line)))
}

pub(super) fn read(drawing: &str, after: &str) -> Result<Board, String> {
    let mut lines = after.lines().map(str::trim).filter(|line| !line.is_empty());
    let first = lines.next();
    let number = match (first, first.and_then(verdict_number)) {
        (_, Some(number)) => number,
        (None, _) => return diagram::read(drawing),
        (Some("m"), _) => return check_rest(lines).and(diagram::read(&format!("{drawing} m"))),
        (Some(line), _) => return Err(stray(line)),
    };
    check_rest(lines)?;
    let board = read_number(number)?;
    if drawing.is_empty() {
        return Ok(board);
    }
    let drawn = diagram::read(&format!("{drawing}{}", if board.is_middle() { " m" } else { "" }))?;
    if drawn != board {
        return Err(format!(
            "it draws board {drawn}, and the line below names board {board}: remove one of the two"
        ));
    }
    Ok(board)
}

pub(super) fn read_json(text: &str) -> Result<Board, String> {
    let answers: Result<Vec<Value>, _> =
        serde_json::Deserializer::from_str(text).into_iter().collect();
    let answers = answers.map_err(|cause| format!("its JSON is damaged: {cause}"))?;
    let [answer] = &answers[..] else { return Err(SEVERAL_BOARDS.into()) };
    read_number(answer["board"].as_str().ok_or("its JSON has no string `board`")?)
}
