//! Parses `.npy`, which is a header and one array's bytes, and `.npz`, which is a zip of those.

pub(super) mod descr;
pub(super) mod literal;
pub(super) mod stored;

use super::blobs::read_start;
use super::bytes::{Bytes, little_endian};
use super::contents::{Blob, Contents};
use super::limits;
use super::nodes::{integers, placeholder, text};
use crate::tree::Value;
use crate::util::error::{Error, ErrorKind, Result};
use descr::{Descr, shape_of, strides_in_order};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

/// Enough for the header of any array but one of records.
const USUAL_HEADER: u64 = 256;

pub(super) fn is_start(start: &[u8]) -> bool {
    start.starts_with(MAGIC)
}

pub(super) fn describe_npy(bytes: &dyn Bytes) -> Result<Contents> {
    let mut contents = Contents::default();
    contents.state.tree = add_array(&mut contents, bytes, Blob::stored("the array", 0, bytes.size()))?;
    Ok(contents)
}

pub(super) fn describe_npz(bytes: &dyn Bytes, entries: Vec<Blob>) -> Result<Contents> {
    let (mut contents, mut tree) = (Contents::default(), Vec::new());
    for entry in entries {
        let name = entry.name.clone();
        let array = add_array(&mut contents, bytes, entry).map_err(|error| error.context(format!("{name:?}")))?;
        tree.push((text(name.strip_suffix(".npy").unwrap_or(&name)), array));
    }
    contents.state.tree = Value::Dict(tree);
    Ok(contents)
}

fn add_array(contents: &mut Contents, bytes: &dyn Bytes, mut blob: Blob) -> Result<Value> {
    let header;
    (header, blob.header) = read_header(bytes, &blob)?;
    let malformed = || Error::damaged("its .npy header is malformed, or nests too deep");
    let header = literal::parse(&header).ok_or_else(malformed)?;
    let (Some(spelled), Some(&Value::Bool(is_fortran)), Some(shape), 3) = (
        header.get("descr"),
        header.get("fortran_order"),
        header.get("shape").and_then(shape_of),
        header.children().len(),
    ) else {
        return Err(malformed());
    };
    limits::DIMENSIONS.check(shape.len() as u64)?;
    let descr = Descr::new(spelled).ok_or_else(|| {
        Error::new(ErrorKind::Unsupported, format!("unknown NumPy dtype {:.200}", literal::spell(spelled)))
            .hint("convert the array to a standard dtype with NumPy")
    })?;
    let (held, blob) = (blob.size - blob.header, contents.add_blob(blob));
    if matches!(descr, Descr::Objects) {
        return Ok(placeholder("numpy.ndarray", vec![spelled.clone(), Value::Tuple(integers(&shape))], Value::None));
    }
    match descr.array_size(&shape) {
        None => Err(Error::damaged(format!("the shape {shape:?} has more elements than any file can hold"))),
        Some(size) if size > held => {
            Err(Error::damaged(format!("it is truncated: the shape {shape:?} needs {size} bytes, but it has {held}")))
        }
        Some(size) if size < held => {
            Err(Error::new(ErrorKind::Unsupported, format!("it has {} bytes after its array", held - size))
                .hint("if several arrays were saved into one open file, save them with numpy.savez instead"))
        }
        Some(_) => descr.add_array(contents, blob, &shape, strides_in_order(&shape, is_fortran)),
    }
}

/// The header's text, and the offset of the data.
fn read_header(bytes: &dyn Bytes, blob: &Blob) -> Result<(String, u64)> {
    let truncated = || Error::damaged("it is truncated inside its .npy header");
    let mut start = read_start(bytes, blob, USUAL_HEADER)?;
    let (version, text_start) =
        match *start.strip_prefix(MAGIC).ok_or_else(|| Error::damaged("it is not an .npy array"))? {
            [1, 0, ..] => (1, 10),
            [version @ (2 | 3), 0, ..] => (version, 12),
            [major, minor, ..] => {
                let message = format!("unknown .npy version {major}.{minor}");
                return Err(Error::new(ErrorKind::Unsupported, message).hint("upgrade tensorkeep"));
            }
            _ => return Err(truncated()),
        };
    let length = little_endian(start.get(8..text_start).ok_or_else(truncated)?);
    let end = Some(text_start as u64 + length).filter(|&end| end <= blob.size).ok_or_else(truncated)?;
    limits::NPY_HEADER.check(length)?;
    if end > USUAL_HEADER {
        start = read_start(bytes, blob, end)?;
    }
    let text = &start[text_start..end as usize];
    let text = match version {
        3 => String::from_utf8(text.to_vec()).map_err(|_| Error::damaged("its .npy header is not UTF-8"))?,
        _ => text.iter().copied().map(char::from).collect(),
    };
    Ok((text, end))
}
