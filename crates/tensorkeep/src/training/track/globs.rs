//! The globs of `include` and `exclude`.

use std::path::Path;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use crate::util::error::{Error, Result};

/// Globs as Python's `fnmatch` reads them. Each may match a whole path, or any number of its last parts.
#[derive(Debug, Clone, Default)]
pub struct Globs(GlobSet);

impl Globs {
    /// Fails for a glob that makes no sense, such as `[z-a]`.
    pub fn new(globs: &[String]) -> Result<Self> {
        let invalid =
            |cause| Error::invalid(format!("cannot use this glob: {cause}")).hint("write it like *.pt or scratch/*");
        let mut set = GlobSetBuilder::new();
        for glob in globs {
            for text in [glob.clone(), format!("*/{}", glob.strip_prefix("./").unwrap_or(glob))] {
                // In `fnmatch` braces are plain text, and two stars mean the same as one.
                let mut letters: Vec<_> = text.chars().collect();
                letters.dedup_by(|one, other| (*one, *other) == ('*', '*'));
                let plain: String =
                    letters.iter().map(|c| if "{}".contains(*c) { format!("[{c}]") } else { c.to_string() }).collect();
                set.add(
                    GlobBuilder::new(&plain)
                        .backslash_escape(false)
                        .allow_unclosed_class(true)
                        .build()
                        .map_err(invalid)?,
                );
            }
        }
        set.build().map(Self).map_err(invalid)
    }

    /// Whether one of them matches this absolute path.
    pub fn matches(&self, path: &Path) -> bool {
        self.0.is_match(path)
    }
}
