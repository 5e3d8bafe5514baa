//! Shows the engine's progress and warnings on stderr.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tensorkeep::Watcher;

use crate::terminal;

/// Work that ends sooner shows no bar, which would only flicker.
const PATIENCE: Duration = Duration::from_millis(500);
const TEMPLATE: &str = "{msg} {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {eta} left";

/// Its bar is drawn only on a terminal, and cleared when dropped.
pub struct Progress {
    started: Instant,
    bar: Mutex<Option<ProgressBar>>,
}

impl Progress {
    pub fn new() -> Self {
        Self { started: Instant::now(), bar: Mutex::new(None) }
    }

    fn bar(&self) -> MutexGuard<'_, Option<ProgressBar>> {
        self.bar.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Watcher for Progress {
    fn progress(&self, task: &'static str, done: u64, total: u64) {
        if done >= total {
            *self.bar() = None;
        } else if self.started.elapsed() >= PATIENCE {
            let mut bar = self.bar();
            let bar = bar.get_or_insert_with(|| new_bar(done, total));
            bar.set_message(task);
            bar.set_length(total);
            bar.set_position(done);
        }
    }

    fn warning(&self, message: &str) {
        *self.bar() = None;
        terminal::warning(message);
    }
}

fn new_bar(done: u64, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(TEMPLATE).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = ProgressBar::new(total).with_style(style).with_position(done).with_finish(ProgressFinish::AndClear);
    // What was done before the bar appeared would count as done in no time.
    bar.reset_eta();
    bar
}
