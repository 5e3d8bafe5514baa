//! Other libraries' tensor files: `torch.save`, safetensors, `.npy` and `.npz`. Reading them runs no stored code.
//!
//! Each parser only describes a file, as a tree and the places where its tensors lie. One reader serves them all.

mod blobs;
mod bytes;
mod contents;
pub(crate) mod dcp;
pub(crate) mod events;
mod explain;
mod gather;
mod limits;
mod modules;
mod nodes;
mod numpy;
mod pickle;
mod read;
mod safetensors;
mod torch;
mod write;
mod zip;

use std::path::Path;
use std::sync::Arc;

pub(crate) use bytes::Slice;
pub use bytes::{Bytes, DiskFile};
pub use contents::Segment;
pub use explain::explain_unknown;
pub use modules::with_state_dicts;
pub use nodes::UNKNOWN;
pub(crate) use write::stream_safetensors;
pub use write::write;
pub(crate) use write::write_bytes;

use crate::tree::{State, Target};
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::watch::Watcher;
use blobs::BlobReader;
use contents::Contents;

/// A format of files that hold tensors.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// The zip archive that `torch.save` writes.
    Torch,
    /// The stream that `torch.save` wrote before torch 1.6. It is only read.
    TorchLegacy,
    /// A safetensors file.
    Safetensors,
    /// One NumPy array.
    Npy,
    /// A zip archive of NumPy arrays.
    Npz,
}

impl Format {
    /// What it is called in listings and messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::Torch => "torch",
            Self::TorchLegacy => "torch-legacy",
            Self::Safetensors => "safetensors",
            Self::Npy => "npy",
            Self::Npz => "npz",
        }
    }

    /// The format that the suffix of `path` stands for.
    pub fn for_suffix(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "pt" | "pth" | "ckpt" | "bin" => Some(Self::Torch),
            "safetensors" => Some(Self::Safetensors),
            "npy" => Some(Self::Npy),
            "npz" => Some(Self::Npz),
            _ => None,
        }
    }
}

/// An opened tensor file. Its tree is at hand, and its tensors are read on request.
pub struct TensorFile {
    name: String,
    format: Format,
    contents: Contents,
    blobs: BlobReader,
}

impl TensorFile {
    /// Tells the format by content, and gives `None` if it is no tensor format. `name` is for messages.
    ///
    /// A truncated or lying file is `Damaged`. One beyond the limits in `docs/reference/file-formats.md` is `Unsupported`.
    pub fn open(bytes: Arc<dyn Bytes>, name: &str) -> Result<Option<Self>> {
        let described = describe(&*bytes).map_err(|error| explain::failure(error, name))?;
        Ok(described.map(|(format, contents)| {
            let blobs = BlobReader::new(bytes, contents.blobs.len());
            Self { name: name.to_owned(), format, contents, blobs }
        }))
    }

    /// The format that it turned out to have.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Its tree, and its tensors' dtypes and shapes.
    pub fn state(&self) -> &State {
        &self.contents.state
    }

    /// Fills the `targets` with row-major, little-endian bytes. After an error none of them can be trusted.
    ///
    /// The first read from a zip entry checks the CRC of all of it.
    pub fn read(&self, targets: Vec<Target>, watcher: &dyn Watcher) -> Result<()> {
        read::read(&self.contents, &self.blobs, targets, watcher).map_err(|error| self.explain(error))
    }

    /// Checks every CRC, and keeps nothing.
    pub fn check(&self, watcher: &dyn Watcher) -> Result<()> {
        read::check(&self.contents, &self.blobs, watcher).map_err(|error| self.explain(error))
    }

    /// Where raw tensor data lies in the file, sorted and disjoint.
    pub fn segments(&self) -> Vec<Segment> {
        self.contents.segments()
    }

    /// What it holds that its tree does not, in words.
    pub(crate) fn unread(&self) -> impl Iterator<Item = &'static str> {
        self.contents.unread.iter().copied()
    }

    fn explain(&self, error: Error) -> Error {
        explain::failure(error, &self.name)
    }
}

fn describe(bytes: &dyn Bytes) -> Result<Option<(Format, Contents)>> {
    let start = bytes::start_of(bytes)?;
    let described = if numpy::is_start(&start) {
        Some((Format::Npy, numpy::describe_npy(bytes)?))
    } else if torch::is_legacy_start(&start) {
        Some((Format::TorchLegacy, torch::describe_legacy(bytes)?))
    } else if zip::is_start(&start) {
        describe_zip(bytes, &start)?
    } else if safetensors::is_start(&start) {
        Some((Format::Safetensors, safetensors::describe(bytes)?))
    } else {
        None
    };
    if let Some((_, contents)) = &described {
        contents.check_limits(bytes.size())?;
    }
    Ok(described)
}

fn describe_zip(bytes: &dyn Bytes, start: &[u8]) -> Result<Option<(Format, Contents)>> {
    let entries = match zip::entries(bytes) {
        Ok(entries) => entries,
        Err(error) => {
            // What is wrong with an archive of something else is not for us to say.
            let is_ours = zip::first_name(start).is_none_or(|name| name.ends_with(".npy") || torch::is_record(&name));
            let is_about_content = error.is_damage() || *error.kind() == ErrorKind::Unsupported;
            return if is_about_content && !is_ours { Ok(None) } else { Err(error) };
        }
    };
    Ok(if let Some(folder) = torch::folder_of(&entries) {
        Some((Format::Torch, torch::describe_zip(bytes, &folder, entries)?))
    } else if entries.iter().all(|entry| entry.name.ends_with(".npy")) {
        Some((Format::Npz, numpy::describe_npz(bytes, entries)?))
    } else {
        None
    })
}
