//! The environment variables that steer MPI libraries and their launchers.

/// Names and values.
pub type Settings = &'static [(&'static str, &'static str)];

/// By provider: for Open MPI, and for MPICH over UCX or libfabric.
pub const PROVIDERS: [(&str, Settings); 4] = [
    ("shm", &[("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "self,vader"), ("UCX_TLS", "sm,self")]),
    (
        "tcp",
        &[
            ("OMPI_MCA_pml", "ob1"),
            ("OMPI_MCA_btl", "self,tcp"),
            ("MPIR_CVAR_NOLOCAL", "1"),
            ("UCX_TLS", "tcp,self"),
            ("FI_PROVIDER", "tcp"),
        ],
    ),
    ("ucx", &[("OMPI_MCA_pml", "ucx")]),
    ("ofi", &[("OMPI_MCA_pml", "cm"), ("OMPI_MCA_mtl", "ofi")]),
];

/// These keep a job of one node on loopback.
pub const ONE_NODE: Settings = &[
    ("OMPI_MCA_btl_tcp_if_include", "lo"),
    ("OMPI_MCA_ess_singleton_isolated", "1"),
    ("UCX_NET_DEVICES", "lo"),
    ("FI_TCP_IFACE", "lo"),
];

/// For Open MPI and for Hydra: any number of ranks, unbound, only loopback, and no other node of a batch job.
pub const ON_THIS_MACHINE: Settings = &[
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
    ("OMPI_MCA_orte_execute_quiet", "1"),
    ("OMPI_MCA_ras", "^slurm,tm,lsf,gridengine"),
    ("OMPI_MCA_plm", "^slurm,tm,lsf"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ("PRTE_MCA_hwloc_default_binding_policy", "none"),
    ("PRTE_MCA_ras", "^slurm,pbs,lsf,gridengine"),
    ("PRTE_MCA_plm", "^slurm,tm,lsf"),
    ("HYDRA_IFACE", "lo"),
    ("HYDRA_RMK", "user"),
    ("HYDRA_LAUNCHER", "fork"),
];
