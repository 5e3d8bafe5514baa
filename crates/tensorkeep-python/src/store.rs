//! A store.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use tensorkeep::{Annotation, Filter, Metrics};

use crate::call::{Logger, call, call_for_json};
use crate::memory::Lender;
use crate::reader::Reader;
use crate::source::SourceArgument;
use crate::tree::{DetailParts, StateParts};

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

    fn export(&self, py: Python, source: SourceArgument, dest: PathBuf, key: Option<&str>) -> PyResult<PathBuf> {
        call(py, || Ok(self.0.open_source(source)?.export(&dest, key)?.path))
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

    fn versions(&self, py: Python, model: Option<&str>, archived: bool) -> PyResult<String> {
        call_for_json(py, || self.0.versions(model, archived))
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
