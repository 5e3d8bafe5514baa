//! One profile of the files in `~/.aws`.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::PathBuf;

use crate::environment::{expand_home, variable};
use crate::error::Result;
use crate::files::file_error;

/// Which profile, and in which files.
pub(super) struct Profile {
    /// `None` is the default one, which need not exist.
    pub name: Option<String>,
    config: PathBuf,
    credentials: PathBuf,
}

impl Profile {
    pub fn from_environment() -> Self {
        let file = |name, usual: &str| expand_home(variable(name).unwrap_or(usual.into()).as_ref());
        let name = variable("AWS_PROFILE").or_else(|| variable("AWS_DEFAULT_PROFILE"));
        Self {
            name: name.map(|name| name.to_string_lossy().into_owned()).filter(|name| name != "default"),
            config: file("AWS_CONFIG_FILE", "~/.aws/config"),
            credentials: file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        }
    }

    /// Its settings, or `None` if neither file has it.
    pub fn read(&self) -> Result<Option<HashMap<String, String>>> {
        let name = self.name.as_deref().unwrap_or("default");
        let in_config = format!("profile {name}");
        let mut sections = vec![(&self.config, in_config.as_str()), (&self.credentials, name)];
        if self.name.is_none() {
            sections.insert(0, (&self.config, name));
        }
        let mut settings: Option<HashMap<_, _>> = None;
        for (path, title) in sections {
            let text = match std::fs::read(path) {
                Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => continue,
                read => read.map_err(|cause| file_error("read", path, &cause))?,
            };
            if let Some(found) = section(&String::from_utf8_lossy(&text), title) {
                settings.get_or_insert_default().extend(found);
            }
        }
        Ok(settings)
    }
}

/// A line that is indented further than the setting before it belongs to that setting, and is left out.
fn section(text: &str, title: &str) -> Option<Vec<(String, String)>> {
    let (mut settings, mut is_inside, mut depth) = (None::<Vec<_>>, false, usize::MAX);
    for line in text.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim_start().starts_with(['#', ';'])) {
        let indent = line.len() - line.trim_start().len();
        if let Some((found, _)) = line.trim_start().strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            (is_inside, depth) = (found.replace('"', "").split_whitespace().eq(title.split_whitespace()), usize::MAX);
            if is_inside {
                settings.get_or_insert_default();
            }
        } else if let Some((key, value)) = line.split_once('=').filter(|_| is_inside && indent <= depth) {
            depth = indent;
            let setting = (key.trim().to_ascii_lowercase(), value.trim().to_owned());
            settings.get_or_insert_default().extend((!setting.1.is_empty()).then_some(setting));
        }
    }
    settings
}
