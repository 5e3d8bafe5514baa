//! A source, as Python gives it.

use std::path::PathBuf;

use pyo3::prelude::*;
use tensorkeep::SourceName;

/// Text, a checkpoint's id in a tuple, or a path.
#[derive(FromPyObject)]
pub enum SourceArgument {
    Text(String),
    Ref((String,)),
    Path(PathBuf),
}

impl From<SourceArgument> for SourceName {
    fn from(source: SourceArgument) -> Self {
        match source {
            SourceArgument::Text(text) => Self::Text(text),
            SourceArgument::Ref((reference,)) => Self::Ref(reference),
            SourceArgument::Path(path) => Self::Path(path),
        }
    }
}
