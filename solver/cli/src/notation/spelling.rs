//! The other ways to spell a diagram's cells, turned into `x`, `o` and dots.

use itertools::Itertools;

/// Each way has black, white, and then its empty cells.
const SPELLINGS: [&str; 5] = ["xo-–", "bw-–._·", "●○-–._·+", "⚫⚪-–._·➕", "120-–._·"];
const SEPARATORS: &str = " \t|,;/";

fn letters(line: &str) -> impl Iterator<Item = char> {
    line.chars().filter(|&letter| !SEPARATORS.contains(letter))
}

/// A spreadsheet saves an empty cell as an empty field.
fn with_empty_fields(line: &str) -> String {
    for separator in [',', ';', '\t'] {
        let fields: Vec<_> = line.split(separator).map(str::trim).collect();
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
pub(super) fn of_diagram(text: &str) -> Option<String> {
    let lines: Vec<_> =
        text.lines().map(|line| with_empty_fields(&line.replace('\u{fe0f}', ""))).collect();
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
