//! What remote memory must do, on a fabric and in a simulation. Each case runs on every port of three or more.

use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Collectives, Delivery, Error, Event, Handle, Lease, Pool, Published, Shared,
    Sum, Transport, Window, ignore,
};

type Outcome = Result<(), Error>;

pub const CASES: [fn(&mut AnyPort) -> Outcome; 7] = [
    puts_and_gets_of_every_size_reach_their_items_and_no_others,
    atomic_accesses_from_every_member_lose_no_update,
    a_notice_follows_its_data,
    accesses_that_overlap_leave_bytes_that_were_written,
    a_published_buffer_stays_until_its_last_lease_is_released,
    a_wrong_access_is_refused_and_harms_nothing,
    dropped_and_forgotten_operations_still_end,
];

fn next(port: &AnyPort) -> usize {
    (port.info().index() + 1) % port.info().members()
}

fn before(port: &AnyPort) -> usize {
    (port.info().index() + port.info().members() - 1) % port.info().members()
}

fn words(writer: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (index * 7 + len + (writer << 24) + 1) as u32).collect()
}

fn frozen(pool: &Pool, words: &[u32]) -> Shared {
    let mut buffer = pool.take_empty().unwrap();
    buffer.extend_from_slice(words);
    buffer.freeze()
}

fn refused<T: std::fmt::Debug>(result: Result<T, Error>, cause: &str) {
    assert!(matches!(&result, Err(Error::Usage(text)) if text.contains(cause)), "{result:?}");
}

fn puts_and_gets_of_every_size_reach_their_items_and_no_others(port: &mut AnyPort) -> Outcome {
    const LONGEST: usize = 200_001;
    let me = port.info().index();
    let target = next(port);
    let writer = before(port);
    let pool = Pool::new(4 * LONGEST, 2)?;
    let mut window = Window::<u32>::new(port, LONGEST + 3 + me)?;
    assert!(window.lens().eq((0..port.info().members()).map(|member| LONGEST + 3 + member)));
    for (round, len) in
        [0, 1, 2, 13, 1000, 1025, 8193, 16_384, 16_385, LONGEST].into_iter().enumerate()
    {
        let own = words(me, len);
        if round % 2 == 0 {
            window.put(port, target, 1, &own)?;
        } else {
            window.start_put_shared(port, target, 1, &frozen(&pool, &own))?;
            window.flush(port)?;
        }
        let mut back = vec![9; len + 2];
        window.get(port, target, 0, &mut back)?;
        assert!(back == [&[0], &own[..], &[0]].concat(), "{len}");
        let mut buffer = pool.take_full().unwrap();
        buffer.set_len(4 * len);
        assert!(
            *window.start_get(port, target, 1, buffer)?.wait(port)?
                == *bytemuck::cast_slice::<u32, u8>(&own)
        );
        window.with_own_part(port, |part| {
            assert!(
                part[1..=len] == words(writer, len)
                    && part[len + 1..].iter().all(|&word| word == 0)
            );
            part.fill(0);
        })?;
    }
    window.free(port)
}

fn atomic_accesses_from_every_member_lose_no_update(port: &mut AnyPort) -> Outcome {
    const ADDS: u64 = 100;
    const TURNS: u64 = 4;
    let [counter, lock, guarded] = [0, 1, 2];
    let members = port.info().members() as u64;
    let mut window = Window::<u64>::new(port, if port.info().index() == 0 { 3 } else { 0 })?;
    let adds: Result<Vec<_>, _> =
        (0..ADDS).map(|_| window.start_fetch_add(port, 0, counter, 1)).collect();
    let tickets: Result<Vec<_>, _> = adds?.into_iter().map(|add| add.wait(port)).collect();
    let mut tickets = port.all_gather(&tickets?)?;
    tickets.sort_unstable();
    assert!(tickets.into_iter().eq(0..members * ADDS));

    let own = port.info().index() as u64 + 1;
    for _ in 0..TURNS {
        while window.compare_swap(port, 0, lock, 0, own)? != 0 {
            std::thread::yield_now();
        }
        let mut value = [0];
        window.get(port, 0, guarded, &mut value)?;
        window.put(port, 0, guarded, &[value[0] + 1])?;
        assert_eq!(window.start_compare_swap(port, 0, lock, own, 0)?.wait(port)?, own);
    }
    window.fetch_add(port, 0, counter, u64::MAX)?;
    let part = window.with_own_part(port, |part| part.to_vec())?;
    assert!(part.is_empty() || part == [members * (ADDS - 1), 0, members * TURNS], "{part:?}");
    window.free(port)
}

fn a_notice_follows_its_data(port: &mut AnyPort) -> Outcome {
    const SLOT: usize = 20_000;
    let me = port.info().index();
    let members = port.info().members();
    let window = Window::<u32>::new(port, SLOT * members)?;
    let mut notices = 0;
    let mut check = |port: &mut AnyPort, event| {
        let Event::Delivery { tag, .. } = event else { return Ok(()) };
        let mut slot = vec![0; SLOT];
        window.get(port, me, SLOT * tag as usize, &mut slot)?;
        assert!(slot == words(tag as usize, SLOT));
        notices += 1;
        Ok::<_, Error>(())
    };
    for member in 0..members {
        window.start_put(port, member, SLOT * me, &words(me, SLOT))?;
        window.notify(port, member, Delivery::new(()).tag(me as u64), &mut check)?;
    }
    port.finish_with(&mut check)?;
    assert_eq!(notices, members);
    port.begin()?;
    window.free(port)
}

fn accesses_that_overlap_leave_bytes_that_were_written(port: &mut AnyPort) -> Outcome {
    let members = port.info().members();
    let own = [port.info().index() as u8 + 1; 5000];
    let mut window = Window::<u8>::new(port, own.len())?;
    let mut seen = own;
    for _ in 0..10 {
        window.start_put(port, 0, 0, &own)?;
        window.get(port, 0, 0, &mut seen)?;
        assert!(seen.iter().all(|&byte| usize::from(byte) <= members));
        // Nothing changes under the reference, however long it is held.
        window.with_own_part(port, |part| {
            let before = part.to_vec();
            std::thread::yield_now();
            assert!(*std::hint::black_box(part) == before);
        })?;
    }
    window.free(port)
}

fn a_published_buffer_stays_until_its_last_lease_is_released(port: &mut AnyPort) -> Outcome {
    const LEN: usize = 40_000;
    let owner = next(port);
    let pool = Pool::new(4 * LEN, 1)?;
    let published = Published::new(port, frozen(&pool, &words(port.info().index(), LEN)))?;
    let handle = port.all_gather(&[published.handle()])?[owner];
    let lease = Lease::new(port, handle)?;
    port.barrier()?;
    drop(published);
    port.barrier()?;
    refused(Lease::new(port, handle), "has no buffer with this handle");
    port.barrier()?;
    assert_eq!((pool.available(), lease.len()), (0, 4 * LEN));
    port.barrier()?;

    let expected = words(owner, LEN);
    let expected: &[u8] = bytemuck::cast_slice(&expected);
    for range in [0..0, 5..9, 1..4 * LEN, 0..4 * LEN] {
        let mut bytes = vec![0u8; range.len()];
        lease.get(port, range.start, &mut bytes)?;
        assert!(bytes == expected[range]);
    }
    refused(lease.get(port, 4 * LEN, &mut [0u8]), "lie outside a published buffer");
    refused(lease.get(port, usize::MAX, &mut [0u8; 2]), "lie outside a published buffer");
    let last = lease.start_get(port, 0, Pool::new(4 * LEN, 1)?.take_full().unwrap())?;
    drop(lease);
    while !last.is_ready(port)? {
        assert!(port.poll(None)?.is_none());
    }
    assert!(*last.wait(port)? == *expected);
    port.take_with(&pool, ignore)?;
    port.barrier()
}

fn a_wrong_access_is_refused_and_harms_nothing(port: &mut AnyPort) -> Outcome {
    let target = next(port);
    let members = port.info().members();
    let too_long = if port.info().index() == 1 { usize::MAX } else { 1 };
    refused(Window::<u64>::new(port, too_long), "cannot make a window");
    let mut window = Window::<u64>::new(port, 4)?;
    refused(window.put(port, target, 4, &[1]), "lie outside the 4");
    refused(window.put(port, target, usize::MAX, &[1, 2]), "lie outside the 4");
    refused(window.get(port, target, 1, &mut [0; 4]), "lie outside the 4");
    refused(window.fetch_add(port, target, 1 << 61, 1), "lie outside the 4");
    refused(window.compare_swap(port, members, 0, 0, 1), "there is no member");
    refused(
        window.start_get(port, target, 0, Pool::new(7, 1)?.take_full().unwrap()),
        "no whole number",
    );

    let published = Published::new(port, frozen(&Pool::new(4, 1)?, &[1]))?;
    let real: [u8; 16] = bytemuck::cast(port.all_gather(&[published.handle()])?[target]);
    // No other handle is one bit away from a real one.
    for bit in (0..128).step_by(3) {
        let mut forged = real;
        forged[bit / 8] ^= 1 << (bit % 8);
        refused(Lease::new(port, bytemuck::cast::<_, Handle>(forged)), "handle");
    }
    assert_eq!(window.with_own_part(port, |part| part.to_vec())?, [0; 4]);
    window.free(port)
}

/// The window and a lease are left for closing to see to.
fn dropped_and_forgotten_operations_still_end(port: &mut AnyPort) -> Outcome {
    let target = next(port);
    let pool = Pool::new(80_000, 1)?;
    let window = Window::<u64>::new(port, 10_000)?;
    drop(window.start_get(port, target, 0, pool.take_full().unwrap())?);
    drop(window.start_fetch_add(port, target, 0, 1)?);
    std::mem::forget(window.start_fetch_add(port, target, 0, 2)?);
    window.flush(port)?;
    assert_eq!(window.fetch_add(port, target, 0, 0)?, 3);

    let bytes = port.take_with(&pool, ignore)?.freeze();
    let published = Published::new(port, bytes)?;
    let handle = port.all_gather(&[published.handle()])?[target];
    drop(Lease::start(port, handle)?);
    window.flush(port)?;
    port.barrier()?;
    drop(published);
    let kept = Published::new(port, frozen(&Pool::new(4, 1)?, &[1]))?;
    while port.all_reduce(1 - pool.available() as u64, Sum)? > 0 {
        port.poll(Some(Duration::from_millis(1)))?;
    }
    std::mem::forget(Lease::new(port, kept.handle())?);
    window.start_put(port, target, 0, &[7; 10_000])
}
