//! What people write beside a position: comments, and who is to move.

use itertools::Itertools;
use pentago_game::Board;

use super::{Game, SIDES, link};

/// A comment starts with a `#` at the start of a word, and runs to the end of its line. A line such as `#0,81m` is a link.
pub(super) fn without_comments(text: &str) -> String {
    let uncommented = |line| match str::trim(line).strip_prefix('#') {
        Some(history) if link::is_history(history) => Some(line),
        Some(_) => None,
        None => line.split(" #").next()?.split("\t#").next(),
    };
    text.lines().filter_map(uncommented).join("\n")
}

/// A remark such as `white to move`.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    side: usize,
    is_to_turn: bool,
}

/// The text without such a remark, and the remark. A verdict that `query` has printed is none, since that says `is to`.
pub(super) fn take_mover(text: &str) -> (String, Option<Claim>) {
    let sides = [(0, SIDES[0]), (1, SIDES[1]), (0, "x"), (1, "o")];
    for ((side, name), verb) in
        itertools::iproduct!(sides, ["move", "play", "place", "turn", "rotate"])
    {
        let Some((before, after)) = text.split_once(&format!("{name} to {verb}")) else { continue };
        if !before.ends_with(char::is_alphanumeric) {
            let rest = format!(
                "{}{}",
                before.trim_end_matches([' ', '(']),
                after.trim_start_matches([')', ':', '.', '!'])
            );
            return (rest, Some(Claim { side, is_to_turn: ["turn", "rotate"].contains(&verb) }));
        }
    }
    (text.into(), None)
}

impl Claim {
    /// Checks the game's last board. A lone board learns that its turn is still to come.
    pub(super) fn apply(self, game: &mut Game) -> Result<(), String> {
        if let [board] = &mut game[..]
            && self.is_to_turn
        {
            *board = Board::from_stones(|x, y| board.stone(x, y), true)
                .map_err(|cause| cause.to_string())?;
        }
        let board = game[game.len() - 1];
        if board.mover() == self.side && (board.is_middle() || !self.is_to_turn) {
            return Ok(());
        }
        Err(format!(
            "it says that {} is to move, but after {} stones {}. Black moves first",
            SIDES[self.side],
            board.stones(),
            super::who_moves(board)
        ))
    }
}
