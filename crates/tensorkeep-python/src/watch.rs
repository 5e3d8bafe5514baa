//! A watch on a run.

use std::time::Duration;

use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use tensorkeep::{Error, Period, Watched};

use crate::call::{call, exception};

#[pyclass(module = "tensorkeep._engine")]
pub struct Watch {
    watch: tensorkeep::Watch,
    run: String,
    timeout: Option<Duration>,
}

/// Seconds, or text such as `10m`.
#[derive(FromPyObject)]
pub enum Timeout {
    Seconds(f64),
    Text(String),
}

impl Watch {
    pub fn new(store: &tensorkeep::Store, run: String, timeout: Option<Timeout>) -> PyResult<Self> {
        let timeout = match timeout {
            Some(Timeout::Seconds(seconds)) => Duration::try_from_secs_f64(seconds).ok(),
            Some(Timeout::Text(text)) => Some(text.parse::<Period>().map_err(exception)?.duration()),
            None => None,
        };
        Ok(Self { watch: store.watch(&run).map_err(exception)?, run, timeout })
    }
}

#[pymethods]
impl Watch {
    fn __iter__(this: PyRef<Self>) -> PyRef<Self> {
        this
    }

    fn __next__(&mut self, py: Python) -> PyResult<Option<String>> {
        match call(py, || self.watch.wait(self.timeout))? {
            Watched::Checkpoint(found) => {
                serde_json::to_string(&found).map(Some).map_err(|cause| exception(Error::internal(cause)))
            }
            Watched::Ended => Ok(None),
            Watched::TimedOut => Err(PyTimeoutError::new_err(format!(
                "run {:?} has saved nothing new for {:?}\nhint: `tensorkeep ls` shows whether it is alive",
                self.run,
                self.timeout.unwrap_or_default()
            ))),
        }
    }
}
