//! Reading a diagram: six rows of six cells.
//!
//! Rows run from the top and columns from the left, unless labels say otherwise. A row's label is a digit at either end of it.
//! The columns' labels are a line of the letters a to f.

use itertools::Itertools;
use pentago_game::Board;

use super::SEVERAL_BOARDS;

/// Black, white, and the ways to write an empty cell.
const CELLS: &str = "xo._·";
const COLUMNS: &str = "abcdef";
const ROWS: &str = "123456";

fn is_separator(letter: char) -> bool {
    letter.is_whitespace() || "|,;".contains(letter)
}

fn letters(line: &str) -> impl Iterator<Item = char> {
    line.chars().filter(|&letter| !is_separator(letter))
}

/// Whether a line is blank, or is a rule between quadrants.
fn is_rule(line: &str) -> bool {
    letters(line).all(|letter| "-+=".contains(letter))
}

/// If a line starts with the columns' labels, the x of each from the left.
fn column_labels(line: &str) -> Option<Vec<usize>> {
    let columns: Vec<_> = letters(line).map_while(|letter| COLUMNS.find(letter)).collect();
    Some(columns).filter(|columns| columns.len() == 6)
}

/// Whether the first row has more cells than other letters and digits.
pub(super) fn is_diagram(text: &str) -> bool {
    let first = text.lines().find(|line| !is_rule(line) && column_labels(line).is_none());
    let (cells, others): (Vec<_>, Vec<_>) =
        letters(first.unwrap_or_default()).partition(|&letter| CELLS.contains(letter));
    cells.len() > others.iter().filter(|letter| letter.is_alphanumeric()).count() + 1
}

pub(super) fn cell_count(text: &str) -> usize {
    text.matches(|letter| CELLS.contains(letter)).count()
}

struct Row {
    /// The y that its label gives.
    label: Option<usize>,
    cells: Vec<char>,
}

impl Row {
    fn read(line: &str) -> Result<Self, String> {
        let mut letters: Vec<_> = letters(line).collect();
        let label = |letter: Option<&char>| ROWS.find(*letter?);
        let left = label(letters.first()).inspect(|_| _ = letters.remove(0));
        let right = label(letters.last()).inspect(|_| _ = letters.pop());
        if let Some(stray) = letters.iter().find(|&&letter| !CELLS.contains(letter)) {
            return Err(format!(
                "`{}` is no cell: X is black, O is white, and a dot is empty",
                stray.escape_debug()
            ));
        } else if left.zip(right).is_some_and(|(left, right)| left != right) {
            return Err(format!("the row `{}` has two labels", line.trim().escape_debug()));
        }
        Ok(Self { label: left.or(right), cells: letters })
    }
}

/// On one line, a group of cells that spans two rows is a slip or a quadrant.
fn check_groups(line: &str) -> Result<(), String> {
    let mut before = 0;
    for group in line.split(is_separator) {
        let cells = group.chars().count();
        if cells < 36 && before % 6 + cells > 6 {
            return Err(format!("`{group}` runs past the end of a row, which has 6 cells"));
        }
        before += cells;
    }
    Ok(())
}

/// The x of each column, from the left.
fn read_columns(lines: &[&str]) -> Result<Vec<usize>, String> {
    if let Some(line) = lines.iter().find(|line| letters(line).count() > 6) {
        return Err(format!("`{}` is more than the columns' labels", line.trim().escape_debug()));
    }
    let labels: Vec<_> = lines.iter().filter_map(|line| column_labels(line)).unique().collect();
    match &labels[..] {
        [] => Ok((0..6).collect()),
        [columns] if columns.iter().all_unique() => Ok(columns.clone()),
        _ => Err("the labels of the columns must be a to f, each once and in one order".into()),
    }
}

/// The y of each row, from the top.
fn read_heights(rows: &[Row]) -> Result<Vec<usize>, String> {
    let labels: Vec<_> = rows.iter().filter_map(|row| row.label).collect();
    match labels.len() {
        0 => Ok((0..6).rev().collect()),
        6 if labels.iter().all_unique() => Ok(labels),
        _ => Err("the labels of the rows must be 1 to 6, each once".into()),
    }
}

/// An `m` after the diagram means that the turn is still to come.
pub(super) fn read(text: &str) -> Result<Board, String> {
    let before_m = text.trim_end().strip_suffix('m');
    let lines = before_m.unwrap_or(text).split(['\n', '/']).filter(|line| !is_rule(line));
    let (headings, lines): (Vec<_>, Vec<_>) = lines.partition(|line| column_labels(line).is_some());
    let rows: Vec<_> = lines.iter().map(|line| Row::read(line)).try_collect()?;
    let cells: Vec<_> = rows.iter().flat_map(|row| &row.cells).collect();
    if cells.len() > 36 && cells.len() % 36 == 0 {
        return Err(SEVERAL_BOARDS.into());
    }
    let is_ragged = |(_, row): &(usize, &Row)| rows.len() > 1 && row.cells.len() != 6;
    if let Some((number, row)) = (1..).zip(&rows).find(is_ragged) {
        return Err(format!(
            "row {number} from the top has {} cells, and a board has 6 in each",
            row.cells.len()
        ));
    } else if cells.len() != 36 {
        return Err(format!("the diagram has {} cells, and a board has 36", cells.len()));
    }
    let columns = read_columns(&headings)?;
    let heights = read_heights(&rows)?;
    if let [line] = lines[..] {
        check_groups(line)?;
    }
    let mut stones = [[None; 6]; 6];
    for ((&y, &x), &cell) in itertools::iproduct!(&heights, &columns).zip(cells) {
        stones[x][y] = "xo".find(cell);
    }
    Board::from_stones(|x, y| stones[x][y], before_m.is_some()).map_err(|cause| cause.to_string())
}
