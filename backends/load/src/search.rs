//! Where a library is looked for.
//!
//! The first of these that applies decides, so a copy that the user has pointed at is never silently passed over:
//!
//! 1. The variable for its file, such as `FABRIC_UCX_LIBRARY`.
//! 2. The installation that a variable such as `UCX_DIR` named when the program was built, if this machine has the library there.
//! 3. The dynamic loader's own search.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::{Handle, Loaded, Version};

/// A library to load.
pub struct Wanted {
    /// Its name in messages.
    pub name: &'static str,
    /// The name of its file.
    pub soname: &'static str,
    /// A function of another file of its installation, which it needs.
    pub companion: Option<&'static CStr>,
    /// The variable that names its file.
    pub file_variable: &'static str,
    /// The variable that names the folder of its installation in a build, and the value that it had.
    pub prefix_variable: (&'static str, Option<&'static str>),
    /// The packages that provide it.
    pub packages: &'static str,
    /// The oldest version that works.
    pub oldest: Version,
    /// The function that tells its version, and how to call that, given its address.
    pub version: (&'static CStr, unsafe fn(*mut c_void) -> Version),
}

/// What the dynamic loader is asked for.
struct Candidate {
    file: PathBuf,
    /// How it came to be chosen.
    origin: String,
}

fn open(file: &Path) -> Result<Handle, String> {
    // SAFETY: this runs the constructors of the site's library, as linking to it would.
    let library = unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) };
    library.map(|library| Handle(library.into_raw())).map_err(|error| error.to_string())
}

/// The file of the library that holds this function.
pub fn file_of(function: *mut c_void) -> PathBuf {
    let address: *const c_void = std::ptr::without_provenance(function.addr());
    // SAFETY: the structure is plain data. `dladdr` takes any address, and on success gives the name of a file that is loaded.
    let name = unsafe {
        let mut owner: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(address, &mut owner) == 0 { c"" } else { CStr::from_ptr(owner.dli_fname) }
    };
    let file = Path::new(OsStr::from_bytes(name.to_bytes()));
    file.canonicalize().unwrap_or(file.into())
}

fn variable(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(name)?;
    let trimmed = OsStr::from_bytes(value.as_bytes().trim_ascii());
    (!trimmed.is_empty()).then(|| trimmed.into())
}

impl Wanted {
    /// Loads the library, and has `take` take its functions.
    ///
    /// # Safety
    /// The second half of [`version`](Self::version) may be called with the function that the first names.
    pub unsafe fn load<F>(
        &self,
        take: impl FnOnce(Handle) -> Result<F, String>,
    ) -> Result<Loaded<F>, String> {
        let Self { name, soname, file_variable, packages, oldest, .. } = self;
        let Candidate { file, origin } = self.candidate();
        // SAFETY: the caller's duty.
        unsafe { self.load_from(&file, take) }.map_err(|cause| {
            format!(
                "{name} cannot be used: {cause}. It was looked for {origin}. Install version {oldest} or later \
                 ({packages}), load the site's module, or set {file_variable} to the path of its {soname}"
            )
        })
    }

    fn file_under(&self, folder: &Path) -> Option<PathBuf> {
        let of_debian = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
        let files =
            ["", "lib64", "lib", &of_debian].map(|below| folder.join(below).join(self.soname));
        files.into_iter().find(|file| file.is_file())
    }

    fn candidate(&self) -> Candidate {
        let Self { soname, file_variable, prefix_variable: (prefix_variable, at_build), .. } = self;
        if let Some(named) = variable(file_variable) {
            let origin = format!("at {}, which {file_variable} names", named.display());
            let file = match self.file_under(&named) {
                Some(file) => file,
                None if named.is_dir() => named.join("lib").join(soname),
                None => named,
            };
            return Candidate { file, origin };
        }
        let usual = "in LD_LIBRARY_PATH and the system's folders";
        let Some(prefix) = at_build.filter(|prefix| !prefix.is_empty()) else {
            return Candidate { file: soname.into(), origin: usual.into() };
        };
        let origin = format!("under {prefix}, which {prefix_variable} named in the build");
        match self.file_under(prefix.as_ref()) {
            Some(file) => Candidate { file, origin },
            None => Candidate { file: soname.into(), origin: format!("{origin}, and {usual}") },
        }
    }

    /// # Safety
    /// As for [`load`](Self::load).
    unsafe fn load_from<F>(
        &self,
        file: &Path,
        take: impl FnOnce(Handle) -> Result<F, String>,
    ) -> Result<Loaded<F>, String> {
        let handle = open(file).map_err(|cause| {
            if cause.contains("undefined symbol") {
                format!("{cause}, so LD_LIBRARY_PATH may hold files of another installation")
            } else {
                cause
            }
        })?;
        let (name, ask) = self.version;
        // SAFETY: the address is only handed to the function that knows its type.
        let tells_version = unsafe { handle.function(name, None) }?;
        let file = file_of(tells_version);
        // SAFETY: the caller's duty.
        let version = unsafe { ask(tells_version) };
        if version < self.oldest {
            return Err(format!("{} has version {version}, which is too old", file.display()));
        }
        self.check_companion(handle, &file)?;
        let functions = take(handle).map_err(|cause| format!("{}: {cause}", file.display()))?;
        Ok(Loaded { file, version, functions })
    }

    /// The loader finds the companion by its own search, or takes a copy that an MPI has brought. Two versions do not mix.
    fn check_companion(&self, handle: Handle, file: &Path) -> Result<(), String> {
        let Some(name) = self.companion else { return Ok(()) };
        // SAFETY: the address is not called.
        let companion = file_of(unsafe { handle.function(name, None) }?);
        if companion.parent() == file.parent() {
            return Ok(());
        }
        Err(format!(
            "{} was loaded with {} of another installation, so put its own folder first in LD_LIBRARY_PATH",
            file.display(),
            companion.display()
        ))
    }
}
