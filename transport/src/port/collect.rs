//! `collect`, which is a started collective whose result is an event.

use std::sync::Arc;

use super::Port;
use crate::engine::collectives::Schedule;
use crate::engine::suspending::SuspendingWires;
use crate::schedule::{Intent, Kind, Locality, Max, Roster, Sum, Team};
use crate::{Collective, Error, Values};

/// What keeps the started collectives of one group and channel apart from all others. It is never 0.
#[inline]
pub(crate) fn context_of_started(words: [u32; 2]) -> u32 {
    let mixed = (u64::from(words[0]) << 32 | u64::from(words[1]))
        .wrapping_add(1)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed >> 32) as u32).max(1)
}

/// Stands in the place of a group's hash, which is odd or else 0. So `collect` has its own order of calls.
const COLLECT: u32 = 2;

/// The members of a job that has lost these ranks, in order.
pub(crate) fn survivors(
    mut lost_ranks: Vec<u32>,
    ranks: u32,
    ports: u32,
) -> impl Iterator<Item = u32> {
    lost_ranks.sort_unstable();
    (0..ranks * ports).filter(move |member| lost_ranks.binary_search(&(member / ports)).is_err())
}

impl Port {
    /// The node of a member, if the job knows its nodes.
    pub(crate) fn node_of(&self, member: u32) -> Option<u32> {
        Some(self.nodes.as_ref()?[(member / self.info.ports) as usize])
    }

    /// That of these members, among which this port is at `position`.
    pub(crate) fn locality_among(
        &self,
        members: impl Iterator<Item = u32>,
        position: usize,
    ) -> Option<Arc<Locality>> {
        self.nodes.as_ref()?;
        Locality::new(members.filter_map(|member| self.node_of(member)), position).map(Arc::new)
    }

    /// All members of the job.
    #[inline]
    pub(crate) fn roster(&self) -> Roster {
        Roster {
            peers: None,
            locality: self.locality.clone(),
            me: self.info.index(),
            size: self.info.members(),
            ports_a_rank: self.info.ports,
            chunk_bytes: self.chunk_bytes,
            burst_bytes: self.burst_bytes,
        }
    }

    /// The members of `collect`, and what stands in the place of their group's hash.
    fn roster_of_survivors(&mut self) -> (Roster, u32) {
        let job = self.roster();
        let lost = self.engine().core_anyway().protocol.losses().settled().to_vec();
        if lost.is_empty() {
            return (job, COLLECT);
        }
        let group = COLLECT * (1 + lost.len() as u32);
        let peers: Arc<[u32]> = survivors(lost, self.info.ranks, self.info.ports).collect();
        let me = peers.partition_point(|&peer| (peer as usize) < job.me);
        let locality = self.locality_among(peers.iter().copied(), me);
        (Roster { size: peers.len(), peers: Some(peers), locality, me, ..job }, group)
    }

    pub(super) fn start_collect(
        &mut self,
        collective: Collective,
        values: &[u64],
    ) -> Result<(), Error> {
        let values = Values::new(if collective == Collective::Barrier { &[] } else { values });
        let channel = self.channel_index;
        let (roster, group) = self.roster_of_survivors();
        let context = context_of_started([group, self.channel.0]);
        let mut engine = self.engine();
        let mut core = engine.core()?;
        if core.services.collectives.is_collecting(channel) {
            return Err(Error::Usage("the last collective has not ended".into()));
        }
        let topic = core.next_topic(context, roster.peers.as_ref());
        let Some(values) = values else {
            return Err(Error::Usage(format!("a collective takes {} values at most", Values::MAX)));
        };
        let intent = match collective {
            Collective::Barrier => Intent::of::<u64>(Kind::Barrier),
            Collective::Sum => Intent::reducing::<u64, _>(Kind::AllReduce, values.len(), &Sum),
            Collective::Max => Intent::reducing::<u64, _>(Kind::AllReduce, values.len(), &Max),
            Collective::ExclusiveScan => {
                Intent::reducing::<u64, _>(Kind::ExclusiveScan, values.len(), &Sum)
            }
        };
        let team = Team::new(SuspendingWires, roster, intent);
        core.services.collectives.collect(
            channel,
            topic,
            intent,
            schedule(team, collective, values),
        );
        engine.absorb()
    }
}

fn schedule(
    mut team: Team<SuspendingWires>,
    collective: Collective,
    mut values: Values,
) -> Schedule {
    Box::pin(async move {
        let items = values.as_mut_slice();
        let result = match collective {
            Collective::Barrier | Collective::Sum => team.all_reduce(items, &Sum).await,
            Collective::Max => team.all_reduce(items, &Max).await,
            Collective::ExclusiveScan => match team.exclusive_scan(items, &Sum).await {
                Ok(false) => {
                    items.fill(0);
                    Ok(())
                }
                result => result.map(drop),
            },
        };
        team.end(result).await?;
        Ok(Box::new(values) as _)
    })
}
