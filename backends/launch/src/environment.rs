//! What the environment says of the launcher that started this process.

use std::path::PathBuf;

use fabric_transport::Error;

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

    /// The rank, the ranks, and the ranks on this node.
    pub fn numbers(&self) -> [u32; 3] {
        [self.rank, self.ranks, self.ranks_on_node]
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
    /// A launcher that only set this variable, or any under `FABRIC_LAUNCHER=mpi`. MPI may know how
    /// to talk to it.
    Other(&'static str),
}

const RANK: [&str; 9] = [
    "FABRIC_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "OMPI_COMM_WORLD_RANK",
    "PALS_RANKID",
    "ALPS_APP_PE",
    "FLUX_TASK_RANK",
    "JSM_NAMESPACE_RANK",
    "SLURM_PROCID",
];
const RANKS: [&str; 6] = [
    "FABRIC_RANKS",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "FLUX_JOB_SIZE",
    "JSM_NAMESPACE_SIZE",
    "SLURM_STEP_NUM_TASKS",
];
const RANK_ON_NODE: [&str; 6] = [
    "FABRIC_RANK_ON_NODE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "FLUX_TASK_LOCAL_ID",
    "SLURM_LOCALID",
];
const RANKS_ON_NODE: [&str; 5] = [
    "FABRIC_RANKS_ON_NODE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "PALS_LOCAL_SIZE",
    "PMI_LOCAL_SIZE",
];
/// These tell one job's files in a shared folder from another's.
const JOB_IDS: [&str; 5] =
    ["SLURM_JOB_ID", "SLURM_STEP_ID", "PALS_APID", "ALPS_APP_ID", "FLUX_JOB_ID"];

/// The launcher that started this process, if any. A `ranks` of 0 means that it did not say.
pub fn detect() -> Result<Option<(Launcher, Place)>, Error> {
    detect_in(&|name| std::env::var(name).ok())
}

fn detect_in(var: &dyn Fn(&str) -> Option<String>) -> Result<Option<(Launcher, Place)>, Error> {
    let number = |names: &[&'static str]| {
        let first = names.iter().find_map(|&name| Some((name, var(name)?)));
        let parsed = first.map(|(name, text)| match text.trim().parse::<u32>() {
            Ok(value) => Ok((name, value)),
            Err(_) => Err(Error::Config(format!("{name} is `{text}`, which is not a number"))),
        });
        parsed.transpose()
    };
    let value = |names| Ok::<_, Error>(number(names)?.map(|(_, value)| value));
    let Some((variable, rank)) = number(&RANK)? else { return Ok(None) };
    let ranks = value(&RANKS)?;
    // A batch script has a SLURM_PROCID too, but it is no step of `srun`.
    if variable == "SLURM_PROCID" && ranks.is_none() {
        return Ok(None);
    }
    if let Some(ranks) = ranks.filter(|&ranks| rank >= ranks) {
        return Err(Error::Config(format!("{variable} is {rank}, but the job has {ranks} ranks")));
    }
    let slurm =
        || tasks_on_node(&var("SLURM_STEP_TASKS_PER_NODE")?, var("SLURM_NODEID")?.parse().ok()?);
    let place = Place {
        rank,
        ranks: ranks.unwrap_or(0),
        rank_on_node: value(&RANK_ON_NODE)?.unwrap_or(0),
        ranks_on_node: value(&RANKS_ON_NODE)?.or_else(slurm).unwrap_or(1).max(1),
    };
    let launcher = if let Some(name) = var("FABRIC_LAUNCHER") {
        if !name.trim().eq_ignore_ascii_case("mpi") {
            return Err(Error::Config(format!(
                "FABRIC_LAUNCHER is `{name}`, and can only be `mpi`"
            )));
        }
        Launcher::Other(variable)
    } else if let Some(fd) = value(&["PMI_FD"])? {
        Launcher::Pmi(fd as i32)
    } else if let Some(folder) = var("FABRIC_JOB_DIR") {
        let ids: Vec<_> =
            ["job".to_owned()].into_iter().chain(JOB_IDS.into_iter().filter_map(var)).collect();
        Launcher::Folder(PathBuf::from(folder).join(ids.join("-").replace('/', "_")))
    } else if var("PMIX_RANK").is_some() {
        Launcher::Pmix
    } else {
        Launcher::Other(variable)
    };
    Ok(Some((launcher, place)))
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

    fn under(variables: &str) -> Result<Option<(Launcher, Place)>, Error> {
        let pairs: Vec<_> = variables.split(' ').filter_map(|pair| pair.split_once('=')).collect();
        detect_in(&|name| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned()))
    }

    #[test]
    fn a_batch_script_is_not_a_rank() {
        assert_eq!(under("SLURM_PROCID=0 SLURM_NTASKS=8"), Ok(None));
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
