use tensorkeep::{Error, ErrorKind, Report, Result};

use crate::args::Global;
use crate::draw::{Text, display, style};

const DETAILS: &str = "\
Damaged checkpoints are marked, and `tensorkeep ls` then shows them as `damaged`. The exit status is 3 if damage is
found.";

/// Read everything in the store, and check it for damage
#[derive(clap::Args)]
#[command(after_help = DETAILS)]
pub struct Args {}

pub fn run(_: Args, global: &Global) -> Result<()> {
    let report = global.store()?.verify()?;
    global.print(&report, |page| {
        for problem in &report.problems {
            page.line(Text::styled("damaged: ", style::BAD).then(problem));
        }
        for note in &report.notes {
            page.line(Text::styled("note: ", style::NOTABLE).then(note));
        }
        let checked = display::count(report.checked, "checkpoint");
        page.line(match report.damaged.len() {
            0 => format!("Checked {checked}: none damaged."),
            damaged => format!("Checked {checked}: {damaged} damaged."),
        });
        Ok(())
    })?;
    if report.ok { Ok(()) } else { Err(damage(&report)) }
}

fn damage(report: &Report) -> Error {
    let error = Error::new(ErrorKind::Damaged, "the store is damaged");
    if report.damaged.is_empty() {
        return error.hint("`tensorkeep repair --dry-run` shows what can be done");
    }
    error.hint("`tensorkeep repair --from MIRROR` heals checkpoints from another store, and `tensorkeep rm` drops them")
}
