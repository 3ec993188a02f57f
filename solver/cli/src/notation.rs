//! How boards and moves are written for players, and read from them.

use itertools::Itertools;
use pentago_game::{Board, Move};

pub(crate) const SIDES: [&str; 2] = ["black", "white"];
const QUADRANTS: [&str; 4] = ["lower left", "upper left", "lower right", "upper right"];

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
    (0..6).rev().map(row).collect::<String>() + "  a b c   d e f    X is black, O is white\n\n"
}

pub(crate) fn name(half_move: Move) -> String {
    match half_move {
        Move::Place(x, y) => format!("place on {}{}", char::from(b'a' + x as u8), y + 1),
        Move::Left(q) => format!("turn {} anticlockwise", QUADRANTS[q]),
        Move::Right(q) => format!("turn {} clockwise", QUADRANTS[q]),
    }
}

/// Reads a board's number, a diagram or a drawing, or moves from the empty board or from a number.
pub(crate) fn read(text: &str) -> Result<Board, String> {
    let text = text.trim_start_matches('\u{feff}').trim().to_lowercase();
    let first_line = text.lines().find(|line| !is_heading(line)).unwrap_or_default();
    let count =
        |letters: &str| first_line.chars().filter(|&letter| letters.contains(letter)).count();
    if text.is_empty() {
        Err("it is empty".into())
    } else if text.trim_end_matches('m').trim_end().chars().all(|letter| letter.is_ascii_digit()) {
        text.parse().map_err(|cause: pentago_game::BoardError| cause.to_string())
    } else if count(CELLS)
        > first_line.chars().filter(char::is_ascii_alphabetic).count() - count("xo") + 1
    {
        read_diagram(&text)
    } else {
        read_moves(&text)
    }
}

/// Black, white, and the ways to write an empty cell.
const CELLS: &str = "xo._·";

/// Whether a line names the columns, or is a rule between quadrants.
fn is_heading(line: &str) -> bool {
    let letters: String =
        line.chars().filter(|letter| !letter.is_whitespace() && *letter != '|').collect();
    letters.starts_with("abcdef") || letters.chars().all(|letter| "-+=".contains(letter))
}

fn read_diagram(text: &str) -> Result<Board, String> {
    // In what `query` prints, the legend ends the drawing, and the verdict after it tells of a turn that is to come.
    let (drawing, after) = text.split_once("x is black").unwrap_or((text, ""));
    let (drawing, is_middle) = match drawing.trim_end().strip_suffix('m') {
        Some(drawing) => (drawing, true),
        None => (drawing, after.contains("is to turn") || after.contains("m: ")),
    };
    let mut rows = Vec::new();
    let lines = drawing.split(['\n', '/']).filter(|line| !is_heading(line));
    for line in lines.map(|line| line.trim().trim_matches(['1', '2', '3', '4', '5', '6'])) {
        // A word processor makes one letter of three dots.
        let line = line.replace('…', "...");
        let row: Vec<_> = line
            .chars()
            .filter(|letter| !letter.is_whitespace() && !"|,".contains(*letter))
            .collect();
        if let Some(stray) = row.iter().find(|&&letter| !CELLS.contains(letter)) {
            return Err(format!(
                "`{}` is no cell: X is black, O is white, and a dot is empty",
                stray.escape_debug()
            ));
        }
        rows.push(row);
    }
    if let Some((number, row)) = (1..).zip(&rows).find(|(_, row)| rows.len() > 1 && row.len() != 6)
    {
        return Err(format!(
            "row {number} from the top has {} cells, and a board has 6 in each",
            row.len()
        ));
    }
    let cells = rows.concat();
    if cells.len() != 36 {
        return Err(format!("the diagram has {} cells, and a board has 36", cells.len()));
    }
    let stone = |x: usize, y: usize| "xo".find(cells[6 * (5 - y) + x]);
    Board::from_stones(stone, is_middle).map_err(|cause| cause.to_string())
}

fn read_moves(text: &str) -> Result<Board, String> {
    let text = text.replace("counter-", "counter").replace("anti-", "anti");
    let mut words = text
        .split(|letter: char| letter.is_whitespace() || ",;:-".contains(letter))
        .filter(|word| !word.is_empty())
        .peekable();
    let start = words
        .next_if(|word| word.trim_end_matches('m').chars().all(|letter| letter.is_ascii_digit()));
    let mut board = start.unwrap_or("0").parse::<Board>().map_err(|cause| cause.to_string())?;
    // Moves may be numbered, and may name their players.
    let is_filler = |word: &str| {
        ["place", "on", "turn", "black", "white"].contains(&word)
            || word.chars().all(|letter| letter.is_ascii_digit())
    };
    let mut words =
        words.map(|word| word.trim_end_matches(['.', ')'])).filter(|word| !is_filler(word));
    while let Some(word) = words.next() {
        let half_move = match word.as_bytes() {
            &[column @ b'a'..=b'f', row @ b'1'..=b'6'] => {
                Move::Place((column - b'a').into(), (row - b'1').into())
            }
            b"lower" | b"upper" => read_turn(word, &mut words)?,
            _ => {
                return Err(format!(
                    "`{}` is no part of a number, a diagram or a move, such as `place on a1, turn upper left clockwise`",
                    word.escape_debug()
                ));
            }
        };
        board = play(board, half_move)?;
    }
    Ok(board)
}

fn read_turn<'a>(half: &str, words: &mut impl Iterator<Item = &'a str>) -> Result<Move, String> {
    let rest: Vec<_> = words.take(2).collect();
    let quadrant = QUADRANTS
        .iter()
        .position(|&name| name == format!("{half} {}", rest.first().unwrap_or(&"")));
    match (quadrant, rest.get(1).copied()) {
        (Some(q), Some("clockwise" | "cw")) => Ok(Move::Right(q)),
        (Some(q), Some("anticlockwise" | "counterclockwise" | "ccw")) => Ok(Move::Left(q)),
        _ => Err(format!(
            "`{half} {}` is no turn: that is a quadrant and a direction, such as `upper left clockwise`",
            rest.iter().join(" ").escape_debug()
        )),
    }
}

fn play(board: Board, half_move: Move) -> Result<Board, String> {
    if let Some((_, next)) = board.moves().into_iter().find(|(legal, _)| *legal == half_move) {
        return Ok(next);
    }
    let cause = match half_move {
        _ if board.outcome().is_some() => "the game is over",
        Move::Place(..) if board.is_middle() => "a quadrant must be turned first",
        Move::Place(..) => "that cell is taken",
        Move::Left(_) | Move::Right(_) => "a stone must be placed first",
    };
    Err(format!("after stone {}, `{}` cannot be played: {cause}", board.stones(), name(half_move)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const DIAGRAM: &str = "XO.XO.\n.XO..O\nOX..X.\n..XO.O\nX..OX.\nO...X.";

    #[test]
    fn a_diagram_is_read_as_people_type_and_save_it() {
        let board = read(DIAGRAM).unwrap();
        assert_eq!((board.stone(0, 5), board.stone(0, 0), board.stones()), (Some(0), Some(1), 18));
        for typed in [
            DIAGRAM.replace('\n', " "),
            DIAGRAM.replace('\n', "/").to_lowercase(),
            DIAGRAM.replace("...", "…"),
            format!("\u{feff}\r\n{}\r\n\r\n", DIAGRAM.replace('\n', "\r\n").replace('.', "_")),
            DIAGRAM.chars().join("\u{a0}"),
            draw(board),
            format!("{}{board}: black is to place, and wins with perfect play", draw(board)),
        ] {
            assert_eq!(read(&typed), Ok(board), "{typed}");
        }
        let middle = read(&format!("{DIAGRAM} m")).unwrap();
        assert!(middle.is_middle());
        assert_eq!(read(&format!("{}{middle}: white is to turn", draw(middle))), Ok(middle));
    }

    #[test]
    fn moves_are_read_as_they_are_printed_and_as_they_are_shortened() {
        for typed in [
            "place on a1, turn lower left anticlockwise",
            "1. black: Place on A1; turn lower-left counter-clockwise.\r\n",
            "a1 lower left ccw",
            "1m turn lower left anticlockwise",
        ] {
            assert_eq!(read(typed).map(|board| board.to_string()), Ok("729".into()), "{typed}");
        }
    }

    #[test]
    fn what_is_wrong_with_a_position_is_named() {
        for (typed, cause) in [
            (&DIAGRAM[..DIAGRAM.len() - 1], "row 6 from the top has 5 cells"),
            (&DIAGRAM[7..], "has 30 cells"),
            (&DIAGRAM.replacen('O', "0", 1), "`0` is no cell"),
            (&DIAGRAM.replacen('O', "X", 1), "10 black and 8 white stones cannot occur"),
            ("a1 b1", "after stone 1, `place on b1` cannot be played: a quadrant must be turned"),
            ("b2 lower left cw b2", "that cell is taken"),
            ("lower left cw", "a stone must be placed first"),
            ("a1 lower middle cw", "`lower middle cw` is no turn"),
            ("a7", "`a7` is no part"),
            (" ", "empty"),
        ] {
            let error = read(typed).unwrap_err();
            assert!(error.contains(cause), "{typed}: {error}");
        }
    }
}
