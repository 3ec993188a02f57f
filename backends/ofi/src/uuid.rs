//! A UUID for the job, by which psm2, psm3 and opx keep jobs that share nodes apart.
//!
//! Providers read it before the ranks have met. So each rank hashes the job's name.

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
    pub(crate) fn of_job(ranks: u32) -> Option<Self> {
        Some(Self(hash(fabric_launch::job_name(ranks)?.as_encoded_bytes())))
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
