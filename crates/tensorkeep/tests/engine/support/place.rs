//! A temporary directory for a store, and ways to look at and harm its files.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use tempfile::TempDir;
use tensorkeep::Store;

use super::hooks::{Hooked, Operation, Verdict};

#[derive(Clone)]
pub struct Place(Arc<TempDir>);

/// The operations on a store, each as `"kind key"`.
pub type Trace = Arc<Mutex<Vec<String>>>;

impl Place {
    /// In memory where that is possible: the tests make thousands of stores, and none has to outlive a power cut.
    pub fn new() -> Self {
        Self(Arc::new(TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap()))
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, key: &str) -> PathBuf {
        self.root().join(key)
    }

    /// A handle that has read nothing yet, as a new process would have.
    pub fn open(&self) -> Store {
        Store::open(self.root()).unwrap()
    }

    /// The first operation, which opens the store, always passes.
    pub fn hooked(&self, decide: impl Fn(&Operation) -> Verdict + Send + Sync + 'static) -> Store {
        let decide = move |operation: &Operation| match operation.number {
            0 => Verdict::Pass,
            _ => decide(operation),
        };
        Store::with_storage(Arc::new(Hooked::new(self.root(), decide))).unwrap()
    }

    pub fn traced(&self) -> (Store, Trace) {
        let trace = Trace::default();
        let seen = trace.clone();
        let store = self.hooked(move |operation| {
            seen.lock().unwrap().push(format!("{} {}", operation.kind, operation.key));
            Verdict::Pass
        });
        (store, trace)
    }

    /// The keys of the files at any depth that begin with `prefix`, in order.
    pub fn keys(&self, prefix: &str) -> Vec<String> {
        let (mut keys, mut directories) = (Vec::new(), vec![self.root().to_owned()]);
        while let Some(directory) = directories.pop() {
            for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
                match path.is_dir() {
                    true => directories.push(path),
                    false => keys.push(path.strip_prefix(self.root()).unwrap().to_str().unwrap().to_owned()),
                }
            }
        }
        keys.retain(|key| key.starts_with(prefix));
        keys.sort();
        keys
    }

    pub fn only(&self, prefix: &str) -> String {
        let [key] = self.keys(prefix).try_into().unwrap();
        key
    }

    pub fn bytes_in(&self, prefix: &str) -> u64 {
        self.keys(prefix).iter().map(|key| self.path(key).metadata().unwrap().len()).sum()
    }

    pub fn contents(&self) -> BTreeMap<String, Vec<u8>> {
        self.keys("").into_iter().map(|key| (key.clone(), self.read(&key))).collect()
    }

    pub fn read(&self, key: &str) -> Vec<u8> {
        fs::read(self.path(key)).unwrap()
    }

    pub fn write(&self, key: &str, bytes: &[u8]) {
        fs::create_dir_all(self.path(key).parent().unwrap()).unwrap();
        fs::write(self.path(key), bytes).unwrap();
    }

    pub fn delete(&self, key: &str) {
        fs::remove_file(self.path(key)).unwrap();
    }

    pub fn flip(&self, key: &str, byte: usize, bit: usize) {
        let mut bytes = self.read(key);
        bytes[byte] ^= 1 << bit;
        self.write(key, &bytes);
    }

    pub fn copy(&self) -> Self {
        let copy = Self::new();
        copy.replace_with(self);
        copy
    }

    pub fn replace_with(&self, other: &Self) {
        fs::remove_dir_all(self.root()).unwrap();
        fs::create_dir(self.root()).unwrap();
        other.contents().iter().for_each(|(key, bytes)| self.write(key, bytes));
    }

    /// Makes every writer look dead to clean-up, as one would that has stalled for an hour.
    pub fn end_grace(&self) {
        for key in self.keys("").iter().filter(|key| key.ends_with(".tmp")) {
            File::open(self.path(key)).unwrap().set_modified(SystemTime::now() - Duration::from_secs(3600)).unwrap();
        }
    }
}
