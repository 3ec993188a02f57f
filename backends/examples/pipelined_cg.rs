//! Solves a screened Poisson equation on a ring, by the pipelined conjugate gradients of Ghysels and Vanroose. Each
//! iteration has one all-reduce, which travels while the matrix is applied.
//!
//! `FABRIC_RANKS=3 cargo run --release --example pipelined_cg`

use fabric_backends::{AnyPort, Collectives, Error, Max, Options, Ordered, Sum, Transport, run};

/// The points of each member.
const POINTS: usize = 1000;

/// The product of the matrix and a vector, at this member's points.
fn multiply(port: &mut AnyPort, own: &[f64]) -> Result<Vec<f64>, Error> {
    let me = port.info().index();
    let members = port.info().members();
    let left = (me + members - 1) % members;
    let right = (me + 1) % members;

    let mut padded = [&[0.0], own, &[0.0]].concat();
    port.send_receive(0, (right, &own[POINTS - 1..]), (left, &mut padded[..1]))?;
    port.send_receive(1, (left, &own[..1]), (right, &mut padded[POINTS + 1..]))?;
    Ok(padded.windows(3).map(|near| 2.5 * near[1] - near[0] - near[2]).collect())
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The vector `x` whose product is `b`. The names are those of the paper: `w`, `s`, `q` and `z` are the products of `r`,
/// `p`, `w` and `s`.
fn solve(port: &mut AnyPort, b: Vec<f64>) -> Result<Vec<f64>, Error> {
    let mut w = multiply(port, &b)?;
    let mut r = b;
    let [mut x, mut p, mut s, mut z] = std::array::from_fn(|_| vec![0.0; POINTS]);
    let mut last_gamma = f64::INFINITY;
    let mut alpha = 1.0;
    loop {
        let dots = port.start_all_reduce_each(vec![dot(&r, &r), dot(&w, &r)], Sum)?;
        let q = multiply(port, &w)?;
        let dots = dots.wait(port)?;

        let gamma = dots[0];
        if gamma < 1e-18 {
            return Ok(x);
        }
        let beta = gamma / last_gamma;
        alpha = gamma / (dots[1] - beta * gamma / alpha);
        last_gamma = gamma;
        for i in 0..POINTS {
            z[i] = q[i] + beta * z[i];
            s[i] = w[i] + beta * s[i];
            p[i] = r[i] + beta * p[i];
            x[i] += alpha * p[i];
            r[i] -= alpha * s[i];
            w[i] -= alpha * z[i];
        }
    }
}

fn member(port: &mut AnyPort) -> Result<(), Error> {
    let me = port.info().index();
    let mut random = fastrand::Rng::with_seed(me as u64);
    let expected: Vec<_> = (0..POINTS).map(|_| random.f64()).collect();

    let b = multiply(port, &expected)?;
    let x = solve(port, b)?;

    let errors = x.iter().zip(&expected).map(|(x, expected)| (x - expected).abs());
    assert!(port.all_reduce(errors.fold(0.0, f64::max), Max)? < 1e-8);
    if me == 0 {
        println!(
            "the pipelined solution is right at all {} points",
            POINTS * port.info().members()
        );
    }
    Ok(())
}

fn main() -> Result<(), Error> {
    run(&Options::default(), member).map(drop)
}
