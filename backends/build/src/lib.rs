//! Finds a site's own fabric library and binds it, for the build scripts of the `-sys` crates.
//!
//! ```
//! let package = "ucx";
//! let version = "1.13";
//! let variable = "UCX_DIR";
//! let install = "libucx-dev";
//! let ucx = fabric_build::Library { package, version, variable, libraries: &["ucp"], install };
//! assert!(!ucx.libraries.is_empty()); // A build script would go on with `ucx.find()`.
//! ```

use std::path::PathBuf;
use std::{env, panic};

/// A C library to bind.
pub struct Library {
    /// Its name for pkg-config.
    pub package: &'static str,
    /// The oldest version that works.
    pub version: &'static str,
    /// The variable that names its installation prefix, in place of pkg-config.
    pub variable: &'static str,
    /// What to link.
    pub libraries: &'static [&'static str],
    /// The packages that provide it.
    pub install: &'static str,
}

/// Ends the build with a message and no backtrace.
fn fail(message: &str) -> ! {
    println!("cargo::error={}", message.replace('\n', " "));
    std::process::exit(0)
}

impl Library {
    /// Tells cargo how to link the library, and returns its include folders.
    pub fn find(&self) -> Vec<PathBuf> {
        let Self { package, version, variable, libraries, install } = self;
        println!("cargo::rerun-if-env-changed={variable}");
        if let Some(prefix) = env::var_os(variable).map(PathBuf::from) {
            if !prefix.join("include").is_dir() {
                fail(&format!("{variable} is {}, which has no folder `include`", prefix.display()));
            }
            for folder in ["lib64", "lib"] {
                println!("cargo::rustc-link-search=native={}", prefix.join(folder).display());
            }
            libraries.iter().for_each(|library| println!("cargo::rustc-link-lib={library}"));
            return vec![prefix.join("include")];
        }
        match pkg_config::Config::new().atleast_version(version).probe(package) {
            Ok(found) => found.include_paths,
            Err(_) => fail(&format!(
                "pkg-config finds no {package} {version} or later. Install pkg-config and {install}, \
                 load the site's module, or set {variable} to the folder that holds its `include` and `lib`"
            )),
        }
    }

    /// Writes `bindings.rs` for `wrapper.h` into `OUT_DIR`.
    pub fn bind(&self, includes: &[PathBuf], builder: bindgen::Builder) {
        let builder = builder
            .header("wrapper.h")
            .clang_args(includes.iter().map(|folder| format!("-I{}", folder.display())))
            .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
            .derive_default(true)
            .generate_comments(false)
            .layout_tests(false)
            .prepend_enum_name(false);
        // bindgen panics when it finds no libclang.
        panic::set_hook(Box::new(|_| {}));
        match panic::catch_unwind(panic::AssertUnwindSafe(|| builder.generate())) {
            Ok(Ok(bindings)) => {
                let written = bindings.write_to_file(out_dir().join("bindings.rs"));
                written
                    .unwrap_or_else(|error| fail(&format!("cannot write the bindings: {error}")));
            }
            Ok(Err(error)) => {
                fail(&format!("cannot read the headers of {}: {error}", self.package))
            }
            Err(_) => fail(
                "libclang is needed to read the library's headers. Install libclang-dev (Debian) or \
                 clang-devel (Red Hat, SUSE), or set LIBCLANG_PATH to the folder that holds libclang.so",
            ),
        }
    }
}

/// The folder for what a build script makes.
pub fn out_dir() -> PathBuf {
    env::var_os("OUT_DIR").expect("cargo sets OUT_DIR for build scripts").into()
}
