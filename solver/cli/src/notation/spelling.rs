//! The other ways to spell a diagram's cells, turned into `x`, `o` and dots.

use itertools::Itertools;

/// Each way has black, white, and then its empty cells.
const SPELLINGS: [&str; 5] = ["xo-–", "bw-–._·", "●○-–._·+", "⚫⚪-–._·➕", "120-–._·"];
const SEPARATORS: &str = " \t|,;/";

fn letters(line: &str) -> impl Iterator<Item = char> {
    line.chars().filter(|&letter| !SEPARATORS.contains(letter))
}

/// A spreadsheet saves an empty cell as an empty field. It may quote each field, and may end a row with a separator.
fn with_empty_fields(line: &str, ends_in_separator: bool) -> String {
    for separator in [',', ';', '\t'] {
        let mut fields: Vec<_> =
            line.split(separator).map(|field| field.trim().trim_matches('"')).collect();
        if ends_in_separator {
            fields.pop();
        }
        if (6..=7).contains(&fields.len()) && fields.iter().all(|field| field.chars().count() <= 1)
        {
            let (label, cells) = fields.split_at(fields.len() - 6);
            return label
                .iter()
                .chain(cells.iter().map(|cell| if cell.is_empty() { &"." } else { cell }))
                .join(" ");
        }
    }
    line.into()
}

/// The line in the usual spelling, if it is rows in this one. A row of seven letters starts with its label.
fn respell(line: &str, spelling: &str) -> Option<String> {
    let (line, m) = line.trim_end().strip_suffix('m').map_or((line, ""), |line| (line, " m"));
    let count = letters(line).count();
    let (label, row) = if count == 7 { line.trim_start().split_at_checked(1)? } else { ("", line) };
    let cell = |letter: char| match spelling.chars().position(|known| known == letter) {
        Some(side @ (0 | 1)) => Some(['x', 'o'][side]),
        Some(_) => Some('.'),
        None => (SEPARATORS.contains(letter) || "._·".contains(letter)).then_some(letter),
    };
    let row: String = row.chars().map(cell).collect::<Option<_>>()?;
    [6, 7, 36].contains(&count).then(|| format!("{label}{row}{m}"))
}

/// The text as a diagram in the usual spelling, if it has six rows in any.
pub(super) fn of_diagram(text: &str) -> Result<Option<String>, String> {
    let text = text.replace('\u{fe0f}', "");
    let every_row_ends_in_separator = text.lines().all(|line| {
        line.trim_end_matches(' ').ends_with([',', ';', '\t']) || line.trim().is_empty()
    });
    match (respelled(&text, false), respelled(&text, true).filter(|_| every_row_ends_in_separator)) {
 (Some(first), Some(second)) if letters(&first).ne(letters(&second)) => Err("its rows have seven fields, of which the first and the last are empty. Remove the column that is no part of the board".into()),
 (first, second) => Ok(first.or(second)),
}
}

fn respelled(text: &str, rows_end_in_separator: bool) -> Option<String> {
    let lines: Vec<_> =
        text.lines().map(|line| with_empty_fields(line, rows_end_in_separator)).collect();
    let is_dashes = |line: &str| letters(line).all(|letter| "-+".contains(letter));
    // Six dashes are an empty row, unless there are six rows without them.
    for (spelling, dashes_are_rows) in itertools::iproduct!(SPELLINGS, [false, true]) {
        let rows: Vec<_> = lines
            .iter()
            .map(|line| respell(line, spelling).filter(|_| dashes_are_rows || !is_dashes(line)))
            .collect();
        let cells = rows.iter().flatten().flat_map(|row| row.matches(['x', 'o', '.', '_', '·']));
        if cells.count() == 36 {
            return Some(
                rows.into_iter()
                    .zip(&lines)
                    .map(|(row, line)| row.unwrap_or(line.clone()))
                    .join("\n"),
            );
        }
    }
    None
}
