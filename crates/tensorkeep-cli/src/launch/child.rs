//! Stands in for a child process: signals go to it, and its end becomes ours.

use std::mem::MaybeUninit;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{io, thread};

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int, pid_t};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::emulate_default_handler;
use signal_hook::low_level::siginfo::{Cause, Origin};

use super::trainers;

const FORWARDED: [c_int; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];

const POLL: Duration = Duration::from_millis(50);

/// How long the command gets to end by itself once its trainers have stopped.
const GRACE: Duration = Duration::from_secs(5);

/// While one exists, the signals that it forwards do not end this process.
pub struct Supervisor {
    signals: SignalsInfo<WithOrigin>,
    trainers: Option<PathBuf>,
    stop_signal: Option<c_int>,
}

impl Supervisor {
    pub fn new() -> io::Result<Self> {
        // The child inherits that a signal is ignored, as under `nohup`, only while it has no handler here.
        let heeded = FORWARDED.into_iter().filter(|&signal| !is_ignored(signal));
        Ok(Self { signals: SignalsInfo::new(heeded.chain([SIGCHLD]))?, trainers: None, stop_signal: None })
    }

    /// Sends SIGTERM and SIGUSR1 straight to the trainers that have a file in `directory`.
    ///
    /// A program in between would not pass them on, or would kill the trainers before they have saved.
    pub fn signal_trainers_in(&mut self, directory: PathBuf) {
        self.trainers = Some(directory);
    }

    /// The last signal that asked the trainers to stop.
    pub fn stop_signal(&self) -> Option<i32> {
        self.stop_signal
    }

    /// The child stays in our process group, so that the terminal and job control treat it as they would without us.
    pub fn run(&mut self, command: &mut Command) -> io::Result<ExitStatus> {
        die_with_us(command);
        let mut child = command.spawn()?;
        FORWARDED.into_iter().for_each(|signal| _ = self.signals.add_signal(signal));
        loop {
            if let Some(status) = child.try_wait()? {
                // A signal to the whole job may have ended the child before we have looked at ours.
                let late: Vec<_> = self.signals.pending().map(|origin| origin.signal).filter(asks_to_stop).collect();
                if let Some(&signal) = late.first() {
                    self.stop_trainers(signal, &mut child)?;
                }
                return Ok(status);
            }
            let signals: Vec<_> = self.signals.wait().filter(is_ours_alone).map(|origin| origin.signal).collect();
            for signal in signals {
                if asks_to_stop(&signal) {
                    self.stop_trainers(signal, &mut child)?;
                }
                if child.try_wait()?.is_none() {
                    // The child has not been reaped, so the id is still its own.
                    send(child.id() as pid_t, signal);
                }
            }
        }
    }

    /// Returns once they have gone, or a signal of another kind has come. A trainer that is the child needs none of this.
    fn stop_trainers(&mut self, signal: c_int, child: &mut Child) -> io::Result<()> {
        let Some(directory) = self.trainers.clone() else { return Ok(()) };
        self.stop_signal = Some(signal);
        let alive = trainers::alive_in(&directory);
        if alive.is_empty() || alive.contains(&(child.id() as pid_t)) {
            return Ok(());
        }
        alive.iter().for_each(|&trainer| send(trainer, signal));
        let mut last_seen = Instant::now();
        while self.signals.pending().all(|origin| origin.signal == SIGCHLD || origin.signal == signal) {
            if trainers::alive_in(&directory).iter().any(|trainer| alive.contains(trainer)) {
                last_seen = Instant::now();
            } else if child.try_wait()?.is_some() || last_seen.elapsed() > GRACE {
                break;
            }
            thread::sleep(POLL);
        }
        Ok(())
    }
}

fn asks_to_stop(signal: &c_int) -> bool {
    [SIGTERM, SIGUSR1].contains(signal)
}

fn send(process: pid_t, signal: c_int) {
    // SAFETY: It takes no pointers.
    unsafe { libc::kill(process, signal) };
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
