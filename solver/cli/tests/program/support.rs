//! Running the program, and comparing what it writes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use pentago_files::SliceFile;
use pentago_game::Node;
use tempfile::TempDir;

/// Four open quadrants and full blocks, so that requests and deliveries of every size travel.
pub(crate) const ROOT: &str = "62267117";
/// The figures are from Geoffrey Irving's published solution of the game (CC0).
pub(crate) const ROOT_RESULT: &str =
    "black wins 130,323,648, white wins 79,369,832, 119,511,256 are tied";
pub(crate) const SMALL: &str = "90093333";
pub(crate) const SMALL_RESULT: &str = "black wins 1,870,889, white wins 666,935, 284,576 are tied";

pub(crate) const AS_ROOT: [(&str, &str); 2] =
    [("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")];

pub(crate) struct Run {
    pub(crate) code: Option<i32>,
    pub(crate) text: String,
    pub(crate) home: TempDir,
}

/// Runs the program in `home`, through `launcher`. Returns its exit code, its output and its errors.
pub(crate) fn pentago(
    home: &Path,
    launcher: &str,
    arguments: &[&str],
) -> (Option<i32>, String, String) {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "120"]).args(launcher.split_whitespace());
    command.arg(env!("CARGO_BIN_EXE_pentago")).args(arguments);
    command.envs(AS_ROOT);
    let output = command.current_dir(home).output().unwrap();
    (
        output.status.code(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

/// Runs `pentago solve` in `home`, through `launcher`, with results in `out`.
pub(crate) fn launch_in(home: TempDir, launcher: &str, arguments: &str) -> Run {
    let arguments: Vec<_> =
        ["solve", "--dir", "out"].into_iter().chain(arguments.split_whitespace()).collect();
    let (code, output, errors) = pentago(home.path(), launcher, &arguments);
    Run { code, text: output + &errors, home }
}

pub(crate) fn launch(launcher: &str, arguments: &str) -> Run {
    launch_in(tempfile::tempdir().unwrap(), launcher, arguments)
}

pub(crate) fn solve(arguments: &str) -> Run {
    launch("", arguments).succeeded()
}

pub(crate) fn refusal(arguments: &str) -> String {
    launch("", arguments).refused()
}

impl Run {
    pub(crate) fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{}", self.text);
        self
    }

    pub(crate) fn refused(self) -> String {
        assert_eq!(self.code, Some(2), "{}", self.text);
        assert_eq!(self.files(), [""; 0], "a refusal writes nothing");
        self.text
    }

    /// Solves again, into the same folder.
    pub(crate) fn again(self, arguments: &str) -> Self {
        launch_in(self.home, "", arguments)
    }

    /// Runs another command beside `out`, which must exit with `code`. Returns all that it printed.
    pub(crate) fn then(&self, code: i32, arguments: &str) -> String {
        let (exited, output, errors) =
            pentago(self.home.path(), "", &arguments.split(' ').collect::<Vec<_>>());
        assert_eq!(exited, Some(code), "{arguments}: {output}{errors}");
        output + &errors
    }

    /// Flips one bit of a result, this many bytes from its end.
    pub(crate) fn flip(&self, name: &str, from_end: usize) {
        let mut bytes = fs::read(self.path(name)).unwrap();
        *bytes.iter_mut().nth_back(from_end).unwrap() ^= 1;
        fs::write(self.path(name), bytes).unwrap();
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.home.path().join("out").join(name)
    }

    /// All but the log.
    pub(crate) fn files(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path("")).into_iter().flatten();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.retain(|name| name != "log");
        names.sort();
        names
    }

    /// Checks that each of this run's files says what `other`'s does.
    pub(crate) fn agrees_with(&self, other: &Self) {
        assert!(!self.files().is_empty());
        for name in self.files() {
            let [ours, theirs] = [self, other].map(|run| run.path(&name));
            let same = match name.rsplit('.').next() {
                Some("npy") => fs::read(ours).unwrap() == fs::read(theirs).unwrap(),
                Some("pentago") => decode(&ours) == decode(&theirs),
                _ => fs::metadata(ours).unwrap().len() == fs::metadata(theirs).unwrap().len(),
            };
            assert!(same, "{name} differs after:\n{}", self.text);
        }
    }
}

/// Every node of a slice file. On the way, checks that the file has no gap and agrees with its index.
fn decode(path: &Path) -> Vec<Node> {
    let file = SliceFile::open(path).unwrap();
    let mut nodes = Vec::new();
    let mut blobs = Vec::new();
    for position in 0..file.sections().len() {
        for blob in file.index(position).unwrap() {
            let start = nodes.len();
            nodes.resize(start + blob.plain_bytes as usize / size_of::<Node>(), Node::default());
            file.read_block(position, blob, &mut nodes[start..]).unwrap();
            blobs.push(blob);
        }
    }
    let index = [
        pentago_files::index_head(file.sections()[0].stones()),
        pentago_files::index_entries(&blobs),
    ];
    assert!(fs::read(path.with_extension("pentago.index")).unwrap() == index.concat());
    blobs.sort_by_key(|blob| blob.offset);
    let headers_end = pentago_files::section_header_offset(file.sections().len());
    blobs.iter().fold(headers_end, |end, blob| {
        assert_eq!(blob.offset, end, "a gap in {}", path.display());
        end + blob.stream_bytes
    });
    nodes
}

pub(crate) fn has(text: &str, expected: &str) {
    assert!(text.contains(expected), "`{expected}` is missing from:\n{text}");
}

pub(crate) fn has_strace() -> bool {
    let is_there = Command::new("strace").arg("-V").output().is_ok();
    assert!(is_there || std::env::var_os("CI").is_none(), "CI needs strace");
    if !is_there {
        eprintln!("skipped without strace");
    }
    is_there
}
