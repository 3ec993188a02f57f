//! What it takes to read a child section for the moves into one quadrant of its parent.

use std::sync::OnceLock;

use crate::Section;
use crate::axis::{self, Place};
use crate::quadrant::Colour;
use crate::symmetry::Symmetry;

/// All moves into one quadrant of a section, and the way its child is stored.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub(super) section: Section,
    pub(super) axis: usize,
    child: Section,
    /// Takes the child from the parent's frame to its standard form.
    pub(super) symmetry: Symmetry,
    /// For each entry of the axis and each of its empty cells, the child's entry as it is stored,
    /// and the shift along the axis's coordinate. An entry's moves are in the order of their shifts.
    pub(super) moves: &'static [Place],
}

impl Pass {
    /// The moves into quadrant `axis` of `section`, unless it is full.
    pub fn new(section: Section, axis: usize) -> Option<Self> {
        const KINDS: usize = axis::IDS * 2 * Symmetry::COUNT;
        static MOVES: [OnceLock<Vec<Place>>; KINDS] = [const { OnceLock::new() }; KINDS];

        let after = section.after_move(axis)?;
        let (child, symmetry) = after.standardize();
        let kind = axis::id(section.counts(axis)) * 2 + section.stones() % 2;
        let moves = MOVES[kind * Symmetry::COUNT + symmetry.index()].get_or_init(|| {
            let colour = Colour::to_move(section.stones());
            let placed = section.axis(axis).iter().flat_map(|e| e.quadrant.placements(colour));
            let stored = placed.map(axis::place).map(|place| {
                let image = symmetry.image(after.axis(axis), place.entry.into());
                Place { entry: image.entry, turns: (image.turns + place.turns) % 4 }
            });
            let mut moves: Vec<_> = stored.collect();
            for of_entry in moves.chunks_mut(section.empty_cells(axis)) {
                of_entry.sort_by_key(|place| place.turns);
            }
            moves
        });
        Some(Self { section, axis, child, symmetry, moves })
    }

    /// Whether the child is stored turned or mirrored, so that each of its nodes must be permuted.
    pub fn permutes(&self) -> bool {
        self.symmetry != Symmetry::IDENTITY
    }

    /// The standard section that the moves lead to.
    pub fn child(&self) -> Section {
        self.child
    }

    /// The child's axis that stands for axis `q` of the parent.
    pub fn child_axis(&self, q: usize) -> usize {
        self.symmetry.place(q)
    }

    /// Coordinates of the parent's nodes, cells or blocks, in the order of the child's axes.
    pub fn to_child(&self, coordinates: [usize; 4]) -> [usize; 4] {
        let mut moved = [0; 4];
        for (q, coordinate) in coordinates.into_iter().enumerate() {
            moved[self.child_axis(q)] = coordinate;
        }
        moved
    }
}
