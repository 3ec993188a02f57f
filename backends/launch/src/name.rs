//! A name that the ranks of a job share, and that other jobs do not have. It is known before any address is.

use std::ffi::OsString;
use std::sync::OnceLock;

use crate::environment::{Launcher, STARTER_VARIABLE};

/// These name the job under a launcher that has neither PMIx nor a folder. Those of a step come before those of a batch job.
const VARIABLES: [&str; 9] = [
    STARTER_VARIABLE,
    "I_MPI_HYDRA_UUID",
    "PMI_JOBID",
    "PALS_APID",
    "ALPS_APP_ID",
    "FLUX_JOB_ID",
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
];

/// The name of the first job that this process has joined through the program's own exchange. Libraries read a name once,
/// so later jobs keep it.
static GATHERED: OnceLock<String> = OnceLock::new();
/// It starts a name that is in use, and sorts after any digit.
const SETTLED: char = '~';

/// This process's part in naming a job that it joins through the program's own exchange.
pub(crate) fn proposal() -> String {
    match GATHERED.get() {
        Some(name) => format!("{SETTLED}{name}"),
        None => hex::encode(bytemuck::bytes_of(&crate::Process::own())),
    }
}

pub(crate) fn settle(proposals: &[&str]) {
    let winner = proposals.iter().max().unwrap_or(&"");
    GATHERED.get_or_init(|| winner.trim_start_matches(SETTLED).into());
}

/// A launcher's name does not count for a job of another size, whose ranks may come from several launchers.
fn of_launcher(ranks: u32) -> Option<OsString> {
    let (launcher, _) = crate::detect().ok()?.filter(|(_, place)| place.ranks == ranks)?;
    match launcher {
        Launcher::Pmix => std::env::var_os("PMIX_NAMESPACE"),
        // Nodes may mount the folder in different places.
        Launcher::Folder(path) => path.file_name().map(Into::into),
        Launcher::Unserved(name) => Some(name.into()),
        Launcher::Pmi(_) | Launcher::Other(_) => VARIABLES.into_iter().find_map(std::env::var_os),
    }
}

/// The name of this process's job of so many ranks. MPICH's Hydra gives none.
pub fn job_name(ranks: u32) -> Option<OsString> {
    of_launcher(ranks).or_else(|| GATHERED.get().map(Into::into))
}
