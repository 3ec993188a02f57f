//! A short real solve on each back end, which checks the recommendation against the job that it is for.

use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::cases::Fabric;
use crate::bench::Outcome;
use crate::record::Record;
use crate::rounds::Rounds;

/// It takes two ranks about a second, and `lines` makes them talk most.
const SOLVE: &str = "solve 81182222 --save -1 --schedule lines";

/// One case for each back end, on its first provider.
pub(super) fn cases(fabrics: &[Fabric], is_launched: bool) -> Vec<String> {
    let ranks = if is_launched { "" } else { " --ranks 2 --threads 1" };
    fabrics
        .iter()
        .unique_by(|fabric| fabric.backend.to_string())
        .map(|fabric| format!("{SOLVE} {}{ranks}", fabric.flags()))
        .collect()
}

/// The solver is built and installed beside this program.
fn solver() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.with_file_name("pentago")).filter(|path| path.is_file())
}

/// The seconds in a summary's line such as `speed  34,494,336 nodes in 1.414 s, 24.4 million a second`.
fn seconds(printed: &str) -> Option<f64> {
    let (_, rest) = printed.lines().find(|line| line.starts_with("speed"))?.split_once(" in ")?;
    rest.split_once(" s")?.0.parse().ok()
}

/// Runs one solve, in a folder below `out`, which all ranks must see.
pub(super) fn job(rounds: &Rounds, case: &str, out: &Path) -> Outcome<Result<Vec<Record>, String>> {
    let Some(solver) = solver() else {
        return Ok(Err("the program pentago is not beside fabric-bench".into()));
    };
    let folder = match tempfile::tempdir_in(out) {
        Ok(folder) => folder,
        Err(error) => return Ok(Err(format!("it has no folder: {error}"))),
    };
    let path = folder.path().to_string_lossy();
    let printed = rounds.launch(&solver, case.split(' ').chain(["--dir", &path]))?;
    let flag = |name| case.split(' ').skip_while(|&word| word != name).nth(1);
    let record = |value| Record {
        scenario: "solve".into(),
        backend: flag("--backend").unwrap_or_default().into(),
        provider: flag("--provider").unwrap_or("default").into(),
        strategy: "announce".into(),
        metric: "time".into(),
        unit: "s".into(),
        value,
        one_node: flag("--ranks").is_some(),
        ..Record::default()
    };
    Ok(printed.map(|printed| seconds(&printed).map(record).into_iter().collect()))
}
