//! Reading and writing a peer's memory with no part for the peer's program: windows, and published buffers.
//!
//! # Why safe code cannot make a data race
//!
//! A race needs a reference to memory that something else writes meanwhile, or a read that the compiler can see of
//! such memory. There are three kinds of memory here.
//!
//! - **The port's own side of an access.** A call that borrows a slice copies it, and the fabric never sees the slice.
//!   A call that takes a [`Buffer`] or a [`Shared`](crate::Shared) leaves it with the link until the fabric is done.
//!   Forgetting a [`Pending`] only leaks it.
//! - **A published buffer** is frozen, so nobody can write it. Its owner keeps it until every lease is released, and a
//!   lease is released only after its last get. A handle is only a claim to a lease, which the owner checks.
//! - **A window** is never behind a reference while it is open. It is touched only by the adapter, by the fabric
//!   library, by atomic instructions, or by the C library's copy, of which the compiler assumes nothing. On the local back end, whose ranks are
//!   threads, each access holds a lock. Accesses that overlap can mix their bytes, but items are plain data, of which
//!   any bytes are a value. [`Window::with_own_part`] makes the one reference, between two collective calls that name
//!   the window. Each member has ended its accesses before the first, and can start none until it has passed the second.
//!
//! Memory that peers may reach is freed only after all have said that they are done with it. A port that fails leaks it.

mod published;
mod window;

use std::sync::Arc;

pub use published::{Lease, Published};
pub use window::Window;

use crate::engine::operations::{Home, Outcome};
use crate::engine::remote::{RemoteAccess, RemoteAddress};
use crate::{Buffer, Error, Pending, Transport};
use fabric_contract::Fault;

/// Makes a call on a port's remote memory.
#[inline(always)]
pub(super) fn reach<R>(
    port: &mut (impl Transport + ?Sized),
    call: impl FnOnce(&mut dyn RemoteAccess) -> Result<R, Fault>,
) -> Result<R, Error> {
    let mut engine = port.as_port_mut().engine();
    engine.core()?;
    call(&mut **engine).map_err(|fault| engine.refuse(fault.into()))
}

/// The same, for something that belongs to the port `home`.
#[inline(always)]
fn reach_home<R>(
    port: &mut (impl Transport + ?Sized),
    home: &Arc<Home>,
    call: impl FnOnce(&mut dyn RemoteAccess) -> Result<R, Fault>,
) -> Result<R, Error> {
    port.as_port().check_home(home, "a window, a lease or an operation")?;
    reach(port, call)
}

#[inline(always)]
fn start_get(
    port: &mut (impl Transport + ?Sized),
    home: &Arc<Home>,
    place: RemoteAddress,
    mut buffer: Buffer,
) -> Result<Pending<Buffer>, Error> {
    if reach_home(port, home, |reach| reach.try_get(place, &mut buffer))? {
        return Ok(Pending::ready(Ok(buffer)));
    }
    let claim = reach_home(port, home, |reach| reach.start_get(place, buffer))?;
    Ok(Pending::of_claim(claim, None, |outcome, _| match outcome {
        Outcome::Buffer(buffer) => Ok(buffer),
        _ => unreachable!("a get ends with its buffer"),
    }))
}
