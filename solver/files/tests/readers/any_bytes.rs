//! Gives some bytes to every reader. The fuzzer and the tests share this.

use pentago_files::{FileError, PartReader, SliceFile, Trace};
use pentago_game::{Board, Cell, Kernel, Node, Section};

fn read_slice(path: &std::path::Path) -> Result<(), FileError> {
    let file = SliceFile::open(path)?;
    for (position, section) in file.sections().iter().enumerate() {
        for (blob, block) in file.index(position)?.into_iter().zip(section.blocks().extents()) {
            file.read_block(position, blob, &mut vec![Node::default(); block.nodes()])?;
        }
    }
    Ok(())
}

fn read_part(path: &std::path::Path) -> Result<(), FileError> {
    let mut part = PartReader::open(path)?;
    let mut packed = Vec::new();
    while part.next(&mut packed)?.is_some() {}
    Ok(())
}

/// Returns how many of the readers of files accept the bytes.
pub(crate) fn read(bytes: &[u8]) -> usize {
    if let Some((&shape, packed)) = bytes.split_first() {
        let len = [0, 2, 4, 6].map(|shift| usize::from(shape >> shift & 3) + 1);
        let mut cell = Cell::default();
        Kernel::available().for_each(|kernel| _ = kernel.unpack(packed, &[], cell.shape(len)));
    }
    let text = String::from_utf8_lossy(bytes);
    _ = (
        text.parse::<Section>(),
        text.parse::<Board>().map(|board| (board.locate(), board.moves())),
    );

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let path = file.path();
    let outcomes = [
        read_slice(path),
        read_part(path),
        Trace::read(path).map(drop),
        pentago_files::read_counts(path).map(drop),
        pentago_files::read_samples(path).map(drop),
    ];
    outcomes.iter().flatten().count()
}
