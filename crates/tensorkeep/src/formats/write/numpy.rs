//! Writes `.npy` and `.npz`.

use super::flat::{Named, flatten};
use super::stream::TensorStream;
use super::zip::{Archive, Sink};
use super::{Input, Output, Warnings, put, refusal};
use crate::formats::nodes::integers;
use crate::formats::numpy::MAGIC;
use crate::formats::numpy::descr::CODES;
use crate::formats::numpy::literal::spell;
use crate::formats::numpy::stored::descr_of;
use crate::tree::{Dtype, Value};
use crate::util::error::Result;

const ALIGNMENT: usize = 64;

/// How much `bfloat16` is widened at a time.
const PIECE: usize = 1 << 20;

struct Array {
    header: Vec<u8>,
    /// NumPy has no `bfloat16`, and `float32` holds each of its values exactly.
    is_widened: bool,
    size: u64,
}

pub(super) fn write_npy(input: Input, tree: &Value, out: &mut Output, warnings: &mut Warnings) -> Result<()> {
    let named = flatten(tree, ".npy", warnings)?;
    let [named] = &named[..] else {
        return Err(refusal(format!(".npy holds one array, and there are {}", named.len()))
            .hint("export to .npz, or pick one with a key"));
    };
    Array::new(input, named, warnings)?
        .write(&mut TensorStream::new(input, vec![named.tensor])?, &mut |bytes| put(out, bytes))
}

pub(super) fn write_npz(input: Input, tree: &Value, out: &mut Output, warnings: &mut Warnings) -> Result<()> {
    let named = flatten(tree, ".npz", warnings)?;
    let arrays = named.iter().map(|named| Array::new(input, named, warnings)).collect::<Result<Vec<_>>>()?;
    let (mut stream, mut archive) =
        (TensorStream::new(input, named.iter().map(|named| named.tensor).collect())?, Archive::new(out));
    for (named, array) in named.iter().zip(arrays) {
        archive.add(&format!("{}.npy", named.name), array.size, |sink| array.write(&mut stream, sink))?;
    }
    archive.finish()
}

impl Array {
    fn new(input: Input, named: &Named, warnings: &mut Warnings) -> Result<Self> {
        let tensor = &input.state.tensors[named.tensor];
        let is_widened = tensor.dtype() == Dtype::BFLOAT16;
        let dtype = if is_widened { Dtype::FLOAT32 } else { tensor.dtype() };
        let code = CODES.iter().find(|(_, name)| *name == dtype.name());
        let header = match (named.descr, tensor.shape(), code) {
            (Some(stored), [shape @ .., _], _) => {
                let refused = || refusal(format!("{:?} is of a dtype that an .npy header cannot describe", named.name));
                header(&spell(&descr_of(stored).ok_or_else(|| refused().hint("pick a key without it"))?), shape)
            }
            (None, shape, Some((code, _))) => {
                header(&format!("'{}{code}'", if dtype.size() == 1 { '|' } else { '<' }), shape)
            }
            _ => {
                return Err(refusal(format!("{:?} is of dtype {}, which NumPy lacks", named.name, dtype.name()))
                    .hint("export to .pt or .safetensors, or pick a key without it"));
            }
        };
        if is_widened {
            warnings.add("NumPy lacks bfloat16, so these are written as float32, which loses nothing", &named.name);
        }
        Ok(Self { size: header.len() as u64 + (tensor.size() << u8::from(is_widened)), header, is_widened })
    }

    fn write(&self, stream: &mut TensorStream, sink: Sink) -> Result<()> {
        sink(&self.header)?;
        if !self.is_widened {
            return stream.next_tensor(sink);
        }
        // A batch may end in the middle of an element.
        let (mut is_low_byte, mut wide) = (true, Vec::new());
        stream.next_tensor(&mut |bytes| {
            bytes.chunks(PIECE).try_for_each(|piece| {
                wide.clear();
                for &byte in piece {
                    if is_low_byte {
                        wide.extend([0, 0, byte])
                    } else {
                        wide.push(byte)
                    }
                    is_low_byte = !is_low_byte;
                }
                sink(&wide)
            })
        })
    }
}

/// Version 1 where it will do, since some readers know no other.
fn header(descr: &str, shape: &[u64]) -> Vec<u8> {
    let text = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {}, }}", Value::Tuple(integers(shape)));
    let (version, width) = if text.is_ascii() && text.len() < 0xff00 { (1, 2) } else { (3, 4) };
    let start = MAGIC.len() + 2 + width;
    let length = (start + text.len() + 1).next_multiple_of(ALIGNMENT) - start;
    let padding = vec![b' '; length - text.len() - 1];
    [MAGIC, &[version, 0], &length.to_le_bytes()[..width], text.as_bytes(), &padding, b"\n"].concat()
}
