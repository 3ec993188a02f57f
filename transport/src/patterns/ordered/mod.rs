//! Messages that are matched by sender and tag, and keep their order.

mod chunks;
mod lending;
mod reception;
mod stride;

use bytemuck::Pod;

use crate::Sendable;
pub use stride::Stride;

use super::matching;
use crate::buffer::Vector;
use crate::engine::matcher::{Outgoing, Selector};
use crate::engine::operations::{OperationId, Outcome};
use crate::engine::{Departure, Engine, Site};
use crate::message::check_member;
use crate::message::item_type::ItemType;
use crate::port::Port;
use crate::protocol::check_size;
use crate::protocol::wire::Class;
use crate::schedule::{Directly, Leaving};
use crate::{Error, Pending, Transport};

pub(super) use chunks::exchange;
pub(super) use lending::is_worth_lending;
pub(super) use reception::Reception;
use reception::count_of;

/// Sends and receives in the manner of MPI, between the members of a job, for every [`Transport`].
///
/// A member is a port, and its number is [`Info::index`](crate::Info::index). A receive takes the oldest message of its
/// sender with its tag, on the same channel. These calls need no handler: the program's other events wait for it.
///
/// Both sides must have the same type of item. Bytes and a [`Payload`](crate::Payload) match any type, and `[T; N]` matches `T`.
///
/// A send does not wait for its receive, unless the receiver is about two megabytes behind.
///
/// ```
/// use fabric_transport::{Error, Ordered, Transport};
///
/// /// Gets the last cell of the member to the left.
/// fn ghost_cell(port: &mut impl Transport, cells: &[f64]) -> Result<f64, Error> {
///     let me = port.info().index();
///     let members = port.info().members();
///     let mut ghost = [0.0];
///     port.send_receive(0, ((me + 1) % members, &cells[cells.len() - 1..]), ((me + members - 1) % members, &mut ghost))?;
///     Ok(ghost[0])
/// }
/// ```
pub trait Ordered: Transport + Sized {
    /// Sends a copy of `items`.
    #[track_caller]
    fn send<T: Pod>(&mut self, to: usize, tag: u32, items: &[T]) -> Result<(), Error> {
        let port = self.as_port_mut();
        check_member(to, port.info.members())?;
        let to = selector(port, to, tag);
        if chunks::are_worth_while(port, to, size_of_val(items), false) {
            return chunks::send(port, to, items, &Site::here("send"));
        }
        let leaving = send_items(port, to, items, Departure::UnlessBuffered)?;
        let site = Site::here("send");
        match leaving {
            None => port.engine().end_send(None, &site),
            Some(Leaving::InPacket { peer }) => port.engine().end_send(Some(peer), &site),
            Some(Leaving::Until(_)) => await_departure(port, leaving, &site),
        }
    }

    /// Waits for a message, puts it at the start of `items`, and returns the number of items that it had.
    ///
    /// A message that does not fit, or has another type, is an error, and stays for the next receive.
    #[track_caller]
    fn receive<T: Pod>(&mut self, from: usize, tag: u32, items: &mut [T]) -> Result<usize, Error> {
        let port = self.as_port_mut();
        check_member(from, port.info.members())?;
        let from = selector(port, from, tag);
        let site = Site::here("receive");
        expecting(
            port,
            Some(from),
            size_of_val(items),
            #[inline(always)]
            |port| receive_into(port, from, items, &site),
        )
    }

    /// Sends to one member and receives from another, and returns once the message has left too. A member that is
    /// `None`, as past the edge of a [`Grid`](crate::Grid), leaves that half out.
    #[track_caller]
    fn send_receive<T: Pod>(
        &mut self,
        tag: u32,
        (to, outgoing): (impl Into<Option<usize>>, &[T]),
        (from, incoming): (impl Into<Option<usize>>, &mut [T]),
    ) -> Result<usize, Error> {
        let port = self.as_port_mut();
        let site = Site::here("send_receive");
        let members = [from.into(), to.into()];
        members
            .iter()
            .flatten()
            .try_for_each(|&member| check_member(member, port.info.members()))?;
        let from = members[0].map(|from| selector(port, from, tag));
        let to = members[1].map(|to| selector(port, to, tag));
        if let Some(to) = to
            && chunks::are_worth_while(port, to, size_of_val(outgoing), from.is_some())
        {
            return chunks::send_receive(port, (to, outgoing), (from, incoming), &site);
        }
        let mut leaving = None;
        let received = expecting(
            port,
            from,
            size_of_val(incoming),
            #[inline(always)]
            |port| {
                if let Some(to) = to {
                    leaving = send_items(port, to, outgoing, Departure::Always)?;
                }
                let Some(from) = from else { return Ok(0) };
                receive_into(port, from, incoming, &site)
            },
        );
        match (received, leaving) {
            (Ok(count), _) => await_departure(port, leaving, &site).map(|()| count),
            (Err(error), Some(Leaving::Until(operation))) => {
                drop(Pending::of_ending(port, Some(operation)));
                Err(error)
            }
            (Err(error), _) => Err(error),
        }
    }

    /// Sends the items that `stride` picks, from the first of `items` on. A column of a matrix is `&matrix[column..]` with
    /// the length of a row.
    #[track_caller]
    fn send_strided<T: Pod>(
        &mut self,
        to: usize,
        tag: u32,
        items: &[T],
        stride: impl Into<Stride>,
    ) -> Result<(), Error> {
        self.send(to, tag, &stride.into().pack(items)?)
    }

    /// As [`receive`](Self::receive), into the places that `stride` picks.
    #[track_caller]
    fn receive_strided<T: Pod>(
        &mut self,
        from: usize,
        tag: u32,
        items: &mut [T],
        stride: impl Into<Stride>,
    ) -> Result<usize, Error> {
        let stride = stride.into();
        let mut received = bytemuck::zeroed_vec(stride.count_in(items.len())?);
        let count = self.receive(from, tag, &mut received)?;
        stride.unpack(&received[..count], items).map(|()| count)
    }

    /// Starts a send, and never waits. It ends when the message has left the port. A payload in a pool is not copied.
    fn start_send<S: Sendable>(
        &mut self,
        to: usize,
        tag: u32,
        payload: S,
    ) -> Result<Pending<()>, Error> {
        let port = self.as_port_mut();
        check_member(to, port.info.members())?;
        let to = selector(port, to, tag);
        let bytes = payload.bytes_to_send();
        let mut engine = port.engine();
        let item_type = check_message(&mut **engine, S::item_type(), bytes.len())?;
        let is_short = bytes.len() <= engine.core_anyway().protocol.body_bytes();
        let directly = if is_short {
            engine.send_directly(&to, item_type, &[bytes, &[], &[]])
        } else {
            Directly::Declined
        };
        let operation = match directly {
            Directly::Left => None,
            Directly::Leaving => engine.call(|core| {
                Ok(core.services.matcher.departure_of_direct(
                    core.protocol,
                    &mut core.services.operations,
                    to,
                ))
            })?,
            Directly::Declined => engine.send_matched(
                to,
                item_type,
                Outgoing::Owned(payload.into()),
                Departure::Always,
            )?,
        };
        engine.keep_up()?;
        drop(engine);
        Ok(Pending::of_ending(port, operation))
    }

    /// Starts a receive into `items`, and never waits. It ends with that vector, which has taken the length of the message.
    fn start_receive<T: Pod>(
        &mut self,
        from: usize,
        tag: u32,
        items: Vec<T>,
    ) -> Result<Pending<Vec<T>>, Error> {
        let port = self.as_port_mut();
        check_member(from, port.info.members())?;
        let from = selector(port, from, tag);
        let mut engine = port.engine();
        let operation = engine.call(|core| {
            let matcher = &mut core.services.matcher;
            let item_type = matcher.types.id_of(ItemType::loosely::<T>());
            let vector = Vector::new(items);
            Ok(matcher.start_filling(
                core.protocol,
                &mut core.services.operations,
                from,
                item_type,
                vector,
            )?)
        })?;
        drop(engine);
        Ok(Pending::new(port, operation, None, |outcome, _| match outcome {
            Outcome::Filled(Ok(vector)) => Ok(vector.into_items()),
            Outcome::Filled(Err(refused)) => {
                let error =
                    count_of::<T>(None, &refused, usize::MAX).expect_err("its type does not fit");
                Err(Error::Usage(format!("{error}, and is dropped")))
            }
            _ => unreachable!("a started receive ends with its vector"),
        }))
    }
}

impl<T: Transport> Ordered for T {}

/// The member has been checked. A selector that came through a `Result` would be copied before its fields were stored, which stalls.
#[inline(always)]
fn selector(port: &Port, member: usize, tag: u32) -> Selector {
    Selector { peer: member as u32, class: Class::Ordered, context: port.channel.0, tag }
}

/// Returns the id of its type.
#[inline(always)]
fn check_message(engine: &mut dyn Engine, item_type: ItemType, len: usize) -> Result<u32, Error> {
    let core = engine.core_anyway();
    check_size("a message", len, core.protocol.config().message_bytes)?;
    Ok(core.services.matcher.types.id_of(item_type))
}

/// Returns what to wait for, if anything.
#[inline(always)]
fn send_items<T: Pod>(
    port: &mut Port,
    to: Selector,
    items: &[T],
    departure: Departure,
) -> Result<Option<Leaving<OperationId>>, Error> {
    let bytes = bytemuck::cast_slice(items);
    let mut engine = port.engine();
    let item_type = check_message(&mut **engine, ItemType::loosely::<T>(), bytes.len())?;
    let in_packet = Leaving::InPacket { peer: to.peer };
    Ok(match engine.send_directly(&to, item_type, &[bytes, &[], &[]]) {
        Directly::Left => None,
        Directly::Leaving => Some(in_packet),
        Directly::Declined => {
            let operation =
                engine.send_matched(to, item_type, Outgoing::Borrowed(bytes), departure)?;
            let is_buffered = departure == Departure::UnlessBuffered;
            operation.map(Leaving::Until).or(is_buffered.then_some(in_packet))
        }
    })
}

#[inline(always)]
fn await_departure(
    port: &mut Port,
    leaving: Option<Leaving<OperationId>>,
    site: &Site<'_>,
) -> Result<(), Error> {
    let Some(leaving) = leaving else { return Ok(()) };
    matching::await_departure(&mut **port.polling_engine(), leaving, site)
}

/// Runs a call that receives from `from`. If its room is for a long message, that is left at its sender until then.
#[inline(always)]
pub(super) fn expecting<R>(
    port: &mut Port,
    from: Option<Selector>,
    room_bytes: usize,
    call: impl FnOnce(&mut Port) -> R,
) -> R {
    let is_long = room_bytes > port.info.eager_bytes;
    if is_long {
        port.engine().expect(from);
    }
    let result = call(port);
    if is_long {
        port.engine().expect(None);
    }
    result
}

#[inline(always)]
fn receive_into<T: Pod>(
    port: &mut Port,
    from: Selector,
    items: &mut [T],
    site: &Site<'_>,
) -> Result<usize, Error> {
    let mut engine = port.polling_engine();
    let item_type = engine.core_anyway().services.matcher.types.id_of(ItemType::loosely::<T>());
    let mut reception = Reception::new(from, item_type, items, site);
    if reception.take_in_place(&mut **engine, None) && reception.is_whole {
        return Ok(reception.count());
    }
    reception.finish(&mut **engine)
}
