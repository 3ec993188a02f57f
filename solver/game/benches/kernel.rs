//! Each step of the kernel on a real tile, for each instruction set, beside the loads and stores alone.
//! Throughput is in nodes.

#[path = "../tests/support/mod.rs"]
#[allow(dead_code, reason = "the tests use more of it")]
mod support;

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use pentago_game::{
    CELL_NODES, CELL_SIDE, Cell, Finisher, Kernel, Node, Pass, Section, Tile, max_packed_bytes,
};

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let root = "62267117".parse::<Section>().unwrap().standard();
    let solved = support::solve(Kernel::best(), root);
    // A line whose child is stored turned. Every symmetry but the identity costs the same to undo.
    let passes = itertools::iproduct!(root.descendants().concat(), 0..4);
    let mut passes =
        passes.filter_map(|(section, axis)| Some((section, axis, Pass::new(section, axis)?)));
    let is_dear = |(section, axis, pass): &(Section, usize, Pass)| {
        let is_turned = (0..4).any(|q| pass.child_axis(q) != q);
        is_turned
            && pass.child().shape()[pass.child_axis(*axis)] >= 2 * CELL_SIDE
            && section.shape().iter().all(|&len| len >= CELL_SIDE)
    };
    let (section, axis, pass) = passes.find(is_dear).expect("some child is stored turned");
    let grid = support::cells(section);
    let extent = grid.extent([0; 4]);
    let offers = &solved[&root].offers;
    let line = (0..grid.shape()[axis] - 1)
        .map(|step| grid.extent(std::array::from_fn(|q| if q == axis { step } else { 0 })));
    let line: Vec<_> = line.collect();

    let mut cells: Vec<_> = (0..16).map(|_| Cell::default()).collect();
    let full = offers.iter().filter(|cell| cell.len() == CELL_NODES).step_by(97);
    cells
        .iter_mut()
        .zip(full)
        .for_each(|(cell, nodes)| cell.shape([CELL_SIDE; 4]).copy_from_slice(nodes));
    let mut tile = Tile::default();
    let mut finisher = Finisher::new(section);
    let mut scratch = Cell::default();
    tile.aim(&pass, extent);
    scratch.shape(extent.len);

    for kernel in Kernel::available() {
        let mut group = criterion.benchmark_group(format!("kernel/{}", kernel.isa()));
        group.throughput(Throughput::Elements(CELL_NODES as u64));
        let mut turn = 0;
        let mut packed = vec![vec![0; max_packed_bytes(CELL_NODES)]; cells.len()];
        cells.iter().zip(&mut packed).for_each(|(cell, bytes)| _ = kernel.pack(cell, bytes));
        let mut step = |name: &str, work: &mut dyn FnMut(usize)| {
            group.bench_function(name, |bencher| {
                bencher.iter(|| {
                    turn += 1;
                    work(turn);
                })
            });
        };
        step("unpack", &mut |i| _ = black_box(kernel.unpack(&packed[i % 16], &[], &mut scratch)));
        step("spread", &mut |i| kernel.spread(&mut tile, i % 2 * CELL_SIDE, &cells[i % 16]));
        step("gather", &mut |i| {
            kernel.gather(&tile, line[i % line.len()].start[axis], &mut scratch, true)
        });
        step("finish", &mut |i| {
            _ = black_box(kernel.finish(&mut finisher, line[i % line.len()], &mut scratch, None))
        });
        step("pack", &mut |i| _ = black_box(kernel.pack(&cells[i % 16], &mut packed[0])));
    }

    let mut group = criterion.benchmark_group("kernel/bound");
    group.throughput(Throughput::Elements(CELL_NODES as u64));
    let mut turn = 0;
    group.bench_function("copy", |bencher| {
        bencher.iter(|| {
            turn += 1;
            black_box::<&mut [Node]>(&mut scratch).copy_from_slice(&cells[turn % 16]);
        })
    });
    // A chain of dependent operations takes one cycle each, which turns the other times into cycles.
    group.bench_function("one-cycle", |bencher| {
        let (mut a, mut b) = black_box((1u64, 1u64));
        bencher.iter(|| {
            for _ in 0..CELL_NODES / 2 {
                a = a.wrapping_add(b);
                b ^= a;
            }
            b
        })
    });
    group.finish();
    criterion.final_summary();
}
