//! Binds the site's libfabric. Most of its calls are inline functions, so C wrappers are compiled too.

use fabric_build::{Library, out_dir};

fn main() {
    let library = Library {
        package: "libfabric",
        version: "1.15",
        variable: "LIBFABRIC_DIR",
        libraries: &["fabric"],
        install: "libfabric-dev (Debian) or libfabric-devel (Red Hat, SUSE)",
    };
    let includes = library.find();
    let wrappers = out_dir().join("wrappers.c");
    let builder = bindgen::builder().allowlist_item("(fi|FI|fid)_.*").wrap_static_fns(true);
    library.bind(&includes, builder.wrap_static_fns_path(&wrappers));
    cc::Build::new()
        .file(wrappers)
        .include(".")
        .includes(includes)
        .warnings(false)
        .compile("ofi_wrappers");
    // The wrappers call the library, so it must also follow them on the linker's line.
    println!("cargo::rustc-link-lib=fabric");
}
