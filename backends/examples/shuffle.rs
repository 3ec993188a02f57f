//! A hash shuffle with a port a thread: every thread partitions its rows among all threads of all ranks.
//!
//! `FABRIC_RANKS=3 cargo run --release --example shuffle`

use bytemuck::{Pod, Zeroable};
use fabric_backends::{
    AnyPort, Blocking, Buffer, Collective, Delivery, Error, Event, Options, Pool, Transport,
    ignore, run,
};

const THREADS: u32 = 2;
const ROWS: u64 = 200_000;
const BUFFER_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Row {
    key: u64,
    value: u64,
}

fn thread(port: &mut AnyPort) -> Result<(), Error> {
    let everyone = port.info().everyone().collect::<Vec<_>>();
    let me = port.info().index();
    let owner =
        |key: u64| (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize % everyone.len();
    let mut sum = 0;
    let mut receive = |_: &mut AnyPort, event| {
        if let Event::Delivery { payload, .. } = event {
            let rows: &[Row] = payload.cast()?; // They are read where they landed.
            assert!(rows.iter().all(|row| owner(row.key) == me));
            sum += rows.iter().map(|row| row.value).sum::<u64>();
        }
        Ok::<_, Error>(())
    };

    // A buffer is filled in place, travels with no copy, and returns to the pool once it has left.
    let pool = Pool::new(BUFFER_BYTES, 2 * everyone.len())?;
    let mut open: Vec<Buffer> =
        everyone.iter().map(|_| port.take_with(&pool, &mut receive)).collect::<Result<_, _>>()?;
    for key in me as u64 * ROWS..(me as u64 + 1) * ROWS {
        let to = owner(key);
        open[to].extend_from_slice(&[Row { key, value: key + 1 }]);
        if open[to].len() == BUFFER_BYTES {
            let full = std::mem::replace(&mut open[to], port.take_with(&pool, &mut receive)?);
            port.deliver_with(everyone[to], Delivery::new(full), &mut receive)?;
        }
    }
    for (&to, rest) in everyone.iter().zip(open) {
        port.deliver_with(to, Delivery::new(rest), &mut receive)?;
    }
    port.finish_with(receive)?;

    let rows = everyone.len() as u64 * ROWS;
    assert_eq!(*port.collect_with(Collective::Sum, &[sum], ignore)?, [rows * (rows + 1) / 2]);
    if me == 0 {
        println!(
            "{rows} rows have reached the right threads; this one sent {:?}",
            port.counters().sent
        );
    }
    Ok(())
}

fn main() -> Result<(), Error> {
    let mut options = Options::default();
    options.config.ports = THREADS;
    run(&options, thread).map(drop)
}
