//! The connection between ranks, which Python keeps.

use std::sync::Arc;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use tensorkeep::{Communicator, Error, ErrorKind, ProcessGroup, Result};

use crate::call::{call, call_back, call_back_for_ranks};

fn call_transport<T>(work: impl FnOnce(Python) -> PyResult<T>) -> Result<T> {
    Python::attach(|py| {
        work(py).map_err(|raised| {
            if !raised.is_instance_of::<PyException>(py) {
                // Such as Ctrl-C, which the caller must get as it is.
                return call_back::<()>(|_| Err(raised))
                    .err()
                    .unwrap_or_else(|| Error::internal("an exception was lost"));
            }
            Error::new(ErrorKind::RankFailed, raised.value(py).to_string())
        })
    })
}

/// A Python object with `rank`, `gather`, `broadcast` and `abort`.
pub struct Channel {
    rank: usize,
    object: Py<PyAny>,
}

impl Channel {
    fn new(object: Bound<PyAny>) -> PyResult<Self> {
        Ok(Self { rank: object.getattr("rank")?.extract()?, object: object.unbind() })
    }

    fn exchange<T: for<'py> FromPyObjectOwned<'py, Error = PyErr>>(&self, method: &str, message: Vec<u8>) -> Result<T> {
        let exchanged = call_transport(|py| self.object.call_method1(py, method, (message,))?.extract(py));
        if exchanged.as_ref().is_err_and(|error| *error.kind() == ErrorKind::Interrupted) {
            // Part of a message may have been sent, so the ranks could never understand each other again.
            let _ = call_transport(|py| self.object.call_method0(py, "abort"));
        }
        exchanged
    }
}

impl Communicator for Channel {
    fn rank(&self) -> usize {
        self.rank
    }

    fn gather(&self, message: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.exchange("gather", message)
    }

    fn broadcast(&self, message: Vec<u8>) -> Result<Vec<u8>> {
        self.exchange("broadcast", message)
    }
}

/// A `GlooGroup` of the Python package.
pub struct Group {
    size: usize,
    calls: Channel,
    saves: Channel,
    object: Py<PyAny>,
}

impl Group {
    pub fn wrap(object: Bound<PyAny>) -> PyResult<Arc<dyn ProcessGroup>> {
        let (calls, saves) = (Channel::new(object.getattr("calls")?)?, Channel::new(object.getattr("saves")?)?);
        Ok(Arc::new(Self { size: object.getattr("size")?.extract()?, calls, saves, object: object.unbind() }))
    }
}

impl ProcessGroup for Group {
    fn size(&self) -> usize {
        self.size
    }

    fn calls(&self) -> &dyn Communicator {
        &self.calls
    }

    fn saves(&self) -> &dyn Communicator {
        &self.saves
    }

    fn maximum(&self, number: u64) -> Result<u64> {
        call_transport(|py| self.object.call_method1(py, "maximum", (number,))?.extract(py))
    }

    /// The thread is Python's, since the job calls Python and the engine's own threads never may.
    fn spawn(&self, job: tensorkeep::Job) -> Result<()> {
        let is_daemon = job.is_daemon;
        call_transport(|py| self.object.call_method1(py, "spawn", (Job(job), is_daemon)).map(drop))
    }

    fn close(&self) {
        let _ = call_transport(|py| self.object.call_method0(py, "close"));
    }
}

#[pyclass(frozen, module = "tensorkeep._engine")]
struct Job(tensorkeep::Job);

#[pymethods]
impl Job {
    fn __call__(&self, py: Python) {
        py.detach(|| self.0.run());
    }
}

/// What `find` returns or raises on rank 0, on every rank.
#[pyfunction]
pub fn from_leader(py: Python, channel: Bound<PyAny>, find: Py<PyAny>) -> PyResult<Option<String>> {
    let channel = Channel::new(channel)?;
    call(py, || tensorkeep::from_leader(&channel, || call_back_for_ranks(|py| find.call0(py)?.extract(py))))
}
