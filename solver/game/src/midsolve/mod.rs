//! The exact value of a position with up to 20 empty cells, from nothing but the position.
//!
//! Once turns are factored out, a game from there only fills the empty cells. So the solver goes backwards over the ways to
//! fill them, one *depth* (number of new stones) at a time, with a set of [`Turns`] for each filling. It does that twice,
//! asking each time in which turns one side wins.
//!
//! The cells are cut into an *outer* and an *inner* half. A *table* has the fillings with given counts in each half: a row
//! for each outer filling, and a column for each inner one. A move in the outer half is then an OR of whole rows, and one
//! in the inner half stays within a row, which fits the first-level cache. A table is read by two tables of the depth
//! before, so it is reused as soon as those are done, and little more than one depth is ever in memory.
//!
//! Where memory is too small for that, each first stone is solved by itself. That takes a third of the memory, and several times as long.

mod fillings;
mod step;
mod turns;

use std::collections::{BTreeMap, HashMap};

use fillings::{Counts, Half, MOST_SETS};
use step::{Spare, Step, Table};
use turns::{Fives, Turns};

use crate::Board;

/// The tables that stay the same throughout.
struct Game {
    root: Board,
    outer: Half,
    inner: Half,
    /// By parity and side, then by the places of the side's outer set and of its inner set: the turns in which it has five.
    fives: [[Vec<Turns>; 2]; 2],
}

impl Game {
    fn new(root: Board, threads: usize) -> Self {
        let empty = root.empty_cells();
        let (outer, inner) = empty.split_at(empty.len() / 2);
        let outer = Half::new(outer);
        let inner = Half::new(inner);
        let most_stones = empty.len().div_ceil(2) as u32;
        let of_parity = |parity| {
            let fives = Fives::new(parity);
            let inner_covers: Vec<_> =
                inner.sets.iter().copied().map(|set| fives.cover(inner.stones(set))).collect();
            root.sides().map(|placed| {
                let mut table = Vec::new();
                for outer_set in outer.sets.iter().copied() {
                    let open = Fives::open_lines(
                        fives.cover(placed | outer.stones(outer_set)),
                        &inner_covers[inner_covers.len() - 1],
                    );
                    let occurs = |inner_set: u16| {
                        outer_set.count_ones() + inner_set.count_ones() <= most_stones
                    };
                    table.extend(inner.sets.iter().copied().zip(&inner_covers).map(
                        |(set, cover)| {
                            if occurs(set) { Fives::of(&open, cover) } else { Turns::ZERO }
                        },
                    ));
                }
                table.resize(table.len() + MOST_SETS, Turns::ZERO);
                table
            })
        };
        let fives = std::thread::scope(|scope| {
            let helper = (threads > 1)
                .then(|| std::thread::Builder::new().spawn_scoped(scope, || of_parity(1)).ok())
                .flatten();
            [
                of_parity(0),
                helper.map_or_else(
                    || of_parity(1),
                    |helper| helper.join().expect("it does not panic"),
                ),
            ]
        });
        Self { root, outer, inner, fives }
    }

    /// Those with this outer set, by the place of the inner one. The entries after the last place have no meaning.
    #[inline(always)]
    fn fives(&self, parity: usize, side: usize, outer_place: u16) -> &[Turns; MOST_SETS] {
        let start = usize::from(outer_place) << self.inner.cells.len();
        self.fives[parity][side][start..].first_chunk().expect("the table is padded")
    }

    /// The new stones of each side at a depth.
    fn counts(&self, depth: usize) -> Counts {
        let mut counts = [depth / 2; 2];
        counts[self.root.mover()] += depth % 2;
        counts
    }

    /// Works out where `winner` wins, and notes that for each board at depths 0 and 1.
    fn solve(&self, winner: usize, solver: &mut Solver<'_>) {
        let Solver { threads, spare, values, done_sets, tell, .. } = solver;
        let mut note = |board: Board, is_won| {
            let value = values.entry(board).or_insert(0);
            if is_won {
                *value = if board.mover() == winner { 1 } else { -1 };
            }
        };
        let mut deeper = BTreeMap::<Counts, Table<'_>>::new();
        for depth in (0..=self.outer.cells.len() + self.inner.cells.len()).rev() {
            let counts = self.counts(depth);
            let mover = (self.root.mover() + depth) % 2;
            let mut tables = BTreeMap::new();
            // In this order a deeper table has had both its readers once the one with its own outer counts is done.
            for outer_counts in itertools::iproduct!(0..=counts[0], 0..=counts[1]).map(Counts::from)
            {
                let inner_counts = [0, 1].map(|side| counts[side] - outer_counts[side]);
                let Some((outer, inner)) = self
                    .outer
                    .classes
                    .get(&outer_counts)
                    .zip(self.inner.classes.get(&inner_counts))
                else {
                    continue;
                };
                let mut moved = outer_counts;
                moved[mover] += 1;
                let step = Step {
                    game: self,
                    outer,
                    inner,
                    parity: depth % 2,
                    mover,
                    must_win: mover == winner,
                    after_outer: deeper.get(&moved),
                    after_inner: deeper.get(&outer_counts),
                };
                if depth <= 1 {
                    step.for_each_board(|board, is_reached| {
                        note(board, is_reached == step.must_win)
                    });
                }
                tables.insert(outer_counts, step.table(*threads, spare));
                *done_sets += (outer.fillings.len() * inner.fillings.len()) as u64;
                tell(*done_sets);
                spare.keep(deeper.remove(&outer_counts));
            }
            spare.keep(std::mem::replace(&mut deeper, tables).into_values());
        }
        spare.keep(deeper.into_values());
    }
}

/// The fillings of so many cells at a depth.
fn fillings_at(cells: usize, depth: usize) -> u64 {
    let choose =
        |n: usize, k: usize| (0..k as u64).fold(1, |ways, i| ways * (n as u64 - i) / (i + 1));
    choose(cells, depth) * choose(depth, depth / 2)
}

/// About the most memory that solving so many empty cells at once takes.
fn peak_bytes(cells: usize) -> u64 {
    let widest = (0..=cells).map(|depth| fillings_at(cells, depth)).max().unwrap_or(0);
    widest * size_of::<Turns>() as u64 * 3 / 2
}

struct Solver<'a> {
    threads: usize,
    /// The most empty cells that fit the memory.
    most_cells: usize,
    spare: Spare<'a>,
    values: HashMap<Board, i8>,
    done_sets: u64,
    tell: &'a mut dyn FnMut(u64),
}

impl Solver<'_> {
    /// The sets that a root with so many empty cells takes.
    fn sets(most_cells: usize, cells: usize) -> u64 {
        if cells > most_cells {
            return cells as u64 * Self::sets(most_cells, cells - 1);
        }
        2 * (0..=cells).map(|depth| fillings_at(cells, depth)).sum::<u64>()
    }

    /// Solves every board that is an even number of quarter turns from `root`.
    fn solve(&mut self, root: Board) {
        let empty = root.empty_cells();
        if empty.len() <= self.most_cells {
            let game = Game::new(root, self.threads);
            return (0..2).for_each(|winner| game.solve(winner, self));
        }
        for cell in empty {
            let mut added = [0; 2];
            added[root.mover()] = cell;
            self.solve(root.with_stones(added).turned(1));
        }
    }
}

/// The values of a board, and of all boards up to a move later.
pub struct Midsolve {
    values: HashMap<Board, i8>,
    /// Boards with fewer stones have their values from their moves.
    least_stones: usize,
}

impl Midsolve {
    /// The fewest stones that it solves from. Each one fewer would take three times the time and the memory.
    pub const LEAST_STONES: usize = 16;
    /// So many empty cells are solved at once, whatever the memory.
    const LEAST_CELLS: usize = 18;

    /// Solves `board` on so many threads, unless it has too few stones. `tell` hears what part is done.
    pub fn new(
        board: Board,
        threads: usize,
        memory_bytes: u64,
        tell: impl FnMut(f64),
    ) -> Option<Self> {
        let fits = |&cells: &usize| peak_bytes(cells) <= memory_bytes;
        let most_cells =
            (Self::LEAST_CELLS..=36 - Self::LEAST_STONES).rfind(fits).unwrap_or(Self::LEAST_CELLS);
        (board.stones() >= Self::LEAST_STONES)
            .then(|| Self::within(most_cells, board, threads.max(1), tell))
    }

    fn within(most_cells: usize, board: Board, threads: usize, mut tell: impl FnMut(f64)) -> Self {
        // The boards after the eight turns are an even number of quarter turns from each other.
        let root = if board.is_middle() { board.with_stones([0; 2]).turned(1) } else { board };
        let sets = Solver::sets(most_cells, 36 - root.stones());
        let tell = &mut |done_sets| tell(done_sets as f64 / sets as f64);
        let maps = typed_arena::Arena::new();
        let mut solver = Solver {
            threads,
            most_cells,
            spare: Spare::new(&maps),
            values: HashMap::new(),
            done_sets: 0,
            tell,
        };
        solver.solve(root);
        Self { values: solver.values, least_stones: root.stones().max(36 - most_cells) }
    }

    /// The value for the mover of a board, if it is one that was solved.
    pub fn value(&self, board: Board) -> Option<i8> {
        if let Some(outcome) = board.outcome() {
            return Some(outcome);
        } else if !board.is_middle() && board.stones() >= self.least_stones {
            return self.values.get(&board).copied();
        }
        board
            .moves()
            .into_iter()
            .try_fold(-1, |best, (_, next)| Some(self.move_value(board, next)?.max(best)))
    }

    /// The value, for the mover of `board`, of going on to `next`.
    pub fn move_value(&self, board: Board, next: Board) -> Option<i8> {
        let value = self.value(next)?;
        Some(if next.mover() == board.mover() { value } else { -value })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_solve_that_is_split_to_save_memory_has_the_same_values_and_ends_its_progress() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut seen = [0; 3];
        for half_moves in [52, 53, 54, 55].repeat(4) {
            let mut board = Board::new(0).unwrap();
            for _ in 0..half_moves {
                let open = board.moves().into_iter().filter(|(_, next)| next.outcome().is_none());
                board = random.choice(open.collect::<Vec<_>>()).map_or(board, |(_, next)| next);
            }
            let cells = 36 - board.stones();
            let mut done = 0.0;
            let split = Midsolve::within(cells - 2, board, 1, |part| done = part);
            let whole = Midsolve::within(cells, board, 1, |_| {});
            assert_eq!(done, 1.0);
            for (_, next) in board.moves() {
                let value = whole.move_value(board, next).unwrap();
                assert_eq!(split.move_value(board, next), Some(value));
                seen[(value + 1) as usize] += 1;
            }
        }
        assert!(seen[0] > 0 && seen[2] > 0, "{seen:?}");
    }
}
