//! Every version of the kernel against a solver that plays the game cell by cell.

mod support;

use std::collections::HashMap;

use pentago_game::{Finisher, Kernel, Midsolve, Search, Section, Wins};

/// Indexed by x and y: 0 empty, 1 black, 2 white.
type Board = [[u8; 6]; 6];

fn unpack(packed: u64) -> Board {
    std::array::from_fn(|x| {
        std::array::from_fn(|y| {
            let quadrant = packed >> (16 * (2 * (x / 3) + y / 3)) & 0xffff;
            (quadrant / 3u64.pow((3 * (x % 3) + y % 3) as u32) % 3) as u8
        })
    })
}

fn turn_left(board: Board, q: usize, times: usize) -> Board {
    let left = 3 * (q / 2);
    let bottom = 3 * (q % 2);
    (0..times).fold(board, |before, _| {
        let mut after = before;
        for (x, y) in itertools::iproduct!(0..3, 0..3) {
            after[left + 2 - y][bottom + x] = before[left + x][bottom + y];
        }
        after
    })
}

fn has_five(board: &Board, stone: u8) -> bool {
    let at = |x: i32, y: i32| board.get(x as usize).and_then(|column| column.get(y as usize));
    itertools::iproduct!(0..6, 0..6, [(1, 0), (0, 1), (1, 1), (1, -1)])
        .any(|(x, y, (dx, dy))| (0..5).all(|i| at(x + i * dx, y + i * dy) == Some(&stone)))
}

/// 1 if `mover` wins with perfect play, 0 for a tie and −1 for a loss.
fn value(board: Board, mover: u8, known: &mut HashMap<Board, i8>) -> i8 {
    let mine = has_five(&board, mover);
    let theirs = has_five(&board, 3 - mover);
    if mine || theirs {
        return i8::from(mine) - i8::from(theirs);
    }
    if let Some(&value) = known.get(&board) {
        return value;
    }
    let mut best = None;
    'search: for (x, y) in itertools::iproduct!(0..6, 0..6).filter(|&(x, y)| board[x][y] == 0) {
        let mut placed = board;
        placed[x][y] = mover;
        let at_once = has_five(&placed, mover);
        for (q, times) in itertools::iproduct!(0..4, [1, 3]) {
            let outcome =
                if at_once { 1 } else { -value(turn_left(placed, q, times), 3 - mover, known) };
            best = best.max(Some(outcome));
            if outcome == 1 {
                break 'search;
            }
        }
    }
    *known.entry(board).or_insert(best.unwrap_or(0))
}

/// Between them: all eight symmetries, four open quadrants, and up to five moves into one.
const ROOTS: [&str; 4] = ["90093333", "80086226", "71178008", "90092254"];

#[test]
fn every_version_agrees_with_the_rules() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut known = HashMap::new();
    let mut outcomes = [0; 3];
    let roots = ROOTS.map(|root| root.parse::<Section>());
    for root in roots.into_iter().map(Result::unwrap) {
        let versions: Vec<_> = Kernel::available().map(|k| (k, support::solve(k, root))).collect();
        for section in root.descendants().into_iter().flatten() {
            let grid = support::cells(section);
            let mover = section.stones() % 2;
            for _ in 0..60 {
                let at = section.shape().map(|len| random.usize(..len));
                let bit = random.usize(..256);
                let turned = |board, q| turn_left(board, q, bit >> (2 * q) & 3);
                let board = (0..4).fold(unpack(section.board(at)), turned);
                let expected = value(board, mover as u8 + 1, &mut known);
                outcomes[(expected + 1) as usize] += 1;
                for (kernel, solved) in &versions {
                    let cell = grid.piece_of(at);
                    let node =
                        solved[&section].values[grid.index(cell)][grid.extent(cell).offset(at)];
                    let wins = node.0.map(|set| (set[bit / 64] >> (bit % 64) & 1) as i8);
                    let found = wins[mover] - wins[1 - mover];
                    assert_eq!(
                        found,
                        expected,
                        "{} in {section} at {at:?}, bit {bit}",
                        kernel.isa()
                    );
                }
            }
            for (kernel, solved) in &versions[1..] {
                let this = &solved[&section];
                let first = &versions[0].1[&section];
                let same = this.offers == first.offers && this.values == first.values;
                assert!(same && this.wins == first.wins, "{} differs in {section}", kernel.isa());
            }
        }
    }
    assert!(outcomes.iter().all(|&count| count > 500), "losses, ties and wins: {outcomes:?}");
    println!("versions checked: {:?}", Kernel::available().map(Kernel::isa).collect::<Vec<_>>());
}

/// The figures are from Geoffrey Irving's published solution of the game (CC0).
#[test]
fn counts_are_the_published_ones() {
    let root = "90093333".parse::<Section>().unwrap().standard();
    let wins = support::solve(Kernel::best(), root)[&root].wins;
    assert_eq!((wins, root.positions()), (Wins { black: 1870889, white: 666935 }, 2822400));
}

#[test]
fn values_give_back_the_offers_and_counts_that_came_with_them() {
    let kernel = Kernel::best();
    for (section, solved) in support::solve(kernel, "90093344".parse().unwrap()) {
        let mut finisher = Finisher::new(section);
        let mut wins = Wins::default();
        for (index, extent) in support::cells(section).extents().enumerate() {
            let mut cell: Vec<_> =
                solved.values[index].iter().map(|&v| finisher.moves_for(v)).collect();
            wins += kernel.finish(&mut finisher, extent, &mut cell, None);
            assert_eq!(cell, solved.offers[index]);
        }
        assert_eq!(wins, solved.wins);
    }
}

#[test]
fn values_and_counts_are_the_same_when_no_offers_are_made() {
    let kernel = Kernel::best();
    for (section, solved) in support::solve(kernel, "90093344".parse().unwrap()) {
        let mut finisher = Finisher::new(section);
        finisher.makes_offers = false;
        let mut wins = Wins::default();
        for (extent, expected) in support::cells(section).extents().zip(&solved.values) {
            let mut cell: Vec<_> = expected.iter().map(|&v| finisher.moves_for(v)).collect();
            let mut values = cell.clone();
            wins += kernel.finish(&mut finisher, extent, &mut cell, Some(&mut values));
            assert_eq!(values, *expected);
        }
        assert_eq!(wins, solved.wins);
    }
}

/// A board of so many stones that random play has reached, with the game not over.
fn played(random: &mut fastrand::Rng, stones: usize) -> pentago_game::Board {
    let start = pentago_game::Board::new(0).unwrap();
    let mut board = start;
    while board.stones() < stones || board.is_middle() {
        let moves = board.moves();
        let next = moves[random.usize(..moves.len())].1;
        board = if next.outcome().is_some() { start } else { next };
    }
    board
}

#[test]
fn a_midsolve_agrees_with_the_forward_search_on_a_board_and_all_its_moves() {
    let mut random = fastrand::Rng::with_seed(2);
    let mut outcomes = [0; 3];
    for stones in (28..36).cycle().take(40) {
        let board = played(&mut random, stones);
        let mut search = Search::default();
        let solved = Midsolve::new(board, 1 + stones % 2, u64::MAX, |_| {}).unwrap();
        assert_eq!(solved.value(board), Some(search.value(board)), "{board}");
        for (_, placed) in board.moves() {
            let from_placed = Midsolve::new(placed, 1, 0, |_| {}).unwrap();
            for (_, turned) in placed.moves() {
                let expected = search.value(turned);
                assert_eq!(
                    [solved.value(turned), from_placed.value(turned)],
                    [Some(expected); 2],
                    "{turned}"
                );
                outcomes[(expected + 1) as usize] += 1;
            }
        }
    }
    assert!(outcomes.iter().all(|&count| count > 50), "losses, ties and wins: {outcomes:?}");
    assert!(Midsolve::new(played(&mut random, 15), 1, u64::MAX, |_| {}).is_none());
}
