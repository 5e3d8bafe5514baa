//! The profiles in `~/.aws`, read as boto3 reads them.
//!
//! reqsign's reader gives no `services` sections, and takes a file that it cannot open for an empty one.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::util::environment::{Variables, expand_home};
use crate::util::error::{Error, Result, file_error};

pub(super) struct Files {
    pub config: PathBuf,
    credentials: PathBuf,
}

pub(super) struct Profile {
    pub name: String,
    settings: HashMap<String, String>,
    /// Such a key comes before a `credential_process`, and one in the config file after it.
    pub has_key_in_credentials_file: bool,
}

impl Profile {
    pub fn empty(name: &str) -> Self {
        Self { name: name.into(), settings: HashMap::new(), has_key_in_credentials_file: false }
    }

    pub fn get(&self, setting: &str) -> Option<&str> {
        self.settings.get(setting).map(String::as_str)
    }
}

impl Files {
    pub fn new(variables: &Variables) -> Self {
        let file = |name, usual: &str| expand_home(&variables.path(name).unwrap_or(usual.into()));
        Self {
            config: file("AWS_CONFIG_FILE", "~/.aws/config"),
            credentials: file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        }
    }

    /// `None` if neither file has it.
    pub fn profile(&self, name: &str) -> Result<Option<Profile>> {
        let untitled = if name == "default" { read_section(&self.config, name)? } else { None };
        let titled = read_section(&self.config, &format!("profile {name}"))?;
        let credentials = read_section(&self.credentials, name)?;
        let has_key_in_credentials_file = credentials.iter().flatten().any(|(key, _)| key == "aws_access_key_id");
        let sections = [untitled, titled, credentials];
        Ok(sections.iter().any(Option::is_some).then(|| Profile {
            name: name.into(),
            settings: sections.into_iter().flatten().flatten().collect(),
            has_key_in_credentials_file,
        }))
    }

    /// A config file that has only the profile's single sign-on, as the default profile. reqsign misreads some files.
    pub fn sso_config(&self, profile: &Profile) -> Result<String> {
        let line = |key: &str, value: &str| format!("{key} = {value}\n");
        let mut text = String::from("[default]\n");
        text.extend(profile.settings.iter().filter(|(key, _)| key.starts_with("sso_")).map(|(key, it)| line(key, it)));
        if let Some(title) = profile.get("sso_session").map(|name| format!("sso-session {name}"))
            && let Some(settings) = read_section(&self.config, &title)?
        {
            text += &format!("[{title}]\n");
            text.extend(settings.iter().map(|(key, value)| line(key, value)));
        }
        Ok(text)
    }

    /// The endpoint that a profile names for a service, directly or through a `services` section.
    pub fn endpoint(&self, profile: &Profile, service: &str) -> Result<Option<String>> {
        let mut services = HashMap::new();
        if let Some(name) = profile.get("services") {
            let missing = || {
                Error::invalid(format!(
                    "the AWS profile has `services = {name}`, but the config file has no such section"
                ))
                .hint(format!("add [services {name}] to {}", self.config.display()))
            };
            services.extend(read_section(&self.config, &format!("services {name}"))?.ok_or_else(missing)?);
        }
        let nested = format!("{service}.endpoint_url");
        Ok(services.remove(&nested).or(profile.get("endpoint_url").or(profile.get(&nested)).map(Into::into)))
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
            (is_inside, depth) =
                (found.replace(['"', '\''], "").split_whitespace().eq(title.split_whitespace()), usize::MAX);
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
