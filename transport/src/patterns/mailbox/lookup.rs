//! A mailbox whose items are questions and their answers.
//!
//! Answers have a channel of their own, and are always taken. So an owner can stop in the middle of a batch of questions
//! while its answers wait for room, however long they are and however many ask, and that cannot deadlock.

use std::marker::PhantomData;

use bytemuck::Pod;

#[cfg(feature = "serde")]
use super::Serialized;
use super::encoding::{Encoding, Plain, SealedEncoding, next_item};
use super::outbox::{Batches, Outbox};
use super::pumping::{Aim, Batching, Pump, Tenancy};
use crate::engine::{Core, Site};
use crate::message::item_type::ItemType;
use crate::patterns::FailOnPanic;
use crate::port::Port;
use crate::{Error, Payload, Pending, Transport};

/// An owner reads no further question while so much of its answers waits.
const ANSWER_BYTES: usize = 2 << 20;

/// An answer is its label and its value. A question is its label and its key, after its asker if it has a relay.
struct Fields<E>(PhantomData<E>);

impl<E> SealedEncoding for Fields<E> {}

impl<L, V, E: Encoding<L> + Encoding<V>> Encoding<(L, V)> for Fields<E> {
    const IS_SERIALIZED: bool = <E as Encoding<L>>::IS_SERIALIZED;
    /// Testing for this first leaves plain fields no test of their own.
    const LEAST_BYTES: usize = <E as Encoding<L>>::LEAST_BYTES + <E as Encoding<V>>::LEAST_BYTES;
    fn len((label, value): &(L, V)) -> Result<usize, String> {
        Ok(E::len(label)? + E::len(value)?)
    }

    #[inline]
    fn write((label, value): &(L, V), room: &mut [u8]) -> Option<usize> {
        room.get(..<Self as Encoding<(L, V)>>::LEAST_BYTES)?;
        let len = E::write(label, room)?;
        Some(len + E::write(value, &mut room[len..])?)
    }

    #[inline]
    fn read(bytes: &mut &[u8]) -> Option<(L, V)> {
        bytes.get(..<Self as Encoding<(L, V)>>::LEAST_BYTES)?;
        Some((E::read(bytes)?, E::read(bytes)?))
    }
}

struct Question<L, K> {
    asker: Option<u32>,
    fields: (L, K),
}

impl<L, K, E: Encoding<L> + Encoding<K>> Encoding<Question<L, K>> for Fields<E> {
    const IS_SERIALIZED: bool = <Self as Encoding<(L, K)>>::IS_SERIALIZED;
    const LEAST_BYTES: usize = <Self as Encoding<(L, K)>>::LEAST_BYTES;

    fn len(question: &Question<L, K>) -> Result<usize, String> {
        Ok(question.asker.map_or(0, |_| size_of::<u32>()) + Self::len(&question.fields)?)
    }

    #[inline]
    fn write(question: &Question<L, K>, room: &mut [u8]) -> Option<usize> {
        let len = question.asker.map_or(Some(0), |asker| Plain::write(&asker, room))?;
        Some(len + Self::write(&question.fields, &mut room[len..])?)
    }

    #[inline]
    fn read(bytes: &mut &[u8]) -> Option<Question<L, K>> {
        Some(Question { asker: Some(Plain::read(bytes)?), fields: Self::read(bytes)? })
    }
}

/// Takes the label and the key of the next question that has come through a relay, if it has this asker.
#[inline]
fn next_of<L, K, E: Encoding<L> + Encoding<K>>(asker: u32, items: &mut &[u8]) -> Option<(L, K)> {
    let mut rest = items.strip_prefix(&asker.to_ne_bytes())?;
    let fields = Fields::<E>::read(&mut rest)?;
    *items = rest;
    Some(fields)
}

/// A [`Mailbox`](crate::Mailbox) with replies: it asks members for the values of many keys.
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
    questions: Outbox<Question<L, K>, Fields<E>>,
    answers: Outbox<(L, V), Fields<E>>,
    find: F,
    take: G,
    /// A batch of questions with its sender, which is answered up to this byte.
    paused: Option<((u32, Payload), usize)>,
    tenancy: Tenancy,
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
        let item_type =
            ItemType::of::<(K, V, L)>().serialized_if(<E as Encoding<K>>::IS_SERIALIZED);
        let (tenancy, [questions, answers]) = Tenancy::open(port.as_port_mut(), item_type)?;
        let me = port.info().index() as u32;
        Ok(Self {
            questions: Outbox::new(questions),
            answers: Outbox::new(answers),
            find,
            take,
            paused: None,
            tenancy,
            me,
        })
    }

    /// Asks a member for the value of `key`. It may wait, as [`Mailbox::send`](crate::Mailbox::send) does.
    #[track_caller]
    #[inline]
    pub fn ask(
        &mut self,
        port: &mut impl Transport,
        member: usize,
        key: K,
        label: L,
    ) -> Result<(), Error> {
        match self.try_append(member, (key, label)) {
            None => Ok(()),
            Some(item) => self.ask_slowly(port, member, item, None),
        }
    }

    /// As [`ask`](Self::ask), and calls `meanwhile` as [`Mailbox::send_with`](crate::Mailbox::send_with) does.
    #[track_caller]
    #[inline]
    pub fn ask_with<P: Transport>(
        &mut self,
        port: &mut P,
        member: usize,
        key: K,
        label: L,
        mut meanwhile: impl FnMut(&mut P) -> Result<(), Error>,
    ) -> Result<(), Error> {
        match self.try_append(member, (key, label)) {
            None => Ok(()),
            Some(item) => self.ask_slowly(port, member, item, Some(&mut meanwhile)),
        }
    }

    #[track_caller]
    #[inline(never)]
    fn ask_slowly<P: Transport>(
        &mut self,
        port: &mut P,
        member: usize,
        item: (K, L),
        meanwhile: super::Meanwhile<'_, P>,
    ) -> Result<(), Error> {
        if self.push(port.as_port_mut(), member, item)? {
            self.reach(port, Aim::Room, &Site::here("Lookup::ask"), meanwhile)?;
        }
        Ok(())
    }

    /// As [`Mailbox::poll`](crate::Mailbox::poll).
    #[track_caller]
    pub fn poll(&mut self, port: &mut impl Transport) -> Result<(), Error> {
        Pump::poll(self, port.as_port_mut(), &Site::here("Lookup::poll"))
    }

    /// Waits until every member has called this, and every question has its answer. The lookup can then be used again.
    #[track_caller]
    pub fn quiesce(&mut self, port: &mut impl Transport) -> Result<(), Error> {
        self.reach(port, Aim::Quiet, &Site::here("Lookup::quiesce"), None)
    }

    /// As [`quiesce`](Self::quiesce), and calls `meanwhile` as [`Mailbox::send_with`](crate::Mailbox::send_with) does.
    #[track_caller]
    pub fn quiesce_with<P: Transport>(
        &mut self,
        port: &mut P,
        mut meanwhile: impl FnMut(&mut P) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.reach(port, Aim::Quiet, &Site::here("Lookup::quiesce_with"), Some(&mut meanwhile))
    }

    fn most_answer_bytes(&self) -> usize {
        ANSWER_BYTES.min(self.answers.batches.limit_bytes.div_ceil(4))
    }

    #[inline(never)]
    fn take_answers(&mut self, mut items: &[u8]) {
        while let Some((label, value)) = next_item::<_, Fields<E>>(&mut items) {
            (self.take)(label, value);
        }
        if !items.is_empty() {
            self.answers.batches.note_unreadable::<V>();
        }
    }

    /// Answers questions until too many answers wait, and returns the bytes that are left. Questions come in long runs with
    /// the same asker, and each run has a tight loop.
    #[inline(never)]
    fn answer(&mut self, sender: u32, mut items: &[u8]) -> usize {
        let most_bytes = self.most_answer_bytes();
        while !items.is_empty() && self.answers.batches.waiting_bytes() < most_bytes {
            let left = items.len();
            let find = |(label, key)| (label, (self.find)(key));
            if self.questions.batches.are_direct() {
                let questions = std::iter::from_fn(|| next_item::<_, Fields<E>>(&mut items));
                self.answers.send_all(sender as usize, questions.map(find), most_bytes);
            } else {
                let asker = Plain::read(&mut &*items).unwrap_or(u32::MAX);
                let questions = std::iter::from_fn(|| next_of::<_, _, E>(asker, &mut items));
                self.answers.send_all(asker as usize, questions.map(find), most_bytes);
            }
            if items.len() == left {
                self.answers.batches.note_unreadable::<K>();
                return 0;
            }
        }
        items.len()
    }
}

impl<K, V, L, F: FnMut(K) -> V, G: FnMut(L, V), E: Encoding<K> + Encoding<V> + Encoding<L>> Pump
    for Lookup<K, V, L, F, G, E>
{
    const STAGES: usize = 2;

    fn tenancy(&self) -> &Tenancy {
        &self.tenancy
    }

    fn tenancy_mut(&mut self) -> &mut Tenancy {
        &mut self.tenancy
    }

    fn batches(&mut self, stage: usize) -> &mut Batches {
        if stage == 0 { &mut self.questions.batches } else { &mut self.answers.batches }
    }

    fn step(&mut self, port: &mut Port) -> Result<bool, Error> {
        if self.tenancy.quiet_stages == Self::STAGES {
            return Ok(false);
        }
        let answers = self.tenancy.exchange(port, &mut self.answers.batches)?;
        let may_answer = self.tenancy.quiet_stages == 0
            && self.answers.batches.waiting_bytes() < self.most_answer_bytes();
        if may_answer && self.paused.is_none() {
            self.paused =
                self.tenancy.exchange(port, &mut self.questions.batches)?.map(|items| (items, 0));
        }
        let questions = self.paused.take_if(|_| may_answer);
        let has_work = answers.is_some() || questions.is_some();

        let guard = FailOnPanic::new(port, "a lookup's closure");
        answers.inspect(|(_, items)| self.take_answers(items));
        if let Some(((sender, items), start)) = questions {
            let end = items.len() - self.answer(sender, &items[start..]);
            self.paused = (end < items.len()).then_some(((sender, items), end));
        }
        guard.disarm();
        Ok(has_work)
    }

    fn has_work(&self, core: &mut Core<'_>) -> bool {
        let mailboxes = &mut core.services.mailboxes;
        let has_questions = self.is_paused()
            || mailboxes.depot(self.questions.batches.channel).has_work(core.protocol);
        let answers = mailboxes.depot(self.answers.batches.channel);
        let may_answer =
            self.tenancy.quiet_stages == 0 && answers.backlog_bytes() < self.most_answer_bytes();
        (may_answer && has_questions)
            || (self.tenancy.quiet_stages < Self::STAGES && answers.has_work(core.protocol))
    }

    fn is_paused(&self) -> bool {
        self.paused.is_some()
    }
}

impl<K, V, L, F: FnMut(K) -> V, G: FnMut(L, V), E: Encoding<K> + Encoding<V> + Encoding<L>> Batching
    for Lookup<K, V, L, F, G, E>
{
    type Item = (K, L);

    #[inline]
    fn try_append(&mut self, to: usize, (key, label): (K, L)) -> Option<(K, L)> {
        // Only a question with no relay is appended.
        let question = Question { asker: None, fields: (label, key) };
        if self.questions.append(to, &question) {
            return None;
        }
        let (label, key) = question.fields;
        Some((key, label))
    }

    fn push(&mut self, port: &mut Port, to: usize, (key, label): (K, L)) -> Result<bool, Error> {
        let asker = (!self.questions.batches.are_direct()).then_some(self.me);
        self.questions.send_slowly(to, Question { asker, fields: (label, key) })?;
        self.needs_room(port)
    }

    fn approach_room(&mut self, port: &mut Port) -> Result<Option<Pending<()>>, Error> {
        self.approach(port, Aim::Room)
    }

    fn approach_quiet(&mut self, port: &mut Port) -> Result<Option<Pending<()>>, Error> {
        self.approach(port, Aim::Quiet)
    }
}
