//! What is known of a checkpoint, apart from its content.

use tensorkeep::display::Tone;
use tensorkeep::{Checkpoint, Kind, RetentionStatus};

use super::Column::Left;
use super::{Page, Table, Text, display, style};

/// One line for each field that has a value.
pub fn record(page: &mut Page, checkpoint: &Checkpoint, standing: Option<&RetentionStatus>) {
    let mut table = Table::new([Left(""), Left("")]);
    // A field of several lines is named on the first.
    let mut field = |mut name: &str, lines: Vec<Text>| {
        for line in lines {
            table.row([Text::styled(std::mem::take(&mut name), style::HEADING), line]);
        }
    };
    let kind = match checkpoint.kind {
        Kind::State => "state",
        Kind::Files => "files",
    };
    let setting = |(name, value)| display::brief(&format!("{name} = {value}"));
    let labels: Vec<_> = checkpoint.labels.iter().map(|(name, number)| format!("{name} = {number}")).collect();

    field("id", one(checkpoint.id.to_string()));
    field("run", one(&checkpoint.run));
    field("step", one(display::optional(checkpoint.step)));
    field("name", each(&checkpoint.name));
    field("kind", one(kind));
    field("framework", each(&checkpoint.framework));
    field("path", each(&checkpoint.path));
    field("digest", one(display::optional(checkpoint.digest)));
    field("created", one(display::exact_time(checkpoint.created)));
    field("size", one(display::size(checkpoint.size)));
    field("added", one(display::size(checkpoint.added)));
    field("marks", one(marks(checkpoint, standing)));
    field("versions", one(checkpoint.versions.join(", ")));
    field("parents", each(checkpoint.parents.iter().map(ToString::to_string)));
    field("metrics", each(checkpoint.metrics.iter().map(|(name, value)| format!("{name} = {value:?}"))));
    field("tags", one(checkpoint.tags.join(", ")));
    field("config", each(checkpoint.config.iter().map(setting)));
    field("labels", one(display::brief(&labels.join(", "))));
    field("note", each(checkpoint.note.iter().flat_map(|note| note.lines())));
    table.draw(page);
}

fn one(text: impl Into<Text>) -> Vec<Text> {
    Vec::from_iter(Some(text.into()).filter(|text| text.width() > 0))
}

fn each(lines: impl IntoIterator<Item = impl Into<Text>>) -> Vec<Text> {
    lines.into_iter().map(Into::into).collect()
}

/// Such as "latest, pinned". A dropped checkpoint has no standing.
pub fn marks(checkpoint: &Checkpoint, standing: Option<&RetentionStatus>) -> Text {
    let paint = |(word, tone)| match tone {
        Tone::Good => Text::styled(word, style::GOOD),
        Tone::Notable => Text::styled(word, style::NOTABLE),
        Tone::Bad => Text::styled(word, style::BAD),
        Tone::Faint => Text::styled(word, style::FAINT),
    };
    Text::join(display::marks(checkpoint, standing).into_iter().map(paint), ", ")
}
