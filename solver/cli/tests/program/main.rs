//! The program, run as a user would run it. Every run is under `timeout`.

mod environment;
mod folder;
mod plan;
mod query;
mod report;
mod resume;
mod saving;
mod solve;
mod support;
mod verify;
