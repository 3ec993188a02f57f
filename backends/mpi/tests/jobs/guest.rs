//! Programs that start and end MPI by themselves.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fabric_backends::{AnyPort, Backend, Error, Options, Transport, join_mpi};
use mpi::Threading;
use mpi::environment::Universe;
use mpi::topology::Color;
use mpi::traits::{Communicator, CommunicatorCollectives};

use crate::harness::{Outcome, used_window};
use crate::{flood, is_native, stub};

const LEN: usize = 1 << 17;

fn start(threading: Threading) -> Universe {
    // This keeps the library off the network.
    let variables =
        [("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "self,vader"), ("UCX_TLS", "sm,self")];
    variables.iter().for_each(|(name, value)| fabric_launch::set_variable(name, value));
    mpi::initialize_with_threading(threading).unwrap().0
}

fn join(communicator: &impl Communicator) -> Result<AnyPort, Error> {
    let mut options = Options::default();
    options.backend = Backend::Mpi;
    Ok(join_mpi(&options, communicator)?.remove(0))
}

fn check_ended<T>(result: Result<T, Error>) -> Outcome {
    let cause = result.err().expect("the call fails").to_string();
    assert!(cause.contains("MPI was ended"), "{cause}");
    Ok(())
}

pub(crate) fn end_while_lent() -> Outcome {
    let universe = start(Threading::Single);
    let port = &mut join(&universe.world())?;
    let mut window = used_window(port, LEN)?;
    assert!(is_native() || port.info().ranks == 1);
    let lent = window.with_own_part(port, |own| {
        universe.world().barrier();
        drop(universe);
        assert_eq!(own.iter().sum::<u64>(), 12);
        own.fill(1);
    });
    // A rank that is alone agrees with itself, and need not call MPI for that.
    check_ended(lent.and_then(|()| window.put(port, 0, 0, &[1])))
}

pub(crate) fn end_before_access() -> Outcome {
    let universe = start(Threading::Single);
    let port = &mut join(&universe.world())?;
    let window = used_window(port, LEN)?;
    let next = (port.info().index() + 1) % 2;
    universe.world().barrier();
    drop(universe);
    match next {
        0 => check_ended(window.put(port, next, 0, &[1])),
        _ => check_ended(window.get(port, next, 0, &mut [0])),
    }
}

pub(crate) fn end_during_a_call() -> Outcome {
    let universe = start(Threading::Multiple);
    let mut port = join(&universe.world())?;
    let poll = move || loop {
        port.poll(Some(Duration::ZERO))?;
    };
    let thread = std::thread::Builder::new().name("slow".into()).spawn(poll).unwrap();
    while !stub::IS_INSIDE.load(Relaxed) {
        std::thread::yield_now();
    }
    drop(universe);
    check_ended::<()>(thread.join().unwrap())
}

pub(crate) fn use_windows_in_halves() -> Outcome {
    let universe = start(Threading::Single);
    let world = universe.world();
    let half = world.split_by_color(Color::with_value(world.rank() % 2)).unwrap();
    let port = &mut join(&half)?;
    used_window(port, LEN)?.free(port)?;
    assert!(!is_native());
    port.close()
}

pub(crate) fn deliver() -> Outcome {
    let universe = start(Threading::Single);
    // Ending MPI would wait for the other ranks, if this one fails.
    let universe = std::mem::ManuallyDrop::new(universe);
    let port = &mut join(&universe.world())?;
    flood(port)?;
    port.close()
}
