//! Which launcher started this process, and what it says of the job.
//!
//! Launchers nest, and each passes the variables of those around it on: Hydra inside a Slurm job starts its proxies
//! with `srun`. So the innermost launcher is picked first, from a table, and only its variables are read.

use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use fabric_contract::Error;

/// Holds the starter's process id, or under `mpirun` the path of its socket.
pub(crate) const STARTER_VARIABLE: &str = "FABRIC_STARTER";

/// Where a rank stands in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// This rank.
    pub rank: u32,
    /// The ranks of the job.
    pub ranks: u32,
    /// This rank's number among those on its node.
    pub rank_on_node: u32,
    /// The ranks on this node.
    pub ranks_on_node: u32,
}

impl Place {
    /// The only rank of its job.
    pub const ALONE: Self = Self { rank: 0, ranks: 1, rank_on_node: 0, ranks_on_node: 1 };

    /// This rank, as a back end of this name describes it.
    pub fn identity(self, backend: &'static str) -> fabric_contract::Identity {
        let Self { rank, ranks, ranks_on_node, .. } = self;
        // A launcher may have bound this rank to a few of the job's cores, but is itself not bound.
        let cores_on_node = crate::cores_of([None, rustix::process::getppid()]);
        fabric_contract::Identity { rank, ranks, ranks_on_node, cores_on_node, backend }
    }

    /// Whether the whole job runs on this machine, so that nothing needs to leave it.
    pub fn is_one_node(&self) -> bool {
        self.ranks_on_node == self.ranks
    }
}

/// How the ranks of a job can find each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Launcher {
    /// `FABRIC_JOB_DIR` names a folder that all ranks see.
    Folder(PathBuf),
    /// A PMIx server: Open MPI's `mpirun`, or `srun --mpi=pmix`.
    Pmix,
    /// PMI on this file descriptor: Hydra, `srun --mpi=pmi2`, or `--ranks`.
    Pmi(i32),
    /// Nothing, but the job has one node, and this name.
    Unserved(String),
    /// A launcher that only set this variable, or any under `FABRIC_LAUNCHER=mpi`. MPI may know how
    /// to talk to it.
    Other(&'static str),
}

/// The variables of one launcher. An empty name is one that it does not set.
struct Variables {
    rank: &'static str,
    ranks: &'static str,
    rank_on_node: &'static str,
    ranks_on_node: &'static str,
}

const fn variables([rank, ranks, rank_on_node, ranks_on_node]: [&'static str; 4]) -> Variables {
    Variables { rank, ranks, rank_on_node, ranks_on_node }
}

/// Set by the user, or by [`spawn`](crate::spawn). They also fill in what any other launcher leaves out.
const OWN: Variables =
    variables(["FABRIC_RANK", "FABRIC_RANKS", "FABRIC_RANK_ON_NODE", "FABRIC_RANKS_ON_NODE"]);
const HYDRA: Variables = variables(["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]);
const OPEN_MPI: Variables = variables([
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
]);
/// Hydra under `-pmi-port`.
const HYDRA_PORT: Variables = variables(["PMI_ID", "", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]);
const JSRUN: Variables = variables([
    "JSM_NAMESPACE_RANK",
    "JSM_NAMESPACE_SIZE",
    "JSM_NAMESPACE_LOCAL_RANK",
    "JSM_NAMESPACE_LOCAL_SIZE",
]);
const PALS: Variables =
    variables(["PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"]);
const ALPS: Variables = variables(["ALPS_APP_PE", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"]);
const FLUX: Variables = variables(["FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", ""]);
const SLURM: Variables = variables(["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""]);
const ANY_PMIX: Variables = variables(["PMIX_RANK", "", "", ""]);
const ANY_PMI: Variables = variables(["PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"]);

/// Those that run inside others come first.
const LAUNCHERS: [Variables; 11] =
    [OWN, HYDRA, OPEN_MPI, HYDRA_PORT, JSRUN, PALS, ALPS, FLUX, SLURM, ANY_PMIX, ANY_PMI];

/// These tell one job's files in a shared folder from another's. Slurm numbers steps anew after a requeue.
const JOB_IDS: [&str; 6] = [
    "SLURM_JOB_ID",
    "SLURM_RESTART_COUNT",
    "SLURM_STEP_ID",
    "PALS_APID",
    "ALPS_APP_ID",
    "FLUX_JOB_ID",
];

/// The variables that make a process a rank, which a job that is started from here must not inherit.
pub(crate) fn rank_variables() -> impl Iterator<Item = &'static str> {
    let protocols = ["PMI_FD", "PMI_PORT", "PMIX_NAMESPACE", STARTER_VARIABLE];
    LAUNCHERS.iter().map(|launcher| launcher.rank).chain(protocols)
}

/// The launcher whose variables this process has, if any.
pub(crate) fn detect() -> Result<Option<(Launcher, Place)>, Error> {
    let is_socket = |fd| {
        std::fs::metadata(format!("/dev/fd/{fd}")).is_ok_and(|file| file.file_type().is_socket())
    };
    let environment = Environment { get: &|name| std::env::var(name).ok(), is_socket: &is_socket };
    environment.detect()
}

struct Environment<'a> {
    get: &'a dyn Fn(&str) -> Option<String>,
    is_socket: &'a dyn Fn(i32) -> bool,
}

impl Environment<'_> {
    fn text(&self, name: &str) -> Option<String> {
        (self.get)(name)
    }

    fn has(&self, name: &str) -> bool {
        self.text(name).is_some()
    }

    fn number(&self, name: &str) -> Result<Option<u32>, Error> {
        let Some(text) = self.text(name) else { return Ok(None) };
        let wrong = |_| Error::Config(format!("{name} is `{text}`, which is not a number"));
        text.trim().parse().map(Some).map_err(wrong)
    }

    /// The socket of a PMI server. An outer launcher's variable is inherited, but its socket is not.
    fn pmi_socket(&self) -> Option<i32> {
        self.text("PMI_FD")?.trim().parse().ok().filter(|&fd| (self.is_socket)(fd))
    }

    fn has_started_us(&self, launcher: &Variables) -> bool {
        if !self.has(launcher.rank) {
            return false;
        }
        if launcher.rank == OWN.rank {
            return true;
        }
        // Whoever holds the other end of the socket is the innermost launcher.
        let differs = |own, pmi| self.text(own).zip(self.text(pmi)).is_some_and(|(a, b)| a != b);
        if self.pmi_socket().is_some()
            && (differs(launcher.rank, "PMI_RANK") || differs(launcher.ranks, "PMI_SIZE"))
        {
            return false;
        }
        if launcher.rank == SLURM.rank {
            // A batch script has a SLURM_PROCID too, but it is no step of `srun`.
            let pmix_server = self.text("PMIX_NAMESPACE");
            return self.has(SLURM.ranks)
                && pmix_server.is_none_or(|name| name.starts_with("slurm"));
        }
        if launcher.rank == HYDRA.rank && launcher.rank_on_node == HYDRA.rank_on_node {
            return self.pmi_socket().is_some() && self.has(HYDRA.rank_on_node);
        }
        true
    }

    fn place(&self, launcher: &Variables) -> Result<Place, Error> {
        let rank = self.number(launcher.rank)?.unwrap_or(0);
        let ranks = self.number(launcher.ranks)?.or(self.number(OWN.ranks)?);
        if let Some(ranks) = ranks.filter(|&ranks| rank >= ranks) {
            let name = launcher.rank;
            return Err(Error::Config(format!("{name} is {rank}, but the job has {ranks} ranks")));
        }
        let rank_on_node = self.number(OWN.rank_on_node)?.or(self.number(launcher.rank_on_node)?);
        let mut ranks_on_node =
            self.number(OWN.ranks_on_node)?.or(self.number(launcher.ranks_on_node)?);
        if launcher.rank == SLURM.rank
            && let Some(tasks) = self.text("SLURM_STEP_TASKS_PER_NODE")
            && let Some(node) = self.number("SLURM_NODEID")?
        {
            ranks_on_node = ranks_on_node.or(tasks_on_node(&tasks, node as usize));
        }
        Ok(Place {
            rank,
            ranks: ranks.unwrap_or(0),
            rank_on_node: rank_on_node.unwrap_or(0),
            ranks_on_node: ranks_on_node.unwrap_or(1).max(1),
        })
    }

    fn protocol(&self, launcher: &Variables, place: Place) -> Result<Launcher, Error> {
        if let Some(name) = self.text("FABRIC_LAUNCHER") {
            if !name.trim().eq_ignore_ascii_case("mpi") {
                let cause = format!("FABRIC_LAUNCHER is `{name}`, and can only be `mpi`");
                return Err(Error::Config(cause));
            }
            return Ok(Launcher::Other(launcher.rank));
        }
        if let Some(fd) = self.pmi_socket().filter(|_| launcher.rank != OPEN_MPI.rank) {
            return Ok(Launcher::Pmi(fd));
        }
        let ids = JOB_IDS.into_iter().filter_map(|id| self.text(id));
        let ids: String = ids.map(|id| format!("-{}", id.replace('/', "_"))).collect();
        if let Some(folder) = self.text("FABRIC_JOB_DIR") {
            return Ok(Launcher::Folder(PathBuf::from(folder).join(format!("job{ids}"))));
        }
        if self.has(ANY_PMIX.rank) && launcher.rank != HYDRA_PORT.rank {
            return Ok(Launcher::Pmix);
        }
        // The ids are those of this very job only if its launcher has set them.
        let is_named =
            [SLURM.rank, PALS.rank, ALPS.rank].contains(&launcher.rank) && !ids.is_empty();
        if is_named && place.is_one_node() && cfg!(target_os = "linux") {
            return Ok(Launcher::Unserved(ids));
        }
        Ok(Launcher::Other(launcher.rank))
    }

    fn detect(&self) -> Result<Option<(Launcher, Place)>, Error> {
        let Some(launcher) = LAUNCHERS.iter().find(|launcher| self.has_started_us(launcher)) else {
            return Ok(None);
        };
        let place = self.place(launcher)?;
        // A step of one task, such as an interactive shell, leaves the program free to start ranks of its own.
        if launcher.rank == SLURM.rank && place.ranks == 1 {
            return Ok(None);
        }
        Ok(Some((self.protocol(launcher, place)?, place)))
    }
}

/// Reads Slurm's list of tasks by node, such as `4(x2),3`.
fn tasks_on_node(list: &str, node: usize) -> Option<u32> {
    let runs =
        list.split(',').map(|run| run.trim_end_matches(')').split_once("(x").unwrap_or((run, "1")));
    let mut nodes =
        runs.flat_map(|(tasks, nodes)| std::iter::repeat_n(tasks, nodes.parse().unwrap_or(0)));
    nodes.nth(node)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only descriptor 5 is a socket.
    fn under(variables: &str) -> Result<Option<(Launcher, Place)>, Error> {
        let pairs: Vec<_> = variables.split(' ').filter_map(|pair| pair.split_once('=')).collect();
        let get = |name: &str| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into());
        Environment { get: &get, is_socket: &|fd| fd == 5 }.detect()
    }

    #[test]
    fn a_batch_script_or_a_step_of_one_task_is_not_a_rank() {
        assert_eq!(under("SLURM_PROCID=0 SLURM_NTASKS=8"), Ok(None));
        assert_eq!(under("SLURM_PROCID=0 FABRIC_RANKS=3"), Ok(None));
        let step = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";
        assert_eq!(under(&format!("{step} PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0")), Ok(None));
        assert_eq!(under(&format!("{step} PMI_RANK=0 PMI_SIZE=1 PMI_FD=5")), Ok(None));
    }

    #[test]
    fn the_innermost_launcher_is_the_only_one_that_is_read() {
        let slurm = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 SLURM_NODEID=0 \
                     SLURM_STEP_TASKS_PER_NODE=1(x2) PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0";
        let open_mpi = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 \
                        OMPI_COMM_WORLD_LOCAL_SIZE=2";
        let on_node = "MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
        let place = Place { rank: 3, ranks: 4, rank_on_node: 1, ranks_on_node: 2 };
        for (inner, launcher, place) in [
            (format!("PMI_RANK=3 PMI_SIZE=4 PMI_FD=5 {on_node}"), Launcher::Pmi(5), place),
            (
                format!("{open_mpi} PMI_FD=99 PMI_RANK=0 PMI_SIZE=2 {on_node}"),
                Launcher::Pmix,
                place,
            ),
            (format!("PMI_ID=3 {on_node}"), Launcher::Other("PMI_ID"), Place { ranks: 0, ..place }),
            (
                "PMI_RANK=3 PMI_SIZE=4 PMI_FD=5".into(),
                Launcher::Pmi(5),
                Place { rank: 3, ranks: 4, ..Place::ALONE },
            ),
        ] {
            assert_eq!(under(&format!("{inner} {slurm}")), Ok(Some((launcher, place))), "{inner}");
        }
    }

    #[test]
    fn a_requeued_job_has_a_folder_of_its_own() {
        let step = "FABRIC_JOB_DIR=/j SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 SLURM_STEP_ID=0";
        assert_ne!(under(step), under(&format!("{step} SLURM_RESTART_COUNT=1")));
    }

    #[test]
    fn a_slurm_step_knows_the_ranks_on_its_node() {
        let step = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=1 SLURM_NODEID=2 \
                    SLURM_STEP_TASKS_PER_NODE=4(x2),3";
        let place = Place { rank: 9, ranks: 11, rank_on_node: 1, ranks_on_node: 3 };
        assert_eq!(under(step), Ok(Some((Launcher::Other("SLURM_PROCID"), place))));
    }

    #[test]
    fn a_wrong_variable_is_named() {
        let error = |variables| under(variables).unwrap_err().to_string();
        assert_eq!(error("FABRIC_RANK=one"), "FABRIC_RANK is `one`, which is not a number");
        assert_eq!(error("PMI_RANK=2 PMI_SIZE=2"), "PMI_RANK is 2, but the job has 2 ranks");
    }
}
