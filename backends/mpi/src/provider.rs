//! Steering an MPI library to a provider, which only its environment variables can do.

use fabric_contract::Error;
use fabric_launch::mpi_variables::{ONE_NODE, PROVIDERS};
use fabric_launch::{set_default, set_variable};

/// Whether `process_vm_readv` is allowed. The system call filter of a container may forbid it.
fn may_read_other_processes() -> bool {
    #[cfg(target_os = "linux")]
    // SAFETY: with no ranges, the call touches no memory.
    return unsafe {
        libc::process_vm_readv(libc::getpid(), std::ptr::null(), 0, std::ptr::null(), 0, 0)
    } == 0;
    #[cfg(not(target_os = "linux"))]
    return true;
}

/// The version of the library, if that is Open MPI.
pub(crate) fn open_mpi_version(library: &str) -> Option<[u32; 3]> {
    let version = library.strip_prefix("Open MPI v")?;
    let mut numbers = version.split(|letter: char| !letter.is_ascii_digit());
    Some([(); 3].map(|()| numbers.next().and_then(|number| number.parse().ok()).unwrap_or(0)))
}

/// Whether this library, if it runs on UCX, would grant `MPI_THREAD_SERIALIZED` but tie its worker to one thread.
/// mlx5 then omits a flush that a change of thread needs, and messages can be damaged.
pub(crate) fn mishandles_serialized(library: &str, provider: &str) -> bool {
    let is_affected = open_mpi_version(library)
        .is_some_and(|version| version < [4, 1, 7] || matches!(version, [5, 0, ..4]));
    let other_layer = std::env::var("OMPI_MCA_pml")
        .is_ok_and(|layers| ["ob1", "cm", "^ucx"].contains(&layers.trim()));
    is_affected && !other_layer && !["shm", "tcp", "ofi"].contains(&provider)
}

/// Whether `MPI_THREAD_SERIALIZED` differs from `MPI_THREAD_SINGLE` only by locks, which threads that take turns do not need.
/// That holds for Open MPI 4 on its own transports. Version 5 takes no locks at either level.
pub(crate) fn locks_needlessly(library: &str, provider: &str) -> bool {
    matches!(open_mpi_version(library), Some([4, _, _])) && ["shm", "tcp"].contains(&provider)
}

/// On Open MPI's own shared memory, a send of more than 256 bytes ends when its receiver gives the fragment back.
pub(crate) fn instant_bytes(library: &str, provider: &str) -> usize {
    if provider == "shm" && open_mpi_version(library).is_some() { 256 } else { usize::MAX }
}

/// Prepares the environment for `MPI_Init`, and returns the provider's name.
pub(crate) fn choose(wanted: Option<&str>, one_node: bool, library: &str) -> Result<String, Error> {
    if !may_read_other_processes() {
        // Open MPI would try for every large message, and print each failure.
        set_default("OMPI_MCA_btl_vader_single_copy_mechanism", "none");
        set_default("OMPI_MCA_smsc", "^cma");
    }
    let steered = PROVIDERS
        .iter()
        .flat_map(|provider| provider.1)
        .any(|(name, _)| std::env::var_os(name).is_some());
    let Some(name) = wanted.or((one_node && !steered).then_some("shm")) else {
        return Ok("the library's choice".into());
    };
    let known = &PROVIDERS[..if library.starts_with("Open MPI") { 4 } else { 2 }];
    let Some((_, settings)) = known.iter().find(|provider| provider.0 == name) else {
        let names: Vec<_> = known.iter().map(|provider| provider.0).collect();
        return Err(Error::Config(format!(
            "{library} has no provider `{name}`; it has {}",
            names.join(", ")
        )));
    };
    settings.iter().for_each(|(name, value)| set_variable(name, value));
    if name == "tcp" && library.starts_with("Open MPI v4") {
        // Its other components for windows need RDMA or shared memory.
        set_default("OMPI_MCA_osc", "pt2pt");
    }
    if one_node && ["shm", "tcp"].contains(&name) {
        ONE_NODE.iter().for_each(|(name, value)| set_default(name, value));
    }
    Ok(name.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_versions_of_open_mpi_with_the_fault_are_distrusted_and_only_on_ucx() {
        for (version, is_affected) in [
            ("4.0.7", true),
            ("4.1.6", true),
            ("4.1.7rc1", false),
            ("5.0.3", true),
            ("5.0.10", false),
        ] {
            assert_eq!(
                mishandles_serialized(&format!("Open MPI v{version}"), "ucx"),
                is_affected,
                "{version}"
            );
        }
        assert!(!mishandles_serialized("Open MPI v4.1.4", "shm"));
        assert!(!mishandles_serialized("MPICH 4.0.2", "ucx"));
    }
}
