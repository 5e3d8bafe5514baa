//! Turns records into text. Nothing here reads a store or writes to the terminal.

mod diff;
mod dot;
mod escape;
mod lineage;
mod page;
mod record;
pub mod spell;
mod table;
mod tree;

pub use diff::diff;
pub use dot::dot;
pub use escape::{escape, escape_json};
pub use lineage::lineage;
pub use page::{Page, Text};
pub use record::{marks, record};
pub use table::{Column, Table};
pub use tree::tree;

pub mod style {
    use anstyle::{AnsiColor, Style};

    pub const HEADING: Style = Style::new().bold();
    pub const FAINT: Style = Style::new().dimmed();
    pub const GOOD: Style = AnsiColor::Green.on_default();
    pub const NOTABLE: Style = AnsiColor::Yellow.on_default();
    pub const BAD: Style = AnsiColor::Red.on_default().bold();
}
