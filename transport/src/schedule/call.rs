//! What the members of a collective must agree on.

use std::fmt;
use std::num::NonZeroU32;

use bytemuck::{Pod, Zeroable};

use super::{Reduction, Roster};
use crate::message::item_type::ItemType;

#[derive(Clone, Copy, strum::Display, strum::FromRepr, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[repr(u8)]
pub(crate) enum Kind {
    Barrier,
    Broadcast,
    AllReduce,
    Reduce,
    ReduceScatter,
    Scan,
    ExclusiveScan,
    Gather,
    AllGather,
    Scatter,
    AllToAll,
    Split,
    SplitByNode,
    #[strum(to_string = "Window::new")]
    NewWindow,
    #[strum(to_string = "Window::with_own_part")]
    LendWindow,
    #[strum(to_string = "Window::with_own_part, at its end")]
    ReopenWindow,
    #[strum(to_string = "Window::free")]
    FreeWindow,
}

#[derive(Clone, Copy, strum::Display, strum::FromRepr)]
#[repr(u8)]
pub enum Operator {
    #[strum(to_string = "")]
    None,
    #[strum(to_string = " by `Sum`")]
    Sum,
    #[strum(to_string = " by `Min`")]
    Min,
    #[strum(to_string = " by `Max`")]
    Max,
    #[strum(to_string = " by a closure")]
    Closure,
}

const NO_ROOT: u32 = u32::MAX;
const ANY_LEN: u64 = u64::MAX;

/// It ends each message of a collective's first exchange. The type of the items travels in that message's label.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct CollectiveCall {
    /// The number of items or of parts, or the id of a window.
    len: u64,
    root: u32,
    /// A hash of the group's members and of the channel.
    context: u32,
    item_bytes: u32,
    /// A hash of the parts' lengths, where they must agree.
    layout: u16,
    kind: u8,
    operator: u8,
}

/// A member's call, and the type of its items.
#[derive(Clone, Copy)]
pub(crate) struct Intent {
    pub(crate) call: CollectiveCall,
    pub(crate) item_type: ItemType,
    /// Its group, unless that is the whole job.
    group: Option<GroupOutline>,
}

/// As much of a group as a report needs to tell it from others.
#[derive(Clone, Copy)]
struct GroupOutline {
    size: NonZeroU32,
    first: u32,
    last: u32,
}

impl Intent {
    #[inline]
    pub(crate) fn of<T>(kind: Kind) -> Self {
        const { assert!(size_of::<T>() > 0, "an item has at least one byte") };
        let call = CollectiveCall {
            len: ANY_LEN,
            root: NO_ROOT,
            context: 0,
            item_bytes: size_of::<T>().min(u32::MAX as usize) as u32,
            layout: 0,
            kind: kind as u8,
            operator: Operator::None as u8,
        };
        Self { call, item_type: ItemType::of::<T>(), group: None }
    }

    /// A reduction of `len` items.
    #[inline]
    pub(crate) fn reducing<T, R: Reduction<T>>(kind: Kind, len: usize, _: &R) -> Self {
        let mut this = Self::of::<T>(kind).with_len(len);
        this.call.operator = R::OPERATOR as u8;
        this
    }

    /// The name of the blocking call.
    pub(crate) fn name(&self) -> &'static str {
        Kind::from_repr(self.call.kind).expect("an intent is made from its kind").into()
    }

    #[inline]
    pub(crate) fn with_root(mut self, root: usize) -> Self {
        self.call.root = root.min(NO_ROOT as usize - 1) as u32;
        self
    }

    #[inline]
    pub(crate) fn with_len(mut self, len: usize) -> Self {
        self.call.len = len as u64;
        self
    }

    pub(crate) fn with_layout(mut self, lens: &[usize]) -> Self {
        let hash = crate::message::channel::hash(bytemuck::cast_slice(lens));
        self.call.layout = (hash ^ hash >> 16) as u16;
        self
    }

    #[inline]
    pub(crate) fn over(mut self, roster: &Roster) -> Self {
        self.group = roster.peers.as_deref().and_then(|peers| {
            Some(GroupOutline {
                size: NonZeroU32::new(peers.len() as u32)?,
                first: *peers.first()?,
                last: *peers.last()?,
            })
        });
        self
    }

    #[inline]
    pub(crate) fn in_context(mut self, context: u32) -> Self {
        self.call.context = context;
        self
    }
}

impl CollectiveCall {
    /// What comes before this call, if `message` ends with it.
    #[inline(always)]
    pub(super) fn strip_from<'a>(&self, message: &'a [u8]) -> Option<&'a [u8]> {
        let (rest, call) = message.split_last_chunk::<{ size_of::<Self>() }>()?;
        (call == bytemuck::cast_ref::<_, [u8; size_of::<Self>()]>(self)).then_some(rest)
    }

    /// What differs that the two descriptions do not show.
    pub(super) fn hidden_difference(&self, other: &Self) -> &'static str {
        if self.context != other.context {
            ", in another group or on another channel"
        } else if self.layout != other.layout && self.kind == other.kind {
            ", with parts of other lengths"
        } else {
            ""
        }
    }

    pub(super) fn is_same_kind(&self, other: &Self) -> bool {
        self.kind == other.kind
    }

    fn describe(&self, item: fmt::Arguments<'_>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(kind) = Kind::from_repr(self.kind) else {
            return f.write_str("an unknown collective");
        };
        write!(f, "`{kind}`{}", Operator::from_repr(self.operator).unwrap_or(Operator::None))?;
        match kind {
            _ if self.len == ANY_LEN => {}
            _ if self.kind >= Kind::NewWindow as u8 => write!(f, " for window {}", self.len)?,
            Kind::AllToAll => write!(f, " of {} parts", self.len)?,
            _ => write!(f, " of {} × {item}", self.len)?,
        }
        if self.root == NO_ROOT { Ok(()) } else { write!(f, " with root {}", self.root) }
    }
}

impl fmt::Display for CollectiveCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe(format_args!("{} bytes", self.item_bytes), f)
    }
}

impl fmt::Display for Intent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.call.describe(format_args!("{}", self.item_type.name), f)?;
        self.group.map_or(Ok(()), |GroupOutline { size, first, last }| match size.get() {
            1 => write!(f, " over the group [{first}]"),
            2 => write!(f, " over the group [{first}, {last}]"),
            _ => write!(f, " over the group [{first}, …, {last}] of {size}"),
        })
    }
}
