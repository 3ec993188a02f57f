//! A UUID for the job, by which psm2, psm3 and opx keep jobs that share nodes apart.
//!
//! Providers read it before the ranks have met. So each rank hashes the name that its launcher has for the job.

use fabric_launch::Launcher;

/// These name the job under a launcher that has neither PMIx nor a folder. Those of a step come before those of a batch job.
const JOB_NAMES: [&str; 8] = [
    "I_MPI_HYDRA_UUID",
    "PMI_JOBID",
    "PALS_APID",
    "ALPS_APP_ID",
    "FLUX_JOB_ID",
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
];

/// This is FNV-1a, since the standard hash may differ between two programs of one job.
pub(crate) fn hash(bytes: &[u8]) -> u128 {
    const BASIS: u128 = 0x6c62_272e_07bb_0142_62b8_2175_6295_c58d;
    const PRIME: u128 = 1 << 88 | 0x13b;
    bytes.iter().fold(BASIS, |hash, &byte| (hash ^ u128::from(byte)).wrapping_mul(PRIME))
}

/// It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Uuid(u128);

impl Uuid {
    /// There is none if the launcher does not name the job. Nor is there for a job of another size than the launcher's,
    /// whose ranks may come from several launchers.
    pub(crate) fn of_job(ranks: u32) -> Option<Self> {
        let (launcher, _) =
            fabric_launch::detect().ok()?.filter(|(_, place)| place.ranks == ranks)?;
        let name = match launcher {
            Launcher::Pmix => std::env::var_os("PMIX_NAMESPACE")?,
            // Nodes may mount the folder in different places.
            Launcher::Folder(path) => path.file_name()?.into(),
            Launcher::Pmi(_) | Launcher::Other(_) => {
                JOB_NAMES.into_iter().find_map(std::env::var_os)?
            }
        };
        Some(Self(hash(name.as_encoded_bytes())))
    }

    pub(crate) fn digits(self) -> String {
        format!("{:032x}", self.0)
    }

    pub(crate) fn hyphenated(self) -> String {
        let digits = self.digits();
        [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]).join("-")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_has_its_own_uuid_in_the_usual_form() {
        assert_eq!(Uuid(hash(b"a")).hyphenated(), "d228cb69-6f1a-8caf-7891-2b704e4a8964");
        assert_ne!(hash(b"7.0"), hash(b"7.1"));
    }
}
