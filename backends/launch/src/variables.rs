//! Setting the environment variables through which fabric libraries are steered.
//!
//! `setenv` may free the table of variables while another thread reads it, and a program may well have threads by the
//! time it opens a port. So a new table is built beside the old one, and swapped in with one store. Neither is ever
//! freed, so a reader sees one or the other, whole.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::lock;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// The names that were set as defaults for this process's own job. The lock also keeps writers apart.
static DEFAULTS: Mutex<Vec<&'static str>> = Mutex::new(Vec::new());

fn replace(name: &str, value: &str) {
    let Ok(entry) = CString::new(format!("{name}={value}")) else { return };
    let prefix = &entry.as_bytes()[..=name.len()];
    let mut table = Vec::new();
    // SAFETY: `environ` is null or a null-terminated table of C strings. Only `setenv` and its like free any of it,
    // and whoever calls those must make sure that no other thread reads the environment.
    unsafe {
        let current = AtomicPtr::from_ptr(&raw mut environ);
        let mut next = current.load(Ordering::Acquire);
        while !next.is_null() && !(*next).is_null() {
            if !CStr::from_ptr(*next).to_bytes().starts_with(prefix) {
                table.push(*next);
            }
            next = next.add(1);
        }
        table.extend([entry.into_raw(), null_mut()]);
        current.store(table.leak().as_mut_ptr(), Ordering::Release);
    }
}

/// Sets a variable, whatever the user has set it to.
pub fn set_variable(name: &'static str, value: &str) {
    let _writing = lock(&DEFAULTS);
    replace(name, value);
}

/// Sets a variable, unless it is set.
pub fn set_default(name: &'static str, value: &str) {
    let mut defaults = lock(&DEFAULTS);
    if std::env::var_os(name).is_none() {
        replace(name, value);
        defaults.push(name);
    }
}

/// The defaults that were set so far. Ranks that are started from here work out their own.
pub(crate) fn defaults() -> Vec<&'static str> {
    lock(&DEFAULTS).clone()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_default_yields_to_what_is_set_and_a_child_inherits_the_result() {
        set_default("FABRIC_TEST_A", "1");
        set_default("FABRIC_TEST_A", "2");
        set_variable("FABRIC_TEST_AB", "3");
        set_variable("FABRIC_TEST_AB", "4");
        let echo = "echo $FABRIC_TEST_A $FABRIC_TEST_AB";
        let output = std::process::Command::new("sh").args(["-c", echo]).output().unwrap();
        assert_eq!(output.stdout, b"1 4\n");
    }
}
