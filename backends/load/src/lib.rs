//! Finds a site's fabric library at run time, for the `-sys` crates. It is not for direct use.
//!
//! A `-sys` crate says which library is [`Wanted`], and declares its [`functions!`]. The library is loaded once, when it is
//! first asked for. It is never unloaded, since it may have hooked the process's calls for memory.
#![allow(unsafe_code)]

mod search;

use std::ffi::{CStr, c_void};
use std::fmt;
use std::path::PathBuf;

pub use search::{Wanted, file_of};

/// A library's major and minor version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// A library that has been loaded.
#[derive(Debug)]
pub struct Loaded<F> {
    /// Where it came from.
    pub file: PathBuf,
    /// What it says of itself.
    pub version: Version,
    /// The functions that were taken from it.
    pub functions: F,
}

/// What the dynamic loader has opened.
#[derive(Clone, Copy)]
pub struct Handle(*mut c_void);

impl Handle {
    /// A function of the library or of one that it needs. `version` names the layouts that its arguments have.
    ///
    /// # Safety
    /// `F` is the function's type.
    pub unsafe fn function<F: Copy>(
        self,
        name: &CStr,
        version: Option<&CStr>,
    ) -> Result<F, String> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        // SAFETY: the handle is open for ever.
        let address = unsafe {
            match version {
                #[cfg(target_env = "gnu")]
                Some(version) => libc::dlvsym(self.0, name.as_ptr(), version.as_ptr()),
                _ => libc::dlsym(self.0, name.as_ptr()),
            }
        };
        if address.is_null() {
            return Err(format!("it lacks the function `{}`", name.to_string_lossy()));
        }
        // SAFETY: the caller's duty.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }
}

/// Declares the functions of the library that the constant `WANTED` describes, and `load`, which must succeed before any
/// of them is called.
#[macro_export]
macro_rules! functions {
    ($($(#[version = $version:literal])? fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*) => {
        /// The library's own functions.
        #[derive(Clone, Copy, Debug)]
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
        }

        static LIBRARY: std::sync::OnceLock<Result<$crate::Loaded<Functions>, String>> = std::sync::OnceLock::new();

        /// Loads the library, unless that has been tried. The error says what was looked for, and where.
        pub fn load() -> Result<&'static $crate::Loaded<Functions>, &'static str> {
            // SAFETY: nothing is replaced.
            unsafe { load_and_patch(|_| {}) }
        }

        /// The same, for a test that puts a layer of its own before some functions.
        ///
        /// # Safety
        /// Each replacement keeps the promises of the function that it replaces.
        #[doc(hidden)]
        pub unsafe fn load_and_patch(patch: impl FnOnce(&mut Functions)) -> Result<&'static $crate::Loaded<Functions>, &'static str> {
            let take = |handle: $crate::Handle| {
                let mut functions = Functions {
                    // SAFETY: a test checks each declaration against the library's headers.
                    $($name: unsafe {
                        let name = std::ffi::CString::new(stringify!($name)).expect("a name has no NUL");
                        handle.function(&name, None $(.or(Some($version)))?)?
                    },)*
                };
                patch(&mut functions);
                Ok(functions)
            };
            // SAFETY: `WANTED` tells how to call the function that it names.
            LIBRARY.get_or_init(|| unsafe { WANTED.load(take) }).as_ref().map_err(String::as_str)
        }

        $(
            #[inline]
            pub unsafe fn $name($($argument: $type),*) $(-> $result)? {
                let Some(Ok(library)) = LIBRARY.get() else { panic!("the library has not been loaded") };
                // SAFETY: the caller's duty.
                unsafe { (library.functions.$name)($($argument),*) }
            }
        )*
    };
}
