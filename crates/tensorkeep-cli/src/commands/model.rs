use tensorkeep::{ModelVersion, Result, VersionFilter};

use crate::args::{Global, REFS};
use crate::draw::Column::Left;
use crate::draw::{self, Page, Table, display};

/// Register checkpoints as numbered versions of a model, and manage those versions
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a checkpoint the next version of a model, which protects it from deletion
    #[command(after_help = REFS)]
    Register {
        /// The checkpoint
        #[arg(value_name = "REF")]
        reference: String,
        /// The model's name. A new name creates the model
        model: String,
    },
    /// Point an alias at a version. An alias that exists already is moved
    Alias {
        /// The version, such as chat:3 or chat:staging
        version: String,
        /// The alias, such as `prod`
        #[arg(required_unless_present = "off")]
        alias: Option<String>,
        /// Remove an alias instead, as in `tensorkeep model alias chat:prod --off`
        #[arg(long, conflicts_with = "alias")]
        off: bool,
    },
    /// Freeze a version, so that its tags, metrics and note can no longer change
    Publish {
        /// The version, such as chat:3 or chat:prod
        version: String,
    },
    /// Hide a version, remove its aliases, and stop protecting its checkpoint
    Archive {
        /// The version, such as chat:3 or chat:prod
        version: String,
    },
    /// Bring back an archived version without its aliases, unless its checkpoint was dropped
    Unarchive {
        /// The version, such as chat:3
        version: String,
    },
    /// List the versions of all models, or of one, newest first
    Ls {
        /// List only this model's versions
        model: Option<String>,
        /// Also list archived versions
        #[arg(long)]
        archived: bool,
        /// List only versions with this tag. If repeated, they must have every tag
        #[arg(long = "tag", value_name = "TAG")]
        tags: Vec<String>,
        /// List only versions that have a metric, or meet a condition such as 'accuracy>0.9'. May be repeated
        #[arg(long = "metric", value_name = "CONDITION")]
        metrics: Vec<String>,
        /// List only versions that are `registered`, `published` or `archived`. May be repeated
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
