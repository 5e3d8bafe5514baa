//! Writes a tree as a tensor file, in bounded memory.

mod flat;
mod numpy;
mod pickler;
mod safetensors;
mod stream;
mod torch;
mod torch_objects;
mod torch_tensors;
mod torch_values;
mod zip;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use super::Format;
use crate::tree::{State, Target, Value};
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::watch::Watcher;

/// Where the tensors come from.
#[derive(Clone, Copy)]
struct Input<'a> {
    state: &'a State,
    read: &'a dyn Fn(Vec<Target>) -> Result<()>,
    watcher: &'a dyn Watcher,
}

type Output<'a> = BufWriter<&'a mut File>;

/// Writes `tree`, a subtree of `state`, to the empty file `out`. `read` fills targets from the tensors of `state`.
///
/// Returns warnings about what the format cannot hold as it is. The caller syncs the file.
pub fn write(
    format: Format,
    state: &State,
    tree: &Value,
    read: &dyn Fn(Vec<Target>) -> Result<()>,
    out: &mut File,
    watcher: &dyn Watcher,
) -> Result<Vec<String>> {
    if let Some(index) = tree.tensors().into_iter().find(|&index| index >= state.tensors.len()) {
        return Err(Error::invalid(format!("the tree names tensor {index}, but there are {}", state.tensors.len())));
    }
    let (input, mut out, mut warnings) = (Input { state, read, watcher }, BufWriter::new(out), Warnings::default());
    match format {
        Format::Safetensors => safetensors::write(input, tree, &mut out, &mut warnings),
        Format::Torch => torch::write(input, tree, &mut out, &mut warnings),
        Format::Npy => numpy::write_npy(input, tree, &mut out, &mut warnings),
        Format::Npz => numpy::write_npz(input, tree, &mut out, &mut warnings),
        Format::TorchLegacy => Err(refusal("torch's legacy format is only read".into()).hint("export to .pt")),
    }?;
    out.flush().map_err(write_failure)?;
    Ok(warnings.into_messages())
}

/// Writes the bytes of one tensor of `state`, and nothing else.
pub(crate) fn write_bytes(
    state: &State,
    tensor: usize,
    read: &dyn Fn(Vec<Target>) -> Result<()>,
    out: &mut File,
    watcher: &dyn Watcher,
) -> Result<()> {
    if tensor >= state.tensors.len() {
        return Err(Error::invalid(format!("the tree names tensor {tensor}, but there are {}", state.tensors.len())));
    }
    let mut stream = stream::TensorStream::new(Input { state, read, watcher }, vec![tensor])?;
    stream.next_tensor(&mut |bytes| out.write_all(bytes).map_err(write_failure))
}

/// Like [`write`] for safetensors, the one format that never goes back in its output.
pub(crate) fn stream_safetensors(
    state: &State,
    tree: &Value,
    read: &dyn Fn(Vec<Target>) -> Result<()>,
    out: &mut impl Write,
    watcher: &dyn Watcher,
) -> Result<()> {
    safetensors::write(Input { state, read, watcher }, tree, out, &mut Warnings::default())
}

/// What happened to values, each with their paths, so that a thousand alike make one message.
#[derive(Default)]
struct Warnings(Vec<(String, Vec<String>)>);

impl Warnings {
    fn add(&mut self, what: &str, path: &str) {
        match self.0.iter_mut().find(|(known, _)| known == what) {
            Some((_, paths)) => paths.push(path.to_owned()),
            None => self.0.push((what.to_owned(), vec![path.to_owned()])),
        }
    }

    fn into_messages(self) -> Vec<String> {
        const SHOWN: usize = 5;
        let message = |(what, paths): (String, Vec<String>)| {
            let shown: Vec<_> =
                paths.iter().take(SHOWN).map(|path| if path.is_empty() { "the value" } else { path }).collect();
            let more = if paths.len() > SHOWN { format!(" and {} more", paths.len() - SHOWN) } else { String::new() };
            format!("{what}: {}{more}", shown.join(", "))
        };
        self.0.into_iter().map(message).collect()
    }
}

fn put(out: &mut impl Write, bytes: &[u8]) -> Result<()> {
    out.write_all(bytes).map_err(write_failure)
}

fn write_failure(cause: io::Error) -> Error {
    Error::storage("write", Path::new("the exported file"), &cause).hint("check that the destination has room")
}

fn refusal(message: String) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}
