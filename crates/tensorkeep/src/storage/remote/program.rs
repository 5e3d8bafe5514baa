//! Runs a program that prints a key, such as a `credential_process`.

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::failure::Failure;
use crate::util::parallel::{POLL, new_thread};
use crate::util::waiting;
use crate::util::watch::Unwatched;

/// A program may wait for a person to confirm a login, so it gets this many timeouts: two minutes, by default.
const TIMEOUTS: u32 = 4;

#[derive(Debug, Clone, Default)]
pub(super) struct Program {
    words: Vec<String>,
    limit: Duration,
}

impl Program {
    /// `timeout` is that of one request.
    pub fn new(words: impl IntoIterator<Item = impl Into<String>>, timeout: Duration) -> Self {
        Self { words: words.into_iter().map(Into::into).collect(), limit: TIMEOUTS * timeout }
    }

    /// Kills the program if it takes too long, or if its caller is interrupted. Errors never quote its output.
    pub fn output(&self) -> Result<Vec<u8>, Failure> {
        let (name, arguments) =
            self.words.split_first().ok_or_else(|| Failure::Local("the command is empty".into()))?;
        check_cancelled()?;
        let mut command = Command::new(name);
        command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|cause| Failure::Local(format!("cannot run {name:?}: {cause}")))?;
        self.wait(name, &mut child).inspect_err(|_| _ = child.kill().and_then(|()| child.wait()))
    }

    fn wait(&self, name: &str, child: &mut Child) -> Result<Vec<u8>, Failure> {
        let (stdout, stderr) = (read_to_end(child.stdout.take())?, read_to_end(child.stderr.take())?);
        let started = Instant::now();
        loop {
            // Only the pipe that is needed must have ended. An agent that the program started may keep the other open.
            match child.try_wait().map_err(|cause| Failure::Local(format!("cannot wait for {name:?}: {cause}")))? {
                Some(status) if status.success() && stdout.is_finished() => {
                    return Ok(stdout.join().unwrap_or_default());
                }
                Some(status) if !status.success() && stderr.is_finished() => {
                    let complaint = last_line(&stderr.join().unwrap_or_default());
                    return Err(Failure::Local(format!("{name:?} failed with {status}, and said {complaint:?}")));
                }
                _ if started.elapsed() > self.limit => {
                    return Err(Failure::Local(format!(
                        "{name:?} did not finish within {} seconds ({TIMEOUTS} times $TENSORKEEP_S3_TIMEOUT)",
                        self.limit.as_secs_f64()
                    )));
                }
                _ => check_cancelled()?,
            }
            std::thread::sleep(POLL / 5);
        }
    }
}

fn check_cancelled() -> Result<(), Failure> {
    waiting::check(&Unwatched).map_err(|_| Failure::Cancelled)
}

/// Each pipe has its own thread, since a program stops when either is full.
fn read_to_end(pipe: Option<impl Read + Send + 'static>) -> Result<JoinHandle<Vec<u8>>, Failure> {
    let read = move || {
        let mut bytes = Vec::new();
        if let Some(mut pipe) = pipe {
            let _ = pipe.read_to_end(&mut bytes);
        }
        bytes
    };
    let thread = new_thread("tensorkeep-key").ok().and_then(|thread| thread.spawn(read).ok());
    thread.ok_or_else(|| Failure::Local("the system refused to start a thread".into()))
}

fn last_line(text: &[u8]) -> String {
    String::from_utf8_lossy(text).trim().lines().next_back().unwrap_or_default().chars().take(300).collect()
}
