//! Reading a text that may hold several boards.
//!
//! A text is one game if it can be. Otherwise it is cut into answers, paragraphs, lines or words, whichever gives only pieces that
//! look like whole boards. Moves never do, so a game with a slip in it is refused, and not taken for several.

use itertools::Itertools;

use super::{
    Game, LEGEND, answer, diagram, is_number, link, normalize, read_game, remarks, spelling,
    without_separators,
};

fn looks_like_a_board(piece: &str) -> bool {
    let (piece, _) = remarks::take_mover(piece);
    is_number(piece.trim())
        || link::read(piece.trim()).is_some()
        || spelling::of_diagram(&piece) != Ok(None)
        || piece.starts_with('{')
        || piece.contains(&LEGEND.to_lowercase())
        || diagram::is_diagram(&piece) && diagram::cell_count(&piece) >= 30
}

/// The ways to cut a text, the coarsest first.
fn cuts(text: &str) -> [Vec<String>; 4] {
    let is_blank = |line: &&str| line.trim_matches(' ').is_empty();
    let paragraphs = text.lines().chunk_by(is_blank);
    let words = text.split([' ', '\t', '\n', ',', ';']).map(|word| word.trim_matches('"'));
    [
        answer::cut(text),
        paragraphs
            .into_iter()
            .filter(|(is_blank, _)| !is_blank)
            .map(|(_, mut lines)| lines.join("\n"))
            .collect(),
        text.lines().filter(|line| !is_blank(line)).map(Into::into).collect(),
        words.filter(|word| !word.is_empty()).map(Into::into).collect(),
    ]
}

/// Every board or game of a text, in order. There is at least one.
pub(crate) fn read_all(text: &str) -> Result<Vec<Game>, String> {
    let text = normalize(text);
    let refusal = match read_game(&text) {
        Ok(game) => return Ok(vec![game]),
        Err(refusal) => refusal,
    };
    if let Some(grouped) = text
        .lines()
        .find(|line| !is_number(line.trim()) && without_separators(line.trim()).is_some())
        && let Err(refusal) = read_game(grouped)
    {
        return Err(refusal);
    }
    if link::read(text.trim()).is_some() {
        return Err(refusal);
    }
    let is_list = |pieces: &Vec<String>| {
        pieces.len() > 1 && pieces.iter().all(|piece| looks_like_a_board(piece))
    };
    let pieces = cuts(&text).into_iter().find(is_list).ok_or(refusal)?;
    let read = |(number, piece): (usize, &String)| {
        read_game(piece)
            .map_err(|cause| format!("in board {number} of its {}, {cause}", pieces.len()))
    };
    (1..).zip(&pieces).map(read).collect()
}
