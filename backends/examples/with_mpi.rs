//! A program that runs MPI by itself, and gets a transport for each half of its ranks.
//!
//! `FABRIC_BACKEND=ucx mpirun -n 4 target/debug/examples/with_mpi`

use fabric_backends::{Blocking, Collective, Error, Options, Transport, ignore, join_mpi};
use mpi::collective::SystemOperation;
use mpi::topology::Color;
use mpi::traits::{Communicator, CommunicatorCollectives};

fn main() -> Result<(), Error> {
    let universe = mpi::initialize().expect("MPI has not been started before");
    let world = universe.world();
    let half =
        world.split_by_color(Color::with_value(world.rank() % 2)).expect("every rank has a colour");
    let mut port = join_mpi(&Options::default(), &half)?.remove(0);

    let own = world.rank() as u64;
    let mut by_mpi = 0;
    let by_transport = port.collect_with(Collective::Sum, &[own], ignore)?[0];
    half.all_reduce_into(&own, &mut by_mpi, SystemOperation::sum());
    assert_eq!(by_transport, by_mpi);
    println!("MPI and the {} back end agree on {by_mpi}", port.info().backend);

    port.close()?;
    world.barrier();
    Ok(())
}
