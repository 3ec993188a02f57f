//! Two whole programs, which make the calls of the examples `sample_sort` and `conjugate_gradient`. `twin.c` has the same
//! arithmetic, so that a difference in time is one of the libraries and not of two standard sorts.

use fabric_backends::{AnyPort, Collectives, Ordered, Parts, Sum, Transport};

use crate::bench::{Outcome, ensure};

const SAMPLES: usize = 50;
const ITERATIONS: usize = 20;

pub(super) struct SampleSort {
    keys: Vec<u64>,
    buckets: Vec<Vec<u64>>,
    received: Parts<u64>,

    spare: Vec<u64>,
}

/// Sorts by each byte in turn. `spare` has the same length.
fn radix_sort<'a>(mut keys: &'a mut [u64], mut spare: &'a mut [u64]) {
    for shift in (0..u64::BITS).step_by(8) {
        let mut places = [0; 257];
        keys.iter().for_each(|key| places[usize::from((key >> shift) as u8) + 1] += 1);
        (1..places.len()).for_each(|digit| places[digit] += places[digit - 1]);
        for &key in &*keys {
            let place = &mut places[usize::from((key >> shift) as u8)];
            spare[*place] = key;
            *place += 1;
        }
        std::mem::swap(&mut keys, &mut spare);
    }
}

impl SampleSort {
    pub(super) fn new(keys: usize, members: usize) -> Self {
        Self {
            keys: vec![0; keys.max(SAMPLES)],
            buckets: vec![Vec::new(); members],
            received: Parts::default(),

            spare: Vec::new(),
        }
    }

    pub(super) fn run(&mut self, port: &mut AnyPort, turn: usize) -> Outcome {
        let mut random = (turn * self.buckets.len() + port.info().index()) as u64;
        for key in &mut self.keys {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            *key = random;
        }
        let mut samples = port.all_gather(&self.keys[..SAMPLES])?;
        self.spare.resize(self.spare.len().max(samples.len()), 0);
        let room = &mut self.spare[..samples.len()];
        radix_sort(&mut samples, room);
        let splitters: Vec<_> = samples.into_iter().step_by(SAMPLES).skip(1).collect();
        self.buckets.iter_mut().for_each(Vec::clear);
        for &key in &self.keys {
            self.buckets[splitters.iter().filter(|&&splitter| splitter <= key).count()].push(key);
        }
        port.all_to_all_into(&self.buckets, &mut self.received)?;

        self.spare.resize(self.spare.len().max(self.received.len()), 0);
        let room = &mut self.spare[..self.received.len()];
        radix_sort(&mut self.received, room);
        ensure(self.received.is_sorted())
    }
}

/// Poisson's equation on a square band of rows at each member.
pub(super) struct ConjugateGradient {
    width: usize,
    solution: Vec<f64>,
    residual: Vec<f64>,
    direction: Vec<f64>,
    image: Vec<f64>,
    ghosts: [Vec<f64>; 2],
}

/// One row of the five-point Laplacian. Beyond its ends all is zero.
fn stencil(image: &mut [f64], [above, row, below]: [&[f64]; 3]) {
    let last = image.len() - 1;
    let [above, row, below] = [above, row, below].map(|items| &items[..=last]);
    image[0] = 4.0 * row[0] - row[1] - above[0] - below[0];
    for x in 1..last {
        image[x] = 4.0 * row[x] - row[x - 1] - row[x + 1] - above[x] - below[x];
    }
    image[last] = 4.0 * row[last] - row[last - 1] - above[last] - below[last];
}

fn dot(port: &mut AnyPort, a: &[f64], b: &[f64]) -> Outcome<f64> {
    port.all_reduce(a.iter().zip(b).map(|(a, b)| a * b).sum(), Sum)
}

impl ConjugateGradient {
    pub(super) fn new(points: usize) -> Self {
        let width = points.isqrt().max(8);
        let band = vec![0.0; width * width];
        Self {
            width,
            solution: band.clone(),
            residual: band.clone(),
            direction: band.clone(),
            image: band,
            ghosts: [vec![0.0; width], vec![0.0; width]],
        }
    }

    /// Computes the inner rows of the image while the rows at the edges travel.
    fn apply(&mut self, port: &mut AnyPort) -> Outcome {
        let Self { width, direction, image, ghosts, .. } = self;
        let last = *width - 1;
        let row = |y: usize| &direction[y * *width..][..*width];
        let me = port.info().index();
        let mut halos = [None, None];
        for (side, neighbour, edge) in [(0, me.wrapping_sub(1), row(0)), (1, me + 1, row(last))] {
            if neighbour < port.info().members() {
                let receiving =
                    port.start_receive(neighbour, 0, std::mem::take(&mut ghosts[side]))?;
                halos[side] = Some((receiving, port.start_send(neighbour, 0, edge)?));
            }
        }
        for y in 1..last {
            stencil(&mut image[y * *width..][..*width], [row(y - 1), row(y), row(y + 1)]);
        }
        for (ghost, halo) in ghosts.iter_mut().zip(halos) {
            if let Some((receiving, sending)) = halo {
                *ghost = receiving.wait(port)?;
                sending.wait(port)?;
            }
        }
        stencil(&mut image[..*width], [&ghosts[0], row(0), row(1)]);
        stencil(&mut image[last * *width..], [row(last - 1), row(last), &ghosts[1]]);
        Ok(())
    }

    pub(super) fn run(&mut self, port: &mut AnyPort) -> Outcome {
        self.solution.fill(0.0);
        self.residual.fill(1.0);
        self.direction.fill(1.0);
        let mut norm = dot(port, &self.residual, &self.residual)?;
        for _ in 0..ITERATIONS {
            self.apply(port)?;
            let step = norm / dot(port, &self.direction, &self.image)?;
            self.solution.iter_mut().zip(&self.direction).for_each(|(x, d)| *x += step * d);
            self.residual.iter_mut().zip(&self.image).for_each(|(r, q)| *r -= step * q);
            let last_norm =
                std::mem::replace(&mut norm, dot(port, &self.residual, &self.residual)?);
            let turn = norm / last_norm;
            self.direction.iter_mut().zip(&self.residual).for_each(|(d, r)| *d = r + turn * *d);
        }
        ensure(self.solution[0] > 0.0)
    }
}
