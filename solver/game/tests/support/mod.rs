//! The shortest solver that the kernel allows: whole sections in memory, on one thread.

use std::collections::HashMap;

use pentago_game::{CELL_SIDE, Extent, Finisher, Kernel, Node, Pass, Section, Tile, Wins};

/// A solved section, as lists of cells in row-major order.
pub(crate) struct Solved {
    pub(crate) offers: Vec<Vec<Node>>,
    pub(crate) values: Vec<Vec<Node>>,
    pub(crate) wins: Wins,
}

pub(crate) fn cells(section: Section) -> pentago_game::Grid {
    Extent { start: [0; 4], len: section.shape() }.grid(CELL_SIDE)
}

/// Solves `root` and all its descendants.
pub(crate) fn solve(kernel: Kernel, root: Section) -> HashMap<Section, Solved> {
    let mut solved = HashMap::<Section, Solved>::new();
    let mut tile = Tile::default();
    for section in root.descendants().into_iter().rev().flatten() {
        let grid = cells(section);
        let start = if section.stones() == 36 { Finisher::NO_MOVES } else { Node::default() };
        let mut offers: Vec<_> = grid.extents().map(|cell| vec![start; cell.nodes()]).collect();
        for axis in 0..4 {
            let Some(pass) = Pass::new(section, axis) else { continue };
            let child_grid = cells(pass.child());
            let child_axis = pass.child_axis(axis);
            for head in grid.extents().filter(|cell| cell.start[axis] == 0) {
                tile.aim(&pass, head);
                let mut at = grid.piece_of(head.start);
                let mut child_at = pass.to_child(at);
                for step in 0..child_grid.shape()[child_axis] {
                    child_at[child_axis] = step;
                    let cell = &solved[&pass.child()].offers[child_grid.index(child_at)];
                    kernel.spread(&mut tile, step * CELL_SIDE, cell);
                }
                for step in 0..grid.shape()[axis] {
                    at[axis] = step;
                    kernel.gather(&tile, step * CELL_SIDE, &mut offers[grid.index(at)], true);
                }
            }
        }
        let mut finisher = Finisher::new(section);
        let mut values = offers.clone();
        let mut wins = Wins::default();
        for ((extent, cell), values) in grid.extents().zip(&mut offers).zip(&mut values) {
            wins += kernel.finish(&mut finisher, extent, cell, Some(values));
        }
        solved.insert(section, Solved { offers, values, wins });
    }
    solved
}
