//! Closing: no message may be in flight when an endpoint goes.
//!
//! 1. A port that begins to close gives up its requests and turns down what comes. It tells its neighbours how many
//!    phases it has ended, so that one which waits for the end of a later phase fails rather than hangs.
//! 2. It ends phase after phase of the main channel, until a wave shows that every port is closing and has nothing under way.
//! 3. It falls *quiet*, and waves count every record sent and received, since a barrier alone flushes nothing.
//! 4. It waits for its children's `Bye`, which says that they have the last result, and sends its own.
//!
//! If a rank is lost in a job that outlives that, a closing port joins the agreement, and starts again among the survivors. One
//! that is quiet already has nothing left to lose, and leaves at once.
//!
//! What a closing port drops, and whose sender is not told so, is a *loss*. Closing still runs its course, and then fails.

use bytemuck::{Pod, Zeroable};

/// The calls that a port has made on one channel, and that need every other port.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PhaseEndings {
    pub(super) channel: u64,

    pub(super) endings: u64,
}

#[derive(Default)]
pub(super) struct Closing {
    pub(super) has_begun: bool,
    /// The waves now count records.
    pub(super) is_counting: bool,

    pub(super) byes: usize,
    pub(super) is_doomed: bool,
    /// The neighbours that are closing, and their calls.
    neighbours: Vec<(u32, Vec<PhaseEndings>)>,
    /// The neighbours on whose side of the tree every port is closing, and those that were told so of this side.
    pub(super) closed_sides: Vec<u32>,
    pub(super) told_sides: Vec<u32>,
    /// The first loss, in words, and how many there have been.
    losses: Option<(String, u64)>,
}

impl Closing {
    pub(super) fn note_loss(&mut self, describe: impl FnOnce() -> String) {
        self.losses.get_or_insert_with(|| (describe(), 0)).1 += 1;
    }

    /// What was lost, if anything.
    pub(super) fn losses(&self) -> Option<String> {
        self.losses.as_ref().map(|(first, count)| match count {
            1 => first.clone(),
            _ => format!("{first}, and {} more", count - 1),
        })
    }

    /// The tree has changed.
    pub(super) fn forget_neighbours(&mut self) {
        self.neighbours.clear();
        self.closed_sides.clear();
        self.told_sides.clear();
    }

    pub(super) fn handle_neighbour(&mut self, peer: u32, calls: &[u8]) {
        let calls = calls.chunks_exact(size_of::<PhaseEndings>()).map(bytemuck::pod_read_unaligned);
        self.neighbours.push((peer, calls.collect()));
    }

    pub(super) fn is_neighbour_closing(&self, peer: u32) -> bool {
        self.neighbours.iter().any(|(closing, _)| *closing == peer)
    }

    /// A neighbour that is closing and has made fewer calls than this port. One that closes itself waits for nobody.
    pub(super) fn stranded_by(&self, own: impl Iterator<Item = PhaseEndings>) -> Option<u32> {
        if self.has_begun || self.neighbours.is_empty() {
            return None;
        }
        for own in own {
            for (peer, calls) in &self.neighbours {
                let its = calls
                    .iter()
                    .find(|its| its.channel == own.channel)
                    .copied()
                    .unwrap_or_default();
                if own.endings > its.endings {
                    return Some(*peer);
                }
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_call_that_the_closing_neighbour_has_not_made_is_stranded() {
        let calls = |channel, endings| PhaseEndings { channel, endings };
        let mut closing = Closing::default();
        closing.handle_neighbour(3, bytemuck::bytes_of(&calls(0, 2)));
        assert_eq!(closing.stranded_by([calls(0, 2), calls(9, 0)].into_iter()), None);
        assert_eq!(closing.stranded_by([calls(0, 3)].into_iter()), Some(3));
        assert_eq!(closing.stranded_by([calls(9, 1)].into_iter()), Some(3));
    }
}
