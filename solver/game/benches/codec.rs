//! The kernel's codec against `snap`, on every cell of offers of every slice of some roots.
//!
//! `cargo bench --bench codec -- [ROOT...]`. A root must fit in memory twice over, uncompressed.

#[path = "../tests/support/mod.rs"]
#[allow(dead_code, reason = "the tests use more of it")]
mod support;

use std::time::Instant;

use pentago_game::{CELL_NODES, Cell, Kernel, Section, max_packed_bytes};

/// Packed bytes, and seconds to pack and to unpack.
fn measure(
    cell: &Cell,
    pack: impl FnOnce(&Cell, &mut [u8]) -> usize,
    unpack: impl FnOnce(&[u8], usize, &mut Cell),
    scratch: &mut (Vec<u8>, Cell),
) -> [f64; 3] {
    let start = Instant::now();
    let used = pack(cell, &mut scratch.0);
    let packed = Instant::now();
    unpack(&scratch.0, used, &mut scratch.1);
    let unpacking = packed.elapsed();
    assert!(scratch.1[..] == cell[..]);
    [used as f64, (packed - start).as_secs_f64(), unpacking.as_secs_f64()]
}

fn main() {
    let mut roots: Vec<Section> =
        std::env::args().skip(1).filter_map(|word| word.parse().ok()).collect();
    if roots.is_empty() {
        roots = ["62267117", "80083443", "90090000"].map(|root| root.parse().unwrap()).into();
    }
    let kernel = Kernel::best();
    let mut encoder = snap::raw::Encoder::new();
    let mut cell = Cell::default();
    let mut scratch = (vec![0; 2 * max_packed_bytes(CELL_NODES)], Cell::default());
    println!(
        "root      slice   vector ({}): size, pack and unpack in GB/s   snap: the same",
        kernel.isa()
    );
    for root in roots {
        let solved = support::solve(kernel, root);
        for (slice, sections) in root.descendants().into_iter().enumerate().skip(root.stones()) {
            let mut plain = 0.0;
            let mut sums = [[0.0; 3]; 2];
            for section in sections {
                for (extent, nodes) in
                    support::cells(section).extents().zip(&solved[&section].offers)
                {
                    cell.shape(extent.len).copy_from_slice(nodes);
                    scratch.1.shape(extent.len);
                    plain += size_of_val(&nodes[..]) as f64;
                    let vector = measure(
                        &cell,
                        |cell, bytes| kernel.pack(cell, bytes),
                        |bytes, _, cell| kernel.unpack(bytes, &[], cell).unwrap(),
                        &mut scratch,
                    );
                    let snap = measure(
                        &cell,
                        |cell, bytes| encoder.compress(bytemuck::cast_slice(cell), bytes).unwrap(),
                        |bytes, used, cell| {
                            _ = snap::raw::Decoder::new()
                                .decompress(&bytes[..used], bytemuck::cast_slice_mut(cell))
                                .unwrap()
                        },
                        &mut scratch,
                    );
                    sums.as_flattened_mut()
                        .iter_mut()
                        .zip([vector, snap].as_flattened())
                        .for_each(|(sum, part)| *sum += part);
                }
            }
            let [vector, snap] = sums.map(|[bytes, pack, unpack]| {
                format!(
                    "{:8.3} {:6.1} {:6.1}",
                    bytes / plain,
                    plain / pack / 1e9,
                    plain / unpack / 1e9
                )
            });
            println!("{root}  {slice:5} {vector}   {snap}");
        }
    }
}
