use tensorkeep::{ModelVersion, Result};

use crate::args::{Global, REFS};
use crate::draw::Column::Left;
use crate::draw::{self, Page, Table, display};

/// Register checkpoints as numbered versions of a model, and look after those
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a checkpoint a model's next version, which exempts it from retention and from `rm`
    #[command(after_help = REFS)]
    Register {
        /// The checkpoint
        #[arg(value_name = "REF")]
        reference: String,
        /// The model's name; its first version makes it
        model: String,
    },
    /// Give a version an alias, which leaves any other version of the model
    Alias {
        /// Such as chat:3 or chat:staging
        version: String,
        /// Such as prod
        #[arg(required_unless_present = "off")]
        alias: Option<String>,
        /// Remove the alias that VERSION is written with, as in `model alias chat:prod --off`
        #[arg(long, conflicts_with = "alias")]
        off: bool,
    },
    /// Freeze a version: its checkpoint can no longer be annotated
    Publish {
        /// Such as chat:3 or chat:prod
        version: String,
    },
    /// Take a version out of the listings, remove its aliases, and stop protecting its checkpoint
    Archive {
        /// Such as chat:3 or chat:prod
        version: String,
    },
    /// List the versions of all models, or of one, newest first
    Ls {
        /// Only this model's
        model: Option<String>,
        /// Include the archived ones
        #[arg(long)]
        archived: bool,
    },
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let store = global.store()?;
    let (version, done) = match args.action {
        Action::Register { reference, model } => (store.register(&reference, &model)?, "Registered".into()),
        Action::Alias { version, alias: Some(alias), .. } => {
            let version = store.alias(&version, &alias)?;
            let done = format!("{}:{alias} now names", version.model);
            (version, done)
        }
        Action::Alias { version, alias: None, .. } => (store.unalias(&version)?, format!("{version} no longer names")),
        Action::Publish { version } => (store.publish(&version)?, "Published".into()),
        Action::Archive { version } => (store.archive(&version)?, "Archived".into()),
        Action::Ls { model, archived } => {
            let versions = store.versions(model.as_deref(), archived)?;
            return global.print(&versions, |page| {
                draw_versions(page, &versions);
                Ok(())
            });
        }
    };
    global.print(&version, |page| {
        page.line(format!("{done} {}, which is {}.", version.label(), version.checkpoint.label()));
        Ok(())
    })
}

fn draw_versions(page: &mut Page, versions: &[ModelVersion]) {
    if versions.is_empty() {
        return page.line("No versions.");
    }
    let mut table =
        Table::new(["VERSION", "STATUS", "ALIASES", "CHECKPOINT", "REGISTERED", "MARKS", "METRICS"].map(Left));
    for version in versions {
        table.row([
            version.label().into(),
            version.status.to_string().into(),
            version.aliases.join(", ").into(),
            version.checkpoint.label().into(),
            display::time(version.created).into(),
            draw::marks(&version.checkpoint, None),
            display::metrics(&version.checkpoint.metrics).into(),
        ]);
    }
    table.draw(page);
}
