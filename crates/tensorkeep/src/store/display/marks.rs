//! The words for how a checkpoint stands.

use crate::catalog::retention::Reason;
use crate::catalog::{Checkpoint, RetentionStatus};

/// What a mark means for whoever reads it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    /// It is one to use.
    Good,
    /// Somebody singled it out.
    Notable,
    /// Something is wrong with it.
    Bad,
    /// It is only a record.
    Faint,
}

/// Such as "latest" and "pinned". A dropped checkpoint has no standing.
pub fn marks(checkpoint: &Checkpoint, standing: Option<&RetentionStatus>) -> Vec<(&'static str, Tone)> {
    let marks = [
        (standing.is_some_and(|standing| standing.latest), "latest", Tone::Good),
        (standing.is_some_and(|standing| standing.best), "best", Tone::Good),
        (checkpoint.pinned, "pinned", Tone::Notable),
        (checkpoint.damaged, "damaged", Tone::Bad),
        (checkpoint.has_nan, "NaN", Tone::Bad),
        (!checkpoint.held, if checkpoint.is_copied() { "dropped" } else { "not copied" }, Tone::Faint),
    ];
    marks.into_iter().filter(|(applies, ..)| *applies).map(|(_, word, tone)| (word, tone)).collect()
}

/// Why retention leaves it alone, or nothing if it is not held.
pub fn kept(checkpoint: &Checkpoint, standing: Option<&RetentionStatus>) -> String {
    match standing.map(|standing| &standing.kept[..]).unwrap_or_default() {
        [] if checkpoint.held => "until the next save".into(),
        reasons => reasons.iter().map(in_words).collect::<Vec<_>>().join(", "),
    }
}

/// What there is of a checkpoint that is not held.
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
