//! The project's suite, on this back end.

use fabric_backends::{Backend, Error};
use fabric_unix_sockets::UnixSockets;

fn main() -> Result<(), Error> {
    fabric_conformance::test(Backend::plug_in::<UnixSockets>()?)
}
