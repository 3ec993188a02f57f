//! `fabric-bench` with this back end: `cargo run --release --example bench -- pingpong --backend unix`.

use std::process::ExitCode;

use fabric_backends::{Backend, Error};
use fabric_unix_sockets::UnixSockets;

fn main() -> Result<ExitCode, Error> {
    Backend::plug_in::<UnixSockets>()?;
    Ok(fabric_bench::main())
}
