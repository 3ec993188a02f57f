//! Counts random values in a table that is spread over the members, and then looks entries up.
//!
//! `FABRIC_RANKS=3 cargo run --release --example histogram`

use fabric_backends::{AnyPort, Error, Lookup, Mailbox, Options, Transport, run};

const BINS: usize = 10_000;
const VALUES: usize = 200_000;

fn values_of(member: usize) -> impl Iterator<Item = usize> {
    let mut random = fastrand::Rng::with_seed(member as u64);
    (0..VALUES).map(move |_| random.usize(..BINS))
}

fn member(port: &mut AnyPort) -> Result<(), Error> {
    let me = port.info().index();
    let members = port.info().members();

    let mut counts = vec![0u64; BINS.div_ceil(members)];
    let mut add = Mailbox::new(port, |_, slot: usize| counts[slot] += 1)?;
    for value in values_of(me) {
        add.send(port, value % members, value / members)?;
    }
    add.quiesce(port)?;

    let mut whole = vec![0; BINS];
    let mut table =
        Lookup::new(port, |slot: usize| counts[slot], |bin: usize, count| whole[bin] = count)?;
    for bin in 0..BINS {
        table.ask(port, bin % members, bin / members, bin)?;
    }
    table.quiesce(port)?;

    let mut expected = vec![0; BINS];
    (0..members).flat_map(values_of).for_each(|value| expected[value] += 1);
    assert!(whole == expected);
    println!("member {me}: all {BINS} counts are right");
    Ok(())
}

fn main() -> Result<(), Error> {
    run(&Options::default(), member).map(drop)
}
