//! Steering an MPI library to a provider, which only its environment variables can do.

use std::ffi::CStr;

use fabric_transport::Error;

type Settings = &'static [(&'static CStr, &'static CStr)];

/// For Open MPI, and for MPICH over UCX or libfabric.
const PROVIDERS: [(&str, Settings); 4] = [
    (
        "shm",
        &[(c"OMPI_MCA_pml", c"ob1"), (c"OMPI_MCA_btl", c"self,vader"), (c"UCX_TLS", c"sm,self")],
    ),
    (
        "tcp",
        &[
            (c"OMPI_MCA_pml", c"ob1"),
            (c"OMPI_MCA_btl", c"self,tcp"),
            (c"MPIR_CVAR_NOLOCAL", c"1"),
            (c"UCX_TLS", c"tcp,self"),
            (c"FI_PROVIDER", c"tcp"),
        ],
    ),
    ("ucx", &[(c"OMPI_MCA_pml", c"ucx")]),
    ("ofi", &[(c"OMPI_MCA_pml", c"cm"), (c"OMPI_MCA_mtl", c"ofi")]),
];

const ONE_NODE: Settings = &[
    (c"OMPI_MCA_btl_tcp_if_include", c"lo"),
    (c"OMPI_MCA_ess_singleton_isolated", c"1"),
    (c"UCX_NET_DEVICES", c"lo"),
    (c"FI_TCP_IFACE", c"lo"),
];

fn apply(settings: Settings, overwrite: bool) {
    for (name, value) in settings {
        // SAFETY: both are C strings. This runs just before `MPI_Init`, which changes the environment
        // as well, so it adds no race of its own.
        unsafe { libc::setenv(name.as_ptr(), value.as_ptr(), overwrite.into()) };
    }
}

/// Prepares the environment for `MPI_Init`, and returns the provider's name.
pub(crate) fn choose(wanted: Option<&str>, one_node: bool, library: &str) -> Result<String, Error> {
    let steered = PROVIDERS
        .iter()
        .flat_map(|provider| provider.1)
        .any(|(name, _)| std::env::var_os(&*name.to_string_lossy()).is_some());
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
    apply(settings, true);
    if name == "tcp" && library.starts_with("Open MPI v4") {
        // Its other components for windows need RDMA or shared memory.
        apply(&[(c"OMPI_MCA_osc", c"pt2pt")], false);
    }
    if one_node && ["shm", "tcp"].contains(&name) {
        apply(ONE_NODE, false);
    }
    Ok(name.into())
}
