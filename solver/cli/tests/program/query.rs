//! `pentago query`, against a forward search.

use itertools::Itertools;
use pentago_files::Lookup;
use pentago_game::{Board, Search, Section};
use serde_json::{Value, json};

use crate::support::*;

/// Boards of each of the eight images of `80083443`'s standard form, in all turns.
fn boards() -> impl Iterator<Item = Board> {
    let (root, orders) = (
        "80083443".parse::<Section>().unwrap(),
        ["80", "08", "34", "43"].into_iter().permutations(4),
    );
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
    let (run, mut search, mut seen) = (solve("80083443 --level 1"), Search::default(), [0; 3]);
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
            json!({ "value": search.value(board), "moves": moves })
        );
    }
    has(&run.then(0, &format!("query {whole} --dir out")), "black is to place, and");
    has(&run.then(0, &format!("query {finished} --dir out")), "the game is over");

    std::fs::remove_file(run.path("slice-30.pentago.index")).unwrap();
    std::fs::remove_file(run.path("slice-31.pentago")).unwrap();
    let (answer, note) = query(&run, &whole.to_string());
    assert_eq!(answer, json!({ "value": search.value(whole), "moves": [] }));
    has(&note, "lacks slice 31");
    has(&run.then(2, &format!("query {middle} --dir out")), "lacks slice 31");
    has(&run.then(2, "query 0 --dir out"), "lacks slice 0");
    has(&run.then(2, "query 2 --dir out"), "is no board");
    let elsewhere =
        Board::new("44444433".parse::<Section>().unwrap().board([99, 100, 110, 50])).unwrap();
    has(&run.then(2, &format!("query {elsewhere} --dir out")), "lacks section");
}
