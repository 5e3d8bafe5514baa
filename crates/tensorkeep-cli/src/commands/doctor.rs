use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use tensorkeep::storage::doctor::{self, CheckStatus};
use tensorkeep::{Error, Result, Store, Watcher};

use crate::args::Global;
use crate::draw::Column::Left;
use crate::draw::{Table, Text, style};

const DETAILS: &str = "\
Run this before you start a long job on a new file system or bucket. It writes about 70 MB into a temporary folder
at the store's location, and deletes that afterwards. The exit status is 1 if a check fails.";

/// Check that a directory or bucket is safe to use as a store
#[derive(clap::Args)]
#[command(after_help = DETAILS)]
pub struct Args {}

struct Stop(Arc<AtomicBool>);

impl Watcher for Stop {
    fn interrupted(&self) -> bool {
        self.0.load(Relaxed)
    }
}

pub fn run(_: Args, global: &Global) -> Result<u8> {
    // The first signal lets it clean up, and a second one ends it at once.
    let stop = Stop(Arc::default());
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, stop.0.clone()).map_err(Error::internal)?;
        flag::register(signal, stop.0.clone()).map_err(Error::internal)?;
    }
    let location = global.store_argument().map_or_else(Store::default_location, Into::into);
    let diagnosis = doctor::examine(&location, &stop)?;
    global.print(&diagnosis, |page| {
        let mut table = Table::new([Left(""), Left(""), Left("")]);
        for check in &diagnosis.checks {
            let status = match check.status {
                CheckStatus::Ok => Text::styled("ok", style::GOOD),
                CheckStatus::Warning => Text::styled("warning", style::NOTABLE),
                CheckStatus::Failed => Text::styled("failed", style::BAD),
            };
            table.row([status, check.name.into(), check.detail.as_str().into()]);
            if let Some(hint) = &check.hint {
                table.row(["".into(), "".into(), format!("hint: {hint}").into()]);
            }
        }
        table.draw(page);
        page.line("");
        page.line(format!("{} is {}fit for a store.", diagnosis.location, if diagnosis.ok { "" } else { "not " }));
        Ok(())
    })?;
    Ok(if diagnosis.ok { crate::DONE } else { crate::FAILED })
}
