//! The commands. Each is a file with `Args` and `run`, named below three times.

mod annotate;
mod compact;
mod completions;
mod diff;
mod doctor;
mod drill;
mod du;
mod export;
mod gc;
mod history;
mod import;
mod lineage;
mod ls;
mod model;
mod path;
mod pin;
mod prune;
mod pull;
mod push;
mod repair;
mod rewind;
mod rm;
mod run;
mod show;
mod ui;
mod verify;
mod watch;

use tensorkeep::Result;

use crate::args::Global;

/// In the order of `--help`, which takes each one's summary from the comment on its `Args`.
#[derive(clap::Subcommand)]
pub enum Command {
    Ls(ls::Args),
    Show(show::Args),
    History(history::Args),
    Diff(diff::Args),
    Lineage(lineage::Args),
    Du(du::Args),
    Watch(watch::Args),
    Ui(ui::Args),
    Import(import::Args),
    Export(export::Args),
    Path(path::Args),
    Push(push::Args),
    Pull(pull::Args),
    Model(model::Args),
    Annotate(annotate::Args),
    Pin(pin::Args),
    Rewind(rewind::Args),
    Prune(prune::Args),
    Rm(rm::Args),
    Gc(gc::Args),
    Compact(compact::Args),
    Verify(verify::Args),
    Repair(repair::Args),
    Doctor(doctor::Args),
    Run(run::Args),
    Drill(drill::Args),
    Completions(completions::Args),
}

impl Command {
    /// Returns the exit status.
    pub fn run(self, global: &Global) -> Result<u8> {
        let done = match self {
            Self::Ls(args) => ls::run(args, global),
            Self::Show(args) => show::run(args, global),
            Self::History(args) => history::run(args, global),
            Self::Diff(args) => diff::run(args, global),
            Self::Lineage(args) => lineage::run(args, global),
            Self::Du(args) => du::run(args, global),
            Self::Watch(args) => watch::run(args, global),
            Self::Ui(args) => ui::run(args, global),
            Self::Import(args) => import::run(args, global),
            Self::Export(args) => export::run(args, global),
            Self::Path(args) => path::run(args, global),
            Self::Push(args) => push::run(args, global),
            Self::Pull(args) => pull::run(args, global),
            Self::Model(args) => model::run(args, global),
            Self::Annotate(args) => annotate::run(args, global),
            Self::Pin(args) => pin::run(args, global),
            Self::Rewind(args) => rewind::run(args, global),
            Self::Prune(args) => prune::run(args, global),
            Self::Rm(args) => rm::run(args, global),
            Self::Gc(args) => gc::run(args, global),
            Self::Compact(args) => compact::run(args, global),
            Self::Completions(args) => completions::run(args),
            Self::Verify(args) => verify::run(args, global),
            Self::Repair(args) => repair::run(args, global),
            Self::Doctor(args) => return doctor::run(args, global),
            Self::Run(args) => return run::run(args, global),
            Self::Drill(args) => return drill::run(args, global),
        };
        done.map(|()| crate::DONE)
    }
}
