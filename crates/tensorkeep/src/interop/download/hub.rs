//! Models on the Hugging Face Hub, written `hf://org/model[@revision][/path]`.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::{Url, transfer};
use crate::interop::files::Files;
use crate::interop::reader::weights::USUAL_NAMES;
use crate::util::environment::{Variables, expand_home, variable};
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::file_names;
use crate::util::watch::Watcher;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Repositories keep copies of their model for other runtimes in these folders.
const OTHER_RUNTIMES: [&str; 4] = ["onnx", "openvino", "coreml", "original"];

pub(crate) struct HubModel {
    repository: String,
    revision: String,
    /// A file or folder in the repository. It is empty for all of it.
    path: String,
}

/// The hub's answer about one revision.
#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    sha256: Option<String>,
}

impl HubModel {
    /// `None` for text that does not begin with `hf://`.
    pub fn parse(text: &str) -> Result<Option<Self>> {
        let Some((_, rest)) = text.trim().split_once("://").filter(|(scheme, _)| scheme.eq_ignore_ascii_case("hf"))
        else {
            return Ok(None);
        };
        let rest = rest.trim_end_matches('/');
        let first_parts = |text: &str, count| {
            let mut parts = text.splitn(count + 1, '/');
            (Vec::from_iter(parts.by_ref().take(count)).join("/"), parts.collect::<String>())
        };
        let (repository, revision, path) = match rest.split_once('@') {
            Some((repository, after)) => {
                let (revision, path) = first_parts(after, if after.starts_with("refs/") { 3 } else { 1 });
                (repository.to_owned(), revision, path)
            }
            None => {
                let (repository, path) = first_parts(rest, 2);
                (repository, "main".into(), path)
            }
        };
        let is_plain = |text: &str| file_names::check_relative(text).is_ok();
        let is_name = repository.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
        if !(is_name && is_plain(&repository) && is_plain(&revision) && (path.is_empty() || is_plain(&path)))
            || repository.matches('/').count() > 1
        {
            // The text is not quoted, since it may hold a token.
            return Err(Error::invalid("the hf:// address names no model")
                .hint("write hf://org/model or hf://org/model@revision"));
        }
        Ok(Some(Self { repository, revision, path }))
    }

    pub fn fetch(&self, watcher: &Arc<dyn Watcher>) -> Result<Files> {
        let is_offline = Variables::current().is_true("HF_HUB_OFFLINE");
        let listing = if is_offline { self.listing_in_cache(watcher)? } else { self.listing()? };
        let location = format!("hf://{}@{}/{}", self.repository, listing.sha, self.path);
        let location = location.trim_end_matches('/');
        let fetch = |Sibling { rfilename: name, lfs }: &Sibling| {
            file_names::check_relative(name)?;
            // What Hugging Face's own libraries have downloaded is not downloaded again.
            if let Some(Ok(file)) =
                self.cache().map(|cache| File::open(cache.join("snapshots").join(&listing.sha).join(name)))
            {
                return Files::downloaded(location, name.rsplit('/').next().unwrap_or(name), file);
            }
            let path = name.split('/').map(|part| utf8_percent_encode(part, ESCAPED).to_string()).collect::<Vec<_>>();
            let url = self.url(&format!("{}/resolve/{}/{}", self.repository, listing.sha, path.join("/")))?;
            let sha256 = lfs.as_ref().and_then(|lfs| lfs.sha256.clone());
            super::fetch(&Url { sha256, is_immutable: true, ..url }, watcher)
        };
        if let Some(file) = listing.siblings.iter().find(|file| file.rfilename == self.path) {
            let mut files = fetch(file)?;
            files.set_location(location.into());
            return Ok(files);
        }
        let prefix = if self.path.is_empty() { String::new() } else { format!("{}/", self.path) };
        let inside: Vec<_> =
            listing.siblings.iter().filter_map(|file| Some((file.rfilename.strip_prefix(&prefix)?, file))).collect();
        let names: Vec<_> = inside.iter().map(|(name, _)| *name).collect();
        let wanted = inside.iter().filter(|(name, _)| is_needed(name, &names));
        let files = wanted.map(|(name, file)| Ok(((*name).to_owned(), fetch(file)?))).collect::<Result<Vec<_>>>()?;
        if files.is_empty() {
            return Err(Error::not_found(format!("there are no files at {location}"))
                .hint("check the path after the model's name"));
        }
        Ok(Files::joined(location, self.repository.rsplit('/').next().unwrap_or_default(), files))
    }

    fn url(&self, path: &str) -> Result<Url> {
        let endpoint =
            variable("HF_ENDPOINT").map_or("https://huggingface.co".into(), |url| url.to_string_lossy().into_owned());
        let url = Url::parse(&format!("{}/{path}", endpoint.trim_end_matches('/')))?;
        let url = url.ok_or_else(|| Error::invalid("$HF_ENDPOINT is not a URL").hint("begin it with https://"))?;
        let in_file = || {
            fs::read_to_string(variable("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| Some(home()?.join("token")))?)
                .ok()
        };
        let token = variable("HF_TOKEN").map(|token| token.to_string_lossy().into_owned()).or_else(in_file);
        Ok(Url { token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()), ..url })
    }

    fn listing(&self) -> Result<Listing> {
        let Self { repository, revision, .. } = self;
        let url = self
            .url(&format!("api/models/{repository}/revision/{}?blobs=true", utf8_percent_encode(revision, ESCAPED)))?;
        let body = transfer::read_small(&url).map_err(|error| {
            let hint = match error.kind() {
                ErrorKind::NotFound => "check the name and the revision; a private or gated model needs $HF_TOKEN",
                _ => "check the network; with HF_HUB_OFFLINE=1, a model in Hugging Face's cache needs none",
            };
            error.context(format!("cannot find hf://{repository}@{revision}")).hint(hint)
        })?;
        let listing = serde_json::from_slice(&body)
            .ok()
            .filter(|it: &Listing| it.sha.bytes().all(|byte| byte.is_ascii_hexdigit()));
        listing.ok_or_else(|| Error::damaged(format!("{} sent no list of files", url.shown)).hint("check $HF_ENDPOINT"))
    }

    fn listing_in_cache(&self, watcher: &Arc<dyn Watcher>) -> Result<Listing> {
        let in_cache = |cache: PathBuf| {
            let named = fs::read_to_string(cache.join("refs").join(&self.revision));
            let sha = named.map_or_else(|_| self.revision.clone(), |sha| sha.trim().into());
            let files = Files::at(&cache.join("snapshots").join(&sha), &**watcher).ok()?;
            let siblings =
                files.entries().iter().map(|entry| Sibling { rfilename: entry.path.clone(), lfs: None }).collect();
            Some(Listing { sha, siblings })
        };
        self.cache().and_then(in_cache).ok_or_else(|| {
            Error::not_found(format!("hf://{}@{} is not in Hugging Face's cache", self.repository, self.revision))
                .hint("unset HF_HUB_OFFLINE to download it")
        })
    }

    fn cache(&self) -> Option<PathBuf> {
        let hub =
            variable("HF_HUB_CACHE").map(|path| expand_home(path.as_ref())).or_else(|| Some(home()?.join("hub")))?;
        Some(hub.join(format!("models--{}", self.repository.replace('/', "--"))))
    }
}

fn home() -> Option<PathBuf> {
    let shared =
        || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    variable("HF_HOME").map(|path| expand_home(path.as_ref())).or_else(|| Some(shared()?.join("huggingface")))
}

/// Leaves out hidden files, and the copies of the weights in other formats than the one that libraries load first.
fn is_needed(name: &str, all: &[&str]) -> bool {
    let (folder, file) = name.rsplit_once('/').unwrap_or(("", name));
    let has = |folder: &str, usual: &&&str| all.contains(&format!("{folder}/{usual}").trim_start_matches('/'));
    let has_weights = USUAL_NAMES.iter().any(|usual| has("", &usual));
    if file.starts_with('.') || (has_weights && name.split('/').next().is_some_and(|top| OTHER_RUNTIMES.contains(&top)))
    {
        return false;
    }
    let Some(chosen) = USUAL_NAMES.iter().find(|usual| has(folder, usual)) else { return true };
    let is_pickled = file.contains("_model") && file.contains(".bin");
    let is_other_format = is_pickled && chosen.contains(".safetensors");
    let is_of_other_library = ["tf_model", "flax_model", "rust_model"].iter().any(|start| file.starts_with(start));
    !(is_other_format || is_of_other_library || file.ends_with(".tflite") || file.ends_with(".onnx"))
}
