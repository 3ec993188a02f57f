//! Building and starting the MPI program that makes the same calls.

use std::path::{Path, PathBuf};
use std::process::Command;

use fabric_backends::Error;
use fabric_backends::raw::mpi_variables::{ON_THIS_MACHINE, ONE_NODE, PROVIDERS};
use tempfile::TempDir;

use super::outnumber_cores;

use crate::bench::Outcome;

/// Debian's names for the compilers of two libraries that are installed side by side.
const SIDE_BY_SIDE: [&str; 2] = ["mpicc.openmpi", "mpicc.mpich"];

/// The program, built against one library.
pub(super) struct Twin {
    /// The name of its compiler.
    pub(super) name: String,
    launcher: PathBuf,
    folder: TempDir,
}

impl Twin {
    fn build(compiler: &Path) -> Result<Self, String> {
        let name = compiler.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if !name.contains("mpicc") {
            return Err("its name lacks `mpicc`, so its launcher is not known".into());
        }
        let folder = tempfile::tempdir().map_err(|error| error.to_string())?;
        let source = folder.path().join("twin.c");
        std::fs::write(&source, include_str!("twin.c")).map_err(|error| error.to_string())?;
        let built = Command::new(compiler)
            .args(["-O3", "-o"])
            .arg(folder.path().join("twin"))
            .arg(source)
            .output();
        let built = built.map_err(|error| error.to_string())?;
        if !built.status.success() {
            let errors = String::from_utf8_lossy(&built.stderr);
            return Err(errors
                .lines()
                .find(|line| line.contains("error"))
                .unwrap_or("it has failed")
                .into());
        }
        Ok(Self {
            launcher: compiler.with_file_name(name.replace("mpicc", "mpirun")),
            name,
            folder,
        })
    }

    /// One for each of these compilers. With none, one for each library that is found.
    pub(super) fn build_all(compilers: &[PathBuf], ranks: u32) -> Outcome<Vec<Self>> {
        let build = |compiler: &Path| {
            let refusal = |cause| {
                format!(
                    "cannot build an MPI program with `{}`: {cause}. --mpicc names another",
                    compiler.display()
                )
            };
            Self::build(compiler).map_err(|cause| Error::Config(refusal(cause)))
        };
        if !compilers.is_empty() {
            return compilers.iter().map(|compiler| build(compiler)).collect();
        }
        // MPICH cannot be told to yield, so each of its calls would take whole time slices.
        let names = if outnumber_cores(ranks) { &SIDE_BY_SIDE[..1] } else { &SIDE_BY_SIDE };
        let found: Vec<_> =
            names.iter().filter_map(|name| Self::build(name.as_ref()).ok()).collect();
        if found.is_empty() { Ok(vec![build("mpicc".as_ref())?]) } else { Ok(found) }
    }

    /// A job on this machine.
    pub(super) fn command(&self, ranks: u32, is_over_tcp: bool) -> Command {
        let wanted = if is_over_tcp { "tcp" } else { "shm" };
        let provider = PROVIDERS.iter().filter(|provider| provider.0 == wanted);
        let variables =
            provider.flat_map(|provider| provider.1).chain(ONE_NODE).chain(ON_THIS_MACHINE);
        let mut command = Command::new(&self.launcher);
        command.envs(variables.copied().filter(|(name, _)| std::env::var_os(name).is_none()));
        if outnumber_cores(ranks) {
            command.env("OMPI_MCA_mpi_yield_when_idle", "1");
        }
        command.args(["-n", &ranks.to_string()]).arg(self.folder.path().join("twin"));
        command
    }
}
