use std::path::PathBuf;

use tensorkeep::{Checkpoint, Error, ErrorKind, Repaired, Result, Store};

use crate::args::Global;
use crate::draw::{Text, display, style};

const DETAILS: &str = "\
It deletes nothing, and it reports what it could not recover. The exit status is 3 if a checkpoint is still damaged.";

/// Repair a damaged store as far as possible
#[derive(clap::Args)]
#[command(after_help = DETAILS)]
pub struct Args {
    /// Take intact copies from this other store, such as a mirror or a backup
    #[arg(long, value_name = "MIRROR")]
    from: Option<PathBuf>,
    /// Show what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let mirror = args.from.map(Store::open).transpose()?;
    let repaired = global.store()?.repair(mirror.as_ref(), args.dry_run)?;
    let Repaired { fixed, lost, healed, recovered, pinned, damaged, .. } = &repaired;
    global.print(&repaired, |page| {
        let labels = |checkpoints: &[Checkpoint]| checkpoints.iter().map(Checkpoint::label).collect();
        let sections = [
            ("fixed: ", style::GOOD, fixed.clone()),
            ("healed: ", style::GOOD, labels(healed)),
            ("recovered: ", style::GOOD, labels(recovered)),
            ("pinned: ", style::NOTABLE, labels(pinned)),
            ("lost: ", style::BAD, lost.clone()),
        ];
        for (heading, style, lines) in &sections {
            lines.iter().for_each(|line| page.line(Text::styled(heading, *style).then(line)));
        }
        if !pinned.is_empty() {
            page.line("A lost log entry may have protected those checkpoints. `tensorkeep pin REF --off` unpins one.");
        }
        page.line(match damaged.len() as u64 {
            _ if sections.iter().all(|(_, _, lines)| lines.is_empty()) => "Nothing to repair.".into(),
            _ if args.dry_run => "This was a dry run: nothing was written.".into(),
            0 => "Repaired: every checkpoint can be read.".into(),
            count => format!("Still damaged: {}.", display::count(count, "checkpoint")),
        });
        Ok(())
    })?;
    if repaired.ok {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Damaged, "not everything can be repaired")
        .hint("name a store that has these checkpoints with --from, or drop them with `tensorkeep rm`"))
}
