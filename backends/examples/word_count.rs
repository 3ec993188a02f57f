//! Counts the words of this program, each at the member that its hash picks.
//!
//! `FABRIC_RANKS=3 cargo run --release --features serde --example word_count`

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use fabric_backends::{AnyPort, Collectives, Error, Mailbox, Options, Sum, Transport, run};

const TEXT: &str = include_str!("word_count.rs");

fn member(port: &mut AnyPort) -> Result<(), Error> {
    let me = port.info().index();
    let members = port.info().members();
    let owner = |word: &str| {
        BuildHasherDefault::<DefaultHasher>::default().hash_one(word) as usize % members
    };

    let mut counts = HashMap::<String, usize>::new();
    let mut count =
        Mailbox::serialized(port, |_, word: String| *counts.entry(word).or_default() += 1)?;
    for word in TEXT.lines().skip(me).step_by(members).flat_map(str::split_whitespace) {
        count.send(port, owner(word), word.into())?;
    }
    count.quiesce(port)?;
    let distinct = port.all_reduce(counts.len(), Sum)?;

    let mut expected = HashMap::<String, usize>::new();
    TEXT.split_whitespace().for_each(|word| *expected.entry(word.into()).or_default() += 1);
    assert_eq!(distinct, expected.len());
    assert!(counts.iter().all(|(word, count)| expected[word] == *count));
    println!("member {me}: the counts of {distinct} words are right");
    Ok(())
}

fn main() -> Result<(), Error> {
    run(&Options::default(), member).map(drop)
}
