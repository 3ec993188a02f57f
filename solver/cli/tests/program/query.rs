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
        let (answer, _) = query(&run, &format!(" {board} "));
        let figures = |entry: &Value| json!([entry["board"], entry["value"]]);
        assert_eq!(figures(&answer), json!([board.to_string(), search.value(board)]));
        assert_eq!(answer["mover"], ["black", "white"][board.mover()]);
        let moves = answer["moves"].as_array().unwrap();
        let expected = board
            .moves()
            .into_iter()
            .map(|(_, next)| json!([next.to_string(), sign * search.value(next)]));
        assert!(moves.iter().map(figures).eq(expected), "{answer}");
        assert!(moves.iter().map(|entry| entry["move"].as_str().unwrap()).all_unique());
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
        let solved = Midsolve::new(board, 2, u64::MAX, |_| {}).unwrap();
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
    has(&errors, "perfect-pentago.net/#729 has its value");
    has(&errors, "Slices 0 to 18 are published");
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
            let twice = if answer.is_empty() { String::new() } else { format!("{plain}\n{plain}") };
            assert_eq!(ask(home, "saved").1, twice);
        }
    }
}

#[test]
fn many_boards_get_an_answer_each_from_arguments_and_files_of_any_encoding() {
    let home = tempfile::tempdir().unwrap();
    let home = home.path();
    let [open, finished] = ["2770840505247926250", "1378166555056425847m"];
    let utf16: Vec<_> = format!("\u{feff}{open}\r\n81\r\n{finished}\r\n")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    std::fs::write(home.join("list.txt"), utf16).unwrap();
    std::fs::write(home.join("1"), open).unwrap();
    let boards = |arguments: &str| {
        let (code, answers, _) = ask(home, &format!("{arguments} --json"));
        let board = |line| {
            serde_json::from_str::<Value>(line).unwrap()["board"].as_str().unwrap().to_owned()
        };
        (code.unwrap(), answers.lines().map(board).join(" "))
    };
    assert_eq!(boards(&format!("{open} {finished}")), (0, format!("{open} {finished}")));
    assert_eq!(boards("list.txt ./1"), (2, format!("{open} {finished} {open}")));
    for (arguments, cause) in
        [("1", "write ./1"), ("nofile.txt", "No such file"), ("81 --review", "needs the moves")]
    {
        let (code, answer, errors) = ask(home, arguments);
        assert!(code == Some(2) && answer.is_empty(), "{arguments}: {answer}");
        has(&errors, cause);
    }
}

#[test]
fn a_review_names_the_last_mistake_of_the_loser() {
    let home = tempfile::tempdir().unwrap();
    let mut search = Search::default();
    let mut named = 0;
    for (number, start) in boards().filter(|board| board.outcome().is_none()).take(40).enumerate() {
        let mut game = vec![start];
        while let moves @ [_, ..] = &game[game.len() - 1].moves()[..] {
            game.push(moves[(7 * number + game.len()) % moves.len()].1);
        }
        let mut for_black = |board: Board| search.value(board) * [1, -1][board.mover()];
        let result = for_black(game[game.len() - 1]);
        let last_change =
            game.iter().rfind(|&&board| for_black(board) != result).filter(|_| result != 0);
        let (code, answer, errors) =
            ask(home.path(), &format!("#{} --review --json", game.iter().join(",")));
        assert_eq!(code, Some(0), "{errors}");
        let losing = serde_json::from_str::<Value>(&answer).unwrap()["losing_move"].take();
        let stone = last_change.map(|board| board.stones() + usize::from(!board.is_middle()));
        assert_eq!(losing["number"], json!(stone), "{answer}");
        if let Some(stone) = stone {
            has(
                &ask(home.path(), &format!("{} --review", game.iter().join(","))).1,
                &format!("lost the game at move {stone}: "),
            );
            named += 1;
        }
    }
    assert!(named > 0);
}

#[test]
fn a_move_that_wins_at_once_is_marked_and_comes_first() {
    let home = tempfile::tempdir().unwrap();
    let (_, answer, _) = ask(home.path(), "XXXX.O OXOOXO XOXOOX OOXX.O XOOX.. OX.XO.");
    let first = answer.lines().find(|line| line.starts_with("  wins")).unwrap();
    has(first, "and the game is won");
    has(&answer, "place on e6, and the game is won");
}

#[test]
fn a_folders_counts_are_printed_by_slice() {
    let run = solve("90094444 --save -1");
    let table = run.then(0, "counts out");
    let rows: Vec<Vec<u64>> = table
        .lines()
        .skip(1)
        .map(|row| row.replace(',', "").split_whitespace().flat_map(str::parse).collect())
        .collect();
    assert_eq!(rows.iter().map(|row| row[0]).collect_vec(), [34, 35]);
    assert_eq!(rows[0][2], "90094444".parse::<Section>().unwrap().positions());
    has(&run.then(2, "counts ."), "no counts");
}

#[test]
fn a_review_names_no_turn_that_was_not_played() {
    let home = tempfile::tempdir().unwrap();
    let game = "a1 lower right cw f6 lower right cw c3 lower left cw b5 upper right cw --review";
    let (_, answer, _) = ask(home.path(), game);
    for turn in ["a turn that moves no stone", "lower left either way", "upper right clockwise"] {
        has(&answer, turn);
    }
}
