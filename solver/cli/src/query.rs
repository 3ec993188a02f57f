//! `pentago query`.

use std::io::Read;
use std::path::Path;

use fabric_cli::output;
use pentago_files::{FileError, Folder, Lookup, LookupError};
use pentago_game::{Board, Midsolve, Move};
use serde_json::json;

use crate::arguments::Query;
use crate::display::counted;
use crate::exit::{Exit, Outcome};
use crate::notation::{self, BEST_LINE, LINE_ENDS_EARLY, MOVES_NOT_RANKED, SIDES, VALUES};

/// Far more than any position or game takes.
const MOST_TEXT_BYTES: u64 = 64 << 10;

struct Choice {
    half_move: Move,
    next: Board,
    value: i8,
}

/// Values from a folder where it has them, and else from solving the board.
struct Judge {
    lookup: Option<Lookup>,
    threads: usize,
}

impl Judge {
    /// What the folder tells, or else what it lacks.
    fn look_up<T>(
        &mut self,
        ask: impl FnOnce(&mut Lookup) -> Result<T, LookupError>,
    ) -> Outcome<Result<T, String>> {
        match self.lookup.as_mut().map(ask) {
            Some(Err(LookupError::File(error))) => Err(error.into()),
            Some(found) => Ok(found.map_err(|lack| lack.to_string())),
            None => Ok(Err("no --dir is given".into())),
        }
    }

    /// Every move of a board, or else what is lacking to judge them.
    fn choices(&mut self, board: Board) -> Outcome<Result<Vec<Choice>, String>> {
        let moves = board.moves();
        let mut values = self.look_up(|lookup| {
            moves.iter().map(|&(_, next)| lookup.move_value(board, next)).collect()
        })?;
        if moves.is_empty() {
            values = Ok(Vec::new());
        } else if values.is_err()
            && let Some(solved) = Midsolve::new(board, self.threads)
        {
            let value = |&(_, next): &_| {
                solved.move_value(board, next).expect("a midsolve covers its board's moves")
            };
            values = Ok(moves.iter().map(value).collect());
        }
        let choice = |(&(half_move, next), value)| Choice { half_move, next, value };
        Ok(values.map(|values| moves.iter().zip(values).map(choice).collect()))
    }

    /// Best play from a board with these choices, as far as it can be judged.
    fn best_line(&mut self, choices: &[Choice]) -> Outcome<Vec<(Move, Board)>> {
        // A winner ends the game at once if it can, and a loser does not.
        let best = |choices: &[Choice]| {
            let rank = |choice: &&Choice| {
                (choice.value, choice.next.outcome().is_some() == (choice.value > 0))
            };
            choices.iter().rev().max_by_key(rank).map(|choice| (choice.half_move, choice.next))
        };
        let mut line = Vec::from_iter(best(choices));
        while let Some(&(_, board)) = line.last().filter(|(_, board)| board.outcome().is_none()) {
            match self.choices(board)? {
                Ok(choices) => line.extend(best(&choices)),
                Err(lack) => {
                    output::message(&format!("{LINE_ENDS_EARLY}, since {lack}"));
                    break;
                }
            }
        }
        Ok(line)
    }
}

fn read_text(source: impl Read, name: &Path) -> Outcome<String> {
    let text = std::io::read_to_string(source.take(MOST_TEXT_BYTES + 1))
        .map_err(|error| FileError::new(name, error))?;
    if text.len() as u64 > MOST_TEXT_BYTES {
        return Err(FileError::new(name, "it has more than 64 KiB, so it is no position").into());
    }
    Ok(text)
}

fn read_file(path: &Path) -> Outcome<String> {
    read_text(std::fs::File::open(path).map_err(|error| FileError::new(path, error))?, path)
}

fn read_board(words: &[String]) -> Outcome<Board> {
    let typed = words.join(" ");
    let path = Path::new(&typed);
    let as_typed = notation::read(&typed);
    let is_source = |word: &&String| *word == "-" || as_typed.is_err() && Path::new(word).is_file();
    let (source, board) = if typed == "-" {
        (
            "the standard input".into(),
            notation::read(&read_text(std::io::stdin(), "the standard input".as_ref())?),
        )
    } else if as_typed.is_err() && path.exists() {
        (format!("the text of {}", path.display()), notation::read(&read_file(path)?))
    } else if let Some(source) = words.iter().find(is_source) {
        return Err(Exit::wrong(format!(
            "`{}` gives a whole position, so it must stand alone: a query takes one board",
            source.escape_debug()
        )));
    } else if let Ok(board) = as_typed
        && path.is_file()
        && let Ok(Ok(saved)) = read_file(path).map(|text| notation::read(&text))
        && saved != board
    {
        return Err(Exit::wrong(format!(
            "`{typed}` is board {board}, and also a file that holds board {saved}. For the file, write ./{typed}. For \
             the board, write 0{board}"
        )));
    } else {
        (format!("`{}`", typed.escape_debug()), as_typed)
    };
    board.map_err(|cause| Exit::wrong(format!("{source} is no board: {cause}")))
}

fn word(value: i8) -> &'static str {
    VALUES[(value + 1) as usize]
}

fn who_moves(board: Board) -> String {
    let verb = if board.is_middle() { "turn" } else { "place" };
    format!("{} is to {verb}", SIDES[board.mover()])
}

fn verdict(board: Board, value: i8) -> String {
    match board.outcome() {
        Some(0) => "the game is over, and tied".into(),
        Some(value) => format!(
            "the game is over, and {} has won",
            SIDES[board.mover() ^ usize::from(value < 0)]
        ),
        None => format!("{}, and {} with perfect play", who_moves(board), word(value)),
    }
}

/// What it would take to know the value of a board that has too few stones.
fn advice(board: Board, lack: &str) -> String {
    let section = board.locate().section;
    let nodes: u64 = section.descendants().iter().flatten().map(|section| section.nodes()).sum();
    format!(
        "a board of {} stones needs a solved slice, and {lack}. From {} stones on, none is needed. To get it, solve section \
         {section}, which takes {}: `pentago plan {section}` gives the memory and the time",
        board.stones(),
        Midsolve::LEAST_STONES,
        counted(nodes, "node")
    )
}

fn describe(board: Board, value: i8, mut choices: Vec<Choice>, line: &[(Move, Board)]) -> String {
    let mut text = format!("{}{board}: {}\n", notation::draw(board), verdict(board, value));
    choices.sort_by_key(|choice| -choice.value);
    for Choice { half_move, next, value } in choices {
        text += &format!("  {:<5}  {next:>21}  {}\n", word(value), notation::name(half_move));
    }
    let Some(&(_, last)) = line.last() else { return text };
    text += &format!("\n{BEST_LINE}\n");
    for whole in line.chunk_by(|before, _| before.1.is_middle()) {
        let stones = whole[0].1.stones();
        let names: Vec<_> = whole.iter().map(|&(half_move, _)| notation::name(half_move)).collect();
        text += &format!("  {stones:>2}. {}: {}\n", SIDES[1 - stones % 2], names.join(", "));
    }
    if let Some(outcome) = last.outcome() {
        text += &format!("{last}: {}\n", verdict(last, outcome));
    }
    text
}

pub(crate) fn run(arguments: &Query) -> Outcome {
    let board = read_board(&arguments.board)?;
    if let Some(folder) = &arguments.dir {
        Folder::join(folder).check_exists()?;
    }
    let threads =
        arguments.threads.or(std::thread::available_parallelism().ok()).map_or(1, usize::from);
    let mut judge = Judge { lookup: arguments.dir.as_deref().map(Lookup::new), threads };
    let judged = judge.choices(board)?;
    let best = judged.iter().flatten().map(|choice| choice.value).max();
    let value = match board.outcome().or(best) {
        Some(value) => value,
        None => judge.look_up(|lookup| lookup.value(board))?.map_err(|lack| {
            if !arguments.json {
                output::result(&format!(
                    "{}{board}: {}\n",
                    notation::draw(board),
                    who_moves(board)
                ));
            }
            Exit::wrong(advice(board, &lack))
        })?,
    };
    let choices = judged.unwrap_or_else(|lack| {
        output::message(&format!("{MOVES_NOT_RANKED}, since {lack}"));
        Vec::new()
    });
    let line = if arguments.line { judge.best_line(&choices)? } else { Vec::new() };
    if !arguments.json {
        output::result(&describe(board, value, choices, &line));
        return Ok(());
    }
    let moves: Vec<_> = choices
        .iter()
        .map(|choice| json!({ "board": choice.next.to_string(), "value": choice.value }))
        .collect();
    let mut answer = json!({ "board": board.to_string(), "value": value, "moves": moves });
    if arguments.line {
        let step = |&(half_move, next): &(Move, Board)| json!({ "move": notation::name(half_move), "board": next.to_string() });
        answer["line"] = line.iter().map(step).collect();
    }
    output::result(&format!("{answer}\n"));
    Ok(())
}
