//! Solves Poisson's equation on a grid by conjugate gradients. Each member has a band of rows, and computes its inner rows
//! while the rows at its edges travel.
//!
//! `FABRIC_RANKS=3 cargo run --release --example conjugate_gradient`

use fabric_backends::{AnyPort, Collectives, Error, Options, Ordered, Sum, Transport, run};

const WIDTH: usize = 40;
const ROWS: usize = 8;

/// One row of the five-point Laplacian. Beyond the grid all is zero.
fn stencil(above: &[f64], row: &[f64], below: &[f64]) -> Vec<f64> {
    let at = |row: &[f64], x: usize| row.get(x).copied().unwrap_or(0.0);
    (0..WIDTH)
        .map(|x| {
            4.0 * row[x] - at(row, x.wrapping_sub(1)) - at(row, x + 1) - at(above, x) - at(below, x)
        })
        .collect()
}

/// The Laplacian of this member's band.
fn apply(port: &mut AnyPort, band: &[f64]) -> Result<Vec<f64>, Error> {
    let me = port.info().index();
    let rows: Vec<_> = band.chunks(WIDTH).collect();
    let mut halos = Vec::new();
    for (side, neighbour, edge) in [(0, me.wrapping_sub(1), rows[0]), (1, me + 1, rows[ROWS - 1])] {
        if neighbour < port.info().members() {
            halos.push((
                side,
                port.start_send(neighbour, 0, edge)?,
                port.start_receive(neighbour, 0, Vec::new())?,
            ));
        }
    }

    let inner: Vec<_> =
        rows.windows(3).flat_map(|rows| stencil(rows[0], rows[1], rows[2])).collect();

    let mut ghosts = [Vec::new(), Vec::new()];
    for (side, sending, receiving) in halos {
        ghosts[side] = receiving.wait(port)?;
        sending.wait(port)?;
    }
    Ok([
        stencil(&ghosts[0], rows[0], rows[1]),
        inner,
        stencil(rows[ROWS - 2], rows[ROWS - 1], &ghosts[1]),
    ]
    .concat())
}

fn dot(port: &mut AnyPort, a: &[f64], b: &[f64]) -> Result<f64, Error> {
    port.all_reduce(a.iter().zip(b).map(|(a, b)| a * b).sum(), Sum)
}

fn member(port: &mut AnyPort) -> Result<(), Error> {
    let mut solution = vec![0.0; ROWS * WIDTH];
    let mut residual = vec![1.0; ROWS * WIDTH];
    let mut direction = residual.clone();
    let mut norm = dot(port, &residual, &residual)?;
    while norm > 1e-18 {
        let image = apply(port, &direction)?;
        let step = norm / dot(port, &direction, &image)?;
        for i in 0..solution.len() {
            solution[i] += step * direction[i];
            residual[i] -= step * image[i];
        }
        let last_norm = std::mem::replace(&mut norm, dot(port, &residual, &residual)?);
        direction.iter_mut().zip(&residual).for_each(|(d, r)| *d = r + norm / last_norm * *d);
    }

    let whole = port.gather(0, &solution)?;
    if port.info().index() == 0 {
        let rows: Vec<&[f64]> =
            [&[][..]].into_iter().chain(whole.chunks(WIDTH)).chain([&[][..]]).collect();
        assert!(
            rows.windows(3)
                .flat_map(|rows| stencil(rows[0], rows[1], rows[2]))
                .all(|value| (value - 1.0).abs() < 1e-8)
        );
        println!("the solution is right at all {} points", whole.len());
    }
    Ok(())
}

fn main() -> Result<(), Error> {
    run(&Options::default(), member).map(drop)
}
