//! Stands in for a child process. The console sends Ctrl-C to it too, so we only have to outlive that.

use std::io;
use std::process::{Command, ExitStatus};
use std::sync::Arc;

pub struct Supervisor;

impl Supervisor {
    pub fn new() -> io::Result<Self> {
        signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::default()).map(|_| Self)
    }

    /// Windows has no signals to send.
    pub fn signal_trainers_in(&mut self, _: std::path::PathBuf) {}

    pub fn stop_signal(&self) -> Option<i32> {
        None
    }

    pub fn run(&mut self, command: &mut Command) -> io::Result<ExitStatus> {
        command.status()
    }
}

/// A status may not fit a byte, and must not wrap around to success.
pub fn pass_on(status: ExitStatus) -> u8 {
    status.code().and_then(|code| code.try_into().ok()).unwrap_or(1)
}
