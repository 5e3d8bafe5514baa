//! Calls the engine without the GIL, and carries exceptions, warnings and Ctrl-C across it.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyException, PyMemoryError};
use pyo3::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tensorkeep::{Error, ErrorKind, Watcher, catch_panic, headroom};

/// Taking the GIL can take milliseconds when another thread is busy, so it is not done more often than this.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(40);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

thread_local! {
    /// The exception that made Python code stop the engine call now running on this thread.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    static LAST_SIGNAL_CHECK: Cell<Instant> = Cell::new(Instant::now());
    static LAST_PROGRESS: Cell<Instant> = Cell::new(Instant::now());
}

pub fn call<T: Send>(py: Python, work: impl FnOnce() -> tensorkeep::Result<T> + Send) -> PyResult<T> {
    headroom::check_any().map_err(exception)?;
    call_without_memory_check(py, work)
}

/// For work that other ranks wait for, and that must therefore begin even if it then fails.
pub fn call_without_memory_check<T: Send>(
    py: Python,
    work: impl FnOnce() -> tensorkeep::Result<T> + Send,
) -> PyResult<T> {
    LAST_SIGNAL_CHECK.set(Instant::now());
    LAST_PROGRESS.set(Instant::now());
    // A logging or signal handler may call the engine from within another call.
    let of_outer_call = RAISED.take();
    let outcome = py.detach(|| catch_panic(work));
    RAISED.replace(of_outer_call).map_or_else(|| outcome.map_err(exception), Err)
}

/// [`call`] for what returns records.
pub fn call_for_json<T: Serialize>(
    py: Python,
    work: impl FnOnce() -> tensorkeep::Result<T> + Send,
) -> PyResult<String> {
    call(py, || serde_json::to_string(&work()?).map_err(Error::internal))
}

pub fn from_json<T: DeserializeOwned>(what: &str, json: &str) -> PyResult<T> {
    serde_json::from_str(json)
        .map_err(|cause| exception(Error::new(ErrorKind::Invalid, format!("bad {what}: {cause}"))))
}

/// Runs Python code from within [`call`]. The engine acts on damage; any other exception passes through it unchanged.
pub fn call_back<T>(work: impl FnOnce(Python) -> PyResult<T>) -> tensorkeep::Result<T> {
    call_back_for_ranks(work).map_err(|error| match error.kind() {
        ErrorKind::Damaged | ErrorKind::NotFound => error,
        _ => Error::new(ErrorKind::Interrupted, "interrupted"),
    })
}

/// Like [`call_back`], but the engine gets an error that describes the exception, to pass on to other ranks.
pub fn call_back_for_ranks<T>(work: impl FnOnce(Python) -> PyResult<T>) -> tensorkeep::Result<T> {
    Python::attach(|py| {
        work(py).map_err(|raised| {
            let error = describe(py, &raised);
            if !matches!(error.kind(), ErrorKind::Damaged | ErrorKind::NotFound) {
                RAISED.set(Some(raised));
            }
            error
        })
    })
}

/// The classes of `tensorkeep.errors`, each before the one that it derives from.
const CLASSES: [(&str, ErrorKind); 8] = [
    ("NotFound", ErrorKind::NotFound),
    ("Damaged", ErrorKind::Damaged),
    ("Mismatch", ErrorKind::Mismatch),
    ("Unsupported", ErrorKind::Unsupported),
    ("RunTakenOver", ErrorKind::RunTakenOver),
    ("Conflict", ErrorKind::Conflict),
    ("Invalid", ErrorKind::Invalid),
    ("TensorkeepError", ErrorKind::RankFailed),
];

fn describe(py: Python, raised: &PyErr) -> Error {
    if !raised.is_instance_of::<PyException>(py) {
        return Error::new(ErrorKind::Interrupted, "interrupted");
    }
    let is = |name| class(py, name).is_ok_and(|class| raised.is_instance(py, &class));
    let kind = if is("StorageError") {
        let errno = raised.value(py).getattr("errno").and_then(|errno| errno.extract()).unwrap_or_default();
        let path = raised.value(py).getattr("filename").and_then(|path| path.extract()).unwrap_or_default();
        ErrorKind::Storage { errno, path }
    } else if let Some((_, kind)) = CLASSES.into_iter().find(|(name, _)| is(name)) {
        kind
    } else {
        return Error::new(ErrorKind::RankFailed, raised.to_string());
    };
    let text = raised.value(py).to_string();
    match text.split_once("\nhint: ") {
        Some((message, hint)) => Error::new(kind, message).hint(hint),
        None => Error::new(kind, text),
    }
}

fn class<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("tensorkeep.errors")?.getattr(name)
}

pub fn exception(error: Error) -> PyErr {
    let text = error.to_string();
    let name = match error.kind() {
        ErrorKind::Storage { .. } => "StorageError",
        ErrorKind::Torn { .. } => "Torn",
        ErrorKind::OutOfMemory => return PyMemoryError::new_err(text),
        kind => CLASSES.iter().find(|(_, known)| known == kind).map_or("TensorkeepError", |(name, _)| name),
    };
    Python::attach(|py| {
        let made = class(py, name).and_then(|class| match error.kind() {
            ErrorKind::Storage { errno, path } => class.call1((errno, text, path.as_os_str())),
            _ => class.call1((text,)),
        });
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

/// Reports to the `tensorkeep` logger, and stops work when a signal handler raises.
pub struct Logger;

impl Logger {
    fn log(level: &str, message: &str) {
        let _ = call_back(|py| {
            py.import("logging")?
                .call_method1("getLogger", ("tensorkeep",))?
                .call_method1(level, ("%s", message))
                .map(drop)
        });
    }
}

fn is_time(last: &'static std::thread::LocalKey<Cell<Instant>>, interval: Duration) -> bool {
    let is_time = last.get().elapsed() >= interval;
    if is_time {
        last.set(Instant::now());
    }
    is_time
}

impl Watcher for Logger {
    fn progress(&self, task: &'static str, done: u64, total: u64) {
        if is_time(&LAST_PROGRESS, PROGRESS_INTERVAL) {
            Self::log("info", &format!("{task}: {} of {} MB", done / 1_000_000, total / 1_000_000));
        }
    }

    fn warning(&self, message: &str) {
        Self::log("warning", message);
    }

    fn interrupted(&self) -> bool {
        RAISED.with_borrow(Option::is_some)
            || (is_time(&LAST_SIGNAL_CHECK, SIGNAL_INTERVAL) && call_back(|py| py.check_signals()).is_err())
    }
}
