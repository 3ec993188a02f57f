//! Which node each rank is on.
//!
//! Rank 0 works that out from every rank's process, and publishes it in its own address record. So only one rank reads all
//! records, and no launcher need be trusted. Launchers deal ranks out in blocks or in turn. The map is therefore kept as runs of
//! ranks on one node, which repeat until the job is full.

use std::collections::HashMap;

use crate::Process;

/// A node's number, and how many ranks in a row it has.
type Run = [u32; 2];

pub(crate) fn pack(processes: &[Process]) -> Vec<u8> {
    let mut numbers = HashMap::new();
    let mut runs: Vec<Run> = Vec::new();
    for (rank, process) in processes.iter().enumerate() {
        let next = numbers.len() as u32;
        // A rank that cannot name its node counts as alone on one.
        let node = *numbers.entry(process.site().ok_or(rank)).or_insert(next);
        match runs.last_mut() {
            Some([last, ranks]) if *last == node => *ranks += 1,
            _ => runs.push([node, 1]),
        }
    }
    let period = numbers.len();
    if runs.iter().zip(runs.iter().skip(period)).all(|(earlier, later)| earlier == later) {
        runs.truncate(period);
    }
    bytemuck::cast_slice(&runs).into()
}

/// The node of each rank, unless there is no map.
pub(crate) fn unpack(packed: &[u8], ranks: u32) -> Option<Vec<u32>> {
    let runs: Vec<Run> = bytemuck::pod_collect_to_vec(packed);
    let nodes = runs.iter().flat_map(|&[node, ranks]| std::iter::repeat_n(node, ranks as usize));
    Some(nodes.cycle().take(ranks as usize).collect()).filter(|nodes: &Vec<_>| !nodes.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_placement_comes_back_and_a_regular_one_takes_a_run_for_each_node() {
        let placements: [(&[u32], usize); 4] = [
            (&[0, 0, 0, 1, 1], 2),
            (&[0, 1, 2, 0, 1, 2, 0], 3),
            (&[0, 0, 1, 1, 0, 0, 1, 1], 2),
            (&[0, 1, 1, 0, 0, 2], 4),
        ];
        for (nodes, runs) in placements {
            let packed = pack(&Vec::from_iter(nodes.iter().map(|&node| Process::on_node(node))));
            assert_eq!(packed.len(), runs * size_of::<Run>());
            assert_eq!(unpack(&packed, nodes.len() as u32).unwrap(), nodes);
        }
    }
}
