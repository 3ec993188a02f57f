//! Messages that are matched by sender and tag, and keep their order.

use bytemuck::Pod;

use super::check_member;
use super::matching::{Class, Inbox, Link, Session};
use crate::{Error, Payload, Transport};

/// Sends and receives in the manner of MPI, between the members of a job, for every [`Transport`].
///
/// A member is a port, and its number is [`Info::index`](crate::Info::index). A receive takes the oldest message of its
/// sender with its tag. These calls need no handler: the program's other events wait for it.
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
    fn send<T: Pod>(&mut self, to: usize, tag: u32, items: &[T]) -> Result<(), Error> {
        let link = link(self, to)?;
        let mut session = Session::new(self)?;
        let payload = session.copy(bytemuck::cast_slice(items), &[])?;
        session.send(link, tag, payload)
    }

    /// Waits for a message, puts it at the start of `items`, and returns the number of items that it had.
    ///
    /// A message that does not fit is an error, and stays for the next receive.
    fn receive<T: Pod>(&mut self, from: usize, tag: u32, items: &mut [T]) -> Result<usize, Error> {
        let link = link(self, from)?;
        receive_into(&mut Session::new(self)?, link, tag, items)
    }

    /// Sends to one member and receives from another, and returns once the message has left too.
    fn send_receive<T: Pod>(
        &mut self,
        tag: u32,
        (to, outgoing): (usize, &[T]),
        (from, incoming): (usize, &mut [T]),
    ) -> Result<usize, Error> {
        let target = link(self, to)?;
        let source = link(self, from)?;
        let mut session = Session::new(self)?;
        let payload = session.copy(bytemuck::cast_slice(outgoing), &[])?;
        let number = session.start_send(target, tag, payload)?;
        let count = receive_into(&mut session, source, tag, incoming)?;
        session.await_sent(target, number)?;
        session.await_departure(to).map(|()| count)
    }

    /// Starts a send, and never waits. A payload in a pool is not copied.
    fn start_send(
        &mut self,
        to: usize,
        tag: u32,
        payload: impl Into<Payload>,
    ) -> Result<Sending, Error> {
        let link = link(self, to)?;
        let number = Session::new(self)?.start_send(link, tag, payload.into())?;
        Ok(Sending { link, number })
    }

    /// Starts a receive into `items`, and never waits. The vector takes the length of the message.
    fn start_receive<T: Pod>(
        &mut self,
        from: usize,
        tag: u32,
        items: Vec<T>,
    ) -> Result<Receiving<T>, Error> {
        let link = link(self, from)?;
        Ok(Receiving { link, inbox: Session::new(self)?.post(link, tag)?, items })
    }
}

impl<T: Transport> Ordered for T {}

fn link(port: &impl Transport, peer: usize) -> Result<Link, Error> {
    check_member(peer, port.info().members()).map(|()| Link { peer, class: Class::Ordered })
}

/// The items in a message, if it has a whole number of them and no more than `most`.
fn count_of<T>(port: &impl Transport, link: Link, len: usize, most: usize) -> Result<usize, Error> {
    const { assert!(size_of::<T>() > 0, "an item has at least one byte") };
    let count = len / size_of::<T>();
    let fault = if !len.is_multiple_of(size_of::<T>()) {
        format!("is no whole number of `{}`", std::any::type_name::<T>())
    } else if count > most {
        format!("does not fit the {} bytes of its receive", most * size_of::<T>())
    } else {
        return Ok(count);
    };
    Err(Error::Usage(format!(
        "a message of {len} bytes from {} {fault}",
        port.info().address_of(link.peer)
    )))
}

fn receive_into<T: Pod>(
    session: &mut Session<'_, impl Transport>,
    link: Link,
    tag: u32,
    items: &mut [T],
) -> Result<usize, Error> {
    let payload = session.receive(link, tag)?;
    match count_of::<T>(session.port, link, payload.len(), items.len()) {
        Ok(count) => {
            crate::buffer::copy_out(bytemuck::cast_slice_mut(&mut items[..count]), &payload);
            Ok(count)
        }
        Err(error) => {
            session.put_back(link, tag, payload);
            Err(error)
        }
    }
}

/// A send that has been started. If the port had no room for it, it leaves during a later ordered or collective call.
#[must_use = "a send that found no room leaves only when something waits"]
pub struct Sending {
    link: Link,
    number: u64,
}

impl Sending {
    /// Waits until the message has left the port.
    pub fn wait(self, port: &mut impl Transport) -> Result<(), Error> {
        check_member(self.link.peer, port.info().members())?;
        let mut session = Session::new(port)?;
        session.await_sent(self.link, self.number)?;
        session.await_departure(self.link.peer)
    }
}

/// A receive that has been started. Dropping it drops its message.
#[must_use = "the message is only in the vector that `wait` returns"]
pub struct Receiving<T> {
    link: Link,
    inbox: Inbox,
    items: Vec<T>,
}

impl<T: Pod> Receiving<T> {
    /// Makes progress, and says whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self, port: &mut impl Transport) -> Result<bool, Error> {
        Session::new(port)?.take_arrivals().map(|()| self.inbox.get().is_some())
    }

    /// Waits for the message, and returns the vector with it.
    pub fn wait(mut self, port: &mut impl Transport) -> Result<Vec<T>, Error> {
        check_member(self.link.peer, port.info().members())?;
        Session::new(port)?.await_inbox(self.link, &self.inbox)?;
        let payload = self.inbox.wait();
        self.items.resize(count_of::<T>(port, self.link, payload.len(), usize::MAX)?, T::zeroed());
        crate::buffer::copy_out(bytemuck::cast_slice_mut(&mut self.items), payload);
        Ok(self.items)
    }
}
