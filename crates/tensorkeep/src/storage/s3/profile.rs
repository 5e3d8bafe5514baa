//! One profile of the files in `~/.aws`.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::util::environment::{expand_home, variable};
use crate::util::error::{Error, Result, file_error};

/// The name of a profile, and the files to look for it in.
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
            if let Some(found) = read_section(path, title)? {
                settings.get_or_insert_default().extend(found);
            }
        }
        Ok(settings)
    }

    /// The S3 endpoint that its `settings` name, directly or through a `services` section.
    pub fn endpoint(&self, settings: &HashMap<String, String>) -> Result<Option<String>> {
        let mut services = HashMap::new();
        if let Some(name) = settings.get("services") {
            let missing = || {
                Error::invalid(format!("the AWS profile names the services {name:?}, but there is no such section"))
                    .hint(format!("add [services {name}] to {}", self.config.display()))
            };
            services.extend(read_section(&self.config, &format!("services {name}"))?.ok_or_else(missing)?);
        }
        let nested = services.get("s3.endpoint_url").or(settings.get("s3.endpoint_url"));
        Ok(nested.or(settings.get("endpoint_url")).cloned())
    }
}

fn read_section(path: &Path, title: &str) -> Result<Option<Vec<(String, String)>>> {
    match std::fs::read(path) {
        Ok(text) => Ok(section(&encoding_rs::UTF_8.decode(&text).0, title)),
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        Err(cause) => Err(file_error("read", path, &cause)),
    }
}

/// A line that is indented further than the setting before it belongs to that setting, as in `s3.endpoint_url`.
fn section(text: &str, title: &str) -> Option<Vec<(String, String)>> {
    let (mut settings, mut is_inside, mut depth) = (None::<Vec<_>>, false, usize::MAX);
    let mut outer = String::new();
    for line in text.lines().filter(|line| !line.trim_start().starts_with(['#', ';'])) {
        let indent = line.len() - line.trim_start().len();
        if let Some((found, _)) = line.trim_start().strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            (is_inside, depth) = (found.replace('"', "").split_whitespace().eq(title.split_whitespace()), usize::MAX);
            if is_inside {
                settings.get_or_insert_default();
            }
        } else if let Some((key, value)) = line.split_once(['=', ':']).filter(|_| is_inside) {
            let (mut key, value) = (key.trim().to_ascii_lowercase(), value.trim());
            if indent <= depth {
                (depth, outer) = (indent, key.clone());
            } else {
                key = format!("{outer}.{key}");
            }
            if !value.is_empty() {
                settings.get_or_insert_default().push((key, value.to_owned()));
            }
        }
    }
    settings
}
