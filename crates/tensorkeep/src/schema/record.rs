//! What the log knows of checkpoints and attempts. These outlive the content they describe.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};

use super::keep::Retention;
use crate::storage::{ProcessId, this_machine};
use crate::util::error::{Error, Result};
use crate::util::id::{Digest, Id};

/// Numbers that describe a checkpoint, by name. They may be NaN.
pub type Metrics = BTreeMap<String, f64>;

/// A run's settings: any JSON object.
pub type Config = serde_json::Map<String, serde_json::Value>;

/// Class names and their numbers.
pub type Labels = BTreeMap<String, i64>;

/// What a checkpoint holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// A tree of tensors and values.
    State,
    /// Bytes that some library wrote.
    Files,
}

/// What the caller says about a checkpoint when saving it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Details {
    /// How many steps of training are finished.
    pub step: Option<u64>,
    /// Makes it reachable as `run/name`.
    pub name: Option<String>,
    /// Such as the validation loss.
    pub metrics: Metrics,
    /// The checkpoints that it was made from.
    pub parents: Vec<Id>,
    /// The library whose objects it holds, such as `torch`.
    pub framework: Option<String>,
}

impl Details {
    pub(crate) fn check(&self) -> Result<()> {
        self.name.as_deref().map_or(Ok(()), |name| check_text("checkpoint name", name))?;
        check_metrics(&self.metrics)
    }
}

/// A checkpoint as its commit recorded it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub id: Id,
    pub run: String,
    /// Orders the checkpoints of a run, in any store.
    #[serde(rename = "place")]
    pub sequence: u64,
    pub attempt: Option<Id>,
    /// Rises with each restore of its attempt, from 1. It is 0 if a training loop did not save it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub branch: u32,
    pub kind: Kind,
    #[serde(with = "jiff::fmt::serde::timestamp::microsecond::required")]
    pub created: Timestamp,
    pub details: Details,
    /// Where its files came from.
    pub path: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<Digest>,
    /// The digests of the largest of several files. They identify the weights even if the other files differ.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<Digest>,
    /// The tracker that saw it being saved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tracker: Option<Id>,
    /// Its own tags, besides those of its run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    /// The records of parts of its folder, whose place it takes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaces: Vec<Id>,
    pub size: u64,
    pub added: u64,
    pub has_nan: bool,
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The digests that identify a set of files.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub digest: Digest,
    /// The digests of the largest weights files, largest first.
    pub members: Vec<Digest>,
}

impl Identity {
    /// Whether `digest` and `members` are of the same files, or of the same weights among other files.
    pub fn matches(&self, digest: Digest, members: &[Digest]) -> bool {
        let ours = if self.members.is_empty() { std::slice::from_ref(&self.digest) } else { &self.members };
        let theirs = if members.is_empty() { std::slice::from_ref(&digest) } else { members };
        // Two models may share a frozen shard, so one of them must have all weights files of the other.
        let has_all = |all: &[Digest], some: &[Digest]| some.iter().all(|member| all.contains(member));
        self.digest == digest || (theirs.contains(&ours[0]) && (has_all(theirs, ours) || has_all(ours, theirs)))
    }
}

/// What tracking adds to a record.
pub(crate) struct Tracked {
    pub tracker: Id,
    pub attempt: Id,
    pub tags: Vec<String>,
    pub replaces: Vec<Id>,
}

impl Record {
    pub fn tracked(self, tracked: Option<&Tracked>) -> Self {
        let Some(Tracked { tracker, attempt, tags, replaces }) = tracked else { return self };
        Self {
            tracker: Some(*tracker),
            attempt: Some(*attempt),
            tags: tags.clone(),
            replaces: replaces.clone(),
            ..self
        }
    }

    pub fn known_as(self, identity: Option<&Identity>) -> Self {
        let members = identity.map(|identity| identity.members.clone()).unwrap_or_default();
        Self { digest: identity.map(|identity| identity.digest), members, ..self }
    }

    pub fn label(&self) -> String {
        label(self.id, &self.run, self.details.step, self.details.name.as_deref())
    }
}

/// How messages name a checkpoint.
pub(crate) fn label(id: Id, run: &str, step: Option<u64>, name: Option<&str>) -> String {
    match (step, name) {
        (Some(step), _) => format!("{run}@{step} ({})", id.short()),
        (None, Some(name)) => format!("{run}/{name} ({})", id.short()),
        (None, None) => format!("{run} ({})", id.short()),
    }
}

/// Where and how an attempt was started.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Environment {
    /// The command line, without secrets.
    pub command: Vec<String>,
    /// The machine's name.
    pub host: String,
    /// The commit that the code was at.
    pub git_commit: Option<String>,
    /// Library versions, by name.
    pub versions: BTreeMap<String, String>,
}

/// An attempt as its start recorded it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Start {
    pub id: Id,
    pub run: String,
    #[serde(with = "jiff::fmt::serde::timestamp::microsecond::required")]
    pub started: Timestamp,
    pub environment: Environment,
    /// Whether this attempt restarts the run from scratch.
    pub restart: bool,
    /// The retention rules. `None` keeps every checkpoint.
    pub keep: Option<Retention>,
    /// `None` leaves the run's config as it was.
    pub config: Option<Config>,
    pub labels: Option<Labels>,
    pub tags: Vec<String>,
    /// The process that started it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<ProcessId>,
    /// Whether its git tree had uncommitted changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub git_dirty: Option<bool>,
}

impl Start {
    /// An attempt of which nothing more is known.
    pub fn bare(id: Id, run: &str, started: Timestamp) -> Self {
        let (environment, restart, keep, config, labels, tags, process, git_dirty) = Default::default();
        Self { id, run: run.into(), started, environment, restart, keep, config, labels, tags, process, git_dirty }
    }
}

/// JSON has no numbers that are not finite, so those become text.
pub(crate) fn number_as_json(number: f64) -> serde_json::Value {
    match number {
        f64::INFINITY => "Infinity".into(),
        f64::NEG_INFINITY => "-Infinity".into(),
        _ if number.is_nan() => "NaN".into(),
        _ => number.into(),
    }
}

pub(crate) fn serialize_number<S: Serializer>(number: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    number_as_json(*number).serialize(serializer)
}

/// The status of an attempt, and so of its run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// Started, and not known to have ended. A process that was killed outright keeps this status.
    Running,
    /// Closed cleanly.
    #[default]
    Finished,
    /// Ended by an error.
    Failed,
    /// Saved and exited on a signal.
    Preempted,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Changes to a checkpoint's tags, metrics and note.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Annotation {
    /// Replaces its tags.
    pub tags: Option<Vec<String>>,
    /// Added to its metrics, replacing those of the same name.
    pub metrics: Metrics,
    /// Replaces its note; an empty one removes it.
    pub note: Option<String>,
}

const MAX_NAME: usize = 1024;

/// Names stay printable, so that they can be typed and shown.
pub(crate) fn check_text(what: &str, text: &str) -> Result<()> {
    let fault = match text {
        "" => format!("the {what} is empty"),
        _ if text.len() > MAX_NAME => format!("a {what} of {} bytes is too long", text.len()),
        _ if text.chars().any(char::is_control) => format!("the {what} {text:?} holds a control character"),
        _ => return Ok(()),
    };
    Err(Error::invalid(fault).hint(format!("use printable text of up to {MAX_NAME} bytes")))
}

/// Fails unless `name` can name a run: any printable text without `/`, `@` or `:`.
pub(crate) fn check_run_name(name: &str) -> Result<()> {
    check_ref_part("run name", name)
}

/// Fails unless `name` can stand in a ref, as the name of a run, model or alias does.
pub(crate) fn check_ref_part(what: &str, name: &str) -> Result<()> {
    check_text(what, name)?;
    match name.chars().find(|c| "/@:".contains(*c)) {
        Some(c) => Err(Error::invalid(format!("the {what} {name:?} holds {c:?}, which has a meaning in refs"))
            .hint("leave out /, @ and :")),
        None => Ok(()),
    }
}

pub(crate) fn check_metrics(metrics: &Metrics) -> Result<()> {
    metrics.keys().try_for_each(|name| check_text("metric name", name))
}

pub(crate) fn check_tags(tags: &[String]) -> Result<()> {
    tags.iter().try_for_each(|tag| check_text("tag", tag))
}

/// The current time, cut to the microseconds that the log stores.
pub(crate) fn now() -> Timestamp {
    Timestamp::from_microsecond(Timestamp::now().as_microsecond()).unwrap_or_default()
}

pub(crate) fn this_process() -> ProcessId {
    ProcessId::current(this_machine())
}

pub(crate) fn system_time(time: Timestamp) -> SystemTime {
    UNIX_EPOCH + Duration::from_micros(time.as_microsecond().max(0) as u64)
}
