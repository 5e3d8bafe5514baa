//! Finds what a source names: a checkpoint, a file, a directory or a URL.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::download::{self, HubModel, Url};
use super::files::{Files, no_such_path};
use super::import::{Series, Skipped};
use super::reader::Reader;
use crate::catalog::Checkpoint;
use crate::checkpoint::load::CheckpointReader;
use crate::chunks::Context;
use crate::schema::record::{Details, Record};
use crate::storage::remote::is_bucket_url;
use crate::util::environment::expand_home;
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::file_names;
use crate::util::watch::Watcher;

/// Something to read from, as the user gave it.
#[derive(Clone)]
pub enum SourceName {
    /// A ref, a path, a URL or `hf://org/model`. Text that is both a ref and an existing path is refused.
    Text(String),
    /// A path, whatever it looks like.
    Path(PathBuf),
    /// A ref, whatever is on disk.
    Ref(String),
}

impl From<&str> for SourceName {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<&String> for SourceName {
    fn from(text: &String) -> Self {
        Self::Text(text.clone())
    }
}

impl From<&Path> for SourceName {
    fn from(path: &Path) -> Self {
        Self::Path(path.into())
    }
}

/// A source outside the store.
pub(crate) enum External {
    Path(PathBuf),
    Url(Url),
    Hub(HubModel),
    /// The URL of an object in a bucket, or of a folder of them.
    Bucket(String),
}

impl SourceName {
    /// Interprets it as a path or a URL, not as a ref.
    pub(crate) fn outside(&self) -> Result<External> {
        let path = match self {
            Self::Text(text) | Self::Ref(text) => {
                if let Some(model) = HubModel::parse(text)? {
                    return Ok(External::Hub(model));
                }
                if is_bucket_url(text.trim()) {
                    return Ok(External::Bucket(text.trim().into()));
                }
                if let Some(url) = Url::parse(text)? {
                    return Ok(External::Url(url));
                }
                Path::new(text)
            }
            Self::Path(path) => path,
        };
        if path.as_os_str().is_empty() || path.as_os_str().as_encoded_bytes().contains(&0) {
            return Err(Error::invalid(format!("{path:?} is not a valid source")).hint("give a ref, a path or a URL"));
        }
        // The message does not quote the URL, since it may hold secrets.
        if ["http:", "https:", "hf:", "s3:", "gs:", "az:"].iter().any(|scheme| path.starts_with(scheme)) {
            return Err(Error::invalid("a URL was given as a path").hint("give it as text, with both slashes"));
        }
        Ok(External::Path(expand_home(path)))
    }
}

/// What a source turned out to be.
pub struct OpenedSource {
    checkpoint: Option<Checkpoint>,
    /// It holds an error if the checkpoint has a record, but its content cannot be opened.
    stored: Option<Result<CheckpointReader>>,
    files: Option<Files>,
    skipped: Vec<Skipped>,
    pub(crate) watcher: Arc<dyn Watcher>,
}

impl OpenedSource {
    pub(crate) fn find(context: &Context, source: &SourceName) -> Result<Self> {
        let watcher = &context.watcher;
        if let SourceName::Ref(reference) = source {
            return Self::of_ref(context, reference);
        }
        let path = match source.outside()? {
            External::Url(url) => return Ok(Self::of_files(download::fetch(&url, watcher)?, Vec::new(), watcher)),
            External::Hub(model) => return Ok(Self::of_files(model.fetch(watcher)?, Vec::new(), watcher)),
            External::Bucket(url) => {
                let files = download::bucket::fetch(&url, watcher)?;
                files.refuse_pointer()?;
                return Ok(Self::of_files(files, Vec::new(), watcher));
            }
            External::Path(path) => path,
        };
        let text = match source {
            SourceName::Text(text) if !["/", "./", "../", "~/"].iter().any(|start| text.starts_with(start)) => text,
            _ => return Self::of_path(&path, watcher),
        };
        match context.for_ref(text).read(|catalog| catalog.resolve(text).map(drop)) {
            Ok(()) if path.exists() => Err(Error::conflict(format!("{text:?} is both a ref and a path")).hint(
                format!("write ./{text} for the path; for the checkpoint, give its id or a ref such as RUN@latest"),
            )),
            Ok(()) => Self::of_ref(context, text),
            Err(no_ref) if matches!(no_ref.kind(), ErrorKind::NotFound | ErrorKind::Invalid) => {
                match Self::of_path(&path, watcher) {
                    Err(_) if !path.exists() && !file_names::has_model_suffix(text) => Err(no_ref),
                    other => other,
                }
            }
            Err(error) => Err(error),
        }
    }

    fn of_ref(context: &Context, reference: &str) -> Result<Self> {
        let stored = CheckpointReader::open(&context.for_ref(reference), reference);
        let checkpoint = match &stored {
            Ok(stored) => stored.checkpoint().clone(),
            Err(_) => context.read(|catalog| Ok(catalog.view(catalog.resolve(reference)?)))?,
        };
        let files = stored.as_ref().ok().and_then(Files::in_checkpoint);
        let watcher = context.watcher.clone();
        Ok(Self { checkpoint: Some(checkpoint), stored: Some(stored), files, skipped: Vec::new(), watcher })
    }

    fn of_path(path: &Path, watcher: &Arc<dyn Watcher>) -> Result<Self> {
        // Only an import takes a prefix: a missing run `gpt2` must not turn into whatever `gpt2.*` there is.
        if matches!(path.try_exists(), Ok(false)) {
            return Err(no_such_path(path));
        }
        let (files, skipped) = match Series::recognise(path, watcher)? {
            Some(series) => series.newest_intact(watcher)?,
            None => (Files::at(path, &**watcher)?, Vec::new()),
        };
        files.refuse_pointer()?;
        Ok(Self::of_files(files, skipped, watcher))
    }

    fn of_files(files: Files, skipped: Vec<Skipped>, watcher: &Arc<dyn Watcher>) -> Self {
        Self { checkpoint: None, stored: None, files: Some(files), skipped, watcher: watcher.clone() }
    }

    /// Its record, if it is a checkpoint. That may have been dropped.
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.checkpoint.as_ref()
    }

    /// Its files, unless it is a checkpoint of state, or one whose manifest cannot be read.
    pub fn files(&self) -> Option<&Files> {
        self.files.as_ref()
    }

    /// Opens it as state.
    pub fn reader(&self) -> Result<Reader> {
        match (&self.stored, &self.files) {
            (Some(stored), _) => Reader::of_checkpoint(stored.clone()?, &self.watcher),
            (None, Some(files)) => Reader::of_files(files, &self.watcher),
            (None, None) => Err(Error::internal("a source is neither a checkpoint nor files")),
        }
    }

    /// The damaged checkpoints of a directory that were passed over, newest first, as records that no store has.
    pub(crate) fn skipped(&self, run: &str) -> Result<Vec<Checkpoint>> {
        let record = |Skipped { path, .. }: &Skipped| {
            let name = path.rsplit('/').next().unwrap_or_default();
            let details = Details {
                step: file_names::step_in(name),
                name: file_names::checkpoint_name(name),
                ..Details::default()
            };
            Ok(Checkpoint { damaged: true, ..Record::of_files(run, path, None, details)?.uncommitted() })
        };
        self.skipped.iter().map(record).collect()
    }
}
