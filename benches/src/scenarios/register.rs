//! Deliveries from a pool that is registered once, against a fresh buffer for each.

use std::time::Instant;

use fabric_backends::{Blocking, Pool, Transport, ignore};

use super::stream::Flow;
use crate::bench::{Bench, Outcome};
use crate::measure::Unit;

/// Enough to keep the pipe full.
const BUFFERS: usize = 20;

pub(super) fn run(bench: &mut Bench<'_>) -> Outcome {
    for bytes in bench.sizes(&[64 << 10, 256 << 10]) {
        let flow = Flow::fan(bench, bytes, 1);
        let kept = Pool::new(bytes, BUFFERS)?;
        bench.port.register(&kept)?;
        let fill = |bench: &mut Bench<'_>, pool: &Pool| {
            let mut buffer = bench.port.take_with(pool, ignore)?;
            buffer.extend_from_slice(&bench.data[..bytes]);
            Ok(buffer.into())
        };
        let pooled = |bench: &mut Bench<'_>, rounds| {
            flow.run_with(bench, rounds, |bench| fill(bench, &kept))
        };
        let fresh = |bench: &mut Bench<'_>, rounds| {
            flow.run_with(bench, rounds, |bench| fill(bench, &Pool::new(bytes, 1)?))
        };
        let register = |bench: &mut Bench<'_>, rounds| {
            let start = Instant::now();
            (0..rounds).try_for_each(|_| bench.port.register(&Pool::new(bytes, 1)?))?;
            Ok((start.elapsed(), rounds))
        };
        bench.measure(
            bytes,
            "",
            Unit::Microseconds,
            &[("pooled", &pooled), ("fresh", &fresh), ("map_and_register", &register)],
        )?;
    }
    Ok(())
}
