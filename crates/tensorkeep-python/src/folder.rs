//! A model's folder, which is read without being written out.

use std::path::PathBuf;

use pyo3::prelude::*;
use tensorkeep::OpenedSource;

use crate::call::call;
use crate::reader::Reader;

#[pyclass(frozen, module = "tensorkeep._engine")]
pub struct Folder(pub OpenedSource, pub tensorkeep::Folder);

#[pymethods]
impl Folder {
    fn names(&self) -> Vec<&str> {
        self.1.names()
    }

    fn reader(&self, py: Python, name: &str) -> PyResult<Reader> {
        call(py, || self.1.reader(name).map(Reader))
    }

    fn first_bytes(&self, py: Python, name: &str, length: u64) -> PyResult<Vec<u8>> {
        call(py, || self.1.first_bytes(name, length))
    }

    fn write_without_weights(&self, py: Python, directory: PathBuf) -> PyResult<()> {
        call(py, || self.1.write_without_weights(&directory))
    }

    fn cached_without_weights(&self, py: Python, extra: Vec<(String, Vec<u8>)>) -> PyResult<PathBuf> {
        call(py, || self.0.cached_without_weights(&self.1, &extra))
    }
}
