//! A storage in memory, which asks a gate before each call. It grants no writer any grace.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::SystemTime;

use tensorkeep::storage::{Creation, Stat, Storage, Sweep, Upload};
use tensorkeep::{Error, Result, Store};

pub type Objects = BTreeMap<String, Arc<Vec<u8>>>;

/// What becomes of a call.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    Done,
    Failed,
    /// It is carried out, and the caller hears of a failure.
    Unanswered,
    /// A create or delete is carried out at some later time. The caller hears of a failure.
    Late,
}

#[derive(Default)]
pub struct Shelf {
    pub objects: Objects,
    /// The keys that a purge would take. `None` where there are no purges.
    pub old: Option<BTreeSet<String>>,
    /// Whether an upload shows as soon as it is finished.
    pub is_bucket: bool,
    unpublished: Objects,
    /// Creates, with their bytes, and deletes.
    late: Vec<(String, Option<Arc<Vec<u8>>>)>,
}

impl Shelf {
    /// Carries out the oldest late request. Returns `false` if there is none.
    pub fn land_one(&mut self) -> bool {
        match (!self.late.is_empty()).then(|| self.late.remove(0)) {
            Some((key, Some(bytes))) => _ = self.objects.entry(key).or_insert(bytes),
            Some((key, None)) => _ = self.objects.remove(&key),
            None => return false,
        }
        true
    }
}

#[derive(Clone, Default)]
pub struct Memory(Arc<Mutex<Shelf>>);

impl Memory {
    pub fn shelf(&self) -> MutexGuard<'_, Shelf> {
        self.0.lock().unwrap()
    }

    pub fn copy(&self) -> Self {
        let Shelf { objects, old, is_bucket, .. } = &*self.shelf();
        let shelf = Shelf { objects: objects.clone(), old: old.clone(), is_bucket: *is_bucket, ..Shelf::default() };
        Self(Arc::new(Mutex::new(shelf)))
    }

    /// A handle that has read nothing yet, as a new process would have.
    pub fn open(&self) -> Store {
        self.gated(|_, _| Fate::Done).unwrap()
    }

    /// `gate` is given the kind of each call and its key.
    pub fn gated(&self, gate: impl Fn(&str, &str) -> Fate + Send + Sync + 'static) -> Result<Store> {
        Store::with_storage(self.storage(gate))
    }

    pub fn storage(&self, gate: impl Fn(&str, &str) -> Fate + Send + Sync + 'static) -> Arc<dyn Storage> {
        Arc::new(Client { memory: self.clone(), gate: Arc::new(gate) })
    }
}

type Gate = dyn Fn(&str, &str) -> Fate + Send + Sync;

#[derive(Clone)]
struct Client {
    memory: Memory,
    gate: Arc<Gate>,
}

fn failure(kind: &str, key: &str) -> Error {
    Error::storage(kind, key.as_ref(), &io::ErrorKind::TimedOut.into())
}

impl Client {
    fn call<T>(&self, kind: &str, key: &str, work: impl FnOnce(&mut Shelf) -> T) -> Result<T> {
        let fate = (self.gate)(kind, key);
        let outcome = matches!(fate, Fate::Done | Fate::Unanswered).then(|| work(&mut self.memory.shelf()));
        outcome.filter(|_| fate == Fate::Done).ok_or_else(|| failure(kind, key))
    }
}

impl Storage for Client {
    fn location(&self) -> String {
        format!("memory at {:p}", Arc::as_ptr(&self.memory.0))
    }

    fn is_remote(&self) -> bool {
        self.memory.shelf().is_bucket
    }

    fn may_be_purged(&self) -> bool {
        self.memory.shelf().old.is_some()
    }

    fn renew(&self, key: &str) -> Result<()> {
        self.call("renew", key, |shelf| _ = shelf.old.as_mut().map(|old| old.remove(key)))
    }

    fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.call("list", prefix, |shelf| {
            let start = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
            let below = shelf.objects.range(start.clone()..).map_while(|(key, _)| key.strip_prefix(&start));
            let mut names: Vec<&str> = below.filter_map(|rest| rest.split('/').next()).collect();
            names.dedup();
            names.into_iter().map(String::from).collect()
        })
    }

    fn stat(&self, key: &str) -> Result<Option<Stat>> {
        static TODAY: LazyLock<SystemTime> = LazyLock::new(SystemTime::now);
        self.call("stat", key, |shelf| {
            let is_old = shelf.old.as_ref().is_some_and(|old| old.contains(key));
            let modified = if is_old { SystemTime::UNIX_EPOCH } else { *TODAY };
            shelf.objects.get(key).map(|bytes| Stat { size: bytes.len() as u64, modified })
        })
    }

    fn read(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.call("read", key, |shelf| shelf.objects.get(key).map(|bytes| bytes.to_vec()))
    }

    fn read_at(&self, key: &str, offset: u64, buffer: &mut [u8]) -> Result<bool> {
        self.call("read_at", key, |shelf| {
            let found = shelf.objects.get(key).and_then(|bytes| bytes.get(offset as usize..)?.get(..buffer.len()));
            found.map(|bytes| buffer.copy_from_slice(bytes)).is_some()
        })
    }

    fn create(&self, key: &str, bytes: &[u8]) -> Result<Creation> {
        let (fate, mut shelf) = ((self.gate)("create", key), self.memory.shelf());
        match fate {
            Fate::Done if shelf.objects.contains_key(key) => return Ok(Creation::Taken),
            Fate::Done | Fate::Unanswered => _ = shelf.objects.entry(key.into()).or_insert(bytes.to_vec().into()),
            Fate::Late => shelf.late.push((key.into(), Some(bytes.to_vec().into()))),
            Fate::Failed => return Err(failure("create", key)),
        }
        Ok(if fate == Fate::Done { Creation::Created } else { Creation::Unknown(failure("create", key)) })
    }

    fn sync(&self, prefix: &str) -> Result<()> {
        self.call("sync", prefix, |_| ())
    }

    fn upload(&self, key: &str) -> Result<Box<dyn Upload>> {
        self.call("upload", key, |shelf| shelf.unpublished.insert(key.into(), Arc::default()))?;
        Ok(Box::new(NewObject { client: self.clone(), key: key.into(), bytes: Vec::new() }))
    }

    fn publish(&self, keys: &[String]) -> Result<Vec<String>> {
        let mut swept = Vec::new();
        for key in keys {
            self.call("publish", key, |shelf| match shelf.unpublished.remove(key) {
                Some(bytes) => assert!(shelf.objects.insert(key.clone(), bytes).is_none(), "{key} is used twice"),
                None if shelf.is_bucket => {}
                None => swept.push(key.clone()),
            })?;
        }
        Ok(swept)
    }

    fn release(&self, key: &str) {
        let _ = self.call("release", key, |shelf| shelf.unpublished.remove(key));
    }

    fn sweep(&self, prefix: &str) -> Result<Sweep> {
        let is_here = |key: &String| key.rsplit_once('/').is_some_and(|(directory, _)| directory == prefix);
        self.call("sweep", prefix, |shelf| shelf.unpublished.retain(|key, _| !is_here(key))).map(|()| Sweep::default())
    }

    fn delete(&self, key: &str) -> Result<()> {
        let (fate, mut shelf) = ((self.gate)("delete", key), self.memory.shelf());
        match fate {
            Fate::Done | Fate::Unanswered => _ = shelf.objects.remove(key),
            Fate::Late => shelf.late.push((key.into(), None)),
            Fate::Failed => {}
        }
        if fate == Fate::Done { Ok(()) } else { Err(failure("delete", key)) }
    }
}

struct NewObject {
    client: Client,
    key: String,
    bytes: Vec<u8>,
}

impl Upload for NewObject {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.client.call("append", &self.key, |_| self.bytes.extend(bytes))
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let Self { client, key, bytes } = *self;
        client.call("finish", &key, |shelf| {
            if shelf.is_bucket {
                shelf.unpublished.remove(&key);
                shelf.objects.insert(key.clone(), bytes.into());
            } else if let Some(slot) = shelf.unpublished.get_mut(&key) {
                *slot = bytes.into();
            }
        })
    }
}
