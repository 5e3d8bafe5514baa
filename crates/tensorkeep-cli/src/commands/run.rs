use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;
use std::{io, thread};

use serde::Serialize;
use tensorkeep::{
    Checkpoint, Environment, Error, ErrorKind, Id, Mirror, Result, Status, Store, TrackOptions, TrackStartOptions,
    Tracker,
};

use crate::args::{Global, REFS};
use crate::draw::Column::{Left, Right};
use crate::draw::{Page, Table, display, escape_json, marks};
use crate::launch::{Bootstrap, Joined, Supervisor, pass_on};
use crate::terminal;

/// How many of the newest inputs, and of the newest outputs, the summary lists.
const LISTED: usize = 5;

const MINUTES_TO_ATTACH: u64 = 10;
const NO_TRAINER: &str = "hint: --resume saves the Trainer of Transformers or Lightning; a loop of your own needs a \
    tensorkeep.Checkpointer, and then no --resume";

const DETAILS: &str = "\
The script needs no edit. Every Python process that the command starts is tracked. With --resume, run the same
command again after a crash, and training continues from the last checkpoint.

The exit status and the standard output are those of the command.";

/// Run a script, record the models that it saves and loads, and optionally resume it
#[derive(clap::Args)]
#[command(after_help = format!("{DETAILS}\n\n{REFS}"))]
pub struct Args {
    /// The run's name [default: the script's name]
    #[arg(long, value_name = "RUN")]
    name: Option<String>,
    /// Also checkpoint and resume the script's Transformers or Lightning trainer. This needs --name
    #[arg(long, requires = "name")]
    resume: bool,
    /// When the script loads PATH, give it the checkpoint REF instead. May be repeated
    #[arg(long, value_name = "PATH=REF")]
    input: Vec<String>,
    /// Copy each checkpoint to this second store, in the background
    #[arg(long, value_name = "STORE")]
    mirror: Option<PathBuf>,
    /// The command and its arguments, such as: python train.py
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args, global: &Global) -> Result<u8> {
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    // A drill attaches the trainers itself, and must leave the real store alone.
    let is_drilled = args.resume && args.input.is_empty() && std::env::var_os("TENSORKEEP_DRILL").is_some();
    let tracking = match (!is_drilled).then(|| Tracking::start(&args, global, &mut command)).transpose() {
        Ok(tracking) => tracking,
        // Going on with another model than was asked for, or with no checkpoints, would be worse than not starting.
        Err(error) if args.resume || !args.input.is_empty() || *error.kind() == ErrorKind::Invalid => {
            return Err(error);
        }
        Err(error) => {
            terminal::warning(&error.context("nothing will be tracked").to_string());
            None
        }
    };
    let mut supervisor = Supervisor::new().map_err(Error::internal)?;
    if let Some(tracking) = tracking.as_ref().filter(|tracking| tracking.resumes) {
        supervisor.signal_trainers_in(tracking.bootstrap.directory());
    }
    let ended = supervisor.run(&mut command);
    let was_preempted = tracking.as_ref().is_some_and(|tracking| tracking.bootstrap.was_preempted());
    if let Err(cause) = &ended {
        let error = Error::new(ErrorKind::NotFound, format!("cannot run {:?}: {cause}", args.command[0]));
        terminal::error(&error.hint("give the program first, as in: tensorkeep run -- python train.py"));
    }
    if let Some(Err(error)) = tracking.map(|tracking| tracking.finish(ended.as_ref().ok(), global)) {
        terminal::warning(&error.context("the end of the run is not recorded").to_string());
    }
    // A job script requeues by this status, which `torchrun` would replace with its own.
    if let Some(signal) = supervisor.stop_signal().filter(|_| was_preempted) {
        return Ok((128 + signal) as u8);
    }
    // The statuses that a shell gives.
    Ok(ended.map_or_else(|cause| if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 }, pass_on))
}

struct Tracking {
    store: Store,
    run: String,
    tracker: Tracker,
    bootstrap: Bootstrap,
    /// Absolute paths, and the ids of the checkpoints to load instead.
    inputs: BTreeMap<String, String>,
    resumes: bool,
}

#[derive(Serialize)]
struct Summary {
    run: String,
    status: Status,
    inputs: Vec<Checkpoint>,
    outputs: Vec<Checkpoint>,
    /// What the next start resumes from.
    #[serde(skip_serializing_if = "Option::is_none")]
    latest: Option<Checkpoint>,
}

impl Tracking {
    fn start(args: &Args, global: &Global, command: &mut Command) -> Result<Self> {
        let store = global.any_store()?;
        let inputs = args.input.iter().map(|input| resolve(input, &store)).collect::<Result<_>>()?;
        let location = location_of(&store)?;
        let trainers_mirror = args.mirror.as_ref().filter(|_| args.resume);
        let trainers_mirror = trainers_mirror.map(|mirror| location_of(&Store::open(mirror)?)).transpose()?;
        let words: Vec<_> = args.command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
        let run = args.name.clone().unwrap_or_else(|| tensorkeep::run_name_for(&words));
        let script = words.iter().map(Path::new).find(|word| word.extension() == Some("py".as_ref()) && word.is_file());
        let directory = Path::new(".").join(script.and_then(Path::parent).unwrap_or(Path::new("")));
        let environment = Environment::describe(&words, &directory, BTreeMap::new());
        let mirror = args.mirror.as_ref().map(Mirror::at).transpose()?;
        let mut more = TrackStartOptions::default();
        more.git_dirty = environment.git_commit.as_ref().and_then(|_| Environment::is_git_dirty(&directory));
        let tracker =
            Tracker::start_with(&store, &run, TrackOptions { environment, mirror, ..TrackOptions::default() }, more)?;
        let joined = Joined { store: location, run: run.clone(), attempt: tracker.attempt().to_string() };
        let bootstrap = Bootstrap::attach(command, &joined, &inputs).map_err(|cause| {
            let _ = tracker.close(Status::Failed);
            let kind = ErrorKind::Storage { errno: cause.raw_os_error(), path: "TMPDIR".into() };
            Error::new(kind, format!("cannot write a temporary file: {cause}")).hint("set TMPDIR to a place with room")
        })?;
        if args.resume {
            bootstrap.resume_trainers(command, &joined, trainers_mirror.as_deref());
            warn_unless_attached_soon(bootstrap.attached_file());
        }
        Ok(Self { store, run, tracker, bootstrap, inputs, resumes: args.resume })
    }

    /// `ended` is `None` if the command could not be started.
    fn finish(self, ended: Option<&ExitStatus>, global: &Global) -> Result<()> {
        let status = match ended.is_some_and(ExitStatus::success) {
            true => Status::Finished,
            false if self.bootstrap.was_preempted() => Status::Preempted,
            false => Status::Failed,
        };
        self.tracker.close(status)?;
        if ended.is_none() {
            return Ok(());
        }
        let has_trainer = self.bootstrap.attached_file().exists();
        let latest = has_trainer.then(|| self.store.get(&self.run).ok()).flatten().filter(|one| one.path.is_none());
        let mut summary = Summary { run: self.run, status, inputs: Vec::new(), outputs: Vec::new(), latest };
        let joined = self.bootstrap.joined();
        for one in &joined {
            summary.add(one)?;
        }
        if joined.is_empty() {
            terminal::warning(
                "no Python process was tracked\nhint: it needs the tensorkeep package, must not be started with \
                 -E, -I or -S, and must keep what is in PYTHONPATH: write PYTHONPATH=src:$PYTHONPATH",
            );
        }
        if self.resumes && status == Status::Finished && !has_trainer {
            terminal::warning(&format!("no trainer was attached, so there is nothing to resume from\n{NO_TRAINER}"));
        }
        for (path, id) in &self.inputs {
            if summary.inputs.iter().all(|input| input.id.to_string() != *id) {
                terminal::warning(&format!("--input had no effect on {path}: the command never loaded that path"));
            }
        }
        let mut page = Page::default();
        match global.json {
            true => page.line(escape_json(&serde_json::to_string(&summary).map_err(Error::internal)?)),
            false => summary.draw(&mut page),
        }
        terminal::print_aside(&page);
        Ok(())
    }
}

fn location_of(store: &Store) -> Result<String> {
    store.location().into_string().map_err(|location| {
        Error::new(ErrorKind::Invalid, format!("{location:?} is not valid Unicode")).hint("give another store")
    })
}

/// The end of a long job would be too late to learn that nothing was saved.
fn warn_unless_attached_soon(attached: PathBuf) {
    thread::spawn(move || {
        thread::sleep(Duration::from_secs(60 * MINUTES_TO_ATTACH));
        if !attached.exists() {
            terminal::warning(&format!("no trainer has begun to train in {MINUTES_TO_ATTACH} minutes\n{NO_TRAINER}"));
        }
    });
}

/// Paths such as `epoch=3.ckpt` hold `=`, and so may refs, so the first split that leaves a ref counts.
fn resolve(input: &str, store: &Store) -> Result<(String, String)> {
    let mut outcome = Err(Error::new(ErrorKind::Invalid, format!("--input {input:?} is not PATH=REF"))
        .hint("write it as in --input pretrained.pt=chat:prod"));
    for (split, _) in input.match_indices('=') {
        let Ok(path) = std::path::absolute(&input[..split]) else { continue };
        outcome = store.get_held(&input[split + 1..]).map(|one| (path.to_string_lossy().into(), one.id.to_string()));
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

impl Summary {
    fn add(&mut self, Joined { store, run, attempt }: &Joined) -> Result<()> {
        let options = TrackOptions { join: Id::parse(attempt), ..TrackOptions::default() };
        let tracker = Tracker::start(&Store::open(store)?, run, options)?;
        for input in tracker.inputs()? {
            if self.inputs.iter().all(|known| known.id != input.id) {
                self.inputs.push(input);
            }
        }
        self.outputs.extend(tracker.outputs()?);
        self.outputs.sort_by_key(|output| output.created);
        Ok(())
    }

    fn draw(&self, page: &mut Page) {
        let Self { run, status, inputs, outputs, latest } = self;
        let (loads, saves) =
            (display::count(inputs.len() as u64, "input"), display::count(outputs.len() as u64, "output"));
        page.line(match latest {
            Some(latest) => {
                format!("tensorkeep: run {run:?} {status}, and its latest checkpoint is {}", latest.label())
            }
            None => format!("tensorkeep: run {run:?} {status}, with {loads} and {saves}"),
        });
        let mut table = Table::new([Left(""), Left(""), Right(""), Left(""), Left("")]);
        for (verb, all) in [("  loaded", inputs), ("  saved", outputs)] {
            let (earlier, listed) = all.split_at(all.len().saturating_sub(LISTED));
            if !earlier.is_empty() {
                table.row([verb.into(), format!("{} earlier", earlier.len()).into()]);
            }
            for one in listed {
                let (size, path) = (display::size(one.size), display::optional(one.path.as_ref()));
                table.row([verb.into(), one.label().into(), size.into(), path.into(), marks(one, None)]);
            }
        }
        table.draw(page);
    }
}
