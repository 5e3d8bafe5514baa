//! Text that is safe to print. The only way to make some escapes it, so no command can forget to.

use anstyle::Style;
use unicode_width::UnicodeWidthStr;

use super::escape;

/// Part of a line, perhaps in colour.
#[derive(Clone, Default)]
pub struct Text {
    painted: String,
    width: usize,
}

impl Text {
    pub fn styled(text: impl AsRef<str>, style: Style) -> Self {
        match escape(text.as_ref()) {
            text if text.is_empty() => Self::default(),
            text => Self { width: text.width(), painted: format!("{style}{text}{style:#}") },
        }
    }

    pub fn join(parts: impl IntoIterator<Item = Self>, separator: &str) -> Self {
        parts.into_iter().reduce(|joined, part| joined.then(separator).then(part)).unwrap_or_default()
    }

    pub fn then(mut self, next: impl Into<Self>) -> Self {
        let next = next.into();
        self.painted += &next.painted;
        self.width += next.width;
        self
    }

    /// How many columns of a terminal it takes.
    pub fn width(&self) -> usize {
        self.width
    }
}

impl<S: AsRef<str>> From<S> for Text {
    fn from(text: S) -> Self {
        Self::styled(text, Style::new())
    }
}

/// The lines that a command prints.
#[derive(Default)]
pub struct Page(String);

impl Page {
    pub fn line(&mut self, text: impl Into<Text>) {
        self.0 += text.into().painted.trim_end_matches(' ');
        self.0.push('\n');
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}
