//! Everything that is written to stdout and stderr. Colour is stripped where it is not wanted.

use std::io::{self, Write};

use anstyle::Style;
use serde::Serialize;
use tensorkeep::{Error, ErrorKind, Result};

use crate::draw::{Page, escape, escape_json, style};

const HINT: &str = "\nhint: ";
const CONTINUATION: &str = "\n  ";

pub fn print(page: &Page) -> Result<()> {
    write_out(page.as_str())
}

pub fn print_json(record: &impl Serialize) -> Result<()> {
    let json = serde_json::to_string_pretty(record).map_err(Error::internal)?;
    write_out(&(escape_json(&json) + "\n"))
}

pub fn write_out(text: &str) -> Result<()> {
    let mut stdout = anstream::stdout().lock();
    // Flushed here, since a program that hosts this one would not do so at exit.
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        // A closed pipe only means that the reader has seen enough.
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            let kind = ErrorKind::Storage { errno: cause.raw_os_error(), path: "stdout".into() };
            Err(Error::new(kind, format!("cannot write to stdout: {cause}")))
        }
        _ => Ok(()),
    }
}

/// For a command whose stdout is another program's.
pub fn print_aside(page: &Page) {
    let _ = anstream::stderr().write_all(page.as_str().as_bytes());
}

pub fn error(error: &Error) {
    report("error", style::BAD, error.message(), error.hint_text());
}

pub fn warning(text: &str) {
    let (message, hint) = text.rsplit_once(HINT).map_or((text, None), |(message, hint)| (message, Some(hint)));
    report("warning", style::NOTABLE, message, hint);
}

/// Says what a long command is doing.
pub fn note(text: &str) {
    report("note", style::HEADING, text, None);
}

fn report(label: &str, style: Style, message: &str, hint: Option<&str>) {
    let paragraph = |label: &str, style: Style, text: &str| {
        let lines: Vec<_> = text.split(CONTINUATION).map(escape).collect();
        format!("{style}{label}:{style:#} {}\n", lines.join(CONTINUATION))
    };
    let hint = hint.map(|hint| paragraph("hint", style::HEADING, hint)).unwrap_or_default();
    // There is nowhere left to report a failure of this.
    let _ = anstream::stderr().write_all((paragraph(label, style, message) + &hint).as_bytes());
}
