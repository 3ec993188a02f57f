//! How ranks swap their address records: through the launcher's directory, or all at once through the program.

use fabric_contract::Error;

use crate::directory::{Joined, Table};
use crate::record::{self, Field};
use crate::{Job, Place, disagreement, name};

/// Takes this rank's bytes, and returns every rank's, in order.
pub type AllGather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<Vec<u8>>, String>;

/// The record of a rank that has failed starts so, and goes on with the cause.
const FAILED: char = '!';

/// The start of a job, until its ranks have each other's addresses.
pub struct Bootstrap<'a> {
    /// The job. It knows no address before [`exchange`](Self::exchange).
    pub job: Job,
    /// The name of a socket at which the ranks of this node can call this one. It is published with the addresses.
    pub door: String,
    /// Whether the exchange also finds the [nodes](Job::nodes). All ranks must agree on that.
    pub maps_nodes: bool,
    /// Until it has been used.
    all_gather: Option<AllGather<'a>>,
}

impl From<Job> for Bootstrap<'_> {
    fn from(job: Job) -> Self {
        Self { job, door: String::new(), maps_nodes: false, all_gather: None }
    }
}

fn gather(all_gather: AllGather<'_>, rank: u32, own: &str) -> Result<Vec<String>, Error> {
    let failed = |cause| Error::Config(format!("the exchange of addresses has failed: {cause}"));
    let all = all_gather(own.as_bytes()).map_err(failed)?;
    if all.get(rank as usize).is_none_or(|back| back != own.as_bytes()) {
        return Err(failed(format!(
            "it did not return the bytes of rank {rank} at position {rank}"
        )));
    }
    Ok(all.iter().map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect())
}

impl<'a> Bootstrap<'a> {
    /// A bootstrap with no launcher. A first exchange tells which ranks share a node, and names the job.
    pub fn by_gathering(rank: u32, all_gather: AllGather<'a>) -> Result<Self, Error> {
        let host = crate::process::host();
        let greetings = gather(all_gather, rank, &format!("{host} {}", name::proposal()))?;
        let (hosts, proposals): (Vec<_>, Vec<_>) =
            greetings.iter().map(|greeting| greeting.rsplit_once(' ').unwrap_or_default()).unzip();
        name::settle(&proposals);
        let here = |hosts: &[&str]| hosts.iter().filter(|&other| *other == host).count() as u32;
        let rank_on_node = here(&hosts[..rank as usize]);
        let ranks_on_node = here(&hosts);
        let place = Place { rank, ranks: hosts.len() as u32, rank_on_node, ranks_on_node };
        Ok(Self {
            job: Job::from(Joined::new(place, Table(Vec::new()))),
            door: String::new(),
            maps_nodes: false,
            all_gather: Some(all_gather),
        })
    }

    /// Publishes the addresses of this rank's ports, and waits until all ranks agree on `terms`.
    pub fn exchange(&mut self, terms: &str, addresses: &[Vec<u8>]) -> Result<(), Error> {
        let record = |node_map: &[u8]| record::write(terms, &self.door, node_map, addresses);
        let job = &mut self.job;
        let Place { rank: me, ranks, .. } = job.place;
        let unmet = |cause| Error::Config(format!("{cause}. Do all ranks run the same back end?"));
        let others = if let Some(all_gather) = self.all_gather.take() {
            let records = gather(all_gather, me, &record(&[]))?;
            let failure = (0..)
                .zip(&records)
                .find_map(|(rank, record)| Some((rank, record.strip_prefix(FAILED)?)));
            if let Some((rank, cause)) = failure {
                return Err(Error::Config(format!("rank {rank} cannot start: {cause}")));
            }
            if records.len() != ranks as usize {
                return Err(Error::Config(format!(
                    "the exchange of addresses has returned {} records for {ranks} ranks",
                    records.len()
                )));
            }
            // A record that the program has cut is no sign of another back end.
            *job.directory() = Box::new(Table(records));
            (0..ranks).try_for_each(|rank| {
                job.field(rank, Field::Terms).map(drop).map_err(Error::Config)
            })?;
            job.node_map =
                self.maps_nodes.then(|| job.map_nodes()).transpose().map_err(Error::Config)?;
            0..ranks
        } else {
            // A launcher may cache a rank's values, so rank 0 publishes only once, and late if it must.
            let is_mapper = self.maps_nodes && me == 0;
            if !is_mapper {
                job.directory().publish(&record(&[])).map_err(Error::Fabric)?;
            }
            job.directory().fence().map_err(unmet)?;
            if is_mapper {
                let node_map = job.map_nodes().map_err(unmet)?;
                job.directory().publish(&record(&node_map)).map_err(Error::Fabric)?;
            }
            if self.maps_nodes {
                job.directory().fence().map_err(unmet)?;
            }
            // If every rank agrees with the next, all agree, and no rank is asked by everyone.
            (me + 1) % ranks..(me + 1) % ranks + 1
        };
        for other in others {
            let theirs = job.field(other, Field::Terms).map_err(unmet)?;
            if let Some(cause) =
                disagreement((me, terms), (other, &String::from_utf8_lossy(&theirs)))
            {
                return Err(Error::Config(cause));
            }
        }
        job.directory().fence().map_err(Error::Config)
    }

    /// Releases the ranks that wait for this one, which has failed.
    pub fn abort(&mut self, cause: &str) {
        match self.all_gather.take() {
            // The failure at hand is the one to report.
            Some(all_gather) => _ = all_gather(format!("{FAILED}{cause}").as_bytes()),
            None => self.job.fail_to_start(cause),
        }
    }
}
