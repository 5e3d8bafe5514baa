use std::ffi::OsString;

use serde::Serialize;
use tensorkeep::{Checkpoint, Dtype, ErrorKind, FileEntry, Files, Reader, Result, State, Value};

use crate::args::{Global, SOURCES, source};
use crate::draw::Column::{Left, Right};
use crate::draw::{self, Page, Table, display};

const DETAILS: &str = "\
It prints the checkpoint's record, its files if it has any, and the dtype, shape and size of every tensor. Tied
tensors are marked, and long values are shortened. For a checkpoint in a store, it reads no tensor data.";

/// Show what a checkpoint or file contains
#[derive(clap::Args)]
#[command(after_help = format!("{DETAILS}\n\n{SOURCES}"))]
pub struct Args {
    /// The checkpoint or file
    source: OsString,
}

#[derive(Serialize)]
struct Shown<'a> {
    #[serde(flatten)]
    subject: Subject<'a>,
    format: Option<&'static str>,
    files: &'a [FileEntry],
    tensors: Vec<ShownTensor<'a>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Subject<'a> {
    Checkpoint(&'a Checkpoint),
    Files { path: Option<&'a str>, size: Option<u64> },
}

#[derive(Serialize)]
struct ShownTensor<'a> {
    path: String,
    dtype: Dtype,
    shape: &'a [u64],
    size: u64,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let store = global.any_store()?;
    let opened = store.open_source(source(args.source))?;
    let (checkpoint, files) = (opened.checkpoint(), opened.files());
    // A record is worth showing even if its tree cannot be read.
    let reader = match opened.reader() {
        Err(error) if checkpoint.is_none() && files.is_some_and(|files| files.entries().len() == 1) => {
            return Err(error);
        }
        Err(error) if *error.kind() == ErrorKind::Unsupported && files.is_some() => Ok(None),
        Err(_) if checkpoint.is_some_and(|checkpoint| !checkpoint.held) => Ok(None),
        other => other.map(Some),
    };
    let readable = reader.as_ref().ok().and_then(Option::as_ref);
    let plain = Subject::Files { path: files.map(Files::location), size: files.map(Files::size) };
    let shown = Shown {
        subject: checkpoint.map_or(plain, Subject::Checkpoint),
        format: readable.and_then(Reader::format).map(|format| format.name()),
        files: files.map(Files::entries).unwrap_or_default(),
        tensors: readable.map(|reader| tensors(reader.state())).unwrap_or_default(),
    };
    global.print(&shown, |page| {
        match checkpoint {
            Some(checkpoint) => draw::record(page, checkpoint, store.standings(&checkpoint.run)?.get(&checkpoint.id)),
            None => page.line(display::optional(files.map(Files::location))),
        }
        list_files(page, shown.files);
        if let Some(reader) = readable {
            page.line("");
            shown.format.inspect(|format| page.line(format!("In the {format} format:")));
            draw::tree(page, reader.state());
        } else if let Some(checkpoint) = checkpoint.filter(|checkpoint| !checkpoint.held) {
            page.line("");
            page.line(display::absence(checkpoint));
        }
        Ok(())
    })?;
    reader.map(drop)
}

fn list_files(page: &mut Page, files: &[FileEntry]) {
    if !files.is_empty() {
        let mut table = Table::new([Left("FILE"), Right("SIZE")]);
        files.iter().for_each(|file| table.row([(&file.path).into(), display::size(file.size).into()]));
        page.line("");
        table.draw(page);
    }
}

/// A tied tensor comes once for each path to it.
fn tensors(state: &State) -> Vec<ShownTensor<'_>> {
    let mut shown = Vec::new();
    state.tree.for_each_leaf(&mut |path, leaf| {
        if let Value::Tensor(index) = leaf.plain() {
            let tensor = &state.tensors[*index];
            let (dtype, shape, size) = (tensor.dtype(), tensor.shape(), tensor.size());
            shown.push(ShownTensor { path: path.into(), dtype, shape, size });
        }
    });
    shown
}
