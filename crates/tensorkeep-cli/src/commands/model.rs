use tensorkeep::{ModelVersion, Result, VersionFilter};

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
    /// Undo an archive, if the checkpoint is still held. The aliases do not come back
    Unarchive {
        /// Such as chat:3
        version: String,
    },
    /// List the versions of all models, or of one, newest first
    Ls {
        /// Only this model's
        model: Option<String>,
        /// Include the archived ones
        #[arg(long)]
        archived: bool,
        /// Only those with this tag; repeat it to ask for several
        #[arg(long = "tag", value_name = "TAG")]
        tags: Vec<String>,
        /// Only those that meet this condition, such as 'accuracy>0.9', or that have this metric; may be repeated
        #[arg(long = "metric", value_name = "CONDITION")]
        metrics: Vec<String>,
        /// Only those that are registered, published or archived; may be repeated
        #[arg(long = "status", value_name = "STATUS")]
        statuses: Vec<String>,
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
        Action::Unarchive { version } => (store.unarchive(&version)?, "Unarchived".into()),
        Action::Ls { model, archived, tags, metrics, statuses } => {
            let mut filter = VersionFilter::default();
            (filter.model, filter.archived, filter.tags) = (model, archived, tags);
            filter.metrics = metrics.iter().map(|text| text.parse()).collect::<Result<_>>()?;
            filter.statuses = statuses.iter().map(|text| text.parse()).collect::<Result<_>>()?;
            let versions = store.find_versions(&filter)?;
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
        Table::new(["VERSION", "STATUS", "ALIASES", "CHECKPOINT", "REGISTERED", "MARKS", "TAGS", "METRICS"].map(Left));
    for version in versions {
        table.row([
            version.label().into(),
            version.status.to_string().into(),
            version.aliases.join(", ").into(),
            version.checkpoint.label().into(),
            display::time(version.created).into(),
            draw::marks(&version.checkpoint, None),
            version.checkpoint.tags.join(", ").into(),
            display::metrics(&version.checkpoint.metrics).into(),
        ]);
    }
    table.draw(page);
}
