//! `pentago verify`: a solve's files against each other, against a forward search, and against another solve.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt::Display;
use std::path::Path;

use fabric_cli::output;
use pentago_files::{Blob, Entry, FileError, Folder, Lookup, PartReader, SliceFile, Survey};
use pentago_game::{Board, Extent, Location, Node, Search, Section, Wins};
use rayon::prelude::*;

use crate::display::counted;
use crate::exit::{Exit, Outcome};

/// The first slice that a forward search is quick for. Each stone more doubles the boards that it checks.
const FIRST_SEARCHED: usize = 28;
const FIRST_SEARCHES: usize = 64;

/// The slice that a solve starts with.
const FIRST_SOLVED: usize = 35;

type Checked<T = ()> = Result<T, FileError>;

/// What a folder holds of one slice.
struct Slice<'a> {
    folder: &'a Folder,
    number: usize,
    counts: Option<Vec<(Section, Wins)>>,
    samples: Vec<(Board, Node)>,
    file: Option<SliceFile>,
}

impl<'a> Slice<'a> {
    fn read(folder: &'a Folder, number: usize) -> Checked<Self> {
        let present = |entry| Some(folder.file(entry, number)).filter(|path| path.exists());
        let counts =
            present(Entry::Counts).map(|path| pentago_files::read_counts(&path)).transpose()?;
        let file = present(Entry::Slice).map(|path| SliceFile::open(&path)).transpose()?;
        let rows =
            present(Entry::Samples).map(|path| pentago_files::read_samples(&path)).transpose()?;
        let mut this = Self { folder, number, counts, samples: Vec::new(), file };
        for (row, [board, words @ ..]) in rows.into_iter().flatten().enumerate() {
            let node = Node([0, 4].map(|start| std::array::from_fn(|i| words[start + i])));
            let is_node = |board: &Board| board.stones() == number && node.is_disjoint();
            let sample = Board::new(board)
                .ok()
                .filter(is_node)
                .filter(|b| b.locate().section.board(b.locate().at) == board);
            this.samples.push((
                sample
                    .ok_or_else(|| this.fault(Entry::Samples, format!("row {row} is damaged")))?,
                node,
            ));
        }
        Ok(this)
    }

    fn fault(&self, entry: Entry, cause: impl Display) -> FileError {
        FileError::new(&self.folder.file(entry, self.number), cause)
    }

    fn require(&self, holds: bool, entry: Entry, cause: impl Display) -> Checked {
        if holds { Ok(()) } else { Err(self.fault(entry, cause)) }
    }

    fn sections(&self) -> Vec<Section> {
        let counted =
            self.counts.as_ref().map(|counts| counts.iter().map(|count| count.0).collect());
        counted.or(self.file.as_ref().map(|file| file.sections().into())).unwrap_or_default()
    }

    /// `before` are the sections of the slice with a stone fewer, if the folder has it.
    fn check_sections(&self, before: &[Section]) -> Checked {
        let sections = self.sections();
        let is_ordered = sections.is_sorted_by(|a, b| a < b)
            && sections.iter().all(|s| s.stones() == self.number && *s == s.standard());
        self.require(
            is_ordered && !sections.is_empty(),
            if self.counts.is_some() { Entry::Counts } else { Entry::Slice },
            "these are not standard sections of this slice, in order",
        )?;
        let children: BTreeSet<_> =
            before.iter().flat_map(|section| (0..4).filter_map(|q| section.child(q))).collect();
        self.require(
            before.is_empty() || children.iter().eq(&sections),
            Entry::Counts,
            "its sections are not those that the slice before leads to",
        )?;
        self.require(
            self.file.as_ref().is_none_or(|file| file.sections() == sections),
            Entry::Slice,
            "its sections are not those of the counts",
        )?;
        let each = itertools::Itertools::counts(
            self.samples.iter().map(|(board, _)| board.locate().section),
        );
        let is_even = sections.iter().all(|section| {
            each.get(section).copied().unwrap_or(0) * sections.len() == self.samples.len()
        });
        self.require(
            is_even,
            Entry::Samples,
            "it does not have the same number of samples for each section",
        )
    }

    /// Reads every block, and checks the counts, the samples of both folders, and the index file.
    fn check_file(&self, file: &SliceFile, other: Option<&Self>) -> Checked<u64> {
        let mut samples = HashMap::<_, Vec<_>>::new();
        for (source, (board, node)) in [Some(self), other]
            .into_iter()
            .flatten()
            .flat_map(|slice| slice.samples.iter().map(move |sample| (slice, sample)))
        {
            let Location { section, at, .. } = board.locate();
            samples
                .entry((section, section.blocks().piece_of(at)))
                .or_default()
                .push((source, board, at, node));
        }
        let index = self.folder.file(Entry::Index, self.number);
        if index.exists() {
            let cause = "it does not match its slice file. `solve --resume` writes it again";
            self.require(file.has_index(&index)?, Entry::Index, cause)?;
        }
        let mut compared = 0;
        for (position, &section) in file.sections().iter().enumerate() {
            let blobs = file.index(position)?;
            let blocks = section.blocks();
            let twin = other.and_then(|other| other.file.as_ref());
            let twin = twin.and_then(|twin| {
                Some((twin, twin.sections().iter().position(|&held| held == section)?))
            });
            let twin = twin
                .map(|(twin, position)| twin.index(position).map(|blobs| (twin, position, blobs)))
                .transpose()?;
            let check = |(block, &blob)| {
                let piece = blocks.piece(block);
                let extent = blocks.extent(blocks.piece(block));
                let values = read_block(file, position, blob, extent)?;
                for (source, board, at, node) in
                    samples.get(&(section, piece)).into_iter().flatten()
                {
                    source.require(
                        values[extent.offset(*at)] == **node,
                        Entry::Samples,
                        format_args!(
                            "board {board} differs from {}",
                            self.folder.file(Entry::Slice, self.number).display()
                        ),
                    )?;
                }
                if let Some((twin, position, blobs)) = &twin {
                    let same = read_block(twin, *position, blobs[block], extent)? == values;
                    self.require(
                        same,
                        Entry::Slice,
                        format_args!(
                            "block {block} of section {section} differs from the other solve's"
                        ),
                    )?;
                }
                Ok(section.count(extent, &values))
            };
            let add = |mut sum: Wins, wins| {
                sum += wins;
                Ok::<_, FileError>(sum)
            };
            let wins = blobs.par_iter().enumerate().map(check).try_reduce(Wins::default, add)?;
            let agrees = self.counts.as_ref().is_none_or(|counts| counts[position].1 == wins);
            self.require(
                agrees,
                Entry::Counts,
                format_args!("the wins of section {section} are not those in the slice file"),
            )?;
            compared += u64::from(twin.is_some());
        }
        Ok(compared)
    }

    /// Plays out boards that are spread over the samples. Returns how many.
    fn search(&self) -> Checked<usize> {
        let Some(doublings) =
            self.number.checked_sub(FIRST_SEARCHED).filter(|_| !self.samples.is_empty())
        else {
            return Ok(0);
        };
        let boards = FIRST_SEARCHES << doublings;
        let check = |turn: usize| {
            let (board, node) = &self.samples[turn * self.samples.len() / boards];
            let bit = turn * 157 % 256;
            let agrees =
                Search::default().value(board.turned(bit)) == node.value(bit, board.mover());
            self.require(
                agrees,
                Entry::Samples,
                format_args!(
                    "a forward search gives another value for board {}",
                    board.turned(bit)
                ),
            )
        };
        (0..boards).into_par_iter().try_for_each(check).map(|()| boards)
    }

    /// Compares the counts and the samples that both have. Returns how many of each.
    fn compare(&self, other: &Self) -> Checked<[u64; 2]> {
        let (counts, samples): (HashMap<_, _>, HashMap<_, _>) = (
            other.counts.iter().flatten().copied().collect(),
            other.samples.iter().copied().collect(),
        );
        let mut common = [0; 2];
        let place = other.folder.path().display();
        for (section, ours, theirs) in self
            .counts
            .iter()
            .flatten()
            .filter_map(|(section, ours)| Some((section, ours, counts.get(section)?)))
        {
            let cause = format!(
                "section {section} has {} and {} wins, and in {place} {} and {}",
                ours.black, ours.white, theirs.black, theirs.white
            );
            self.require(ours == theirs, Entry::Counts, cause)?;
            common[0] += 1;
        }
        // With a slice file of its own, this folder's whole blocks are compared instead.
        let mut lookup = Lookup::new(other.folder.path());
        let saved = other.file.as_ref().filter(|_| self.file.is_none());
        let saved: BTreeSet<_> = saved.iter().flat_map(|file| file.sections()).collect();
        for (board, ours) in &self.samples {
            let theirs = saved
                .contains(&board.locate().section)
                .then(|| lookup.node(board.locate()))
                .transpose();
            let theirs = theirs
                .map_err(|error| other.fault(Entry::Slice, error))?
                .or(samples.get(board).copied());
            self.require(
                theirs.is_none_or(|theirs| theirs == *ours),
                Entry::Samples,
                format_args!("board {board} has other values in {place}"),
            )?;
            common[1] += u64::from(theirs.is_some());
        }
        Ok(common)
    }

    /// Every check of one slice. Returns what was checked, and how much of it was against `other`.
    fn check(&self, before: &[Section], other: Option<&Self>) -> Checked<(String, u64)> {
        self.check_sections(before)?;
        let files = self.file.as_ref().map(|file| self.check_file(file, other)).transpose()?;
        let [counts, samples] = other.map_or(Ok([0; 2]), |other| self.compare(other))?;
        let searched = self.search()?;
        let told = [
            (self.sections().len() as u64, "section", ""),
            (self.samples.len() as u64, "sample", ""),
            (
                self.file.iter().flat_map(SliceFile::sections).map(|section| section.nodes()).sum(),
                "node",
                " read",
            ),
            (searched as u64, "board", " searched"),
            (counts, "count", " compared"),
            (samples, "sample", " compared"),
            (files.unwrap_or(0), "saved section", " compared"),
        ];
        let told = told
            .into_iter()
            .filter(|told| told.0 > 0)
            .map(|(count, noun, verb)| counted(count, noun) + verb);
        Ok((told.collect::<Vec<_>>().join(", "), counts + samples + files.unwrap_or(0)))
    }
}

fn read_block(file: &SliceFile, position: usize, blob: Blob, extent: Extent) -> Checked<Vec<Node>> {
    let mut values = vec![Node::default(); extent.nodes()];
    file.read_block(position, blob, &mut values).map(|()| values)
}

fn check_checkpoint(folder: &Folder, slice: usize) -> Checked<String> {
    let first = PartReader::open(&folder.part(slice, 0))?.head();
    let mut held = HashSet::new();
    let mut packed = Vec::new();
    for part in 0..first.parts {
        let mut part = PartReader::open(&folder.part(slice, part))?;
        let head = part.head();
        if (head.root, head.parts, head.slice as usize) != (first.root, first.parts, slice) {
            return Err(part.error("it is of another checkpoint"));
        }
        while let Some(block) = part.next(&mut packed)? {
            if !held.insert(block) {
                return Err(part.error("it holds a block that an earlier part holds too"));
            }
        }
    }
    let counts = pentago_files::read_counts(&folder.file(Entry::Counts, slice))?;
    let blocks_of = |&(section, _): &(Section, Wins)| {
        (0..section.blocks().count()).map(move |block| (section, block))
    };
    if held != counts.iter().flat_map(blocks_of).collect() {
        let cause = "it does not have its slice's blocks";
        return Err(FileError::new(&folder.file(Entry::Checkpoint, slice), cause));
    }
    Ok(format!("checkpoint of slice {slice}: {}", counted(held.len() as u64, "block")))
}

/// What a folder holds, and its slices from the lowest to the highest.
fn survey(folder: &Folder) -> Outcome<(Survey, std::ops::RangeInclusive<usize>)> {
    let survey = Survey::of(folder)?;
    let empty = || FileError::new(folder.path(), "it holds no counts-N.npy and no slice-N.pentago");
    let slices = survey.slices().ok_or_else(empty)?;
    Ok((survey, slices))
}

pub(crate) fn run(path: &Path, against: Option<&Path>) -> Outcome {
    let folder = Folder::join(path);
    let other = against.map(Folder::join);
    other.as_ref().map(survey).transpose()?;
    let (survey, numbers) = survey(&folder)?;
    let [lowest, highest] = [*numbers.start(), *numbers.end()];
    let mut lowest_sections = 0;
    let mut before = Vec::new();
    let mut faults = 0;
    let mut compared = 0;
    let mut tell = |checked: Checked<String>| match checked {
        Ok(text) => output::result(&format!("{text}\n")),
        Err(fault) => faults += u64::from(Exit::failure(fault).tell()),
    };
    for number in numbers {
        let before_this = std::mem::take(&mut before);
        if let Some(gap) = survey.gap(number) {
            let advice =
                "Run the solve again with --resume, which names any other flags that it needs";
            tell(Err(gap.with_advice(advice)));
            continue;
        }
        tell(Slice::read(&folder, number).and_then(|slice| {
            let other = other.as_ref().map(|other| Slice::read(other, number)).transpose()?;
            let (text, common) = slice.check(&before_this, other.as_ref())?;
            before = slice.sections();
            if number == lowest {
                lowest_sections = before.len();
            }
            compared += common;
            Ok(format!("slice {number}: {text}"))
        }));
    }
    for &slice in &survey.checkpointed {
        tell(check_checkpoint(&folder, slice));
    }
    if highest < FIRST_SOLVED {
        tell(Ok(format!(
            "the folder has no slice above {highest}, which is right only after --restart"
        )));
    }
    // A root is alone in its slice.
    if lowest_sections > 1 {
        tell(Ok(format!("the solve is unfinished: the folder has no slice below {lowest}")));
    }
    if faults > 0 {
        return Err(Exit::failure(format!("{}: {}", path.display(), counted(faults, "fault"))));
    } else if let Some(other) = against.filter(|_| compared == 0) {
        return Err(Exit::wrong(format!(
            "{} and {} have no section in common",
            path.display(),
            other.display()
        )));
    }
    output::result(&format!("{}: every check has passed\n", path.display()));
    Ok(())
}
