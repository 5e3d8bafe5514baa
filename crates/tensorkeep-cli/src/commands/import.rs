use std::ffi::OsString;

use tensorkeep::Result;

use crate::args::{Global, source};
use crate::draw::Column::{Left, Right};
use crate::draw::{Table, display};

const DETAILS: &str = "\
The source may be one file, a model folder, a directory of checkpoints, or a directory of TensorBoard logs. Whatever
the run already has is not added again.";

/// Copy existing checkpoints or TensorBoard logs into a run
#[derive(clap::Args)]
#[command(after_help = DETAILS)]
pub struct Args {
    /// A path, a URL or hf://org/model. To check a download, end its URL in `#sha256=HASH`
    source: OsString,
    /// The run to add to
    #[arg(long)]
    run: String,
    /// The checkpoint's name [default: the file's name without its suffix]
    #[arg(long)]
    name: Option<String>,
    /// The checkpoint's step [default: taken from the file's name or contents]
    #[arg(long)]
    step: Option<u64>,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let imported = global.any_store()?.import(source(args.source), &args.run, args.name.as_deref(), args.step)?;
    global.print(&imported, |page| {
        let mut table = Table::new([Left("ID"), Right("STEP"), Left("NAME"), Right("SIZE"), Right("ADDED")]);
        for one in &imported.checkpoints {
            let (step, name) = (display::optional(one.step), display::optional(one.name.as_ref()));
            table.row([one.id.short(), step, name, display::size(one.size), display::size(one.added)].map(Into::into));
        }
        table.draw(page);
        let known = imported.checkpoints.len() as u64 - imported.new;
        let remarks = [(known, "already there"), (imported.skipped.len() as u64, "skipped")];
        let remarks = remarks.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("; {count} {what}"));
        let (checkpoints, points) =
            (display::count(imported.new, "checkpoint"), display::count(imported.points, "point"));
        let new = match imported.points {
            _ if imported.checkpoints.is_empty() => points,
            0 => checkpoints,
            _ => format!("{checkpoints} and {points}"),
        };
        page.line(format!("Imported {new} into {}{}.", args.run, remarks.collect::<String>()));
        Ok(())
    })
}
