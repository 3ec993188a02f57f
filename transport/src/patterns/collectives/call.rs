//! What the members of a collective must agree on.

use std::fmt;

use bytemuck::{Pod, Zeroable};

use crate::patterns::type_hash;

#[derive(Clone, Copy, strum::Display, strum::FromRepr)]
#[strum(serialize_all = "snake_case")]
#[repr(u8)]
pub(crate) enum Kind {
    Barrier,
    Broadcast,
    AllReduce,
    Reduce,
    Scan,
    Gather,
    AllGather,
    Scatter,
    AllToAll,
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
pub enum Operation {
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

/// It ends each message of a collective's first exchange.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Call {
    /// The number of items, or the id of a window.
    len: u64,
    root: u32,
    item_type: u32,
    /// A hash of the group's members, or 0 for the whole job.
    group: u32,
    item_bytes: u16,
    kind: u8,
    operation: u8,
}

impl Call {
    #[inline(always)]
    pub(super) fn of<T>(kind: Kind) -> Self {
        const { assert!(size_of::<T>() > 0, "an item has at least one byte") };
        Self {
            len: ANY_LEN,
            root: NO_ROOT,
            item_type: type_hash::<T>(),
            group: 0,
            item_bytes: size_of::<T>().min(u16::MAX.into()) as u16,
            kind: kind as u8,
            operation: Operation::None as u8,
        }
    }

    pub(super) fn with_root(self, root: usize) -> Self {
        Self { root: root.min(NO_ROOT as usize - 1) as u32, ..self }
    }

    #[inline(always)]
    pub(super) fn with_len(self, len: usize) -> Self {
        Self { len: len as u64, ..self }
    }

    pub(super) fn on_window(self, id: u32) -> Self {
        self.with_len(id as usize)
    }

    #[inline(always)]
    pub(super) fn with_operation(self, operation: Operation) -> Self {
        Self { operation: operation as u8, ..self }
    }

    #[inline(always)]
    pub(super) fn in_group(self, group: u32) -> Self {
        Self { group, ..self }
    }

    #[inline(always)]
    pub(super) fn root(&self) -> Option<usize> {
        (self.root != NO_ROOT).then_some(self.root as usize)
    }

    /// What differs that the two descriptions do not show.
    pub(super) fn hidden_difference(&self, other: &Self) -> &'static str {
        if self.group != other.group {
            ", in another group"
        } else if self.item_type != other.item_type && self.kind == other.kind {
            ", of another type"
        } else {
            ""
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(kind) = Kind::from_repr(self.kind) else {
            return f.write_str("an unknown collective");
        };
        write!(f, "`{kind}`{}", Operation::from_repr(self.operation).unwrap_or(Operation::None))?;
        if self.kind >= Kind::NewWindow as u8 {
            write!(f, " for window {}", self.len)?;
        } else if self.len != ANY_LEN {
            write!(f, " of {} × {} bytes", self.len, self.item_bytes)?;
        }
        self.root().map_or(Ok(()), |root| write!(f, " with root {root}"))
    }
}
