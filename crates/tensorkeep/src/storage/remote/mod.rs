//! A store under a prefix of a bucket: on S3 or a server like it, on Google Cloud Storage, or on Azure.

mod address;
mod aws;
mod azure;
mod background_retry;
mod connection;
mod credentials;
mod explain;
mod failure;
mod google;
pub(crate) mod plain;
mod program;
mod provider;
mod transport;
mod upload;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use address::Address;
use background_retry::BackgroundRetry;
use bytes::Bytes;
use connection::{Connection, Failed};
pub(crate) use credentials::Life;
use failure::{Failure, wait_for};
use object_store::list::PaginatedListOptions;
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStoreExt, PutMode};
use provider::Api;
use upload::{Buffers, NewObject};

use super::{Creation, Stat, Storage, Sweep, Upload};
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::process::PerProcess;
use crate::util::waiting;
use crate::util::watch::{Unwatched, Watcher};

/// An upload is visible at once and has no known owner, so one younger than this may belong to a save in progress.
const GRACE: Duration = Duration::from_secs(3600);

/// This object is created twice, to check that the server refuses the second conditional PUT.
pub(super) const PROBE: &str = "tensorkeep.json.probe";

/// A [`Storage`] at an `s3://`, `gs://` or `az://` URL. The server must honour conditional PUT.
#[derive(Clone)]
pub struct Bucket {
    shared: Arc<Shared>,
    watcher: Arc<dyn Watcher>,
    background_retry: Arc<BackgroundRetry>,
}

struct Shared {
    connection: Connection,
    honours_conditions: AtomicBool,
    buffers: PerProcess<Buffers>,
}

/// The key that requests are signed with.
pub(crate) struct Access {
    pub endpoint: String,
    pub origin: String,
    pub life: Life,
    pub expires: Option<SystemTime>,
}

/// Whether the text begins with the scheme of a bucket.
pub(crate) fn is_bucket_url(text: &str) -> bool {
    address::cloud_of(text).is_some()
}

impl Bucket {
    /// Takes a URL such as `s3://bucket/prefix`, and the key and the server from the environment. Sends nothing.
    pub fn new(url: &str) -> Result<Self> {
        Self::at(Address::parse(url)?)
    }

    fn at(address: Address) -> Result<Self> {
        let connection = Connection::new(address)?;
        let shared = Shared { connection, honours_conditions: false.into(), buffers: PerProcess::default() };
        Ok(Self { shared: Arc::new(shared), watcher: Arc::new(Unwatched), background_retry: Arc::default() })
    }

    fn address(&self) -> &Address {
        &self.shared.connection.settings.address
    }

    /// The key of the last request.
    pub(crate) fn access(&self) -> Result<Access> {
        let client = self.shared.connection.client()?;
        let (key, endpoint) = (&client.credentials, client.endpoint.clone());
        Ok(Access { endpoint, origin: key.origin().into(), life: key.life(), expires: key.expires() })
    }

    /// Whether an answer has shown that deleted objects stay as old versions.
    pub(crate) fn keeps_versions(&self) -> bool {
        self.shared.connection.settings.seen.versions.load(Relaxed)
    }

    fn send<T: Send + 'static>(
        &self,
        action: &str,
        key: &str,
        request: impl FnOnce(&dyn Api, &Path) -> Result<T, Failure> + Clone + Send + 'static,
    ) -> Result<Result<T, Box<Failed>>> {
        let (connection, path) = (&self.shared.connection, self.address().path(key)?);
        connection.send(&*self.watcher, &self.background_retry, (action, key), move |api| request(api, &path))
    }

    fn head(&self, key: &str) -> Result<Option<ObjectMeta>> {
        if_present(self.send("read", key, |api, path| wait_for(api.objects().head(path)))?)
    }

    fn get(&self, key: &str, options: GetOptions) -> Result<Option<Bytes>> {
        let get = |api: &dyn Api, path: &Path| wait_for(wait_for(api.objects().get_opts(path, options))?.bytes());
        if_present(self.send("read", key, get)?)
    }

    /// Nobody else knows the key, so a repeated write does no harm.
    fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.check_conditions()?;
        let put = |api: &dyn Api, path: &Path| wait_for(api.objects().put(path, bytes.into())).map(drop);
        self.send("write", key, put)?.map_err(|failed| failed.error)
    }

    fn put_if_absent(&self, key: &str, bytes: &[u8]) -> Result<Creation> {
        let bytes = Bytes::copy_from_slice(bytes);
        let put =
            |api: &dyn Api, path: &Path| wait_for(api.objects().put_opts(path, bytes.into(), PutMode::Create.into()));
        match self.send("create", key, put)? {
            Ok(_) => Ok(Creation::Created),
            Err(failed) if failed.failure.is_taken() => Ok(Creation::Taken),
            Err(failed) if failed.failure.is_not_implemented() => Err(self.unconditional()),
            Err(failed) if failed.failure.is_retryable() || matches!(failed.failure, Failure::InvalidResponse) => {
                Ok(Creation::Unknown(failed.error))
            }
            Err(failed) => Err(failed.error),
        }
    }

    /// Runs before the first write. If a server ignored conditional PUT, one commit could replace another.
    fn check_conditions(&self) -> Result<()> {
        if self.shared.honours_conditions.load(Relaxed) {
            return Ok(());
        }
        for _ in 0..2 {
            match self.put_if_absent(PROBE, b"tensorkeep\n")? {
                Creation::Created => {}
                Creation::Unknown(error) => return Err(error),
                Creation::Taken => {
                    self.shared.honours_conditions.store(true, Relaxed);
                    return Ok(());
                }
            }
        }
        Err(self.unconditional())
    }

    fn unconditional(&self) -> Error {
        let cause = "the server does not honour conditional PUT, so two writers could overwrite each other's saves";
        Error::new(ErrorKind::Unsupported, format!("cannot write to {}: {cause}", self.location())).hint(
            "you can still read this store; to write, use a server that honours If-None-Match, \
             or a gs:// URL if this is Google Cloud Storage",
        )
    }

    /// What is directly under `prefix` and sorts after the name `after`. Only objects have a [`Stat`].
    fn entries(&self, prefix: &str, after: &str) -> Result<Vec<(String, Option<Stat>)>> {
        let offset = (!after.is_empty()).then(|| self.folder(prefix) + after);
        let options = PaginatedListOptions { offset, delimiter: Some("/".into()), ..Default::default() };
        let mut entries = self.list_pages(prefix, options)?;
        // Some servers ignore the offset.
        entries.retain(|(name, _)| name.as_str() > after);
        Ok(entries)
    }

    /// What the full names of the objects under `prefix` begin with.
    fn folder(&self, prefix: &str) -> String {
        self.address().name(&if prefix.is_empty() { String::new() } else { format!("{prefix}/") })
    }

    fn list_pages(&self, prefix: &str, mut options: PaginatedListOptions) -> Result<Vec<(String, Option<Stat>)>> {
        let (start, mut entries) = (self.folder(prefix), Vec::new());
        loop {
            let (under, asked) = (start.clone(), options.clone());
            let list = move |api: &dyn Api, _: &Path| wait_for(api.listings().list_paginated(Some(&under), asked));
            let page = self.send("list", prefix, list)?.map_err(|failed| failed.error)?;
            let objects = page.result.objects.iter().map(|object| (&object.location, Some(stat_of(object))));
            let found = objects.chain(page.result.common_prefixes.iter().map(|path| (path, None)));
            entries
                .extend(found.filter_map(|(path, stat)| Some((path.as_ref().strip_prefix(&start)?.to_owned(), stat))));
            options.page_token = page.page_token.filter(|token| !token.is_empty());
            if options.page_token.is_none() {
                return Ok(entries);
            }
        }
    }
}

impl Storage for Bucket {
    fn location(&self) -> String {
        self.address().url("")
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn may_be_purged(&self) -> bool {
        self.shared.connection.settings.seen.expiry.load(Relaxed)
    }

    fn watched(&self, watcher: &Arc<dyn Watcher>) -> Option<Arc<dyn Storage>> {
        Some(Arc::new(Self { shared: self.shared.clone(), watcher: watcher.clone(), background_retry: Arc::default() }))
    }

    fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.list_after(prefix, "")
    }

    fn list_after(&self, prefix: &str, after: &str) -> Result<Vec<String>> {
        Ok(self.entries(prefix, after)?.into_iter().map(|(name, _)| name).collect())
    }

    fn sizes(&self, prefix: &str) -> Result<Vec<(String, u64)>> {
        Ok(self.entries(prefix, "")?.into_iter().filter_map(|(name, stat)| Some((name, stat?.size))).collect())
    }

    fn stat(&self, key: &str) -> Result<Option<Stat>> {
        Ok(self.head(key)?.as_ref().map(stat_of))
    }

    fn read(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.get(key, GetOptions::default())?.map(Vec::from))
    }

    fn read_many(&self, keys: &[String]) -> Result<Vec<Option<Vec<u8>>>> {
        waiting::par_map(&*self.watcher, keys, |key| self.read(key))
    }

    fn read_at(&self, key: &str, offset: u64, buffer: &mut [u8]) -> Result<bool> {
        if buffer.is_empty() {
            return Ok(self.stat(key)?.is_some());
        }
        let range = Some((offset..offset.saturating_add(buffer.len() as u64)).into());
        let bytes = self.get(key, GetOptions { range, ..GetOptions::default() })?;
        let Some(bytes) = bytes.filter(|bytes| bytes.len() == buffer.len()) else { return Ok(false) };
        buffer.copy_from_slice(&bytes);
        Ok(true)
    }

    fn create(&self, key: &str, bytes: &[u8]) -> Result<Creation> {
        self.check_conditions()?;
        self.put_if_absent(key, bytes)
    }

    /// An object is durable before it is visible.
    fn sync(&self, _prefix: &str) -> Result<()> {
        Ok(())
    }

    fn upload(&self, key: &str) -> Result<Box<dyn Upload>> {
        Ok(Box::new(NewObject::new(self, key)))
    }

    /// Each upload became visible when it finished.
    fn publish(&self, _keys: &[String]) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn release(&self, _key: &str) {}

    fn sweep(&self, prefix: &str) -> Result<Sweep> {
        let is_old = |stat: Stat| stat.modified.elapsed().is_ok_and(|age| age > GRACE);
        let young = self.entries(prefix, "")?.into_iter().filter(|(_, stat)| stat.is_some_and(|stat| !is_old(stat)));
        Ok(Sweep { freed: 0, in_progress: young.map(|(name, _)| format!("{prefix}/{name}")).collect() })
    }

    fn delete(&self, key: &str) -> Result<()> {
        if_present(self.send("delete", key, |api, path| api.delete(path))?).map(drop)
    }
}

fn stat_of(object: &ObjectMeta) -> Stat {
    Stat { size: object.size, modified: SystemTime::from(object.last_modified) }
}

fn if_present<T>(sent: Result<T, Box<Failed>>) -> Result<Option<T>> {
    match sent {
        Err(failed) if failed.failure.is_absent() => Ok(None),
        other => other.map(Some).map_err(|failed| failed.error),
    }
}
