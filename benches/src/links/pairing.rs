//! Rounds of disjoint pairs, as in a round-robin tournament.

/// The rounds in which every pair meets once.
fn rounds(nodes: u32) -> u32 {
    nodes.next_multiple_of(2) - 1
}

/// All rounds, or else so many of them at even steps.
pub(super) fn sample(nodes: u32, most_rounds: usize) -> Vec<u32> {
    let all = rounds(nodes) as usize;
    let taken = all.min(most_rounds);
    (0..taken).map(|step| (step * all / taken) as u32).collect()
}

/// Two nodes meet in the round that is half their sum, modulo the odd number of rounds. The one that would meet itself meets the
/// last node instead, or rests if the nodes are odd.
pub(super) fn partner(nodes: u32, round: u32, node: u32) -> Option<u32> {
    let last = rounds(nodes);
    let partner = match node {
        _ if node == last => round,
        _ if node == round => last,
        _ => (2 * round + last - node) % last,
    };
    (partner < nodes).then_some(partner)
}

#[cfg(test)]
mod tests {
    use itertools::{Itertools, iproduct};

    use super::*;

    #[test]
    fn every_pair_meets_once_and_both_know_it() {
        for nodes in 2..20 {
            let meeting = |(round, node)| {
                let other = partner(nodes, round, node)?;
                assert_eq!(partner(nodes, round, other), Some(node));
                (node < other).then_some((node, other))
            };
            let met = iproduct!(sample(nodes, usize::MAX), 0..nodes).filter_map(meeting).sorted();
            assert!(met.eq((0..nodes).tuple_combinations::<(_, _)>()));
        }
    }
}
