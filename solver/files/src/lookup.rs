//! The values of single boards, from the slice files of a folder.

use std::collections::HashMap;
use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::path::{Path, PathBuf};

use pentago_game::{Board, Location, Node, Section};

use crate::{Blob, Entry, FileError, Folder, SliceFile};

/// Why a board's value is not known.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LookupError {
    /// The folder has no file of the slice.
    #[error("{} lacks slice {slice}: a solve writes it under --save {slice}", folder.display())]
    #[non_exhaustive]
    Slice {
        /// The folder.
        folder: PathBuf,
        /// The slice.
        slice: usize,
    },
    /// The slice's file is of a solve that does not reach the board.
    #[error("{} lacks section {section} of slice {}: it is of a solve that does not lead to this board", file.display(), section.stones())]
    #[non_exhaustive]
    Section {
        /// The file.
        file: PathBuf,
        /// The board's standard section.
        section: Section,
    },
    /// A file cannot be read.
    #[error(transparent)]
    File(#[from] FileError),
}

/// Blocks that are kept at most. All moves from one board need fewer.
const KEPT_BLOCKS: usize = 64;
/// Indexes that are kept at most: of a board's section, and of the four that its moves lead to.
const KEPT_INDEXES: usize = 5;

/// Reads only the blocks that it is asked about and their sections' indexes, and keeps the last few. It never reads an
/// index file.
pub struct Lookup {
    folder: Folder,
    files: HashMap<usize, SliceFile>,
    indexes: HashMap<Section, Vec<Blob>>,
    blocks: HashMap<(Section, usize), Vec<Node>>,
}

impl Lookup {
    /// The values in the folder of a solve, this program's or the original's.
    pub fn new(folder: &Path) -> Self {
        Self {
            folder: Folder::join(folder),
            files: HashMap::new(),
            indexes: HashMap::new(),
            blocks: HashMap::new(),
        }
    }

    /// The value for the mover with perfect play: 1 for a win, 0 for a tie and −1 for a loss.
    pub fn value(&mut self, board: Board) -> Result<i8, LookupError> {
        if let Some(outcome) = board.outcome() {
            return Ok(outcome);
        } else if board.is_middle() {
            return self.best_move(board);
        }
        let location = board.locate();
        match self.node(location) {
            Ok(node) => Ok(node.value(location.bit, board.mover())),
            Err(LookupError::File(error)) => Err(error.into()),
            // The next slice tells as much.
            Err(lack) => self
                .best_move(board)
                .map_err(|error| if matches!(error, LookupError::File(_)) { error } else { lack }),
        }
    }

    /// The value, for the mover of `board`, of going on to `next`.
    pub fn move_value(&mut self, board: Board, next: Board) -> Result<i8, LookupError> {
        let value = match next.outcome() {
            Some(outcome) => outcome,
            None if next.is_middle() => self.best_move(next)?,
            None => self.node(next.locate())?.value(next.locate().bit, next.mover()),
        };
        Ok(if next.mover() == board.mover() { value } else { -value })
    }

    fn best_move(&mut self, board: Board) -> Result<i8, LookupError> {
        board
            .moves()
            .into_iter()
            .try_fold(-1, |best, (_, next)| Ok(self.move_value(board, next)?.max(best)))
    }

    /// The values of the node at a location.
    pub fn node(&mut self, Location { section, at, .. }: Location) -> Result<Node, LookupError> {
        let slice = section.stones();
        let blocks = section.blocks();
        let path = self.folder.file(Entry::Slice, slice);
        let piece = blocks.piece_of(at);
        let block = blocks.index(piece);
        let extent = blocks.extent(piece);
        if let Some(values) = self.blocks.get(&(section, block)) {
            return Ok(values[extent.offset(at)]);
        }
        let file = match self.files.entry(slice) {
            Occupied(open) => open.into_mut(),
            Vacant(_) if !path.exists() => {
                return Err(LookupError::Slice { folder: self.folder.path().into(), slice });
            }
            Vacant(place) => place.insert(SliceFile::open(&path)?),
        };
        let position = file.sections().iter().position(|&held| held == section);
        let position = position.ok_or(LookupError::Section { file: path, section })?;
        let mut values = vec![Node::default(); extent.nodes()];
        if self.indexes.len() == KEPT_INDEXES && !self.indexes.contains_key(&section) {
            self.indexes.clear();
        }
        let index = match self.indexes.entry(section) {
            Occupied(kept) => kept.into_mut(),
            Vacant(place) => place.insert(file.index(position)?),
        };
        file.read_block(position, index[block], &mut values)?;
        if self.blocks.len() == KEPT_BLOCKS {
            self.blocks.clear();
        }
        Ok(self.blocks.entry((section, block)).or_insert(values)[extent.offset(at)])
    }
}
