//! Binds the site's UCX.

use fabric_build::Library;

fn main() {
    let library = Library {
        package: "ucx",
        version: "1.13",
        variable: "UCX_DIR",
        libraries: &["ucp", "ucs"],
        install: "libucx-dev (Debian) or ucx-devel (Red Hat, SUSE)",
    };
    library.bind(&library.find(), bindgen::builder().allowlist_item("(ucp|UCP|ucs|UCS)_.*"));
}
