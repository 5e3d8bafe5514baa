//! The tracker of one process.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use pyo3::prelude::*;
use tensorkeep::{Error, Id, Mirror, PathKeep, TrackOptions, TrackStartOptions, Used};

use crate::attempt::{Keep, StartParts};
use crate::call::{call, call_for_json, exception, from_json};
use crate::recorder::Recorder;
use crate::store::Store;
use crate::tree::DetailParts;

/// The part of [`TrackOptions`] that is not a [`StartParts`], in the same dict.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct OptionParts {
    copy: bool,
    keep: Option<Py<Keep>>,
    keep_all: bool,
    blocking: bool,
    attempt: Option<String>,
    parents: Vec<String>,
    mirror: Option<PathBuf>,
    exclude: Py<Globs>,
    /// Seconds since 1970.
    since: f64,
}

#[pyclass(frozen, module = "tensorkeep._engine")]
pub struct Globs(tensorkeep::Globs);

#[pymethods]
impl Globs {
    #[new]
    fn new(globs: Vec<String>) -> PyResult<Self> {
        tensorkeep::Globs::new(&globs).map(Self).map_err(exception)
    }

    fn matches(&self, path: PathBuf) -> bool {
        self.0.matches(&path)
    }
}

/// The entries of a directory that count, whether all do, the place, the details and the tags.
#[derive(FromPyObject)]
pub struct UsedParts(Option<Vec<String>>, bool, Option<String>, DetailParts, Vec<String>);

impl UsedParts {
    pub fn at(self, path: PathBuf) -> Used {
        let Self(entries, whole, place, details, tags) = self;
        Used { path, entries, whole, place, details: details.into(), tags }
    }
}

pub fn id(text: &str) -> PyResult<Id> {
    Id::parse(text).ok_or_else(|| exception(Error::internal(format!("{text:?} is not an id"))))
}

#[pyclass(frozen, module = "tensorkeep._engine")]
pub struct Tracker(tensorkeep::Tracker);

#[pymethods]
impl Tracker {
    #[new]
    fn new(py: Python, store: &Store, run: &str, parts: &Bound<PyAny>) -> PyResult<Self> {
        let (own, start): (OptionParts, StartParts) = (parts.extract()?, parts.extract()?);
        let mut more = TrackStartOptions::default();
        more.unscored = own.keep.as_ref().and_then(|keep| keep.get().0.unscored);
        more.since = Duration::try_from_secs_f64(own.since).ok().and_then(|since| UNIX_EPOCH.checked_add(since));
        more.exclude = own.exclude.get().0.clone();
        let keep = match own.keep {
            Some(keep) => PathKeep::Rules(keep.get().0.keep.clone()),
            None if own.keep_all => PathKeep::All,
            None => PathKeep::LikeTheScript,
        };
        let join = own.attempt.as_deref().map(id).transpose()?;
        let parents = own.parents.iter().map(|parent| id(parent)).collect::<PyResult<_>>()?;
        let (config, labels) = (from_json("config", &start.config)?, from_json("labels", &start.labels)?);
        let (without_content, blocking) = (!own.copy, own.blocking);
        call(py, || {
            let environment = if join.is_some() { Default::default() } else { start.environment() };
            more.git_dirty = start.git_dirty(&environment);
            let options = TrackOptions {
                without_content,
                keep,
                blocking,
                join,
                parents,
                mirror: own.mirror.filter(|_| join.is_none()).map(Mirror::at).transpose()?,
                config,
                labels,
                tags: start.tags,
                environment,
            };
            tensorkeep::Tracker::start_with(&store.0, run, options, more).map(Self)
        })
    }

    fn attempt(&self) -> String {
        self.0.attempt().to_string()
    }

    fn recorder(&self) -> Recorder {
        Recorder(self.0.recorder().clone())
    }

    fn will_save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        call(py, || self.0.will_save(&path))
    }

    fn will_write(&self, py: Python, path: Option<PathBuf>) -> PyResult<()> {
        call(py, || self.0.will_write(path.as_deref()))
    }

    fn will_rename(&self, py: Python, source: PathBuf, destination: PathBuf) -> PyResult<()> {
        call(py, || self.0.will_rename(&source, &destination))
    }

    fn will_delete(&self, py: Python, path: PathBuf) -> PyResult<()> {
        call(py, || self.0.will_delete(&path))
    }

    fn saved(&self, py: Python, path: PathBuf, parts: UsedParts) -> PyResult<()> {
        call(py, || self.0.saved(parts.at(path)))
    }

    fn saved_in(&self, py: Python, source: PathBuf) -> PyResult<Vec<std::ffi::OsString>> {
        call(py, || Ok(self.0.saved_in(&source)?.into_iter().map(Into::into).collect()))
    }

    fn is_weights_of_folder(&self, py: Python, file: PathBuf) -> PyResult<bool> {
        call(py, || self.0.is_weights_of_folder(&file))
    }

    fn copied(&self, py: Python, source: PathBuf, path: PathBuf, parts: UsedParts) -> PyResult<()> {
        call(py, || self.0.copied(&source, parts.at(path)))
    }

    fn note_versions(&self, py: Python, versions: BTreeMap<String, String>) -> PyResult<()> {
        call(py, || self.0.note_versions(versions))
    }

    fn loaded(&self, py: Python, path: PathBuf, parts: UsedParts) -> PyResult<usize> {
        call(py, || self.0.loaded(parts.at(path)))
    }

    fn loaded_checkpoint(&self, py: Python, store: Option<&Store>, checkpoint: &str) -> PyResult<usize> {
        let checkpoint = id(checkpoint)?;
        call(py, || self.0.loaded_checkpoint(store.map(|store| &store.0), checkpoint))
    }

    fn input(&self, py: Python, ticket: usize) -> PyResult<String> {
        call_for_json(py, || self.0.input(ticket))
    }

    fn parents(&self, py: Python, store: &Store) -> PyResult<Vec<String>> {
        call(py, || Ok(self.0.parents_in(&store.0)?.iter().map(Id::to_string).collect()))
    }

    fn inputs(&self, py: Python) -> PyResult<String> {
        call_for_json(py, || self.0.inputs())
    }

    fn outputs(&self, py: Python) -> PyResult<String> {
        call_for_json(py, || self.0.outputs())
    }

    fn wait(&self, py: Python) -> PyResult<()> {
        call(py, || self.0.wait())
    }

    fn wait_for_mirror(&self, py: Python) -> PyResult<()> {
        call(py, || self.0.wait_for_mirror())
    }

    fn close(&self, py: Python, status: &str) -> PyResult<()> {
        let status = from_json("status", &format!("{status:?}"))?;
        call(py, || self.0.close(status))
    }
}
