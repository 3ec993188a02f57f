//! Remote memory. A third of the seeds emulate it, and a third emulate its atomic accesses.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Collectives, Config, Delivery, Error, Lease, Pool, Published, Request,
    Simulation, Transport, Window, ignore, simulate,
};

use crate::{Outcome, calm, echo, passes};
use fabric_conformance::remote::CASES;

#[test]
fn every_case_of_the_conformance_suite_passes_in_any_weather() {
    let mut config = Config::default();
    config.checksums = true;
    config.max_requests = 8;
    passes(3, &config, |port, _| CASES.iter().try_for_each(|case| case(port)));
}

#[test]
fn a_port_that_is_closing_still_serves_its_memory() {
    passes(2, &Config::default(), |port, rank| {
        let window = Window::<u8>::new(port, 300_000)?;
        if rank == 1 {
            port.sleep(Duration::from_secs(1));
            let mut back = vec![0; 300_000];
            window.put(port, 0, 0, &[5; 300_000])?;
            window.get(port, 0, 0, &mut back)?;
            assert!(back == [5; 300_000]);
        }
        Ok(())
    });
}

#[test]
fn an_access_to_a_dead_target_names_it() {
    for seed in 0..6 {
        let mut simulation = Simulation::new(seed);
        simulation.kill = Some((2, Duration::from_secs(5)));
        let job = simulate(&simulation, 4, &Config::default(), |port| -> Outcome {
            let window = Window::<u64>::new(port, 1)?;
            loop {
                window.fetch_add(port, 2, 0, 1)?;
                port.sleep(Duration::from_millis(100));
            }
        });
        for result in [0, 1, 3].map(|rank| &job.as_ref().unwrap().results[rank]) {
            assert!(
                matches!(result, Err(Error::PeerLost { peer, .. }) if peer.rank == 2),
                "{result:?}"
            );
        }
    }
}

#[test]
fn a_large_put_that_has_landed_just_before_its_target_closes_is_served() {
    const DELIVERIES: usize = 30;
    for taken in 1..=DELIVERIES {
        passes(2, &Config::default(), |port, rank| {
            let window = Window::<u8>::new(port, 60_000)?;
            if rank == 0 {
                return (0..taken).try_for_each(|_| port.wait().map(drop));
            }
            for index in 0..DELIVERIES {
                window.start_put(port, 0, 0, &[5; 60_000])?;
                if index < taken {
                    port.deliver_with(0, Delivery::new(()), crate::discard)?;
                }
                port.poll(Some(Duration::from_micros(50)))?;
            }
            Ok(())
        });
    }
}

#[test]
fn a_native_get_does_not_wait_for_an_owner_that_computes() {
    let job = simulate(&calm(), 2, &Config::default(), |port| {
        let published = Published::new(port, Pool::new(92_000, 1)?.take_full().unwrap().freeze())?;
        let handles = port.all_gather(&[published.handle()])?;
        let lease = Lease::new(port, handles[0])?;
        port.barrier()?;
        let start = port.now();
        match port.info().address.rank {
            0 => port.sleep(Duration::from_secs(5)),
            _ => lease.get(port, 0, &mut vec![0u8; 92_000])?,
        }
        Ok::<_, Error>(port.now() - start)
    });
    assert!(job.unwrap().results[1].clone().unwrap() < Duration::from_millis(1));
}

#[test]
fn with_checksums_no_flipped_bit_reaches_the_reader_of_a_whole_buffer() {
    let mut config = Config::default();
    config.checksums = true;
    let mut caught_in_gets = 0;
    for flip in 0..30 {
        let mut simulation = calm();
        simulation.flip = Some(flip);
        let job = simulate(&simulation, 1, &config, |port| {
            let published =
                Published::new(port, Pool::new(100_000, 1)?.take_full().unwrap().freeze())?;
            let mut bytes = vec![1u8; 100_000];
            Lease::new(port, published.handle())?.get(port, 0, &mut bytes)?;
            assert!(bytes.iter().all(|&byte| byte == 0));
            Ok::<_, Error>(())
        });
        let is_caught = |error: Error| {
            error.to_string().starts_with("100000 bytes from rank 0 have arrived damaged")
        };
        caught_in_gets += u32::from(job.unwrap().results.remove(0).is_err_and(is_caught));
    }
    assert_eq!(caught_in_gets, 2);
}

#[test]
fn members_that_lend_different_windows_fail_before_any_gets_a_reference() {
    let job = simulate(&calm(), 2, &Config::default(), |port| {
        let mut windows = [Window::<u8>::new(port, 1)?, Window::<u8>::new(port, 1)?];
        windows[port.info().index()].with_own_part(port, |_| panic!("it was lent"))
    });
    for result in job.unwrap().results {
        let error = result.unwrap_err().to_string();
        assert!(error.contains("`Window::with_own_part` for window 1"), "{error}");
    }
}

#[test]
fn a_member_whose_closure_has_panicked_cannot_write_under_the_others_references() {
    let job = simulate(&calm(), 2, &Config::default(), |port| {
        let mut window = Window::<u8>::new(port, 1)?;
        let is_first = port.info().index() == 0;
        let lent =
            catch_unwind(AssertUnwindSafe(|| window.with_own_part(port, |_| assert!(!is_first))));
        lent.unwrap_or_else(|_| window.put(port, 1, 0, &[1]))
    });
    assert!(
        job.unwrap().results[0]
            .clone()
            .unwrap_err()
            .to_string()
            .contains("panicked in `with_own_part`")
    );
}

#[test]
fn a_window_is_refused_on_another_port() {
    let stolen = Mutex::new(None);
    let job = simulate(&calm(), 2, &Config::default(), |port: &mut AnyPort| {
        let window = Window::<u8>::new(port, 1)?;
        if port.info().index() == 0 {
            *stolen.lock().unwrap() = Some(window);
            return port.barrier();
        }
        port.barrier()?;
        let window = stolen.lock().unwrap().take().unwrap();
        assert!(
            window.put(port, 0, 0, &[1]).unwrap_err().to_string().contains("the port that made it")
        );
        Ok(())
    });
    assert_eq!(job.unwrap().results, [Ok(()), Ok(())]);
}

#[test]
fn members_and_addresses_convert_both_ways_and_a_default_handle_names_nothing() {
    let mut config = Config::default();
    config.ports = 2;
    let job = simulate(&calm(), 3, &config, |port| {
        let info = port.info();
        assert!((0..6).map(|member| info.address_of(member)).eq(info.everyone()));
        assert!(info.everyone().map(|address| info.index_of(address)).eq(0..6));
        assert!(matches!(Lease::new(port, Default::default()), Err(Error::Usage(_))));
        port.barrier()
    });
    assert_eq!(job.unwrap().results, vec![Ok(()); 6]);
}

#[test]
fn a_member_whose_rare_accesses_all_end_at_once_is_not_lost() {
    let job = simulate(&calm(), 2, &Config::default(), |port| {
        let window = Window::<u8>::new(port, 1)?;
        for _ in 0..20 * port.info().index() {
            port.sleep(Duration::from_secs(5));
            window.get(port, 0, 0, &mut [])?;
        }
        window.free(port)
    });
    assert_eq!(job.unwrap().results, [Ok(()), Ok(())]);
}

#[test]
fn a_member_serves_during_a_windows_calls_while_the_others_use_the_plain_forms() {
    passes(3, &Config::default(), |port, rank| {
        let ask =
            |port: &mut AnyPort| port.call_with(0, Request::new("?"), ignore)?.map_err(Error::from);
        if rank == 0 {
            let mut window = Window::<u64>::new_with(port, 1, echo)?;
            assert_eq!(window.with_own_part_with(port, |own| own[0], echo)?, 3);
            return window.free_with(port, echo);
        }
        ask(port)?;
        let mut window = Window::<u64>::new(port, 1)?;
        ask(port)?;
        window.fetch_add(port, 0, 0, rank.into())?;
        window.with_own_part(port, |_| ())?;
        ask(port)?;
        window.free(port)
    });
}

#[test]
fn the_handler_of_a_windows_call_is_refused_a_blocking_collective() {
    passes(2, &Config::default(), |port, rank| {
        if rank == 1 {
            port.call_with(0, Request::new(()), ignore)??;
        }
        let window = Window::<u64>::new_with(port, 1, |port, event| {
            assert!(matches!(port.barrier(), Err(Error::Usage(_))));
            echo(port, event)
        })?;
        window.free(port)
    });
}
