//! Raw bindings to the UCX that the site has installed, found by pkg-config or by `UCX_DIR`.
//!
//! ```
//! // SAFETY: this has no preconditions.
//! assert!(!unsafe { ucx_sys::ucp_get_version_string() }.is_null());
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
