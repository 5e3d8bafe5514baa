//! Names of temporary files: `<target>.<machine>-<pid>-<serial>.tmp`, so that a sweep can tell whose they are.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::util::id::checksum;
use crate::util::system;

/// A process, such as the one that writes a temporary file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct ProcessId {
    machine: u64,
    pid: u32,
}

/// A hash of the host, the boot and the PID namespace. Process ids can be compared only where it is the same.
pub(crate) fn this_machine() -> u64 {
    let host = system::host_name().into_bytes();
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let container = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    checksum(&[&host, &boot, container.as_os_str().as_encoded_bytes()].concat())
}

impl ProcessId {
    pub fn current(machine: u64) -> Self {
        Self { machine, pid: std::process::id() }
    }

    pub fn temporary(self, target: &Path, serial: u64) -> PathBuf {
        let mut path = target.as_os_str().to_owned();
        path.push(format!(".{:016x}-{}-{serial}.tmp", self.machine, self.pid));
        path.into()
    }

    /// The target's name and the writer, if this is the name of a temporary file.
    pub fn parse(name: &str) -> Option<(&str, Self)> {
        let (target, tag) = name.strip_suffix(".tmp")?.rsplit_once('.')?;
        let [machine, pid, serial] = tag.split('-').collect::<Vec<_>>()[..] else { return None };
        let writer = Self { machine: u64::from_str_radix(machine, 16).ok()?, pid: pid.parse().ok()? };
        (machine.len() == 16 && serial.parse::<u64>().is_ok()).then_some((target, writer))
    }

    /// Returns `false` if it cannot tell, as for a process on another machine.
    pub fn has_exited(self, this_machine: u64) -> bool {
        self.machine == this_machine && system::has_exited(self.pid)
    }
}
