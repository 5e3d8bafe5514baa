use tensorkeep::Result;

use crate::args::Global;
use crate::draw::Column::{Left, Right};
use crate::draw::{Table, display};

/// Show where the store's space goes
#[derive(clap::Args)]
#[command(after_help = "SIZE is the raw size of a run's checkpoints, and STORED is what their files take.\n\
                        SHARED is the part of STORED that other runs use too.\n\
                        FREES is about what `tensorkeep rm --run` and `tensorkeep gc` would free.")]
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
            page.line(format!("The runs' points take {} of the store.", display::size(usage.history)));
        }
        if usage.unused > 0 {
            page.line(format!("No checkpoint uses {unused} of that: `tensorkeep gc` frees it."));
        }
        Ok(())
    })
}
