//! Computing one table from the two that its moves lead to.
//!
//! A row is made a *strip* at a time, in three passes. The moves in the outer half and the turns take whole vectors. Between them,
//! the moves in the inner half and the fives are looked up a set at a time. Meanwhile the next strip's input is fetched from memory.
//! That memory bounds the speed, so a finished strip is written past the cache.

use std::alloc::Layout;
use std::sync::{Mutex, PoisonError};

use arrayvec::ArrayVec;
use bytemuck::{cast_slice, cast_slice_mut};
use memmap2::MmapMut;
use typed_arena::Arena;

use super::Game;
use super::fillings::{Class, MOST_SETS, PLACES};
use super::turns::{self, SETS_A_VECTOR, Turns};
use crate::kernel::{Simd, StreamingWriter, Work};
use crate::{Board, Kernel, Node};

/// A table is kept, and shared out among threads, in pages of whole rows.
const PAGE_VECTORS: usize = 4 << 10;
const RUNS_A_THREAD: usize = 8;
const STRIP_VECTORS: usize = 4;
/// Pages are mapped so many bytes at a time, in huge pages where the system has them.
const MAP_BYTES: usize = 32 << 20;

type Page<'a> = &'a mut [Node];

/// The pages that no table has.
pub(super) struct Spare<'a> {
    maps: &'a Arena<MmapMut>,
    pages: Vec<Page<'a>>,
}

impl<'a> Spare<'a> {
    pub(super) fn new(maps: &'a Arena<MmapMut>) -> Self {
        Self { maps, pages: Vec::new() }
    }

    fn take(&mut self) -> Page<'a> {
        if self.pages.is_empty() {
            let out_of_memory =
                |_| std::alloc::handle_alloc_error(Layout::new::<[u8; MAP_BYTES]>());
            let map = self.maps.alloc(MmapMut::map_anon(MAP_BYTES).unwrap_or_else(out_of_memory));
            #[cfg(target_os = "linux")]
            map.advise(memmap2::Advice::HugePage).ok();
            self.pages.extend(cast_slice_mut(map).chunks_exact_mut(PAGE_VECTORS).rev());
        }
        self.pages.pop().expect("a map has pages")
    }

    pub(super) fn keep(&mut self, tables: impl IntoIterator<Item = Table<'a>>) {
        self.pages.extend(tables.into_iter().flat_map(|table| table.pages));
    }
}

/// For each filling, the turns of the depth before from which the player who placed its last stone reaches their goal.
pub(super) struct Table<'a> {
    /// Whole strips. The sets after the last filling have no meaning.
    vectors_a_row: usize,
    rows_a_page: u32,
    pages: Vec<Page<'a>>,
}

impl Table<'_> {
    #[inline(always)]
    fn row(&self, row: usize) -> &[Node] {
        let (page, within) = (row as u32 / self.rows_a_page, row as u32 % self.rows_a_page);
        &self.pages[page as usize][within as usize * self.vectors_a_row..][..self.vectors_a_row]
    }
}

pub(super) struct Step<'a> {
    pub(super) game: &'a Game,
    pub(super) outer: &'a Class,
    pub(super) inner: &'a Class,
    pub(super) parity: usize,
    pub(super) mover: usize,
    /// Whether the mover's goal is to win. If not, it is not to lose.
    pub(super) must_win: bool,
    /// The tables after a move in each half, unless that is full.
    pub(super) after_outer: Option<&'a Table<'a>>,
    pub(super) after_inner: Option<&'a Table<'a>>,
}

/// Fills consecutive rows.
struct Rows<'a> {
    step: &'a Step<'a>,
    first: usize,
    page: &'a mut [Node],
    /// If not, a row is left with the turns in which the mover misses their goal.
    makes_offers: bool,
}

impl Work for Rows<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        // With the number of moves a constant, the loop over them is unrolled.
        macro_rules! with_moves {
            ($($moves:literal)*) => {
                match self.step.inner.empty_cells {
                    $($moves => self.fill::<S, { PLACES + $moves }>(s),)*
                    _ => unreachable!("a half has ten cells at most"),
                }
            };
        }
        with_moves!(0 1 2 3 4 5 6 7 8 9 10)
    }
}

impl Rows<'_> {
    /// `LINKS` is the number of links that a filling of the inner half has.
    #[inline(always)]
    fn fill<S: Simd, const LINKS: usize>(&mut self, s: S) {
        let step = self.step;
        let rows = step.outer.fillings.len();
        // A full board with no five is a tie.
        let ties = step.outer.empty_cells + step.inner.empty_cells == 0 && !step.must_win;
        let [mut strip, mut placed] = [[Node::default(); STRIP_VECTORS]; 2];
        let strips = step.vectors_a_row() / STRIP_VECTORS;
        let end = rows.min(self.first + self.page.len() / step.vectors_a_row());
        let mut writer = StreamingWriter::new(s, self.page);
        for row in self.first..end {
            let after_outer =
                |&after: &u16| step.after_outer.expect("a move leads to a table").row(after.into());
            let outer_offers: ArrayVec<_, 10> =
                step.outer.moves(step.mover, row).iter().map(after_outer).collect();
            let upcoming = step
                .after_inner
                .filter(|_| row + 1 < rows)
                .map_or(&[][..], |table| table.row(row + 1));
            let mut upcoming = upcoming.chunks(upcoming.len().div_ceil(strips).max(1));
            let inner = InnerMoves::new(step, row);
            for start in (0..strips).map(|strip| strip * STRIP_VECTORS) {
                let mut reached = [s.splat(if ties { !0 } else { 0 }); STRIP_VECTORS];
                for offers in &outer_offers {
                    let offers = &offers[start..];
                    for (column, reached) in reached.iter_mut().enumerate() {
                        s.prefetch(offers.as_ptr().wrapping_add(4 * STRIP_VECTORS + column).cast());
                        *reached = s.or(*reached, s.load(&offers[column]));
                    }
                }
                for (set, &reached) in strip.iter_mut().zip(&reached) {
                    s.store(set, reached);
                }
                for offers in upcoming.next().unwrap_or_default() {
                    s.prefetch(std::ptr::from_ref(offers).cast());
                }
                inner.add::<LINKS>(
                    start * SETS_A_VECTOR,
                    cast_slice_mut(&mut strip),
                    cast_slice_mut(&mut placed),
                );
                for (missed, placed) in strip.iter().zip(&placed) {
                    let mut sets = s.load(missed);
                    if self.makes_offers {
                        sets = s.or(s.load(placed), turns::neighbours(s, sets));
                    }
                    writer.push(sets);
                }
            }
        }
    }
}

/// What one row looks up, by a filling's links.
struct InnerMoves<'a> {
    links: &'a [u16],
    must_win: Turns,
    offers: &'a [Turns],
    my_fives: &'a [Turns; MOST_SETS],
    their_fives: &'a [Turns; MOST_SETS],
    /// The other side's in the depth before. A stone that makes five wins before any quadrant is turned.
    placed_fives: &'a [Turns; MOST_SETS],
}

impl<'a> InnerMoves<'a> {
    #[inline(always)]
    fn new(step: &Step<'a>, row: usize) -> Self {
        let [mover, other] = [step.mover, 1 - step.mover];
        let [own_place, other_place] = step.outer.places(mover, row);
        Self {
            links: step.inner.all_links(mover),
            // The compiler would otherwise make it a branch for each set.
            must_win: std::hint::black_box(if step.must_win { !Turns::ZERO } else { Turns::ZERO }),
            offers: step.after_inner.map_or(&[], |table| cast_slice(table.row(row))),
            my_fives: step.game.fives(step.parity, mover, own_place),
            their_fives: step.game.fives(step.parity, other, other_place),
            placed_fives: step.game.fives(1 - step.parity, other, other_place),
        }
    }

    /// Adds the moves and the fives to the sets from column `first` on, and leaves the turns in which the mover misses their goal.
    #[inline(always)]
    fn add<const LINKS: usize>(&self, first: usize, sets: &mut [Turns], placed: &mut [Turns]) {
        let links = self.links.as_chunks::<LINKS>().0.get(first..).unwrap_or_default();
        for ((set, placed), links) in sets.iter_mut().zip(placed).zip(links) {
            let mut reached = *set;
            for &after in &links[PLACES..] {
                reached |= self.offers[usize::from(after)];
            }
            // The remainder changes no place, and spares each look-up a check.
            let [own_place, other_place] = [0, 1].map(|side| usize::from(links[side]) % MOST_SETS);
            let theirs = self.their_fives[other_place];
            // Fives on both sides are a tie.
            *set = !(self.my_fives[own_place] & !(theirs & self.must_win) | reached & !theirs);
            *placed = self.placed_fives[other_place];
        }
    }
}

impl Step<'_> {
    fn vectors_a_row(&self) -> usize {
        self.inner.fillings.len().div_ceil(SETS_A_VECTOR).next_multiple_of(STRIP_VECTORS)
    }

    pub(super) fn table<'a>(&self, threads: usize, spare: &mut Spare<'a>) -> Table<'a> {
        let vectors_a_row = self.vectors_a_row();
        let rows = self.outer.fillings.len();
        let rows_a_page = PAGE_VECTORS / vectors_a_row;
        let mut table = Table { vectors_a_row, rows_a_page: rows_a_page as u32, pages: Vec::new() };
        table.pages.resize_with(rows.div_ceil(rows_a_page), || spare.take());

        let kernel = Kernel::best();
        let helpers = threads.min(table.pages.len()) - 1;
        // Neighbouring rows read much the same input, so a thread takes several pages at once.
        let run_pages = table.pages.len().div_ceil(RUNS_A_THREAD * threads);
        let runs = Mutex::new(
            table.pages.chunks_mut(run_pages).zip((0..).step_by(run_pages * rows_a_page)),
        );
        let next_run = || runs.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = || {
            while let Some((pages, first)) = next_run() {
                for (page, first) in pages.iter_mut().zip((first..).step_by(rows_a_page)) {
                    kernel.run(Rows { step: self, first, page, makes_offers: true });
                }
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
    pub(super) fn for_each_board(&self, mut tell: impl FnMut(Board, bool)) {
        let page = &mut vec![Node::default(); self.vectors_a_row()];
        for (first, outer) in self.outer.fillings.iter().enumerate() {
            Kernel::best().run(Rows { step: self, first, page, makes_offers: false });
            for (inner, &missed) in self.inner.fillings.iter().zip(cast_slice::<_, Turns>(page)) {
                let added = [0, 1].map(|side| {
                    self.game.outer.stones(outer[side]) | self.game.inner.stones(inner[side])
                });
                let board = self.game.root.with_stones(added);
                for position in 0..turns::COUNT {
                    tell(
                        board.turned(turns::node_bit(position, self.parity)),
                        !turns::contains(missed, position),
                    );
                }
            }
        }
    }
}
