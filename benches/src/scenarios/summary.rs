//! One point of each of four scenarios, so that a comparison can afford many jobs.

use super::{pingpong, stream, wildcard};
use crate::bench::{BLOCK_BYTES, Bench, Outcome};

pub(super) fn run(bench: &mut Bench<'_>) -> Outcome {
    bench.open_raw(false)?;
    bench.template.scenario = "wildcard".into();
    wildcard::one_peer(bench, 8)?;
    wildcard::one_peer(bench, BLOCK_BYTES)?;
    bench.template.scenario = "pingpong".into();
    pingpong::one_size(bench, 8)?;
    bench.template.scenario = "stream".into();
    stream::one_way(bench, BLOCK_BYTES)?;
    bench.template.scenario = "rate".into();
    stream::rate_to_one_peer(bench, 8)
}
