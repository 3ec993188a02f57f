//! Memory that the fabric can use.
//!
//! An operation takes its buffer by value, so safe code cannot touch or free memory in flight.
//! Dropping a buffer only puts it back on its pool's list, on any thread.
#![allow(unsafe_code)]

mod appender;
mod holds;
mod loan;
mod mapped;
mod payload;
mod pool;
mod pool_file;
mod region;
mod shape;
mod staging;
mod vector;
mod view;

pub(crate) use appender::{Appender, Appenders};
pub(crate) use loan::{LentData, LentRoom, copying_time, lend, lend_to_read};
pub(crate) use mapped::{Location, MappedPools};
pub use payload::Payload;
pub use pool::{Pool, with_small_pages};
#[cfg(test)]
pub(crate) use pool_file::FileId;
pub(crate) use region::Region;
pub(crate) use shape::is_slow_to_fill_from_buffer;
pub(crate) use staging::{Staging, trim_common_staging};
pub(crate) use vector::Vector;
pub use view::{Buffer, Shared};

/// An entry for each peer, whose pages stay untouched until one of their entries is used.
pub(crate) fn table<T: bytemuck::Zeroable>(peers: u32) -> Result<Vec<T>, crate::Error> {
    bytemuck::try_zeroed_vec(peers as usize).map_err(|()| {
        crate::Error::Fabric(format!("there is no memory for a table of {peers} peers"))
    })
}

/// As `Vec::resize` with zeroes, but no item is ever on the stack, which a large one would overflow.
pub(crate) fn resize_zeroed<T: bytemuck::Zeroable>(items: &mut Vec<T>, len: usize) {
    items.truncate(len);
    if len > items.len() {
        items.append(&mut bytemuck::zeroed_vec(len - items.len()));
    }
}
