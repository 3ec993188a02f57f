//! Our deflate encoder beside zlib-rs and libdeflate, on the blocks of a real slice.
//!
//! `cargo bench --bench deflate --features libdeflate`. Ours is timed with its filter, and the others without.

use std::io::Read;
use std::process::Command;
use std::time::Instant;

use libdeflater::CompressionLvl;
use pentago_files::{Compressor, Level, SliceFile};
use pentago_game::Node;

/// Every fourth block of a slice of `61166116`.
fn blocks() -> Vec<Vec<Node>> {
    let folder = tempfile::tempdir().unwrap();
    let mut solve = Command::new(env!("CARGO_BIN_EXE_pentago"));
    assert!(
        solve
            .args(["solve", "61166116", "--dir"])
            .arg(folder.path())
            .output()
            .unwrap()
            .status
            .success()
    );
    let file = SliceFile::open(&folder.path().join("slice-28.pentago")).unwrap();
    let read = |blob: pentago_files::Blob| {
        let mut nodes = vec![Node::default(); blob.plain_bytes as usize / size_of::<Node>()];
        file.read_block(0, blob, &mut nodes).map(|()| nodes).unwrap()
    };
    file.index(0).unwrap().into_iter().step_by(4).map(read).collect()
}

fn main() {
    let blocks = blocks();
    let nodes = blocks.iter().map(Vec::len).sum::<usize>() as f64;
    let mut ours = Compressor::new(Level::default());
    let filter = |block: &Vec<Node>| {
        let mut plain = Vec::new();
        flate2::read::ZlibDecoder::new(ours.block(block))
            .read_to_end(&mut plain)
            .map(|_| plain)
            .unwrap()
    };
    let filtered: Vec<_> = blocks.iter().map(filter).collect();
    let row = |name: &str, compress: &mut dyn FnMut(usize) -> usize| {
        let start = Instant::now();
        let bytes = (0..blocks.len()).map(compress).sum::<usize>() as f64;
        println!(
            "{name:<14}{:>6.0} ns a node{:>7.2} bytes a node",
            start.elapsed().as_nanos() as f64 / nodes,
            bytes / nodes
        );
    };
    row("ours", &mut |block| ours.block(&blocks[block]).len());
    let mut stream = vec![0; 1 << 20];
    for level in 1..=3 {
        let mut zlib = flate2::Compress::new(flate2::Compression::new(level), true);
        row(&format!("zlib-rs {level}"), &mut |block| {
            zlib.reset();
            zlib.compress(&filtered[block], &mut stream, flate2::FlushCompress::Finish).unwrap();
            zlib.total_out() as usize
        });
        let mut libdeflate =
            libdeflater::Compressor::new(CompressionLvl::new(level as i32).unwrap());
        row(&format!("libdeflate {level}"), &mut |block| {
            libdeflate.zlib_compress(&filtered[block], &mut stream).unwrap()
        });
    }
}
