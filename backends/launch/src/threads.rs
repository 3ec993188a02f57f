//! Starting a thread just before a fabric library starts.
//!
//! UCX, Open MPI and libfabric patch the code of `mmap` as they start, and a thread that is inside it then crashes. A new thread maps
//! its signal stack and its heap, so its maker waits until it has. A thread that ends unmaps that stack, so it is joined.

use std::sync::mpsc::sync_channel;
use std::thread::JoinHandle;

/// Starts a thread, and returns once it is about to do `work`. It is then no longer inside `mmap`, which fabric libraries patch.
pub fn spawn_settled(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> std::io::Result<JoinHandle<()>> {
    let (tell, has_settled) = sync_channel(1);
    let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
        // The allocator makes a thread's heap when that first allocates.
        drop(std::hint::black_box(Box::new(0u8)));
        _ = tell.send(());
        work();
    })?;
    _ = has_settled.recv();
    Ok(thread)
}
