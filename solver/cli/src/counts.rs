//! `pentago counts`.

use std::path::Path;

use fabric_cli::output;
use indicatif::HumanCount;
use pentago_files::{Entry, FileError, Folder, read_counts};

use crate::display::table;
use crate::exit::Outcome;

fn row(folder: &Folder, slice: usize) -> Outcome<[String; 6]> {
    let path = folder.file(Entry::Counts, slice);
    let counts = read_counts(&path)?;
    let [mut positions, mut black, mut white] = [0u64; 3];
    for (section, wins) in &counts {
        positions += section.positions();
        black = black.saturating_add(wins.black);
        white = white.saturating_add(wins.white);
    }
    let tied = positions.checked_sub(black.saturating_add(white));
    let tied =
        tied.ok_or_else(|| FileError::new(&path, "it counts more wins than there are positions"))?;
    Ok([slice as u64, counts.len() as u64, positions, black, white, tied]
        .map(|count| HumanCount(count).to_string()))
}

pub(crate) fn run(path: &Path) -> Outcome {
    let folder = Folder::join(path);
    folder.check_exists()?;
    let mut slices = folder.list(Entry::Counts)?;
    if slices.is_empty() {
        return Err(FileError::new(path, "it holds no counts-N.npy, which a solve writes").into());
    }
    slices.sort_unstable();
    let rows: Vec<_> =
        slices.into_iter().map(|slice| row(&folder, slice)).collect::<Outcome<_>>()?;
    output::result(&table(
        ["slice", "sections", "positions", "black wins", "white wins", "tied"],
        rows,
    ));
    Ok(())
}
