//! Stands in for a child process: signals go to it, and its end becomes ours.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::emulate_default_handler;
use signal_hook::low_level::siginfo::{Cause, Origin};

const FORWARDED: [c_int; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];

/// While one exists, the signals that it forwards do not end this process.
pub struct Supervisor(SignalsInfo<WithOrigin>);

impl Supervisor {
    pub fn new() -> io::Result<Self> {
        // The child inherits that a signal is ignored, as under `nohup`, only while it has no handler here.
        let heeded = FORWARDED.into_iter().filter(|&signal| !is_ignored(signal));
        SignalsInfo::new(heeded.chain([SIGCHLD])).map(Self)
    }

    /// The child stays in our process group, so that the terminal and job control treat it as they would without us.
    pub fn run(&mut self, command: &mut Command) -> io::Result<ExitStatus> {
        die_with_us(command);
        let mut child = command.spawn()?;
        FORWARDED.into_iter().for_each(|signal| _ = self.0.add_signal(signal));
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            for Origin { signal, .. } in self.0.wait().filter(is_ours_alone) {
                // SAFETY: It takes no pointers. The child has not been reaped, so the id is still its own.
                unsafe { libc::kill(child.id() as libc::pid_t, signal) };
            }
        }
    }
}

/// The terminal sends its keys to the whole group, and many programs take a second Ctrl-C as "do not even save".
fn is_ours_alone(origin: &Origin) -> bool {
    match origin.signal {
        SIGCHLD => false,
        SIGINT | SIGQUIT => origin.cause != Cause::Kernel && origin.process.is_some(),
        _ => true,
    }
}

fn is_ignored(signal: c_int) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: With no new action this only fills in `action`, for which zeros are valid too.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// SIGKILL cannot be forwarded, but Linux can send one when we are gone.
#[cfg(target_os = "linux")]
fn die_with_us(command: &mut Command) {
    use std::os::unix::process::CommandExt;
    // SAFETY: The closure makes one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(_ = libc::prctl(libc::PR_SET_PDEATHSIG, SIGKILL as libc::c_ulong))) };
}

#[cfg(not(target_os = "linux"))]
fn die_with_us(_: &mut Command) {}

/// Returns the child's exit status, or dies of its signal: a shell stops a loop only for a command that died of Ctrl-C.
pub fn pass_on(status: ExitStatus) -> u8 {
    let Some(signal) = status.signal() else { return status.code().unwrap_or(1) as u8 };
    // The others would dump a core, perhaps over the child's.
    if [SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2].contains(&signal) {
        let _ = emulate_default_handler(signal);
    }
    (128 + signal) as u8
}
