//! Raw bindings to the libfabric that the site has installed, found by pkg-config or by `LIBFABRIC_DIR`.
//!
//! ```
//! // SAFETY: this has no preconditions.
//! assert!(unsafe { ofi_sys::fi_version() } >> 16 >= 1);
//! ```
#![allow(
    missing_docs,
    nonstandard_style,
    unsafe_code,
    unsafe_op_in_unsafe_fn,
    unnecessary_transmutes
)]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks)]

include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
