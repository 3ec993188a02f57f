//! The boards that a query names: typed, in files, or on the standard input.

use std::io::Read;
use std::path::Path;

use pentago_files::FileError;

use crate::exit::{Exit, Outcome};
use crate::notation::{self, Game};

/// It holds 50,000 boards.
const MOST_TEXT_BYTES: u64 = 1 << 20;

fn read_text(source: impl Read, name: &Path) -> Outcome<String> {
    let mut bytes = Vec::new();
    source
        .take(MOST_TEXT_BYTES + 1)
        .read_to_end(&mut bytes)
        .map_err(|error| FileError::new(name, error))?;
    if bytes.len() as u64 > MOST_TEXT_BYTES {
        return Err(FileError::new(
            name,
            "it has more than 1 MiB, which is the most that a query reads",
        )
        .into());
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
}

fn read_file(path: &Path) -> Outcome<String> {
    read_text(std::fs::File::open(path).map_err(|error| FileError::new(path, error))?, path)
}

fn games_in(source: &str, text: &str) -> Outcome<Vec<Game>> {
    notation::read_all(text).map_err(|cause| Exit::wrong(format!("{source} is no board: {cause}")))
}

/// Whether a text that is no board is more like the name of a file.
fn is_like_a_path(typed: &str) -> bool {
    let has_extension =
        typed.rsplit_once('.').is_some_and(|(_, end)| ["txt", "csv", "tsv", "json"].contains(&end));
    has_extension || typed.starts_with(['/', '~']) || typed.starts_with("./") && typed.len() < 36
}

fn read_one(typed: &str) -> Outcome<Vec<Game>> {
    if typed == "-" {
        let source = "the standard input";
        return games_in(source, &read_text(std::io::stdin(), source.as_ref())?);
    }
    let path = Path::new(typed);
    let from_file = || games_in(&format!("the text of {}", path.display()), &read_file(path)?);
    match games_in(&format!("`{}`", typed.escape_debug()), typed) {
        Err(_) if path.exists() || is_like_a_path(typed) => from_file(),
        Ok(games) if path.is_file() && from_file().is_ok_and(|saved| saved != games) => {
            Err(Exit::wrong(format!(
                "`{typed}` is a board, and also a file that holds another. For the file, write ./{typed}. For the board, write 0{typed}"
            )))
        }
        games => games,
    }
}

/// The arguments are one text, unless that is no board and some of them name files.
pub(super) fn read(arguments: &[String]) -> Outcome<Vec<Game>> {
    let typed = arguments.join(" ");
    let is_source =
        |word: &String| word == "-" || Path::new(word).is_file() || is_like_a_path(word);
    if Path::new(&typed).exists()
        || !arguments.iter().any(is_source)
        || notation::read_all(&typed).is_ok()
    {
        return read_one(&typed);
    }
    Ok(arguments.iter().map(|word| read_one(word)).collect::<Outcome<Vec<_>>>()?.concat())
}
