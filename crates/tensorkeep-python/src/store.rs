//! A store.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use tensorkeep::{Annotation, ExportOptions, Filter, Metrics, SourceName, VersionFilter};

use crate::attempt::Keep;
use crate::call::{Logger, call, call_for_json};
use crate::folder::Folder;
use crate::memory::Lender;
use crate::reader::Reader;
use crate::source::SourceArgument;
use crate::tracker::{UsedParts, id};
use crate::tree::{DetailParts, StateParts};
use crate::watch::{Timeout, Watch};

/// The key, `weights_only` and `overwrite`.
#[derive(FromPyObject)]
struct ExportParts(Option<String>, bool, bool);

impl From<ExportParts> for ExportOptions {
    fn from(ExportParts(key, weights_only, overwrite): ExportParts) -> Self {
        let mut options = Self::default();
        (options.key, options.weights_only, options.overwrite) = (key, weights_only, overwrite);
        options
    }
}

/// The run, the name, and the steps, values and times.
type Curve = (String, String, Vec<u64>, Vec<f64>, Vec<f64>);

#[pyclass(frozen, module = "tensorkeep._engine")]
pub struct Store(pub tensorkeep::Store);

#[pymethods]
impl Store {
    #[new]
    fn new(py: Python, location: Option<PathBuf>) -> PyResult<Self> {
        let location = location.unwrap_or_else(tensorkeep::Store::default_location);
        call(py, || Ok(Self(tensorkeep::Store::open(location)?.watched(Arc::new(Logger)))))
    }

    fn location(&self) -> OsString {
        self.0.location()
    }

    fn save(
        &self,
        py: Python,
        run: &str,
        state: StateParts,
        lend: Py<PyAny>,
        details: DetailParts,
    ) -> PyResult<String> {
        let state = state.into_state()?;
        call_for_json(py, || self.0.save(run, &state, &mut Lender(lend), details.into()))
    }

    fn reader(&self, py: Python, source: SourceArgument) -> PyResult<Reader> {
        call(py, || self.0.open_source(source)?.reader().map(Reader))
    }

    fn import_path(
        &self,
        py: Python,
        source: SourceArgument,
        run: &str,
        name: Option<&str>,
        step: Option<u64>,
    ) -> PyResult<String> {
        call_for_json(py, || Ok(self.0.import(source, run, name, step)?.checkpoints))
    }

    fn export(&self, py: Python, source: SourceArgument, dest: PathBuf, options: ExportParts) -> PyResult<PathBuf> {
        call(py, || Ok(self.0.export(source, &dest, &options.into())?.path))
    }

    /// An export for this process alone, of which the store takes no note.
    fn write_out(&self, py: Python, checkpoint: String, dest: PathBuf) -> PyResult<()> {
        call(py, || self.0.open_source(SourceName::Ref(checkpoint))?.export(&dest, None).map(drop))
    }

    fn path(&self, py: Python, source: SourceArgument, options: ExportParts) -> PyResult<PathBuf> {
        call(py, || self.0.path(source, &options.into()))
    }

    fn folder(&self, py: Python, checkpoint: String, options: ExportParts) -> PyResult<Option<Folder>> {
        call(py, || {
            let opened = self.0.open_source(SourceName::Ref(checkpoint))?;
            Ok(opened.folder(&options.into())?.map(|folder| Folder(opened, folder)))
        })
    }

    fn identify(&self, py: Python, run: &str, path: PathBuf, parts: UsedParts) -> PyResult<Option<String>> {
        call(py, || Ok(self.0.identify(run, parts.at(path))?.map(|checkpoint| checkpoint.id.to_string())))
    }

    fn copy_record(&self, py: Python, source: &Self, checkpoint: &str) -> PyResult<()> {
        let checkpoint = id(checkpoint)?;
        call(py, || self.0.copy_record(&source.0, checkpoint))
    }

    fn watch(&self, run: String, timeout: Option<Timeout>) -> PyResult<Watch> {
        Watch::new(&self.0, run, timeout)
    }

    fn history(
        &self,
        py: Python,
        runs: Vec<String>,
        names: Option<Vec<String>>,
        abandoned: bool,
    ) -> PyResult<Vec<Curve>> {
        let found = call(py, || self.0.history(&runs, names.as_deref(), abandoned))?;
        Ok(found.into_iter().map(|one| (one.run, one.name, one.steps, one.values, one.times)).collect())
    }

    fn prune(&self, py: Python, run: &str, keep: &Keep, dry_run: bool) -> PyResult<String> {
        call_for_json(py, || self.0.prune(run, keep.0.clone(), dry_run))
    }

    fn remove_run(&self, py: Python, run: &str) -> PyResult<()> {
        call(py, || self.0.remove_runs(&[run], false).map(drop))
    }

    fn annotate_run(&self, py: Python, run: &str, tags: Option<Vec<String>>, note: Option<String>) -> PyResult<String> {
        call_for_json(py, || self.0.annotate_run(run, &Annotation { tags, note, ..Annotation::default() }, &[], &[]))
    }

    fn push(&self, py: Python, reference: &str, to: &Self) -> PyResult<String> {
        call_for_json(py, || Ok(self.0.push(reference, &to.0)?.checkpoint))
    }

    fn pull(&self, py: Python, reference: &str, source: &Self) -> PyResult<String> {
        call_for_json(py, || Ok(self.0.pull(reference, &source.0)?.checkpoint))
    }

    fn get(&self, py: Python, reference: &str) -> PyResult<String> {
        call_for_json(py, || self.0.get(reference))
    }

    fn checkpoints(
        &self,
        py: Python,
        run: Option<String>,
        tags: Vec<String>,
        framework: Option<String>,
        dropped: bool,
    ) -> PyResult<String> {
        call_for_json(py, || self.0.checkpoints(&Filter { run, tags, framework, dropped }))
    }

    fn resumable(&self, py: Python, run: &str) -> PyResult<String> {
        call_for_json(py, || self.0.resumable(run))
    }

    fn best_rule(&self, py: Python, run: &str) -> PyResult<String> {
        call_for_json(py, || self.0.best_rule(run))
    }

    fn check_held(&self, py: Python, reference: &str) -> PyResult<()> {
        call(py, || self.0.get_held(reference).map(drop))
    }

    fn runs(&self, py: Python) -> PyResult<String> {
        call_for_json(py, || self.0.runs())
    }

    fn run(&self, py: Python, name: &str) -> PyResult<String> {
        call_for_json(py, || self.0.run(name))
    }

    fn register(&self, py: Python, reference: &str, model: &str) -> PyResult<String> {
        call_for_json(py, || self.0.register(reference, model))
    }

    fn alias(&self, py: Python, version: &str, alias: &str) -> PyResult<String> {
        call_for_json(py, || self.0.alias(version, alias))
    }

    fn unalias(&self, py: Python, reference: &str) -> PyResult<String> {
        call_for_json(py, || self.0.unalias(reference))
    }

    fn publish(&self, py: Python, version: &str) -> PyResult<String> {
        call_for_json(py, || self.0.publish(version))
    }

    fn archive(&self, py: Python, version: &str) -> PyResult<String> {
        call_for_json(py, || self.0.archive(version))
    }

    fn unarchive(&self, py: Python, version: &str) -> PyResult<String> {
        call_for_json(py, || self.0.unarchive(version))
    }

    fn versions(
        &self,
        py: Python,
        model: Option<String>,
        archived: bool,
        tags: Vec<String>,
        metrics: Vec<String>,
        statuses: Vec<String>,
    ) -> PyResult<String> {
        call_for_json(py, || {
            let mut filter = VersionFilter::default();
            (filter.model, filter.archived, filter.tags) = (model, archived, tags);
            filter.metrics = metrics.iter().map(|text| text.parse()).collect::<Result<_, _>>()?;
            filter.statuses = statuses.iter().map(|text| text.parse()).collect::<Result<_, _>>()?;
            self.0.find_versions(&filter)
        })
    }

    fn annotate(
        &self,
        py: Python,
        reference: &str,
        tags: Option<Vec<String>>,
        metrics: Metrics,
        note: Option<String>,
    ) -> PyResult<String> {
        call_for_json(py, || self.0.annotate(reference, &Annotation { tags, metrics, note }))
    }

    fn pin(&self, py: Python, reference: &str, pinned: bool) -> PyResult<String> {
        call_for_json(py, || self.0.pin(reference, pinned))
    }

    fn rewind(&self, py: Python, reference: &str) -> PyResult<String> {
        call_for_json(py, || self.0.rewind(reference))
    }

    fn remove(&self, py: Python, reference: &str) -> PyResult<()> {
        call(py, || self.0.remove(&[reference]).map(drop))
    }

    fn gc(&self, py: Python) -> PyResult<u64> {
        call(py, || Ok(self.0.gc()?.freed))
    }

    fn compact(&self, py: Python) -> PyResult<u64> {
        call(py, || Ok(self.0.compact(false)?.saved))
    }

    fn verify(&self, py: Python) -> PyResult<String> {
        call_for_json(py, || self.0.verify())
    }

    fn repair(&self, py: Python, source: Option<&Self>, dry_run: bool) -> PyResult<String> {
        call_for_json(py, || self.0.repair(source.map(|source| &source.0), dry_run))
    }
}
