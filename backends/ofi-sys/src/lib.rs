//! The part of libfabric that `fabric-ofi` uses, from the copy that the site has installed.
//!
//! The library exports only a few functions, which [`load`] finds. Every other call jumps through a table in its object.
//!
//! A member whose name starts with `_` only keeps a place. A structure that ends in `_rest` may be longer in some version,
//! and any other has exactly the library's size. A test of `fabric-load` checks every declaration against the real headers.
//!
//! ```
//! match ofi_sys::load() {
//!     // SAFETY: the library is loaded.
//!     Ok(library) => assert_eq!(unsafe { ofi_sys::fi_version() } >> 16, library.version.0),
//!     Err(cause) => assert!(cause.contains("FABRIC_OFI_LIBRARY")),
//! }
//! ```
#![allow(
    missing_docs,
    nonstandard_style,
    clippy::missing_safety_doc,
    clippy::too_many_arguments,
    reason = "each name is the library's own, and its manual tells the meaning and the rules"
)]
#![allow(unsafe_code)]

mod calls;
mod constants;
mod objects;
mod structures;

use std::ffi::{c_char, c_int, c_void};

pub use calls::*;
pub use constants::*;
use fabric_load::{Version, Wanted};
pub use libc::iovec;
pub use objects::*;
pub use structures::*;

const WANTED: Wanted = Wanted {
    name: "libfabric",
    soname: "libfabric.so.1",
    companion: None,
    file_variable: "FABRIC_OFI_LIBRARY",
    prefix_variable: ("LIBFABRIC_DIR", option_env!("LIBFABRIC_DIR")),
    packages: "libfabric1 on Debian, libfabric on Red Hat",
    oldest: Version(1, 15),
    version: (c"fi_version", version),
};

/// # Safety
/// `function` is the address of `fi_version`.
unsafe fn version(function: *mut c_void) -> Version {
    // SAFETY: the caller's duty.
    let packed = unsafe { std::mem::transmute::<*mut c_void, extern "C" fn() -> u32>(function) }();
    Version(packed >> 16, packed & 0xffff)
}

// A later library keeps these versions, with the layouts that are declared here.
fabric_load::functions! {
    #[version = c"FABRIC_1.0"]
    fn fi_version() -> u32;
    #[version = c"FABRIC_1.0"]
    fn fi_strerror(number: c_int) -> *const c_char;
    #[version = c"FABRIC_1.1"]
    fn fi_fabric(wanted: *mut fi_fabric_attr, made: *mut *mut fid_fabric, context: *mut c_void) -> c_int;
    #[version = c"FABRIC_1.3"]
    fn fi_getinfo(
        version: u32, node: *const c_char, service: *const c_char, flags: u64, hints: *const fi_info, list: *mut *mut fi_info,
    ) -> c_int;
    #[version = c"FABRIC_1.3"]
    fn fi_dupinfo(info: *const fi_info) -> *mut fi_info;
    #[version = c"FABRIC_1.3"]
    fn fi_freeinfo(list: *mut fi_info);
}
