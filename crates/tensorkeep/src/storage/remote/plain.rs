//! Objects that are no part of a store, read as a source of files.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use object_store::list::PaginatedListOptions;
use object_store::{GetOptions, ObjectMeta};

use super::address::Address;
use super::failure::wait_for;
use super::{Bucket, if_present};
use crate::util::error::{Error, Result};
use crate::util::watch::Watcher;

/// A whole bucket, and the name in it that a URL gives: that of an object, or of a folder of them.
pub(crate) struct PlainObjects {
    bucket: Bucket,
    pub name: String,
}

/// An object as it was when it was looked at.
pub(crate) struct PlainObject {
    name: String,
    pub size: u64,
    /// It differs once the object has been replaced.
    pub version: String,
}

impl PlainObjects {
    pub fn open(url: &str, watcher: &Arc<dyn Watcher>) -> Result<Self> {
        let (address, name) = Address::parse(url)?.split();
        Ok(Self { bucket: Bucket { watcher: watcher.clone(), ..Bucket::at(address)? }, name })
    }

    pub fn url(&self, name: &str) -> String {
        self.bucket.address().url(name)
    }

    /// Tells buckets of the same name apart.
    pub fn endpoint(&self) -> Result<String> {
        Ok(self.bucket.shared.connection.client()?.endpoint.clone())
    }

    pub fn look_at(&self, name: &str) -> Result<Option<PlainObject>> {
        let found = self.bucket.head(name)?;
        Ok(found.map(|found| PlainObject { name: name.into(), size: found.size, version: version_of(&found) }))
    }

    /// The paths of the objects in the folder, at any depth.
    pub fn paths(&self) -> Result<Vec<String>> {
        let entries = self.bucket.list_pages(&self.name, PaginatedListOptions::default())?;
        // Consoles and some tools make an empty object for each folder.
        let parents = entries.iter().flat_map(|(path, _)| path.match_indices('/').map(|(end, _)| &path[..end]));
        let folders: HashSet<_> = parents.collect();
        let mut paths = Vec::new();
        for (path, stat) in &entries {
            let name = self.bucket.folder(&self.name) + path;
            let (is_folder, is_empty) = (folders.contains(path.as_str()), stat.is_none_or(|stat| stat.size == 0));
            if is_folder && !is_empty {
                return Err(Error::invalid(format!("{} is both an object and a folder", self.url(&name)))
                    .hint("give the URL of just one of them; end it with a slash to mean the folder"));
            }
            // The library drops the slash that ends the name of an empty folder.
            if !is_folder && (!is_empty || self.look_at(&name)?.is_some()) {
                paths.push(path.clone());
            }
        }
        Ok(paths)
    }

    /// Fails if the object has changed, so that parts of two versions are never joined.
    pub fn read(&self, object: &PlainObject, range: Range<u64>) -> Result<Bytes> {
        let length = range.end - range.start;
        let options = GetOptions { range: Some(range.into()), ..GetOptions::default() };
        let sent = self.bucket.send("read", &object.name, move |api, path| {
            let answer = wait_for(api.objects().get_opts(path, options))?;
            Ok((version_of(&answer.meta), wait_for(answer.bytes())?))
        })?;
        match if_present(sent)? {
            Some((version, bytes)) if version == object.version && bytes.len() as u64 == length => Ok(bytes),
            _ => Err(Error::conflict(format!("{} changed during its download", self.url(&object.name)))
                .hint("try again when the new version has been written")),
        }
    }
}

fn version_of(object: &ObjectMeta) -> String {
    format!("{} {}", object.size, object.e_tag.clone().unwrap_or_else(|| object.last_modified.to_rfc3339()))
}
