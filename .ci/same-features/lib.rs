//! Only the manifest of this crate matters.
