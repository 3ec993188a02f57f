//! Reading a list of moves, which starts from the empty board or from a board's number.
//!
//! Small numbers are both boards and move numbers: 1 is the board with a black stone on a1. A number before the first move is
//! taken for a move number if it is 0 or 1, or if it is small and has a move number's punctuation, as `19.` has.
//!
//! Move numbers and players' names place no stone. They are checked against the moves, which finds a game that has lost a
//! line, two games in one text, and a game that white has opened.

use itertools::Itertools;
use pentago_game::{Board, Move};

use super::{Game, QUADRANTS, SEVERAL_BOARDS, SIDES, is_number, name, read_number};

/// The number of the last turn, in a game that numbers both halves of each move.
const LAST_MOVE_NUMBER: usize = 72;
const PUNCTUATION: [char; 2] = ['.', ')'];

fn move_number(word: &str) -> Option<usize> {
    word.trim_end_matches(PUNCTUATION).parse().ok().filter(|&number| number <= LAST_MOVE_NUMBER)
}

/// Whether the first word is the board that the moves start from.
fn starts_with_board(words: &[&str]) -> bool {
    let Some(first) = words.first() else { return false };
    let digits = first.trim_end_matches(PUNCTUATION);
    let Some(second) = words.get(1) else { return is_number(digits) };
    match move_number(first) {
        // Only white's first move can follow board 1.
        Some(1) => move_number(second) == Some(2),
        Some(number) => move_number(second).is_some() || number > 0 && digits == *first,
        None => is_number(digits),
    }
}

/// A game, as far as it has been read.
struct Reading {
    board: Board,
    /// The boards before it.
    earlier: Game,
    /// The board whose number stands before the moves.
    start: Option<Board>,
    last_number: Option<usize>,
}

impl Reading {
    /// Numbers may count stones, pairs of moves or halves of moves.
    fn check_number(&mut self, number: usize) -> Result<(), String> {
        let stones = self.board.stones();
        let is_middle = self.board.is_middle();
        let stone = stones + usize::from(!is_middle);
        let fits = match (self.last_number, self.start) {
            (Some(last), _) => number == last + 1 || number == stone || is_middle && number == last,
            (None, Some(start)) => {
                self.board == start && [1, stone, stone.div_ceil(2)].contains(&number)
            }
            (None, None) => number == stone || stones == 0 && number == 0,
        };
        if !fits && stones == 0 {
            return Err(format!(
                "it starts with move {number}: give the earlier moves, or the board's number, before it"
            ));
        } else if !fits {
            return Err(format!(
                "after stone {stones}, move number {number} is out of order: a move is missing, or there are several games"
            ));
        }
        self.last_number = Some(number);
        Ok(())
    }

    fn check_player(&self, player: &str) -> Result<(), String> {
        let mover = SIDES[self.board.mover()];
        if player == mover {
            return Ok(());
        }
        Err(format!(
            "after stone {}, it names {player}, and {mover} is to move. Black moves first",
            self.board.stones()
        ))
    }

    fn play(&mut self, half_move: Move) -> Result<(), String> {
        let board = self.board;
        if let Some((_, next)) = board.moves().into_iter().find(|(legal, _)| *legal == half_move) {
            self.earlier.push(board);
            self.board = next;
            return Ok(());
        }
        let cause = match half_move {
            _ if board.outcome().is_some() => "the game is over",
            Move::Place(..) if board.is_middle() => "a quadrant must be turned first",
            Move::Place(..) => "that cell is taken",
            Move::Left(_) | Move::Right(_) => "a stone must be placed first",
        };
        Err(format!(
            "after stone {}, `{}` cannot be played: {cause}",
            board.stones(),
            name(half_move)
        ))
    }
}

/// Other words for the same, and a space after the full stop of a move number.
const SYNONYMS: [(&str, &str); 12] = [
    ("counter-", "counter"),
    ("counter ", "counter"),
    ("anti-", "anti"),
    ("anti ", "anti"),
    ("top", "upper"),
    ("bottom", "lower"),
    ("rotate", "turn"),
    ("twist", "turn"),
    ("quadrant", ""),
    (":", "."),
    (".", ". "),
    (")", ") "),
];

pub(super) fn read(text: &str) -> Result<Game, String> {
    let text =
        SYNONYMS.iter().fold(text.to_owned(), |text, (typed, meant)| text.replace(typed, meant));
    let words: Vec<_> = text
        .split(|letter: char| letter.is_whitespace() || ",;-".contains(letter))
        .filter(|word| !word.trim_end_matches(PUNCTUATION).is_empty())
        .collect();
    let has_start = starts_with_board(&words);
    let mut words = words.iter().map(|word| word.trim_end_matches(PUNCTUATION)).peekable();
    let start = words.next_if(|_| has_start).map(read_number).transpose()?;
    let board = start.map_or_else(|| read_number("0"), Ok)?;
    let mut game = Reading { board, earlier: Game::new(), start, last_number: None };
    while let Some(word) = words.next() {
        let is_before_move = words.peek().is_some_and(|next| !is_number(next));
        match (word.as_bytes(), move_number(word)) {
            (&[column @ b'a'..=b'f', row @ b'1'..=b'6'], _) => {
                game.play(Move::Place((column - b'a').into(), (row - b'1').into()))?;
            }
            (b"lower" | b"upper", _) => game.play(read_turn(word, &mut words)?)?,
            (b"black" | b"white", _) => game.check_player(word)?,
            (b"place" | b"on" | b"at" | b"turn" | b"the", _) => {}
            (_, Some(number)) if is_before_move => game.check_number(number)?,
            (_, Some(number)) => {
                return Err(format!(
                    "no move follows `{number}`: it holds several boards, or a game that is cut short"
                ));
            }
            _ if is_number(word) => return Err(SEVERAL_BOARDS.into()),
            _ => {
                return Err(format!(
                    "`{}` is no part of a number, a diagram or a move, such as `place on a1, turn upper left clockwise`",
                    word.escape_debug()
                ));
            }
        }
    }
    if !has_start && game.board.stones() == 0 {
        return Err("it names no board and no move".into());
    }
    Ok([game.earlier, vec![game.board]].concat())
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
