//! `fabric-bench links`: whether one node or one link is slow.
//!
//! One rank stands for each node. In each *round* the nodes form disjoint pairs, so that no two measurements share an adapter. A
//! link's figures are its best, since noise only ever slows. A round in which a link seems slow is measured once more.

mod findings;
mod pairing;

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use fabric_backends::{AnyPort, Collectives, Error, Group, Options, Ordered, Transport};
use fabric_cli::output;
use itertools::Itertools;

use crate::arguments::Links;
use findings::{Findings, Link};

/// How often a link carries the short message, and the long one.
/// A link that seems slow gets more tries, since the first few take so little time that one busy moment can spoil them all.
const SHORT_TRIPS: usize = 20;
const SHORT_TRIPS_OF_SUSPECT: usize = 500;
const LONG_TRIPS: usize = 3;
const SHORT_BYTES: usize = 8;

/// How a job is measured.
#[derive(Clone, Copy)]
struct Method {
    most_rounds: usize,
    long_bytes: usize,
    /// A link is slow if it takes so many times as long as is typical.
    factor: f64,
}

/// What a pair's first node has found.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Measurement {
    round: u32,
    ends: [u32; 2],
    short_seconds: f32,
    long_seconds: f32,
}

/// The shortest of so many round trips.
fn round_trip(
    port: &mut AnyPort,
    peer: usize,
    is_first: bool,
    message: &mut [u8],
    trips: usize,
) -> Result<f32, Error> {
    let mut shortest = Duration::MAX;
    for _ in 0..trips {
        let start = port.now();
        if is_first {
            port.send(peer, 0, message)?;
        }
        port.receive(peer, 0, message)?;
        if !is_first {
            port.send(peer, 0, message)?;
        }
        shortest = shortest.min(port.now() - start);
    }
    Ok(shortest.as_secs_f32())
}

/// Measures these rounds. The first node gets all the results.
fn measure_rounds(
    port: &mut AnyPort,
    nodes: &Group,
    rounds: &[u32],
    suspects: &[[usize; 2]],
    long_bytes: usize,
) -> Result<Vec<Measurement>, Error> {
    let me = nodes.index() as u32;
    let mut message = vec![0; long_bytes];
    let mut own = Vec::new();
    for &round in rounds {
        nodes.over(port).barrier()?;
        let Some(other) = pairing::partner(nodes.members() as u32, round, me) else { continue };
        let peer = nodes.member_at(other as usize).expect("a partner is a node");
        let is_suspect = suspects.contains(&[me.min(other), me.max(other)].map(|end| end as usize));
        let short_trips = if is_suspect { SHORT_TRIPS_OF_SUSPECT } else { SHORT_TRIPS };
        let short_seconds = round_trip(port, peer, me < other, &mut [0; SHORT_BYTES], short_trips)?;
        let long_seconds = round_trip(port, peer, me < other, &mut message, LONG_TRIPS)?;
        own.extend((me < other).then_some(Measurement {
            round,
            ends: [me, other],
            short_seconds,
            long_seconds,
        }));
    }
    nodes.over(port).gather(0, &own)
}

/// The ranks that stand for nodes. In a job of one node, each rank does.
fn representatives(port: &mut AnyPort) -> Result<Vec<usize>, Error> {
    let is_first_of_node = port.split_by_node()?.index() == 0;
    let firsts = port.all_gather(&[u8::from(is_first_of_node)])?;
    let firsts: Vec<_> = firsts.iter().positions(|&is_first| is_first == 1).collect();
    Ok(if firsts.len() > 1 { firsts } else { (0..port.info().members()).collect() })
}

/// Each node's host, and its rank too where hosts repeat.
fn names(port: &mut AnyPort, nodes: &Group) -> Result<Vec<String>, Error> {
    let own = format!("{}\n", rustix::system::uname().nodename().to_string_lossy().escape_debug());
    let hosts = nodes.over(port).gather(0, own.as_bytes())?;
    let hosts = String::from_utf8_lossy(&hosts);
    let are_unique = hosts.lines().all_unique();
    let name = |(node, host): (usize, &str)| match nodes.member_at(node).filter(|_| !are_unique) {
        Some(rank) => format!("{host} (rank {rank})"),
        None => host.into(),
    };
    Ok(hosts.lines().enumerate().map(name).collect())
}

/// All ranks call this. Rank 0 gets the findings.
fn survey(port: &mut AnyPort, method: Method) -> Result<Option<Findings>, Error> {
    let members = representatives(port)?;
    if members.len() < 2 {
        return Err(Error::Config(
            "a link needs two ranks: give --ranks, or start the program under a launcher".into(),
        ));
    } else if !members.contains(&port.info().index()) {
        return Ok(None);
    }
    let nodes = Group::new(port, members)?;
    let names = names(port, &nodes)?;
    let rounds = pairing::sample(nodes.members() as u32, method.most_rounds);
    let mut measured = measure_rounds(port, &nodes, &rounds, &[], method.long_bytes)?;

    let info = port.info();
    let shares_cores = info.ranks_on_node == info.ranks && info.ranks > info.cores_on_node;
    let factor = (!shares_cores).then_some(method.factor);
    let judge = |measured: &[Measurement]| {
        Findings::new(names.clone(), Link::best_of(measured, method.long_bytes), factor)
    };
    let first_look = judge(&measured);
    let (again, suspects): (Vec<_>, Vec<_>) =
        first_look.slow_links().map(|link| (link.round, link.ends)).unzip();
    let again = nodes.over(port).all_gather(&again.into_iter().sorted().dedup().collect_vec())?;
    let suspects = nodes.over(port).all_gather(&suspects)?;
    measured.extend(measure_rounds(port, &nodes, &again, &suspects, method.long_bytes)?);
    Ok((nodes.index() == 0).then(|| judge(&measured)))
}

pub(crate) fn run(arguments: &Links) -> Result<(), Error> {
    let mut options = Options::default();
    options.backend = arguments.backend;
    options.ranks = arguments.ranks;
    options.config.provider = arguments.provider.clone();
    // The ranks that stand for no node wait for as long as it takes.
    options.config.report_stalls = false;
    let method = Method {
        most_rounds: arguments.rounds as usize,
        long_bytes: arguments.bytes.decimal_bytes() as usize,
        factor: arguments.factor,
    };
    let Some(findings) =
        fabric_backends::run(&options, |port| survey(port, method))?.into_iter().flatten().next()
    else {
        return Ok(());
    };
    output::result(&if arguments.json {
        format!("{}\n", findings.json())
    } else {
        findings.text()
    });
    let has_slow_link = findings.slow_links().next().is_some();
    if has_slow_link { Err(Error::Fabric("a link is slow".into())) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use fabric_backends::{Config, Simulation, simulate};

    use super::*;

    #[test]
    fn among_a_thousand_nodes_the_slow_one_is_named_and_no_other() {
        for (nodes, ranks_on_node, slow) in [(1024, 1, Some(700)), (33, 2, Some(8)), (33, 2, None)]
        {
            let mut simulation = Simulation::new(1);
            simulation.calm = true;
            simulation.ranks_on_node = ranks_on_node;
            simulation.slow = slow.map(|rank| (rank, Duration::from_micros(300)));
            let method = Method { most_rounds: 6, long_bytes: 2000, factor: 2.0 };
            let job = simulate(&simulation, nodes * ranks_on_node, &Config::default(), |port| {
                survey(port, method)
            })
            .unwrap();
            let text = job
                .results
                .into_iter()
                .filter_map(Result::unwrap)
                .exactly_one()
                .ok()
                .unwrap()
                .text();
            let blamed = text.lines().filter(|line| line.starts_with("slow ")).collect_vec();
            assert_eq!(blamed.len(), slow.iter().len(), "{text}");
            assert!(
                slow.is_none_or(|rank| blamed[0].starts_with("slow node")
                    && blamed[0].contains(&format!("(rank {rank})"))),
                "{text}"
            );
            assert!(
                text.contains(&format!("{nodes} nodes")) && text.lines().count() < 80,
                "{text}"
            );
        }
    }
}
