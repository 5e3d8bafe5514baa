//! The words that describe a checkpoint's status.

use crate::catalog::retention::Reason;
use crate::catalog::{Checkpoint, RetentionStatus};

/// What a mark means for whoever reads it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    /// The checkpoint is a good one to use.
    Good,
    /// A user has singled it out.
    Notable,
    /// Something is wrong with it.
    Bad,
    /// It is only a record.
    Faint,
}

/// Returns marks such as "latest" and "pinned". A dropped checkpoint has no retention status.
pub fn marks(checkpoint: &Checkpoint, status: Option<&RetentionStatus>) -> Vec<(&'static str, Tone)> {
    let marks = [
        (status.is_some_and(|status| status.latest), "latest", Tone::Good),
        (status.is_some_and(|status| status.best), "best", Tone::Good),
        (checkpoint.pinned, "pinned", Tone::Notable),
        (checkpoint.damaged, "damaged", Tone::Bad),
        (checkpoint.has_nan, "NaN", Tone::Bad),
        (!checkpoint.held, if checkpoint.is_copied() { "dropped" } else { "not copied" }, Tone::Faint),
    ];
    marks.into_iter().filter(|(applies, ..)| *applies).map(|(_, word, tone)| (word, tone)).collect()
}

/// Why retention leaves it alone, or nothing if it is not held.
pub fn kept(checkpoint: &Checkpoint, status: Option<&RetentionStatus>) -> String {
    match status.map(|status| &status.kept[..]).unwrap_or_default() {
        [] if checkpoint.held => "until the next save".into(),
        reasons => reasons.iter().map(in_words).collect::<Vec<_>>().join(", "),
    }
}

/// Explains why a checkpoint has no content.
pub fn absence(checkpoint: &Checkpoint) -> &'static str {
    match checkpoint.is_copied() {
        true => "It was dropped, and only this record is left.",
        false => "Its files were not copied, and there is only this record.",
    }
}

fn in_words(reason: &Reason) -> &'static str {
    match reason {
        Reason::Newest => "newest",
        Reason::Last => "among the last",
        Reason::Best => "among the best",
        Reason::Unscored => "not scored yet",
        Reason::Every => "last of its period",
        Reason::EverySteps => "last of its step range",
        Reason::NoNan => "newest without NaN",
        Reason::Name => "newest of its name",
        Reason::Pin => "pinned",
        Reason::Registered => "registered",
        Reason::All => "the run keeps all",
        Reason::Tracked => "tracked",
        Reason::BeforeRestart => "from before a restart",
    }
}
