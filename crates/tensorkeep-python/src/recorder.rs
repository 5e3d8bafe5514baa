//! What takes the points of an attempt or a tracker.

use std::time::{Duration, UNIX_EPOCH};

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyString};
use tensorkeep::Metrics;

use crate::call::call;

#[pyclass(frozen, module = "tensorkeep._engine")]
pub struct Recorder(pub tensorkeep::Recorder);

#[pymethods]
impl Recorder {
    /// Keeps the GIL, since getting it back can take milliseconds. `False` means that nothing was logged.
    fn quick_log(&self, metrics: &Bound<PyAny>, step: &Bound<PyAny>) -> bool {
        let step = if step.is_none() { Some(None) } else { plain_step(step).map(Some) };
        step.and_then(|step| with_plain(metrics, |metrics| Some(self.0.quick_log(metrics, step)))).unwrap_or(false)
    }

    fn step_for(&self, py: Python, names: Vec<String>, step: Option<u64>) -> PyResult<u64> {
        call(py, || self.0.step_for(&Vec::from_iter(names.iter().map(String::as_str)), step))
    }

    /// `time` is in seconds since 1970.
    fn log_at(&self, py: Python, metrics: Metrics, step: u64, time: f64) -> PyResult<()> {
        let time = UNIX_EPOCH + Duration::try_from_secs_f64(time).unwrap_or_default();
        call(py, || self.0.log_at(&Vec::from_iter(metrics.iter().map(|(name, value)| (&**name, *value))), step, time))
    }

    fn go_on_from(&self, step: u64) {
        self.0.go_on_from(step);
    }

    fn note_stale_scores(&self) {
        self.0.note_stale_scores();
    }

    fn note_tick(&self, step: u64) {
        self.0.note_tick(step);
    }
}

pub fn plain_step(step: &Bound<PyAny>) -> Option<u64> {
    let step: i64 = step.cast::<PyInt>().ok().filter(|step| !step.is_instance_of::<PyBool>())?.extract().ok()?;
    step.try_into().ok()
}

/// Calls `work` if `metrics` is a dict of Python's own numbers. Reading any other kind may wait for a device.
pub fn with_plain<T>(metrics: &Bound<PyAny>, work: impl FnOnce(&[(&str, f64)]) -> Option<T>) -> Option<T> {
    fn plain<'a>((name, value): &'a (Bound<PyAny>, Bound<PyAny>)) -> Option<(&'a str, f64)> {
        let number = match value.cast::<PyFloat>() {
            Ok(float) => float.value(),
            Err(_) => value.cast_exact::<PyInt>().ok()?.extract().ok()?,
        };
        Some((name.cast::<PyString>().ok()?.to_str().ok()?, number))
    }
    let metrics = metrics.cast_exact::<PyDict>().ok()?;
    if metrics.len() == 1 {
        return work(&[plain(&metrics.iter().next()?)?]);
    }
    work(&Vec::from_iter(metrics.iter()).iter().map(plain).collect::<Option<Vec<_>>>()?)
}
