//! MPI's own collectives, as the baseline of benchmarks.

use mpi::collective::SystemOperation;
use mpi::datatype::{Partition, PartitionMut};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};

/// The collectives of `MPI_COMM_WORLD`.
pub struct RawCollectives(SimpleCommunicator);

#[allow(missing_docs, reason = "each is MPI's call of that name")]
impl RawCollectives {
    /// # Safety
    /// MPI runs, and this thread alone calls it, for as long as this is used.
    pub unsafe fn new() -> Self {
        Self(SimpleCommunicator::world())
    }

    pub fn barrier(&self) {
        self.0.barrier();
    }

    pub fn all_reduce(&self, own: &[f64], sums: &mut [f64]) {
        assert_eq!(own.len(), sums.len());
        self.0.all_reduce_into(own, sums, SystemOperation::sum());
    }

    pub fn broadcast(&self, items: &mut [f64]) {
        self.0.process_at_rank(0).broadcast_into(items);
    }

    pub fn all_gather(&self, own: &[f64], all: &mut [f64]) {
        self.0.all_gather_into(own, all);
    }

    pub fn all_to_all<T: mpi::traits::Equivalence>(&self, outgoing: &[T], incoming: &mut [T]) {
        self.0.all_to_all_into(outgoing, incoming);
    }

    /// `MPI_Alltoallv`. Each rank's words start at the same place in both buffers.
    pub fn all_to_all_varying(
        &self,
        starts: &[i32],
        outgoing: (&[u64], &[i32]),
        incoming: (&mut [u64], &[i32]),
    ) {
        let ranks = self.0.size() as usize;
        assert_eq!([starts.len(), outgoing.1.len(), incoming.1.len()], [ranks; 3]);
        self.0.all_to_all_varcount_into(
            &Partition::new(outgoing.0, outgoing.1, starts),
            &mut PartitionMut::new(incoming.0, incoming.1, starts),
        );
    }
}
