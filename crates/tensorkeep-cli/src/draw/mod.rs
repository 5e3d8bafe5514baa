//! Turns records into text. Nothing here reads a store or writes to the terminal.

mod diff;
mod dot;
mod lineage;
mod page;
mod record;
mod table;
mod tree;

pub use diff::diff;
pub use dot::dot;
pub use lineage::lineage;
pub use page::{Page, Text};
pub use record::{marks, record};
pub use table::{Column, Table};
pub use tensorkeep::display::{self, escape, escape_json};
pub use tree::tree;

pub mod style {
    use anstyle::{AnsiColor, Style};

    pub const HEADING: Style = Style::new().bold();
    pub const FAINT: Style = Style::new().dimmed();
    pub const GOOD: Style = AnsiColor::Green.on_default();
    pub const NOTABLE: Style = AnsiColor::Yellow.on_default();
    pub const BAD: Style = AnsiColor::Red.on_default().bold();
}
