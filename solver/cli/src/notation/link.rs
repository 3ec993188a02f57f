//! The links of perfect-pentago.net, as in `https://perfect-pentago.net/#0,81m,81`. After the `#` come the boards of a game.

use itertools::Itertools;
use pentago_game::Board;

use super::{Game, is_number, read_number};

const SITE: &str = "https://perfect-pentago.net/";

pub(crate) fn link(game: &[Board]) -> String {
    format!("{SITE}#{}", game.iter().join(","))
}

/// Whether the text is numbers, with only a comma between each two.
pub(super) fn is_history(text: &str) -> bool {
    !text.contains(char::is_whitespace) && text.split(',').all(is_number)
}

fn read_history(history: &str) -> Result<Game, String> {
    let game: Game = history.split(',').map(read_number).try_collect()?;
    let leads_on =
        |&(board, next): &(&Board, &Board)| board.moves().iter().any(|(_, after)| after == next);
    match game.iter().tuple_windows().find(|pair| !leads_on(pair)) {
        Some((board, next)) => Err(format!("no move leads from board {board} to board {next}")),
        None => Ok(game),
    }
}

/// The game of a link, or of its last part. Numbers with no `#` before them are one only if they are a game's.
pub(super) fn read(text: &str) -> Option<Result<Game, String>> {
    let text = text.trim_matches(['<', '>']).replace("%2c", ",");
    let (site, history) = text.split_once('#').unwrap_or((&text, ""));
    if is_history(&text) {
        return read_history(&text).ok().map(Ok);
    }
    let is_site = site.contains("perfect-pentago.")
        && !site.starts_with('{')
        && !text.contains(char::is_whitespace);
    match history {
        "" if is_site => Some(read_history("0")),
        _ if is_history(history) && (is_site || site.is_empty()) => Some(read_history(history)),
        _ => is_site.then(|| Err("the link is damaged: after its `#` come numbers of boards, with commas between them".into())),
    }
}
