//! One start of the script, in a scratch directory, and what it reported.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use serde::Deserialize;
use tempfile::TempDir;
use tensorkeep::{Error, ErrorKind, Result};

use crate::launch::{Supervisor, import_at_start};

/// How many of the last lines of the script's output an error shows.
const OUTPUT_LINES: usize = 25;

/// These keep experiment trackers that the script starts by itself from recording the drill.
const TRACKERS_OFF: [(&str, &str); 4] =
    [("WANDB_MODE", "disabled"), ("COMET_START_ONLINE", "0"), ("NEPTUNE_MODE", "debug"), ("CLEARML_OFFLINE_MODE", "1")];

/// Digests of what a process held at one moment, by names such as `data` or `unregistered/ema`.
pub type Observations = BTreeMap<String, String>;

/// What one rank saved and observed at a step.
#[derive(Deserialize)]
pub struct Step {
    pub step: u64,
    pub rank: usize,
    /// Empty for the first `Checkpointer` or trainer of the script. For any other it is the run's name and a colon.
    pub prefix: String,
    /// The store's directory, from that of the trial, and the checkpoint's id. Only rank 0 reports one.
    pub checkpoint: Option<(PathBuf, String)>,
    /// At the step's first forward pass, and at its end.
    pub before: Observations,
    pub after: Observations,
}

#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Event {
    Began,
    Base { step: u64 },
    Resumed { step: Option<u64> },
    Step(Step),
    Refused { message: String, hint: String },
    Done,
}

#[derive(Default)]
pub struct Trial {
    pub directory: PathBuf,
    /// The step that is resumed from.
    pub base: u64,
    /// Those after the base.
    pub steps: Vec<Step>,
    /// The step that the script restored, if it restored one.
    pub resumed_from: Option<u64>,
    has_begun: bool,
    is_done: bool,
}

pub struct Scratch<'a> {
    directory: TempDir,
    command: &'a [OsString],
    default_store: Option<&'a Path>,
    at: u32,
    steps: u32,
    supervisor: Supervisor,
}

impl<'a> Scratch<'a> {
    pub fn new(command: &'a [OsString], default_store: Option<&'a Path>, at: u32, steps: u32) -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("tensorkeep-drill-").tempdir().map_err(no_scratch)?;
        Ok(Self {
            directory,
            command,
            default_store,
            at,
            steps,
            supervisor: Supervisor::new().map_err(Error::internal)?,
        })
    }

    pub fn run_unbroken(&mut self) -> Result<Trial> {
        let (trial, status) = self.run("unbroken", None)?;
        if trial.is_done {
            return Ok(trial);
        }
        let (cause, hint) = match trial.steps.last() {
            _ if !status.success() => {
                (format!("the script failed ({status})"), "check that it runs without the drill".into())
            }
            _ if !trial.has_begun => (
                "the script ended without a call of tick() or a save through tensorkeep".into(),
                "drill needs a Checkpointer that ticks or saves, or a trainer of Transformers or Lightning".into(),
            ),
            last => (
                format!(
                    "the script ended {}, before it had gone {} steps past step {}",
                    last.map_or("early".into(), |last| format!("at step {}", last.step)),
                    self.steps,
                    self.at
                ),
                "let it train for longer, or give a smaller --at and --steps".to_owned(),
            ),
        };
        Err(self.failure(&trial, status, &cause).hint(hint))
    }

    pub fn run_resumed(&mut self, name: &str, unbroken: &Trial) -> Result<Trial> {
        let (trial, status) = self.run(name, Some(unbroken.base))?;
        if trial.is_done || (status.success() && trial.has_begun) {
            return Ok(trial);
        }
        let cause = format!("the script did not resume from step {} ({status})", unbroken.base);
        Err(self.failure(&trial, status, &cause).hint("after a crash it would not resume either"))
    }

    fn run(&mut self, name: &str, base: Option<u64>) -> Result<(Trial, ExitStatus)> {
        let (root, directory) = (self.directory.path(), self.directory.path().join(name));
        // Checkpoints and their pointers hold absolute paths, so every trial works under the same one.
        let work = root.join("work");
        let prepared = if base.is_some() { copy_tree(&root.join("base"), &work) } else { fs::create_dir(&work) };
        prepared.and_then(|()| fs::create_dir(&directory)).map_err(no_scratch)?;
        let settings = serde_json::json!({
            "scratch": root.to_string_lossy(), "trial": name, "at": self.at, "steps": self.steps, "base": base,
        });
        let output = File::create(directory.join("output")).map_err(no_scratch)?;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env("TENSORKEEP_DRILL", settings.to_string()).envs(TRACKERS_OFF);
        command.envs(self.default_store.map(|store| ("TENSORKEEP_STORE", store)));
        command.stdin(Stdio::null()).stdout(output.try_clone().map_err(no_scratch)?).stderr(output);
        import_at_start(&mut command, root).map_err(no_scratch)?;
        let status = self.supervisor.run(&mut command).map_err(|cause| {
            Error::new(ErrorKind::NotFound, format!("cannot run {:?}: {cause}", self.command[0]))
                .hint("give the program first, as in: tensorkeep drill -- python train.py")
        })?;
        fs::rename(&work, directory.join("work")).map_err(no_scratch)?;
        Ok((Trial::read(directory)?, status))
    }

    fn failure(&self, trial: &Trial, status: ExitStatus, cause: &str) -> Error {
        let output = fs::read(trial.directory.join("output")).unwrap_or_default();
        let output = String::from_utf8_lossy(&output);
        let lines: Vec<_> = output.lines().filter(|line| !status.success() && !line.trim().is_empty()).collect();
        let last = lines[lines.len().saturating_sub(OUTPUT_LINES)..].iter().map(|line| format!("\n  {line}"));
        Error::new(ErrorKind::Conflict, format!("{cause}{}", last.collect::<String>()))
    }
}

impl Trial {
    fn read(directory: PathBuf) -> Result<Self> {
        let events = fs::read_to_string(directory.join("events")).unwrap_or_default();
        let mut trial = Self { directory, ..Self::default() };
        for event in events.lines().filter_map(|line| serde_json::from_str(line).ok()) {
            match event {
                Event::Began => trial.has_begun = true,
                Event::Base { step } => trial.base = step,
                Event::Resumed { step } => trial.resumed_from = trial.resumed_from.or(step),
                Event::Step(step) => trial.steps.push(step),
                Event::Refused { message, hint } => return Err(Error::new(ErrorKind::Conflict, message).hint(hint)),
                Event::Done => trial.is_done = true,
            }
        }
        trial.steps.sort_by_key(|step| (step.step, step.rank));
        Ok(trial)
    }
}

/// A store's files never change, so links to them do as copies.
fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (source, target) = (entry.path(), to.join(entry.file_name()));
        if entry.file_type()?.is_dir() {
            copy_tree(&source, &target)?;
        } else if !from.ends_with("packs") || fs::hard_link(&source, &target).is_err() {
            fs::copy(&source, &target)?;
        }
    }
    Ok(())
}

fn no_scratch(cause: io::Error) -> Error {
    Error::storage("write to", &std::env::temp_dir(), &cause)
        .hint("set TMPDIR to a place with room for a dozen checkpoints")
}
