//! Taking back the signals from the fabric libraries that an MPI links.
//!
//! Debian's MPICH links UCX, and others link PSM. Those install handlers before `main`. Rust then installs none of its own,
//! so a stack overflow would be a bare crash.

/// The loader runs this after the constructors of shared libraries, and before Rust's runtime starts.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = remove_handlers;

extern "C" fn remove_handlers() {
    fabric_launch::remove_signal_handlers_of(&["libinfinipath", "libpsm"]);
    // A user who sets this wants UCX's backtraces.
    if std::env::var_os("UCX_HANDLE_ERRORS").is_none() {
        fabric_launch::remove_signal_handlers_of(&["libucs"]);
    }
}
