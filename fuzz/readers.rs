//! `cargo fuzz run readers`: any bytes, as a packet, a client's stream, a packed cell and each kind of file.
#![no_main]

#[path = "../solver/files/tests/readers/any_bytes.rs"]
mod any_bytes;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for checksums in [false, true] {
        fabric_transport::internal::reread(bytes, checksums);
    }
    for piece_bytes in [7, usize::MAX] {
        fabric_backends::reread_frames(bytes, piece_bytes);
    }
    any_bytes::read(bytes);
});
