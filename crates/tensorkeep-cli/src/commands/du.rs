use tensorkeep::Result;

use crate::args::Global;
use crate::draw::Column::{Left, Right};
use crate::draw::{Table, display};

const DETAILS: &str = "\
The columns are:
  SIZE    The size of the run's checkpoints before deduplication and compression
  STORED  The space that they take in the store
  SHARED  The part of STORED that other runs use too
  FREES   About how much `tensorkeep rm --run` and then `tensorkeep gc` would free

It also says how much deduplication and compression have saved. For that it reads the index of every checkpoint and
data file in the store.";

/// Show how much space each run takes
#[derive(clap::Args)]
#[command(after_help = DETAILS)]
pub struct Args {}

pub fn run(_: Args, global: &Global) -> Result<()> {
    let usage = global.store()?.usage_by_chunk()?;
    global.print(&usage, |page| {
        if !usage.runs.is_empty() {
            let mut table = Table::new([
                Left("RUN"),
                Right("CHECKPOINTS"),
                Right("SIZE"),
                Right("STORED"),
                Right("SHARED"),
                Right("FREES"),
            ]);
            for run in &usage.runs {
                let [size, stored, shared, frees] =
                    [run.size, run.stored, run.shared, run.frees.unwrap_or(0)].map(|bytes| display::size(bytes).into());
                table.row([run.run.as_str().into(), run.checkpoints.to_string().into(), size, stored, shared, frees]);
            }
            table.draw(page);
            page.line("");
        }
        let [size, stored, log, unused] = [usage.size, usage.stored, usage.log, usage.unused].map(display::size);
        page.line(format!("The store holds {size} of checkpoints in {stored}, of which its log takes {log}."));
        let [deduplicated, compressed] =
            [usage.deduplicated, usage.compressed].map(|saved| display::size(saved.unwrap_or(0)));
        page.line(format!("Deduplication saved {deduplicated}, and compression {compressed}."));
        if usage.history > 0 {
            page.line(format!("Logged metrics take {} of the store.", display::size(usage.history)));
        }
        if usage.unused > 0 {
            page.line(format!("No checkpoint uses {unused} of that: `tensorkeep gc` frees it."));
        }
        Ok(())
    })
}
