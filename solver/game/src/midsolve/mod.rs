//! The exact value of a position with up to 18 empty cells, from nothing but the position.
//!
//! Once turns are factored out, a game from there only fills the empty cells. So the solver goes backwards over the ways to
//! fill them, one *depth* (number of new stones) at a time, with a set of [`Turns`] for each filling. It does that twice,
//! asking each time in which turns one side wins.
//!
//! The cells are cut into an *outer* and an *inner* half. A *table* has the fillings with given counts in each half: a row
//! for each outer filling, and a column for each inner one. A move in the outer half is then an OR of whole rows, and one
//! in the inner half stays within a row, which fits the first-level cache. A table is read by two tables of the depth
//! before, so it is reused as soon as those are done, and little more than one depth is ever in memory.

mod fillings;
mod turns;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, PoisonError};

use fillings::{Class, Counts, Filling, Half};
use turns::{Fives, Turns};

use crate::Board;

/// A table is kept, and shared out among threads, in pages of whole rows.
const PAGE_SETS: usize = 16 << 10;

type Page = Box<[Turns]>;

/// For each filling, the turns of the depth before from which the player who placed its last stone reaches their goal.
struct Table {
    columns: usize,
    pages: Vec<Page>,
}

impl Table {
    fn rows_a_page(&self) -> usize {
        PAGE_SETS / self.columns
    }

    #[inline(always)]
    fn row(&self, row: usize) -> &[Turns] {
        &self.pages[row / self.rows_a_page()][row % self.rows_a_page() * self.columns..]
            [..self.columns]
    }
}

/// The tables that stay the same throughout.
struct Game {
    root: Board,
    outer: Half,
    inner: Half,
    /// By parity and side, then by the side's outer set and its inner set: the turns in which it has five.
    fives: [[Vec<Turns>; 2]; 2],
}

/// What computing one table takes.
struct Step<'a> {
    game: &'a Game,
    outer: &'a Class,
    inner: &'a Class,
    parity: usize,
    mover: usize,
    /// Whether the mover's goal is to win. If not, it is not to lose.
    must_win: bool,
    /// The tables after a move in each half, unless that is full.
    after_outer: Option<&'a Table>,
    after_inner: Option<&'a Table>,
}

impl Game {
    fn new(root: Board) -> Self {
        let empty = root.empty_cells();
        let (outer, inner) = empty.split_at(empty.len() / 2);
        let outer = Half::new(outer);
        let inner = Half::new(inner);
        let fives = [0, 1].map(|parity| {
            let fives = Fives::new(parity);
            let covers = |half: &Half, placed: u64| -> Vec<_> {
                (0..1 << half.cells.len())
                    .map(|set| fives.cover(placed | half.stones(set)))
                    .collect()
            };
            let inner_covers = covers(&inner, 0);
            root.sides().map(|placed| {
                let pairs = itertools::iproduct!(covers(&outer, placed), &inner_covers);
                pairs.map(|(outer, inner)| Fives::of(&outer, inner)).collect()
            })
        });
        Self { root, outer, inner, fives }
    }

    fn fives(&self, parity: usize, side: usize, outer_set: u16) -> &[Turns] {
        let sets = 1 << self.inner.cells.len();
        &self.fives[parity][side][usize::from(outer_set) * sets..][..sets]
    }

    /// The new stones of each side at a depth.
    fn counts(&self, depth: usize) -> Counts {
        let mut counts = [depth / 2; 2];
        counts[self.root.mover()] += depth % 2;
        counts
    }

    /// Works out where `winner` wins. `note` is told of each board at depths 0 and 1, and whether it is among those.
    fn solve(
        &self,
        winner: usize,
        threads: usize,
        spare: &mut Vec<Page>,
        mut note: impl FnMut(Board, bool),
    ) {
        let mut deeper = BTreeMap::<Counts, Table>::new();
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
                tables.insert(outer_counts, step.table(threads, spare));
                spare
                    .extend(deeper.remove(&outer_counts).into_iter().flat_map(|table| table.pages));
            }
            spare.extend(
                std::mem::replace(&mut deeper, tables).into_values().flat_map(|table| table.pages),
            );
        }
        spare.extend(deeper.into_values().flat_map(|table| table.pages));
    }
}

impl Step<'_> {
    /// Fills a row with the turns in which the mover reaches their goal by a move in the outer half.
    #[inline(always)]
    fn move_outer<const MOVES: usize>(&self, row: usize, sets: &mut [Turns]) {
        let moves = self.outer.moves::<MOVES>(self.mover).nth(row).expect("each row has its moves");
        let table = self.after_outer.expect("a move leads to a table");
        let offers = moves.map(|after| &table.row(after.into())[..sets.len()]);
        for (column, set) in sets.iter_mut().enumerate() {
            *set = offers.iter().fold(Turns::ZERO, |set, offers| set | offers[column]);
        }
    }

    /// Adds those of a move in the inner half.
    #[inline(always)]
    fn move_inner<const MOVES: usize>(&self, row: usize, sets: &mut [Turns]) {
        let offers = self.after_inner.expect("a move leads to a table").row(row);
        for (set, moves) in sets.iter_mut().zip(self.inner.moves::<MOVES>(self.mover)) {
            *set = moves.iter().fold(*set, |set, &after| set | offers[usize::from(after)]);
        }
    }

    /// Fills a row with the turns in which the mover reaches their goal, each passed through `finish` with its filling.
    #[inline(always)]
    fn reach(&self, row: usize, sets: &mut [Turns], finish: impl Fn(Turns, &Filling) -> Turns) {
        // With the number of moves a constant, the loops over them are unrolled.
        macro_rules! with_moves {
            ($class:expr, $method:ident, $none:expr) => {
                match $class.empty_cells {
                    0 => $none,
                    1 => self.$method::<1>(row, sets),
                    2 => self.$method::<2>(row, sets),
                    3 => self.$method::<3>(row, sets),
                    4 => self.$method::<4>(row, sets),
                    5 => self.$method::<5>(row, sets),
                    6 => self.$method::<6>(row, sets),
                    7 => self.$method::<7>(row, sets),
                    8 => self.$method::<8>(row, sets),
                    _ => self.$method::<9>(row, sets),
                }
            };
        }
        // A full board with no five is a tie.
        let ties = self.inner.empty_cells == 0 && !self.must_win;
        with_moves!(
            self.outer,
            move_outer,
            sets.fill(if ties { !Turns::ZERO } else { Turns::ZERO })
        );
        with_moves!(self.inner, move_inner, ());

        let mover = self.mover % 2;
        let other = 1 - mover;
        let [my_fives, their_fives] = [mover, other]
            .map(|side| self.game.fives(self.parity, side, self.outer.fillings[row][side]));
        for (set, filling) in sets.iter_mut().zip(&self.inner.fillings) {
            let mine = my_fives[usize::from(filling[mover])];
            let theirs = their_fives[usize::from(filling[other])];
            let reached =
                if self.must_win { (mine | *set) & !theirs } else { mine | *set & !theirs };
            *set = finish(reached, filling);
        }
    }

    /// Fills a row of the table.
    fn offer(&self, row: usize, sets: &mut [Turns]) {
        // A stone that makes five wins before any quadrant is turned.
        let placer = 1 - self.mover;
        let fives = self.game.fives(1 - self.parity, placer, self.outer.fillings[row][placer]);
        self.reach(row, sets, |reached, filling| {
            fives[usize::from(filling[placer % 2])] | turns::neighbours(!reached)
        });
    }

    fn table(&self, threads: usize, spare: &mut Vec<Page>) -> Table {
        let columns = self.inner.fillings.len();
        let rows = self.outer.fillings.len();
        let mut table = Table { columns, pages: Vec::new() };
        let rows_a_page = table.rows_a_page();
        let new_page = || spare.pop().unwrap_or_else(|| bytemuck::zeroed_slice_box(PAGE_SETS));
        table.pages.resize_with(rows.div_ceil(rows_a_page), new_page);

        let helpers = threads.min(table.pages.len()) - 1;
        let pages = Mutex::new(table.pages.iter_mut().zip((0..rows).step_by(rows_a_page)));
        let next_page = || pages.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = || {
            while let Some((page, first)) = next_page() {
                page.chunks_exact_mut(columns)
                    .zip(first..rows)
                    .for_each(|(sets, row)| self.offer(row, sets));
            }
        };
        std::thread::scope(|scope| {
            // A thread that cannot start only leaves more to the others.
            (0..helpers).for_each(|_| _ = std::thread::Builder::new().spawn_scoped(scope, work));
            work();
        });
        table
    }

    /// Tells of each board of the table whether its mover reaches their goal.
    fn for_each_board(&self, mut tell: impl FnMut(Board, bool)) {
        let mut sets = vec![Turns::ZERO; self.inner.fillings.len()];
        for (row, outer) in self.outer.fillings.iter().enumerate() {
            self.reach(row, &mut sets, |reached, _| reached);
            for (inner, &set) in self.inner.fillings.iter().zip(&sets) {
                let added = [0, 1].map(|side| {
                    self.game.outer.stones(outer[side]) | self.game.inner.stones(inner[side])
                });
                let board = self.game.root.with_stones(added);
                for position in 0..turns::COUNT {
                    tell(
                        board.turned(turns::node_bit(position, self.parity)),
                        turns::contains(set, position),
                    );
                }
            }
        }
    }
}

/// The values of a board, and of all boards up to a move later.
pub struct Midsolve(HashMap<Board, i8>);

impl Midsolve {
    /// The fewest stones that it solves from. Each one fewer would take three times the time and the memory.
    pub const LEAST_STONES: usize = 18;

    /// Solves `board` on so many threads, unless it has too few stones.
    pub fn new(board: Board, threads: usize) -> Option<Self> {
        if board.stones() < Self::LEAST_STONES {
            return None;
        }
        // The boards after the eight turns are an even number of quarter turns from each other.
        let root = if board.is_middle() { board.with_stones([0; 2]).turned(1) } else { board };
        let game = Game::new(root);
        let mut spare = Vec::new();
        let mut values = HashMap::new();
        for winner in 0..2 {
            game.solve(winner, threads.max(1), &mut spare, |board, is_won| {
                let value = values.entry(board).or_insert(0);
                if is_won {
                    *value = if board.mover() == winner { 1 } else { -1 };
                }
            });
        }
        Some(Self(values))
    }

    /// The value for the mover of a board before a move, if it is one that was solved.
    pub fn value(&self, board: Board) -> Option<i8> {
        self.0.get(&board).copied()
    }

    /// The value, for the mover of `board`, of going on to `next`.
    pub fn move_value(&self, board: Board, next: Board) -> Option<i8> {
        let value = match next.outcome() {
            Some(outcome) => outcome,
            None if next.is_middle() => {
                let mut turns = next.moves().into_iter();
                turns.try_fold(-1, |best, (_, turned)| {
                    Some(self.move_value(next, turned)?.max(best))
                })?
            }
            None => self.value(next)?,
        };
        Some(if next.mover() == board.mover() { value } else { -value })
    }
}
