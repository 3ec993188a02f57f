//! A mailbox whose items are questions and their answers.

use std::marker::PhantomData;

use bytemuck::Pod;

#[cfg(feature = "serde")]
use super::Serialized;
use super::encoding::{Encoding, Plain, Sealed};
use super::{Handler, Mailbox, Outbox};
use crate::{Error, Transport};

enum Message<L, K, V> {
    Question { asker: u32, label: L, key: K },
    Answer { label: L, value: V },
}

/// Stands in the place of the asker.
const ANSWER: u32 = u32::MAX;

/// A message is its asker, its label, and its key or value.
struct Framed<E>(PhantomData<E>);

impl<E> Sealed for Framed<E> {}

impl<L, K, V, E: Encoding<L> + Encoding<K> + Encoding<V>> Encoding<Message<L, K, V>> for Framed<E> {
    fn len(message: &Message<L, K, V>) -> Result<usize, String> {
        Ok(size_of::<u32>()
            + match message {
                Message::Question { label, key, .. } => E::len(label)? + E::len(key)?,
                Message::Answer { label, value } => E::len(label)? + E::len(value)?,
            })
    }

    #[inline(always)]
    fn write(message: &Message<L, K, V>, room: &mut [u8]) -> Option<usize> {
        let (asker, label) = match message {
            Message::Question { asker, label, .. } => (asker, label),
            Message::Answer { label, .. } => (&ANSWER, label),
        };
        let mut len = Plain::write(asker, room)?;
        len += E::write(label, &mut room[len..])?;
        len += match message {
            Message::Question { key, .. } => E::write(key, &mut room[len..])?,
            Message::Answer { value, .. } => E::write(value, &mut room[len..])?,
        };
        Some(len)
    }

    #[inline(always)]
    fn read(bytes: &mut &[u8]) -> Option<Message<L, K, V>> {
        Some(match Plain::read(bytes)? {
            ANSWER => Message::Answer { label: E::read(bytes)?, value: E::read(bytes)? },
            asker => Message::Question { asker, label: E::read(bytes)?, key: E::read(bytes)? },
        })
    }
}

struct Handlers<F, G> {
    find: F,
    take: G,
}

impl<L, K, V, E, F: FnMut(K) -> V, G: FnMut(L, V)> Handler<Message<L, K, V>, Framed<E>>
    for Handlers<F, G>
where
    E: Encoding<L> + Encoding<K> + Encoding<V>,
{
    /// Messages come in long runs with the same asker, and each run has a tight loop.
    #[inline(never)]
    fn handle(
        &mut self,
        outbox: &mut Outbox<Message<L, K, V>, Framed<E>>,
        mut items: &[u8],
    ) -> Option<()> {
        while !items.is_empty() {
            let left = items.len();
            let asker: u32 = Plain::read(&mut &*items)?;
            if asker == ANSWER {
                while let Some((label, value)) = next_of::<_, _, E>(ANSWER, &mut items) {
                    (self.take)(label, value);
                }
            } else {
                let questions = std::iter::from_fn(|| next_of::<_, _, E>(asker, &mut items));
                outbox.send_all(
                    asker as usize,
                    questions
                        .map(|(label, key)| Message::Answer { label, value: (self.find)(key) }),
                );
            }
            if items.len() == left {
                return None;
            }
        }
        Some(())
    }
}

/// Takes the label and the key or value of the next message, if that has this asker.
#[inline(always)]
fn next_of<L, X, E: Encoding<L> + Encoding<X>>(asker: u32, items: &mut &[u8]) -> Option<(L, X)> {
    let mut rest = items.strip_prefix(&asker.to_ne_bytes())?;
    let contents = (E::read(&mut rest)?, E::read(&mut rest)?);
    *items = rest;
    Some(contents)
}

/// A [`Mailbox`] with replies: it asks members for the values of many keys.
///
/// `find` runs at the member that is asked, and gives a key's value. `take` runs at the asker, and gets that value with
/// the *label* of its question, such as the key itself or an index.
///
/// ```
/// use fabric_transport::{Error, Lookup, Transport};
///
/// /// Reads entries of a table, of which each member has every `members`-th.
/// fn read(port: &mut impl Transport, own: &[f64], wanted: &[usize]) -> Result<Vec<f64>, Error> {
///     let members = port.info().members();
///     let mut values = vec![0.0; wanted.len()];
///     let mut table = Lookup::new(port, |key: usize| own[key], |index: usize, value| values[index] = value)?;
///     for (index, entry) in wanted.iter().enumerate() {
///         table.ask(port, entry % members, entry / members, index)?;
///     }
///     table.quiesce(port)?;
///     Ok(values)
/// }
/// ```
pub struct Lookup<K, V, L, F, G, E = Plain> {
    mailbox: Mailbox<Message<L, K, V>, Handlers<F, G>, Framed<E>>,
    me: u32,
}

impl<K: Pod, V: Pod, L: Pod, F: FnMut(K) -> V, G: FnMut(L, V)> Lookup<K, V, L, F, G> {
    /// A lookup whose keys, values and labels are plain data. No message is sent.
    pub fn new(port: &mut impl Transport, find: F, take: G) -> Result<Self, Error> {
        Self::open(port, find, take)
    }
}

#[cfg(feature = "serde")]
impl<K, V, L, F: FnMut(K) -> V, G: FnMut(L, V)> Lookup<K, V, L, F, G, Serialized>
where
    Serialized: Encoding<K> + Encoding<V> + Encoding<L>,
{
    /// A lookup whose keys, values and labels are of any `serde` types. No message is sent.
    pub fn serialized(port: &mut impl Transport, find: F, take: G) -> Result<Self, Error> {
        Self::open(port, find, take)
    }
}

impl<K, V, L, F: FnMut(K) -> V, G: FnMut(L, V), E: Encoding<K> + Encoding<V> + Encoding<L>>
    Lookup<K, V, L, F, G, E>
{
    fn open(port: &mut impl Transport, find: F, take: G) -> Result<Self, Error> {
        Ok(Self {
            mailbox: Mailbox::open(port, Handlers { find, take })?,
            me: port.info().index() as u32,
        })
    }

    /// Asks a member for the value of `key`. It may wait, as [`Mailbox::send`] does.
    #[inline(always)]
    pub fn ask(
        &mut self,
        port: &mut impl Transport,
        member: usize,
        key: K,
        label: L,
    ) -> Result<(), Error> {
        self.mailbox.send(port, member, Message::Question { asker: self.me, label, key })
    }

    /// As [`Mailbox::poll`].
    pub fn poll(&mut self, port: &mut impl Transport) -> Result<(), Error> {
        self.mailbox.poll(port)
    }

    /// Waits until every member has called this, and every question has its answer. The lookup can then be used again.
    pub fn quiesce(&mut self, port: &mut impl Transport) -> Result<(), Error> {
        self.mailbox.quiesce(port)
    }
}
