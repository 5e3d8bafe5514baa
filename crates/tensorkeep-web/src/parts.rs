//! What several pages are made of.

use std::cmp::Ordering;
use std::ffi::OsStr;
use std::fmt::Write;

use jiff::Timestamp;
use maud::{Markup, Render, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tensorkeep::display::{self, Tone};
use tensorkeep::{Checkpoint, Config, Error, RetentionStatus};

use crate::query::{Query, to_checkpoint, to_model};

const ROWS_PER_PAGE: usize = 50;

/// With commas between the thousands.
pub fn number(number: u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// "1 checkpoint", "1,200 checkpoints".
pub fn count(amount: usize, noun: &str) -> String {
    display::count(amount as u64, noun).replacen(&amount.to_string(), &number(amount as u64), 1)
}

/// For an attribute of an SVG: the policy forbids inline styles.
pub fn percent(part: f64, whole: f64) -> String {
    format!("{:.2}%", if whole > 0.0 { (100.0 * part / whole).clamp(0.0, 100.0) } else { 0.0 })
}

pub fn time(time: Timestamp) -> Markup {
    html! { time datetime=(time.to_string()) title=(display::exact_time(time)) { (display::time(time)) } }
}

pub fn status(status: &str) -> Markup {
    let caveat =
        (status == "lost").then_some("No process is working on it, and it recorded no end, as when it is killed");
    html! { span.status.(status) title=[caveat] { (status) } }
}

/// Its label without the id, such as `gpt2@1200`.
pub fn name_of(checkpoint: &Checkpoint) -> String {
    let label = checkpoint.label();
    label.rsplit_once(" (").map_or(&*label, |(name, _)| name).into()
}

pub fn checkpoint_link(checkpoint: &Checkpoint) -> Markup {
    html! { a href=(to_checkpoint(checkpoint.id)) { (name_of(checkpoint)) } }
}

/// Its marks, and the versions that point at it.
pub fn badges(checkpoint: &Checkpoint, standing: Option<&RetentionStatus>) -> Markup {
    html! {
        (marks(checkpoint, standing))
        @for version in &checkpoint.versions { a.badge.version href=(to_model(version)) { (version) } }
    }
}

pub fn marks(checkpoint: &Checkpoint, standing: Option<&RetentionStatus>) -> Markup {
    let class = |word, tone| match tone {
        _ if word == "best" => "warm",
        Tone::Good => "good",
        Tone::Notable => "notable",
        Tone::Bad => "bad",
        Tone::Faint => "faint",
    };
    html! { @for (word, tone) in display::marks(checkpoint, standing) { span.badge.(class(word, tone)) { (word) } } }
}

pub fn figure(label: &str, value: impl Render, remark: impl Render) -> Markup {
    html! { div { dt { (label) } dd { strong { (value) } span { (remark) } } } }
}

pub fn empty(title: &str, advice: &str, code: &str) -> Markup {
    html! { .empty { h2 { (title) } p { (sentence(advice)) } @if !code.is_empty() { (code_block(code)) } } }
}

/// A message in the house style, with what is between backticks as code.
pub fn sentence(text: &str) -> Markup {
    html! { @for (position, part) in text.split('`').enumerate() { @if position % 2 == 1 { code { (part) } } @else { (part) } } }
}

/// A tensor's path, which breaks between its parts where it is too long for a line.
pub fn path(path: &str) -> Markup {
    html! { code { @for part in path.split_inclusive(['.', '/']) { (part) wbr; } } }
}

pub fn explanation(error: &Error) -> Markup {
    html! {
        p.message { (error.message()) }
        @if let Some(hint) = error.hint_text() { p { "Hint: " (sentence(hint)) } }
    }
}

pub fn code_block(code: &str) -> Markup {
    html! { .code { pre tabindex="0" { code { (code) } } button.copy type="button" { "Copy" } } }
}

/// A Python literal that stands for exactly this text, or this path.
pub fn python_text(text: impl AsRef<OsStr>) -> String {
    let mut literal = String::new();
    for chunk in text.as_ref().as_encoded_bytes().utf8_chunks() {
        // What JSON escapes, Python reads in the same way.
        let quoted = display::escape_json(&serde_json::Value::from(chunk.valid()).to_string());
        literal += &quoted[1..quoted.len() - 1];
        chunk.invalid().iter().for_each(|byte| _ = write!(literal, "\\udc{byte:02x}"));
    }
    format!("\"{literal}\"")
}

/// Nested keys are joined with dots.
pub fn settings(config: &Config) -> Markup {
    fn rows(prefix: &str, config: &Config) -> Markup {
        html! {
            @for (name, value) in config {
                @match value.as_object().filter(|inner| !inner.is_empty()) {
                    Some(inner) => (rows(&format!("{prefix}{name}."), inner)),
                    None => { dt { (prefix) (name) } dd { code { (value) } } }
                }
            }
        }
    }
    html! { dl.fields.scrolls id="config" tabindex="0" { (rows("", config)) } }
}

/// Links that each set `name` to one value. The first stands for none.
pub fn tabs(query: &Query, name: &'static str, choices: &[(&str, String)]) -> Markup {
    let current = query.get(name).filter(|value| choices.iter().any(|(known, _)| known == value));
    html! {
        nav.tabs aria-label=(name) {
            @for (position, (value, label)) in choices.iter().enumerate() {
                @let is_current = current.map_or(position == 0, |current| current == *value);
                a href=(query.with(name, value)) aria-current=[is_current.then_some("true")] { (label) }
            }
        }
    }
}

/// The column that a table is sorted by, and which way.
pub struct Sorting<'a> {
    query: &'a Query,
    /// Empty for the table's own order.
    pub by: &'a str,
    pub is_descending: bool,
}

impl<'a> Sorting<'a> {
    pub fn of(query: &'a Query) -> Self {
        let by = query.get("sort").unwrap_or_default();
        Self { query, by, is_descending: Self::starts_descending(by) != query.get("reverse").is_some() }
    }

    /// Of sizes, counts and times, the greatest matter most.
    fn starts_descending(by: &str) -> bool {
        ["", "step", "checkpoints", "size", "stored", "shared"].contains(&by)
    }

    /// A column's heading, which sorts by it, and then the other way.
    pub fn heading(&self, label: impl Render, by: &str, class: &str) -> Markup {
        let order = (self.by == by).then_some(if self.is_descending { "descending" } else { "ascending" });
        let reverse = if order.is_some() && self.query.get("reverse").is_none() { "1" } else { "" };
        html! { th class=(class) aria-sort=[order] { a href=(self.query.set("sort", by).with("reverse", reverse)) { (label) } } }
    }

    pub fn direct(&self, ascending: Ordering) -> Ordering {
        if self.is_descending { ascending.reverse() } else { ascending }
    }
}

/// A name for an attribute that a script reads, or for an id. The page shows hidden characters, and this keeps them.
pub fn encoded(name: &str) -> String {
    utf8_percent_encode(name, NON_ALPHANUMERIC).to_string()
}

/// The rows of the page that is asked for, and the links to the others.
pub fn paged<'a, T>(query: &Query, rows: &'a [T]) -> (&'a [T], Markup) {
    let last = rows.len().div_ceil(ROWS_PER_PAGE).max(1);
    let page = query.get("page").and_then(|page| page.parse().ok()).unwrap_or(1usize).clamp(1, last);
    let (start, end) = ((page - 1) * ROWS_PER_PAGE, rows.len().min(page * ROWS_PER_PAGE));
    let links = html! {
        @if last > 1 {
            nav.pager aria-label="Pages" {
                span { (number(start as u64 + 1)) "–" (number(end as u64)) " of " (number(rows.len() as u64)) }
                @for (label, to) in [("First", 1), ("Previous", (page - 1).max(1)), ("Next", last.min(page + 1)), ("Last", last)] {
                    a.button href=[(to != page).then(|| query.with("page", &to.to_string()))] { (label) }
                }
            }
        }
    };
    (&rows[start..end], links)
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn a_literal_spells_out_quotes_hidden_marks_and_bytes_that_are_no_text() {
        assert_eq!(python_text("a\"\\\n\u{202e}é"), r#""a\"\\\n\u202eé""#);
        assert_eq!(python_text(OsStr::from_bytes(b"a\xff")), r#""a\udcff""#);
    }
}
