//! The program, run as a user would run it. Every run is under `timeout`.

mod plan;
mod query;
mod report;
mod resume;
mod solve;
mod support;
mod verify;
