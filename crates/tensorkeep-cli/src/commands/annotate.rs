use tensorkeep::{Annotation, Error, ErrorKind, Result};

use crate::args::{Global, REFS};

/// Change the tags, metrics or note of a checkpoint or a run
#[derive(clap::Args)]
#[command(after_help = REFS)]
pub struct Args {
    /// The checkpoint, or with --run the name of a run
    #[arg(value_name = "REF")]
    reference: String,
    /// Annotate a run instead of a checkpoint. A run has tags and a note, but no metrics
    #[arg(long, conflicts_with = "metric")]
    run: bool,
    /// Add a tag. May be repeated
    #[arg(long, value_name = "TAG")]
    tag: Vec<String>,
    /// Remove a tag. May be repeated
    #[arg(long, value_name = "TAG")]
    untag: Vec<String>,
    /// Set a metric, such as accuracy=0.93. May be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_metric)]
    metric: Vec<(String, f64)>,
    /// Replace the note. An empty text removes it
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    note: Option<String>,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    args.check()?;
    let annotation = Annotation { tags: None, metrics: args.metric.into_iter().collect(), note: args.note };
    if args.run {
        let run = global.store()?.annotate_run(&args.reference, &annotation, &args.tag, &args.untag)?;
        return global.print(&run, |page| {
            page.line(format!("Annotated the run {:?}.", run.name));
            Ok(())
        });
    }
    let checkpoint = global.store()?.annotate_and_retag(&args.reference, &annotation, &args.tag, &args.untag)?;
    global.print(&checkpoint, |page| {
        page.line(format!("Annotated {}.", checkpoint.label()));
        Ok(())
    })
}

impl Args {
    fn check(&self) -> Result<()> {
        if self.tag.is_empty() && self.untag.is_empty() && self.metric.is_empty() && self.note.is_none() {
            return Err(Error::new(ErrorKind::Invalid, "there is nothing to change")
                .hint("give --tag, --untag, --metric or --note"));
        }
        Ok(())
    }
}

fn parse_metric(text: &str) -> Result<(String, f64), &'static str> {
    // A name may hold `=`, and a number cannot.
    let (name, value) = text.rsplit_once('=').ok_or("write NAME=VALUE, such as accuracy=0.93")?;
    // Text copied from a page or a file brings a typographic minus or a byte-order mark with it.
    let value = value.trim().replace('\u{2212}', "-").parse();
    let value = value.map_err(|_| "write the number like 0.93 or 1e-4, with no comma or unit")?;
    Ok((encoding_rs::UTF_8.decode(name.as_bytes()).0.trim().into(), value))
}
