use serde::Serialize;
use tensorkeep::{Checkpoint, Dtype, Reader, Result, State, Value};

use crate::args::{Global, REFS};
use crate::draw;

/// Show a checkpoint's record and its tree of tensors and values
#[derive(clap::Args)]
#[command(after_help = REFS)]
pub struct Args {
    /// The checkpoint
    #[arg(value_name = "REF")]
    reference: String,
}

#[derive(Serialize)]
struct Shown<'a> {
    #[serde(flatten)]
    checkpoint: &'a Checkpoint,
    tensors: Vec<ShownTensor<'a>>,
}

#[derive(Serialize)]
struct ShownTensor<'a> {
    path: String,
    dtype: Dtype,
    shape: &'a [u64],
    size: u64,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let store = global.store()?;
    let checkpoint = store.get(&args.reference)?;
    // By id, since the ref may name another by now.
    let reader = checkpoint.held.then(|| store.reader(&checkpoint.id.to_string())).transpose();
    // The record is worth showing even if the tree cannot be read.
    let state = reader.as_ref().ok().and_then(Option::as_ref).map(Reader::state);
    let shown = Shown { checkpoint: &checkpoint, tensors: state.map(tensors).unwrap_or_default() };
    global.print(&shown, |page| {
        draw::record(page, &checkpoint, store.standings(&checkpoint.run)?.get(&checkpoint.id));
        page.line("");
        if let Some(state) = state {
            draw::tree(page, state);
        } else if !checkpoint.held {
            page.line("It was dropped, and only this record is left.");
        }
        Ok(())
    })?;
    reader.map(drop)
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
