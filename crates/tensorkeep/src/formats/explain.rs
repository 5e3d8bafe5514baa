//! Says why a file cannot be read as tensors.

use super::bytes::{Bytes, start_of};
use crate::util::error::{Error, ErrorKind};

const FETCH_AGAIN: &str = "download or copy it again, or use an earlier checkpoint";
const CONVERT: &str = "load it with the library that wrote it, and save its tensors with torch.save or safetensors";

/// Why a file that [`TensorFile::open`](super::TensorFile::open) gave `None` for is not a model.
///
/// What a failed download or write leaves behind is `Damaged`. A valid file of another kind is `Unsupported`.
pub fn explain_unknown(bytes: &dyn Bytes, name: &str) -> Error {
    let start = match start_of(bytes) {
        Ok(start) => start,
        Err(error) => return failure(error, name),
    };
    let (kind, what, hint) = match remnant(&start) {
        Some((what, hint)) => (ErrorKind::Damaged, what, hint),
        None => {
            let (what, hint) = other_kind(&start);
            (ErrorKind::Unsupported, what, hint)
        }
    };
    Error::new(kind, format!("cannot read tensors from {name}: it is {what}")).hint(hint)
}

fn remnant(start: &[u8]) -> Option<(&'static str, &'static str)> {
    let text = encoding_rs::UTF_8.decode(start).0.trim_ascii_start().to_ascii_lowercase();
    let begins = |prefixes: &[&str]| prefixes.iter().any(|prefix| text.starts_with(prefix));
    Some(match start {
        [] => ("empty", FETCH_AGAIN),
        _ if begins(&["version https://git-lfs"]) => ("a Git LFS pointer", "fetch the real file with `git lfs pull`"),
        _ if begins(&["<!doctype html", "<html", "<head", "<body", "<!--"]) => {
            ("an HTML page", "download it again from a direct link; the site may want you to log in")
        }
        _ if begins(&["<?xml"]) => ("an XML document, such as a server's error", FETCH_AGAIN),
        _ if start.iter().all(|&byte| byte == 0) => ("all zeros at its start, as a crash leaves a file", FETCH_AGAIN),
        _ if start.len() < 16 => ("too short for any tensor format, and probably truncated", FETCH_AGAIN),
        _ => return None,
    })
}

fn other_kind(start: &[u8]) -> (&'static str, &'static str) {
    match start {
        [b'P', b'K', 3, 4, ..] => (
            "a zip archive but no whole torch.save or .npz file, such as TorchScript, torch.export or Keras writes",
            CONVERT,
        ),
        [0x80, 2..=5, ..] => ("a plain pickle or a joblib file, and unpickling runs stored code", CONVERT),
        [0x1f, 0x8b, ..]
        | [b'B', b'Z', b'h', ..]
        | [0xfd, b'7', b'z', b'X', b'Z', ..]
        | [0x28, 0xb5, 0x2f, 0xfd, ..]
        | [0x78, 0x01 | 0x5e | 0x9c | 0xda, ..]
        | [b'Z', b'F', b'0', b'x', ..] => {
            ("a compressed file, such as joblib writes", "if it holds a tensor file, decompress it first")
        }
        [0x89, b'H', b'D', b'F', ..] => ("an HDF5 file", CONVERT),
        [b'G', b'G', b'U', b'F', ..] => ("a GGUF file", CONVERT),
        _ if start.get(257..262) == Some(b"ustar") => {
            ("a tar archive", "unpack it; if the earliest torch wrote it, load it with torch and save it again")
        }
        _ => ("not a torch.save, safetensors, .npy or .npz file", CONVERT),
    }
}

pub(super) fn failure(error: Error, name: &str) -> Error {
    if *error.kind() == ErrorKind::Interrupted {
        return error;
    }
    let error = error.context(format!("cannot read {name}"));
    let has_hint = error.to_string().len() > error.message().len();
    if error.is_damage() && !has_hint { error.hint(FETCH_AGAIN) } else { error }
}
