//! The one error type, grouped by what the caller can do about it.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No such store, run, checkpoint or key.
    NotFound,
    /// Stored bytes are missing or fail their check.
    Damaged,
    /// A checkpoint does not fit what it is loaded into.
    Mismatch,
    /// Valid data that this version cannot handle.
    Unsupported,
    /// The request conflicts with what the store holds.
    Conflict,
    /// A newer attempt has saved into the run.
    RunTakenOver,
    /// An argument is invalid.
    Invalid,
    /// The [`Watcher`](crate::Watcher) or the [`TensorSource`](crate::TensorSource) asked to stop.
    Interrupted,
    /// Another rank is gone, or could not take part.
    RankFailed,
    /// The system refused memory or a thread.
    OutOfMemory,
    /// The storage failed.
    Storage {
        /// The system's error number, where there is one.
        errno: Option<i32>,
        /// The file or directory concerned.
        #[serde(serialize_with = "as_text")]
        path: PathBuf,
    },
    /// A tensor changed on its device between the call of a save and its copy, so nothing was committed.
    Torn {
        /// Its index among the tensors that the save's source lends.
        tensor: usize,
    },
    /// A fault in tensorkeep itself.
    Internal,
}

fn as_text<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&path.to_string_lossy())
}

/// A failure, with a message that says what failed and why, and an optional hint that says what to do.
#[derive(Debug, Clone, thiserror::Error, Serialize, Deserialize)]
#[error("{message}{}", .hint.as_ref().map(|hint| format!("\nhint: {hint}")).unwrap_or_default())]
pub struct Error {
    kind: ErrorKind,
    message: String,
    hint: Option<String>,
    #[serde(default)]
    is_retryable: bool,
}

impl Error {
    /// An error without a hint.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), hint: None, is_retryable: false }
    }

    /// A storage error with the message "cannot `action` `path`: `cause`".
    pub fn storage(action: &str, path: &Path, cause: &io::Error) -> Self {
        let error = file_error(action, path, cause);
        match cause.kind() {
            _ if error.is_out_of_space() => {
                error.hint("make room, for example with `tensorkeep rm` and `tensorkeep gc`")
            }
            io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
                error.hint("check the permissions, or choose another place for the store")
            }
            io::ErrorKind::NotADirectory => error.hint("a store is a directory: choose a path that is not a file"),
            _ => error,
        }
    }

    /// Sets the hint, which tells the user what to do.
    #[must_use]
    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> &ErrorKind {
        &self.kind
    }

    /// The message without its hint.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The hint, if there is one.
    pub fn hint_text(&self) -> Option<&str> {
        self.hint.as_deref()
    }

    /// Whether stored data is damaged.
    pub fn is_damage(&self) -> bool {
        self.kind == ErrorKind::Damaged
    }

    pub(crate) fn is_torn(&self) -> bool {
        matches!(self.kind, ErrorKind::Torn { .. })
    }

    pub(crate) fn is_storage(&self) -> bool {
        matches!(self.kind, ErrorKind::Storage { .. })
    }

    /// Whether a remote storage failed as a whole. Denied access or a server error may concern only one object.
    pub(crate) fn is_outage(&self) -> bool {
        matches!(self.kind, ErrorKind::Storage { errno: Some(errno), .. } if errno != libc::EACCES)
    }

    /// Whether the same request may well succeed later.
    pub(crate) fn is_retryable(&self) -> bool {
        self.is_retryable
    }

    pub(crate) fn retryable(self) -> Self {
        Self { is_retryable: true, ..self }
    }

    pub(crate) fn is_out_of_space(&self) -> bool {
        matches!(self.kind, ErrorKind::Storage { errno: Some(errno), .. } if crate::util::system::NO_ROOM.contains(&errno))
    }

    /// Prefixes the message with what was being done.
    #[must_use]
    pub fn context(mut self, context: impl AsRef<str>) -> Self {
        self.message = format!("{}: {}", context.as_ref(), self.message);
        self
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub(crate) fn damaged(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Damaged, message)
    }

    pub(crate) fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// An error for valid data that only a later version understands.
    pub(crate) fn too_new(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message).hint("a newer tensorkeep wrote it: upgrade tensorkeep")
    }

    pub(crate) fn interrupted() -> Self {
        Self::new(ErrorKind::Interrupted, "interrupted")
    }

    /// A fault in tensorkeep itself, such as a caught panic.
    pub fn internal(cause: impl std::fmt::Display) -> Self {
        Self::new(ErrorKind::Internal, format!("internal error: {cause}"))
            .hint("this is a bug in tensorkeep: please report it")
    }
}

/// Runs `work`, and turns a panic in it into an error.
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::internal(text.unwrap_or("a panic")))
    })
}

/// Puts damage, which callers can often work around, in the inner result, and any other error in the outer one.
pub(crate) fn split_damage<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(error) if !error.is_damage() => Err(error),
        other => Ok(other),
    }
}

/// Like [`Error::storage`], without its hints, which are about stores.
pub(crate) fn file_error(action: &str, path: &Path, cause: &io::Error) -> Error {
    let kind = ErrorKind::Storage { errno: crate::util::system::errno_of(cause), path: path.to_owned() };
    Error::new(kind, format!("cannot {action} {}: {cause}", path.display()))
}
