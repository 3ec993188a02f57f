//! Multiplies two matrices on a grid of members, by SUMMA. Rows and columns are dealt out in turn. At each step, one column
//! of A is broadcast along the grid's rows, and one row of B along its columns.
//!
//! `FABRIC_RANKS=6 cargo run --release --example matrix_product`

use fabric_backends::{
    AnyPort, Blocking, Collectives, Error, Grid, Options, Periodic, Sum, Transport, run,
};

const ORDER: usize = 50;

fn entry_of_a(i: usize, j: usize) -> f64 {
    ((3 * i + j) % 17) as f64
}

fn entry_of_b(i: usize, j: usize) -> f64 {
    ((i * j + 5) % 13) as f64
}

fn member(port: &mut AnyPort) -> Result<(), Error> {
    let grid = Grid::new(port, [0, 0], Periodic::No)?;
    let [height, width] = grid.shape();
    let [y, x] = grid.coordinates();
    let rows: Vec<_> = (y..ORDER).step_by(height).collect();
    let columns: Vec<_> = (x..ORDER).step_by(width).collect();

    // This member's part of A by columns, and of B and C by rows.
    let a: Vec<Vec<_>> =
        columns.iter().map(|&j| rows.iter().map(|&i| entry_of_a(i, j)).collect()).collect();
    let b: Vec<Vec<_>> =
        rows.iter().map(|&i| columns.iter().map(|&j| entry_of_b(i, j)).collect()).collect();
    let mut c = vec![vec![0.0; columns.len()]; rows.len()];

    for k in 0..ORDER {
        let column = if k % width == x { a[k / width].clone() } else { vec![0.0; rows.len()] };
        let row = if k % height == y { b[k / height].clone() } else { vec![0.0; columns.len()] };
        let column = grid.row().over(port).start_broadcast(k % width, column)?;
        let row = grid.column().over(port).start_broadcast(k % height, row)?;
        let (column, row) = port.wait_all((column, row))?;
        for (sums, factor) in c.iter_mut().zip(column) {
            sums.iter_mut().zip(&row).for_each(|(sum, other)| *sum += factor * other);
        }
    }

    for (sums, &i) in c.iter().zip(&rows) {
        for (&sum, &j) in sums.iter().zip(&columns) {
            assert_eq!(sum, (0..ORDER).map(|k| entry_of_a(i, k) * entry_of_b(k, j)).sum::<f64>());
        }
    }
    let entries = port.all_reduce(rows.len() * columns.len(), Sum)?;
    if port.info().index() == 0 {
        println!("all {entries} entries are right on a grid of {height} by {width}");
    }
    Ok(())
}

fn main() -> Result<(), Error> {
    run(&Options::default(), member).map(drop)
}
