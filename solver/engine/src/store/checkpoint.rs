//! Writing the slice in memory to a checkpoint, and reading it back on any number of ranks.

use std::time::{Duration, Instant};

use pentago_files::{Entry, FileError, Folder, PartHead, PartReader, PartWriter};
use pentago_game::Section;

use crate::comm::communicator::Communicator;
use crate::data::arena::{Arena, Cursor};
use crate::data::block::MAX_BLOCK_BYTES;
use crate::data::local_slice::{BlockId, LocalSlice};
use crate::{Error, Settings};

/// What a rank is taken to write in a second, until it has written a checkpoint.
const BYTES_A_SECOND: f64 = 100e6;
/// The next slice is allowed this many times its estimate, before the time limit calls for a checkpoint.
const CAUTION: f64 = 2.0;

/// Writes this rank's part, and waits until all are on disk. Returns the bytes of their blocks.
pub(crate) fn write(
    comm: &mut Communicator<'_>,
    folder: &Folder,
    root: Section,
    local: &LocalSlice,
) -> Result<u64, Error> {
    let slice = local.slice();
    let head = PartHead {
        root: root.standard().signature(),
        blocks: local.kept().count() as u64,
        slice: slice as u32,
        parts: comm.ranks,
    };
    let mut part = PartWriter::create(folder.draft_part(slice, comm.rank)?, head)?;
    let mut bytes = 0;
    for (id, packed) in local.kept() {
        let layout = local.layout(id);
        let packed = packed.ok_or_else(|| Error::Broken("a block is missing".into()))?;
        part.block(layout.section, layout.blocks.index(id.block), &packed)?;
        bytes += packed.len() as u64;
        comm.tend()?;
    }
    part.finish()?;
    Ok(comm.offsets(bytes)?.1)
}

/// Fills `local` from its slice's checkpoint. Each part is read by one rank, which delivers its blocks to
/// their owners. Damage refuses the solve.
pub(crate) fn read(
    comm: &mut Communicator<'_>,
    folder: &Folder,
    arena: &Arena,
    local: &LocalSlice,
    parts: u32,
) -> Result<(), Error> {
    let slice = local.slice();
    let mut cursor = Cursor::default();
    let mut packed = Vec::new();
    let mut keep = |id, packed: &[u8]| {
        local.keep(id, cursor.copy(arena, packed)?).ok_or_else(|| Error::stray("a block"))
    };
    comm.begin()?;
    let read = (comm.rank..parts).step_by(comm.ranks as usize).try_for_each(|part| {
        let mut part = PartReader::open(&folder.part(slice, part))?;
        while let Some((section, block)) = part.next(&mut packed)? {
            let known = local.partition.find(section).filter(|_| packed.len() <= MAX_BLOCK_BYTES);
            let section = known
                .ok_or_else(|| part.error(format!("section {section} is no part of this solve")))?;
            let layout = &local.partition.layouts[section];
            let id =
                BlockId { section, stage: layout.last_stage(), block: layout.blocks.piece(block) };
            match local.rank(id) {
                owner if owner == comm.rank => keep(id, &packed)?,
                owner => comm.send(owner, id.tag(), &packed, &mut |tag, packed| {
                    keep(BlockId::from_tag(tag), &packed)
                })?,
            }
            comm.receive(Duration::ZERO, &mut |tag, packed| keep(BlockId::from_tag(tag), &packed))?;
        }
        Ok(())
    });
    let read = Error::file_apart(read)?;
    comm.finish(&mut |tag, packed| keep(BlockId::from_tag(tag), &packed))?;
    let checkpoint = folder.file(Entry::Checkpoint, slice);
    let advice = format!("Remove {} to go on without it", checkpoint.display());
    comm.agree(read.map_err(|damage| damage.with_advice(&advice)))?;
    let is_whole = local.kept().all(|(_, packed)| packed.is_some());
    let gap = FileError::new(&checkpoint, "it lacks blocks");
    comm.agree(if is_whole { Ok(()) } else { Err(gap.with_advice(advice)) })
}

/// What to do at the end of a slice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Verdict {
    GoOn,
    Checkpoint,
    /// The next slice cannot end before the time limit.
    CheckpointAndStop,
}

/// When a checkpoint is due, by this rank's clock. Costs are in any one unit.
pub(crate) struct Timer {
    every: Duration,
    last: Instant,
    /// The time and the cost of the slices so far, with later ones weighing more.
    spent: (f64, f64),
    seconds_a_byte: f64,
}

impl Timer {
    pub(crate) fn new(settings: &Settings, now: Instant) -> Self {
        Self {
            every: settings.checkpoint_every,
            last: now,
            spent: (0.0, 0.0),
            seconds_a_byte: 1.0 / BYTES_A_SECOND,
        }
    }

    pub(crate) fn solved(&mut self, took: Duration, cost: f64) {
        self.spent = (self.spent.0 / 2.0 + took.as_secs_f64(), self.spent.1 / 2.0 + cost);
    }

    pub(crate) fn written(&mut self, [start, now]: [Instant; 2], bytes_a_rank: u64) {
        self.last = now;
        self.seconds_a_byte = (now - start).as_secs_f64() / bytes_a_rank.max(1 << 20) as f64;
    }

    /// `next` is the cost of the next slice, and the bytes that a rank would write after it.
    pub(crate) fn verdict(
        &self,
        now: Instant,
        deadline: Option<Instant>,
        next: (f64, u64),
    ) -> Verdict {
        let left = deadline.map_or(f64::INFINITY, |deadline| {
            deadline.saturating_duration_since(now).as_secs_f64()
        });
        let computing = self.spent.0 / self.spent.1 * next.0;
        if computing > CAUTION * left {
            Verdict::CheckpointAndStop
        } else if CAUTION * (computing + next.1 as f64 * self.seconds_a_byte) > left
            || now - self.last >= self.every
        {
            Verdict::Checkpoint
        } else {
            Verdict::GoOn
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_falls_due_by_the_interval_or_before_the_limit() {
        let start = Instant::now();
        let at = |minutes: u64| start + Duration::from_secs(60 * minutes);
        let mut timer = Timer::new(&Settings::new("00000000".parse().unwrap(), "".into()), start);
        timer.solved(Duration::from_secs(60), 1.0);
        let verdict = |now, limit: Option<u64>| timer.verdict(at(now), limit.map(at), (10.0, 0));
        assert_eq!([verdict(1, None), verdict(1, Some(30))], [Verdict::GoOn; 2]);
        assert_eq!(
            [verdict(11, None), verdict(1, Some(15)), verdict(1, Some(8))],
            [Verdict::Checkpoint; 3]
        );
        assert_eq!(verdict(1, Some(3)), Verdict::CheckpointAndStop);
    }
}
