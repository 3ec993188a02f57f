//! Programs as users write them, mistakes included. Each takes its options from the environment.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::process::Command;
use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Collective, Collectives, Delivery, Error, Event, Mailbox, Options, Ordered,
    Outbox, Pool, Request, Transport, Window, ignore, run,
};
use nix::sys::signal::{Signal, raise};

type Outcome = Result<(), Error>;

/// Twice the `FABRIC_PEER_TIMEOUT` of the jobs that must outlast it.
pub(crate) const PAUSE: Duration = Duration::from_secs(2);

fn job(body: impl Fn(&mut AnyPort, u32) -> Outcome + Sync) -> Outcome {
    let mut options = Options::default();
    options.config.peer_timeout = Duration::from_secs(3);
    run(&options, |port| body(port, port.info().address.rank)).map(drop)
}

fn barrier(port: &mut AnyPort) -> Outcome {
    port.collect_with(Collective::Barrier, &[], ignore).map(drop)
}

fn count(port: &mut AnyPort, rank: u32) -> Outcome {
    let ranks = port.collect_with(Collective::Sum, &[1], ignore)?[0];
    if rank == 0 {
        println!("{ranks} ranks have met on {}", port.info().backend);
    }
    Ok(())
}

/// Rank 1 ends in the middle of the job.
fn end_early(end: fn()) -> Outcome {
    job(|port, rank| {
        barrier(port)?;
        if rank == 1 {
            end();
        }
        barrier(port)
    })
}

fn start_a_child(port: &mut AnyPort, rank: u32) -> Outcome {
    if rank == 1 {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let mut child =
            child.args(["--program", "count"]).env("FABRIC_RANKS", "2").spawn().unwrap();
        while child.try_wait().unwrap().is_none() {
            port.poll(Some(Duration::from_millis(10)))?;
        }
    }
    count(port, rank)
}

fn handle_sigterm() -> Outcome {
    extern "C" fn handler(_: i32) {}
    // SAFETY: the handler does nothing.
    unsafe { libc::signal(libc::SIGTERM, handler as *const () as usize) };
    job(|port, rank| {
        raise(Signal::SIGTERM).unwrap();
        std::thread::sleep(Duration::from_millis(200));
        count(port, rank)
    })
}

fn overflow(depth: u64) -> u64 {
    if black_box(depth) == u64::MAX { 0 } else { black_box([overflow(depth + 1); 64])[7] }
}

fn discard(_: &mut AnyPort, _: Event) -> Outcome {
    Ok(())
}

/// Delivers large payloads to every other rank, for so many rounds.
fn stream(port: &mut AnyPort, rank: u32, rounds: u32) -> Outcome {
    let data = Pool::new(200_000, 1)?.take_full().unwrap().freeze();
    for _ in 0..rounds {
        for peer in (0..port.info().ranks).filter(|&peer| peer != rank) {
            port.deliver_with(peer, Delivery::new(data.clone()), discard)?;
        }
        while port.poll(Some(Duration::ZERO))?.is_some() {}
    }
    Ok(())
}

/// Long messages go round a ring of three, each straight into its receiver's slice, until rank 2 ends.
fn shift_until(end: fn() -> Outcome) -> Outcome {
    job(|port, rank| {
        let [next, last] = [1, 2].map(|distance| (rank as usize + distance) % 3);
        let mut room = vec![0u8; 3 << 20];
        for round in 0.. {
            port.send(next, 0, &room)?;
            if rank == 2 && round == 20 {
                return end();
            }
            port.receive(last, 0, &mut room)?;
        }
        Ok(())
    })
}

/// Pairs of ranks swap long slices, which they lend to the fabric, until rank 1 is killed in the middle of a call.
fn swap_until_killed(port: &mut AnyPort, rank: u32) -> Outcome {
    let data = vec![1u8; 32 << 20];
    let mut room = data.clone();
    let partner = rank as usize ^ 1;
    for round in 0.. {
        if rank == 1 && round == 2 {
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(30));
                raise(Signal::SIGKILL)
            });
        }
        let swapped = port.send_receive(0, (partner, &data[..]), (partner, &mut room[..]));
        swapped.inspect_err(|_| println!("the call has returned"))?;
    }
    Ok(())
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Runs a job that ends well, so that libraries have opened what they keep, and then one whose rank 1 dies.
fn count_descriptors_around_a_death() -> Outcome {
    job(count)?;
    let before = descriptors();
    std::thread::sleep(Duration::from_millis(500));
    let lost = job(|port, rank| {
        barrier(port)?;
        if rank == 1 {
            raise(Signal::SIGKILL).unwrap();
        }
        std::thread::sleep(Duration::from_millis(200));
        port.call_with(1, Request::new(()), ignore).map(drop)
    });
    println!("{} descriptors stay", descriptors() - before);
    lost
}

/// Rank 0 waits for a rank that computes, and for one whose mailbox's handler is slow.
fn keep_waiting(port: &mut AnyPort, rank: u32) -> Outcome {
    const ITEMS: u32 = 100;
    let mut handled = 0;
    let mut mailbox = Mailbox::new(port, |_, _: u32| {
        std::thread::sleep(PAUSE / ITEMS);
        handled += 1;
    })?;
    barrier(port)?;
    match rank {
        0 => (0..ITEMS).try_for_each(|item| mailbox.send(port, 2, item))?,
        1 => std::thread::sleep(PAUSE),
        _ => {}
    }
    mailbox.quiesce(port)?;
    assert_eq!(handled, if rank == 2 { ITEMS } else { 0 });
    count(port, rank)
}

/// On MPI, freeing a window blocks inside the library, where no message of the port moves.
fn free_a_window_before_receiving(port: &mut AnyPort, rank: u32) -> Outcome {
    const MESSAGES: u8 = 25;
    let window = Window::<u8>::new(port, 1)?;
    match rank {
        0 => (0..MESSAGES).try_for_each(|index| port.send(1, 0, &[index; 40_000]))?,
        _ => std::thread::sleep(Duration::from_millis(300)),
    }
    window.free(port)?;
    if rank == 1 {
        let mut items = [0; 40_000];
        for index in 0..MESSAGES {
            port.receive(0, 0, &mut items)?;
            assert!(items == [index; 40_000]);
        }
    }
    count(port, rank)
}

fn read_to_the_end() {
    std::io::stdin().lines().for_each(drop);
}

/// Prints its rank and its process id, and then meets the others again and again until rank 0's input ends.
fn meet_until_the_input_ends(port: &mut AnyPort, rank: u32) -> Outcome {
    let reader = (rank == 0).then(|| std::thread::spawn(read_to_the_end));
    barrier(port)?;
    println!("{rank} {}", std::process::id());
    loop {
        let has_ended = reader.as_ref().is_some_and(|reader| reader.is_finished());
        if port.collect_with(Collective::Max, &[has_ended.into()], ignore)?[0] == 1 {
            return count(port, rank);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Rank 1 sends, and no rank takes its messages before a barrier.
fn send_before_a_barrier(send: fn(&mut AnyPort) -> Outcome) -> Outcome {
    job(|port, rank| {
        if rank == 1 {
            (0..1000).try_for_each(|_| send(port))?;
        }
        port.barrier()
    })
}

fn multiply_items_without_end(port: &mut AnyPort, _: u32) -> Outcome {
    let send_to_all = |outbox: &mut Outbox<u64>, _| (0..3).for_each(|to| outbox.send(to, 0));
    let mut mailbox = Mailbox::new(port, send_to_all)?;
    mailbox.send(port, 0, 0)?;
    mailbox.quiesce(port)
}

fn keep_every_delivery(port: &mut AnyPort, rank: u32) -> Outcome {
    if rank == 1 {
        (0..100).try_for_each(|_| port.deliver_with(0, Delivery::new([0; 80_000]), ignore))?;
    }
    let mut kept = Vec::new();
    port.finish_with(|_, event| {
        kept.push(event);
        Ok(())
    })
}

/// Starts MPI with no support for threads, and leaves the port idle for long enough that it sleeps.
#[cfg(all(feature = "mpi", feature = "futures"))]
fn drive_a_port_of_its_own_mpi() -> Outcome {
    let universe = fabric_backends::mpi::initialize().unwrap();
    let mut port = fabric_backends::join_mpi(&Options::default(), &universe.world())?.remove(0);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(port.drive(async |client| {
        tokio::time::sleep(Duration::from_millis(100) * (1 + client.info().address.rank)).await;
        client.finish().await
    }))?;
    let rank = port.info().address.rank;
    count(&mut port, rank)?;
    port.close()
}

pub(crate) fn run_named(name: &str) -> Outcome {
    match name {
        "count" => job(count),
        "killed" => end_early(|| raise(Signal::SIGKILL).unwrap()),
        "exits" => end_early(|| std::process::exit(3)),
        "exits-well" => end_early(|| std::process::exit(0)),
        "panics" => job(|port, rank| {
            assert!(rank != 2, "the input is bad");
            barrier(port)
        }),
        "gives-up" => job(|port, rank| {
            if rank == 1 {
                return Err(Error::Usage("the input is bad".into()));
            }
            read_to_the_end();
            barrier(port)
        }),
        "node" => job(|port, rank| {
            let node = port.split_by_node()?;
            println!("rank {rank} is member {} of {} on its node", node.index(), node.members());
            Ok(())
        }),
        "keeps-waiting" => job(keep_waiting),
        "frees" => job(free_a_window_before_receiving),
        "meets" => job(meet_until_the_input_ends),
        "asks" => {
            send_before_a_barrier(|port| port.request_with(0, Request::new(()), ignore).map(drop))
        }
        "delivers" => {
            send_before_a_barrier(|port| port.deliver_with(0, Delivery::new([0; 1000]), ignore))
        }
        "multiplies" => job(multiply_items_without_end),
        "keeps" => job(keep_every_delivery),
        #[cfg(all(feature = "mpi", feature = "futures"))]
        "drives" => drive_a_port_of_its_own_mpi(),
        "reads" => job(|port, rank| {
            let line = std::io::stdin().lines().next().transpose().unwrap();
            println!("rank {rank} has read {line:?}");
            barrier(port)
        }),
        "absent" => {
            let is_rank_1 = |name| std::env::var(name).is_ok_and(|rank| rank == "1");
            if ["FABRIC_RANK", "PMIX_RANK", "PMI_RANK"].into_iter().any(is_rank_1) {
                Ok(())
            } else {
                job(count)
            }
        }
        "twice" => std::thread::scope(|scope| {
            let slow = || job(|port, _| port.poll(Some(Duration::from_secs(1))).map(drop));
            let report = move || slow().unwrap_or_else(|error| println!("{error}"));
            scope.spawn(report);
            report();
            Ok(())
        }),
        "parent" => job(start_a_child),
        "handles-sigterm" => handle_sigterm(),
        "waits" => job(|port, _| {
            barrier(port)?;
            println!("{}", std::process::id());
            port.wait().map(drop)
        }),
        "overflows" => job(|_, _| Err(Error::Usage(overflow(0).to_string()))),
        "streams" => {
            job(|port, rank| stream(port, rank, 20).and_then(|()| port.finish_with(discard)))
        }
        "dies-streaming" => job(|port, rank| {
            stream(port, rank, if rank == 2 { 50 } else { u32::MAX })?;
            raise(Signal::SIGKILL).unwrap();
            Ok(())
        }),
        "dies-shifting" => {
            shift_until(|| raise(Signal::SIGKILL).map_err(|error| Error::Usage(error.to_string())))
        }
        "dies-swapping" => job(swap_until_killed),
        "gives-up-shifting" => shift_until(|| Err(Error::Usage("the input is bad".into()))),
        "descriptors" => count_descriptors_around_a_death(),
        #[cfg(feature = "mpi")]
        "thread-level" => job(|_, _| {
            println!("{:?}", mpi::environment::threading_support());
            Ok(())
        }),
        _ => crate::outliving::run_named(name),
    }
}
