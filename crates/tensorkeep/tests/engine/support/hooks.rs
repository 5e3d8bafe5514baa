//! A real directory behind a storage that asks a hook before each operation.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rustix::io::Errno;
use tensorkeep::storage::{Creation, Directory, Stat, Storage, Sweep, Upload};
use tensorkeep::{Error, Result};

/// An operation that is about to happen.
pub struct Operation<'a> {
    /// How many came before it.
    pub number: usize,
    /// The name of its method.
    pub kind: &'static str,
    pub key: &'a str,
}

impl Operation<'_> {
    pub fn is(&self, kind: &str, prefix: &str) -> bool {
        self.kind == kind && self.key.starts_with(prefix)
    }
}

#[derive(Clone, Copy)]
pub enum Verdict {
    Pass,
    Fail(Errno),
    /// Only for `create`.
    LoseReply {
        written: bool,
    },
}

pub struct Hook {
    count: AtomicUsize,
    decide: Box<dyn Fn(&Operation) -> Verdict + Send + Sync>,
}

impl Hook {
    fn ask(&self, kind: &'static str, key: &str) -> Result<Verdict> {
        match (self.decide)(&Operation { number: self.count.fetch_add(1, SeqCst), kind, key }) {
            Verdict::Fail(errno) => Err(Error::storage(kind, key.as_ref(), &errno.into())),
            verdict => Ok(verdict),
        }
    }
}

pub struct Hooked {
    directory: Directory,
    hook: Arc<Hook>,
}

impl Hooked {
    pub fn new(root: &Path, decide: impl Fn(&Operation) -> Verdict + Send + Sync + 'static) -> Self {
        let hook = Arc::new(Hook { count: AtomicUsize::new(0), decide: Box::new(decide) });
        Self { directory: Directory::new(root).unwrap(), hook }
    }

    fn after(&self, kind: &'static str, key: &str) -> Result<&Directory> {
        self.hook.ask(kind, key).map(|_| &self.directory)
    }
}

impl Storage for Hooked {
    fn location(&self) -> String {
        self.directory.location()
    }

    fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.after("list", prefix)?.list(prefix)
    }

    fn stat(&self, key: &str) -> Result<Option<Stat>> {
        self.after("stat", key)?.stat(key)
    }

    fn read(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.after("read", key)?.read(key)
    }

    fn read_at(&self, key: &str, offset: u64, buffer: &mut [u8]) -> Result<bool> {
        self.after("read_at", key)?.read_at(key, offset, buffer)
    }

    fn create(&self, key: &str, bytes: &[u8]) -> Result<Creation> {
        let Verdict::LoseReply { written } = self.hook.ask("create", key)? else {
            return self.directory.create(key, bytes);
        };
        if written {
            self.directory.create(key, bytes)?;
        }
        Ok(Creation::Unknown(Error::storage("create", key.as_ref(), &io::ErrorKind::TimedOut.into())))
    }

    fn sync(&self, prefix: &str) -> Result<()> {
        self.after("sync", prefix)?.sync(prefix)
    }

    fn upload(&self, key: &str) -> Result<Box<dyn Upload>> {
        let upload = self.after("upload", key)?.upload(key)?;
        Ok(Box::new(HookedUpload { upload, key: key.into(), hook: self.hook.clone() }))
    }

    /// One key at a time, so that a hook can strike between two.
    fn publish(&self, keys: &[String]) -> Result<Vec<String>> {
        let mut swept = Vec::new();
        for key in keys {
            swept.extend(self.after("publish", key)?.publish(std::slice::from_ref(key))?);
        }
        Ok(swept)
    }

    fn release(&self, key: &str) {
        if let Ok(directory) = self.after("release", key) {
            directory.release(key);
        }
    }

    fn sweep(&self, prefix: &str) -> Result<Sweep> {
        self.after("sweep", prefix)?.sweep(prefix)
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.after("delete", key)?.delete(key)
    }
}

struct HookedUpload {
    upload: Box<dyn Upload>,
    key: String,
    hook: Arc<Hook>,
}

impl Upload for HookedUpload {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.hook.ask("append", &self.key)?;
        self.upload.append(bytes)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.hook.ask("finish", &self.key)?;
        self.upload.finish()
    }
}
