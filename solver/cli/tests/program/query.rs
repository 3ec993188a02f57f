//! `pentago query`, against a forward search.

use std::path::Path;

use itertools::Itertools;
use pentago_files::Lookup;
use pentago_game::{Board, Midsolve, Search, Section};
use serde_json::{Value, json};

use crate::support::*;

/// Boards of each of the eight images of `80083443`'s standard form, in all turns.
fn boards() -> impl Iterator<Item = Board> {
    let root = "80083443".parse::<Section>().unwrap();
    let orders = ["80", "08", "34", "43"].into_iter().permutations(4);
    let images: Vec<Section> = orders
        .map(|order| order.concat().parse().unwrap())
        .filter(|image: &Section| image.standard() == root.standard())
        .collect();
    assert_eq!(images.len(), 8);
    images.into_iter().flat_map(|section| {
        (0..300).map(move |i: usize| {
            Board::new(
                section.board(section.shape().map(|len| (i * 7919 + len / 2) * (i + len) % len)),
            )
            .unwrap()
            .turned(i * 37 % 256)
        })
    })
}

fn query(run: &Run, board: &str) -> (Value, String) {
    let (code, output, errors) =
        pentago(run.home.path(), "", &["query", board, "--dir", "out", "--json"]);
    assert_eq!(code, Some(0), "{errors}");
    (serde_json::from_str(&output).unwrap(), errors)
}

#[test]
fn every_board_and_move_has_the_value_that_a_search_finds() {
    let run = solve("80083443 --level 1");
    let mut search = Search::default();
    let mut seen = [0; 3];
    let mut lookup = Lookup::new(&run.path(""));
    for board in boards().filter(|board| board.outcome().is_none()) {
        assert_eq!(lookup.value(board).unwrap(), search.value(board), "{board}");
        seen[(search.value(board) + 1) as usize] += 1;
    }
    assert!(seen.iter().all(|&count| count > 0), "{seen:?}");

    let whole = boards()
        .find(|&board| board.moves().iter().any(|next| search.value(next.1) < search.value(board)))
        .unwrap();
    let middle =
        whole.moves().into_iter().map(|next| next.1).find(|next| next.outcome().is_none()).unwrap();
    let finished = boards().find(|board| board.outcome().is_some()).unwrap();
    for (board, sign) in [(whole, 1), (middle, -1), (finished, 1)] {
        let moves: Vec<_> = board.moves().iter().map(|(_, next)| json!({ "board": next.to_string(), "value": sign * search.value(*next) })).collect();
        assert_eq!(
            query(&run, &format!(" {board} ")).0,
            json!({ "board": board.to_string(), "value": search.value(board), "moves": moves })
        );
    }
    has(&run.then(0, &format!("query {whole} --dir out")), "black is to place, and");
    has(&run.then(0, &format!("query {finished} --dir out")), "the game is over");

    std::fs::remove_file(run.path("slice-30.pentago.index")).unwrap();
    std::fs::remove_file(run.path("slice-31.pentago")).unwrap();
    let searched = |board: Board| search.value(board).into();
    let answers = [whole, middle].map(|board| query(&run, &board.to_string()).0["value"].clone());
    assert_eq!(answers, [whole, middle].map::<_, Value>(searched));
    has(&run.then(2, "query 0 --dir out"), "lacks slice 0");
    has(&run.then(2, "query 2 --dir out"), "is no board");
}

#[test]
fn a_midsolve_agrees_with_a_solved_slice_of_25_stones() {
    let run = solve("90090043 --level 1");
    let mut lookup = Lookup::new(&run.path(""));
    let section: Section = "90090043".parse().unwrap();
    let mut seen = [0; 3];
    for number in 0..40 {
        let board =
            Board::new(section.board([0, 0, 0, 7 * number])).unwrap().turned(number * 37 % 256);
        let solved = Midsolve::new(board, 2).unwrap();
        assert_eq!(solved.value(board), lookup.value(board).ok(), "{board}");
        for (_, next) in board.moves() {
            let value = lookup.move_value(board, next).unwrap();
            assert_eq!(solved.move_value(board, next), Some(value), "{board} to {next}");
            seen[(value + 1) as usize] += 1;
        }
    }
    assert!(seen[0] > 0 && seen[2] > 0, "{seen:?}");
}

#[test]
fn a_typed_position_needs_no_folder_and_its_best_line_can_be_played_back() {
    let home = tempfile::tempdir().unwrap();
    let ask = |arguments: &[&str]| pentago(home.path(), "", &[&["query"], arguments].concat());
    let (code, answer, errors) =
        ask(&["XO.XOX", "OXO..O", "OX..XO", "X.XO.O", "X.XOX.", "OO..X.", "--line"]);
    assert_eq!(code, Some(0), "{errors}");
    std::fs::write(home.path().join("saved.txt"), answer.replace('\n', "\r\n")).unwrap();
    assert_eq!(ask(&["saved.txt", "--line"]).1, answer);

    let verdicts: Vec<_> = answer
        .lines()
        .filter(|line| line.starts_with(char::is_numeric) && line.contains(':'))
        .collect();
    let (start, _) = verdicts[0].split_once(':').unwrap();
    let (_, line) = answer.split_once("best line:").unwrap();
    has(verdicts[1], "the game is over");
    has(&ask(&[start, &line.replace(verdicts[1], "")]).1, verdicts[1]);

    let (code, drawing, errors) = ask(&["place on c3, turn lower left clockwise"]);
    assert_eq!(code, Some(2));
    has(&drawing, "1 . . X | . . .");
    has(&errors, "solve section 10000000, which takes");
}

/// Runs `pentago query` in `home`. Its arguments are separated by spaces.
fn ask(home: &Path, arguments: &str) -> (Option<i32>, String, String) {
    pentago(home, "", &["query"].into_iter().chain(arguments.split(' ')).collect::<Vec<_>>())
}

#[test]
fn every_form_of_answer_is_read_back_as_the_board_that_was_asked_about() {
    let home = tempfile::tempdir().unwrap();
    let home = home.path();
    let whole: Board = "2770840505247926250".parse().unwrap();
    let middle = whole.moves().into_iter().find(|next| next.1.outcome().is_none()).unwrap().1;
    let finished = "1378166555056425847m";
    // The last two have too few stones for a value, so they are only drawn.
    for board in [&whole.to_string(), &middle.to_string(), finished, "81", "81m"] {
        let (_, plain, _) = ask(home, board);
        for flags in ["", " --line", " --json", " --json --line"] {
            let (_, answer, notes) = ask(home, &format!("{board}{flags}"));
            for saved in [answer.clone(), answer.replace('\n', "\r\n"), format!("{answer}{notes}")]
            {
                if answer.is_empty() {
                    continue;
                }
                std::fs::write(home.join("saved"), &saved).unwrap();
                let (_, again, errors) = ask(home, "saved");
                assert_eq!(again, plain, "{saved}{errors}");
                has(&again, &format!("{board}: "));
            }
            std::fs::write(home.join("saved"), answer.repeat(2)).unwrap();
            let (code, again, errors) = ask(home, "saved");
            assert!(code == Some(2) && again.is_empty(), "{again}");
            has(&errors, if answer.is_empty() { "empty" } else { "several boards" });
        }
    }
}

#[test]
fn arguments_that_could_mean_two_boards_are_refused() {
    let home = tempfile::tempdir().unwrap();
    for name in ["1", "game.txt"] {
        std::fs::write(home.path().join(name), "2770840505247926250").unwrap();
    }
    for (arguments, cause) in [
        ("2770840505247926250 1378158411798223270", "several boards"),
        ("- 2770840505247926250", "must stand alone"),
        ("game.txt game.txt", "must stand alone"),
        ("1", "write ./1"),
    ] {
        let (code, answer, errors) = ask(home.path(), arguments);
        assert!(code == Some(2) && answer.is_empty(), "{arguments}: {answer}");
        has(&errors, cause);
    }
    has(&ask(home.path(), "./1").1, "2770840505247926250: ");
}
