//! What a run's figures may depend on, beside the machine and the libraries.

use itertools::Itertools;

use crate::arguments::Compare;
use crate::bench::Outcome;
use crate::results::Setting;
use crate::rounds::Rounds;

/// The starts of the names of the variables that steer a library, or this transport.
const PREFIXES: [&str; 10] = [
    "FABRIC_",
    "FI_",
    "UCX_",
    "OMPI_MCA_",
    "PMIX_MCA_",
    "MPICH_",
    "MPIR_CVAR_",
    "I_MPI_",
    "PSM",
    "LD_PRELOAD",
];
const HOST: &str = "host ";

/// What each process of a launcher's job does, to tell where it runs.
pub(crate) fn print_host() {
    crate::record::print(&format!(
        "{HOST}{}",
        rustix::system::uname().nodename().to_string_lossy()
    ));
}

pub(super) fn find(rounds: &Rounds, arguments: &Compare) -> Outcome<Setting> {
    // A launcher that fails here also fails in every case, which says why.
    let printed = rounds.launch_own("host")?.unwrap_or_default();
    let hosts = printed.lines().filter_map(|line| Some(line.rsplit_once(HOST)?.1.to_owned()));
    let variables = std::env::vars_os().map(|(name, value)| {
        (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned())
    });
    Ok(Setting {
        hosts: hosts.sorted().dedup().collect(),
        launcher: arguments.launcher.clone(),
        most_jobs: arguments.jobs,
        variables: variables
            .filter(|(name, _)| PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
            .collect(),
    })
}
