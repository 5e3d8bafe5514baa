//! A store in a directory.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind as Cause};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::temporary::{ProcessId, this_machine};
use super::{Creation, MARKER, Scratch, Stat, Storage, Sweep, Upload, direct, naming};
use crate::util::error::{Error, Result};
use crate::util::fail_point;
use crate::util::process::{PerProcess, lock};
use crate::util::system::{self, FileExt, is_unsupported, sync_directory, sync_file};

/// A writer that has touched none of its temporary files for this long is presumed dead.
const GRACE: Duration = Duration::from_secs(15 * 60);

/// How many times to try a write whose temporary file vanishes before it is named.
const WRITES: usize = 8;

/// A read of this many bytes is likely to be followed by one of the next.
#[cfg(target_os = "linux")]
const MIN_READ_AHEAD: usize = 256 << 10;

/// A [`Storage`] on a file system.
pub struct Directory {
    root: PathBuf,
    machine: u64,
    /// Directories whose own names this process has made durable.
    durable: PerProcess<Mutex<HashSet<PathBuf>>>,
    lacks_atomic_create: AtomicBool,
}

impl Directory {
    /// Writes nothing. A relative `root` is fixed now, so that a later change of directory does not move it.
    pub fn new(root: impl AsRef<Path>) -> Result<Self> {
        let root = root.as_ref();
        let root = std::path::absolute(root).map_err(failed("find", root))?;
        if root.is_file() {
            return Err(failed("open a store at", &root)(system::not_a_directory()));
        }
        Ok(Self { root, machine: this_machine(), durable: PerProcess::default(), lacks_atomic_create: false.into() })
    }

    /// The temporary file of an upload. Its key is unique, so it needs no serial number.
    fn upload_path(&self, key: &str) -> PathBuf {
        ProcessId::current(self.machine).temporary(&self.root.join(key), 0)
    }

    fn open_new(&self, path: PathBuf, target: PathBuf) -> Result<NewFile> {
        let directory = parent(&path);
        if !(lock(self.durable.get()).contains(directory) && directory.is_dir()) {
            self.make_directory(directory)?;
        }
        let file = File::create_new(&path).map_err(failed("write", &target))?;
        system::share_like(&self.root, &file);
        Ok(NewFile { writer: direct::DirectWriter::new(file), target })
    }

    /// Syncs the parent even if the directory exists, since its creator may have died before doing so.
    fn make_directory(&self, directory: &Path) -> Result<()> {
        let above = parent(directory);
        // The marker is written only once the whole path to it is durable.
        if above.starts_with(&self.root) || (above != directory && !self.root.join(MARKER).exists()) {
            self.make_directory(above)?;
        }
        if above == self.root && !directory.exists() {
            // The marker is synced first. Without it, a power cut could leave a directory that looks like the user's.
            self.sync("")?;
        }
        match fs::create_dir(directory) {
            Err(_) if directory.is_dir() => {}
            Err(cause) if cause.kind() == Cause::AlreadyExists => {
                Err(failed("create", directory)(system::not_a_directory()))?
            }
            made => made.map_err(failed("create", directory))?,
        }
        // This is done for an existing directory too, since its creator may have been killed at this point.
        if above.starts_with(&self.root)
            && let Ok(opened) = File::open(directory)
        {
            system::share_like(&self.root, &opened);
        }
        match sync_directory(above) {
            // A user may be allowed through a directory above the store, but not to open or change it.
            Err(cause)
                if matches!(cause.kind(), Cause::PermissionDenied | Cause::ReadOnlyFilesystem)
                    && !above.starts_with(&self.root) => {}
            synced => synced.map_err(failed("sync", above))?,
        }
        lock(self.durable.get()).insert(directory.to_owned());
        Ok(())
    }

    /// `None` if the file is missing or too short.
    fn read_within<T>(&self, key: &str, mut read: impl FnMut(&File) -> io::Result<T>) -> Result<Option<T>> {
        let path = self.root.join(key);
        let read = || match read(&File::open(&path)?) {
            Err(cause) if cause.kind() == Cause::UnexpectedEof => Ok(None),
            read => read.map(Some),
        };
        Ok(if_present(read, &path)?.flatten())
    }

    /// Writes `bytes` durably to a temporary file, which `name` then moves to `target`. The inner result is `name`'s.
    fn with_temporary(
        &self,
        target: &Path,
        bytes: &[u8],
        name: impl Fn(&Path) -> io::Result<()>,
    ) -> Result<io::Result<()>> {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let temporary = ProcessId::current(self.machine).temporary(target, SERIAL.fetch_add(1, Relaxed));
        let write = || {
            let mut named = Ok(());
            for _ in 0..WRITES {
                // A dead process with our id may have left this name behind.
                remove_quietly(&temporary);
                let mut file = Box::new(self.open_new(temporary.clone(), target.to_owned())?);
                file.append(bytes)?;
                file.finish()?;
                named = name(&temporary);
                if !named.as_ref().is_err_and(|cause| cause.kind() == Cause::NotFound) {
                    break;
                }
            }
            // Synced after a failure too, since NFS reports one when it repeats a link that succeeded.
            if !fail_point::is_off("sync-entry-name") {
                sync_directory(parent(target)).map_err(failed("sync", parent(target)))?;
            }
            Ok(named)
        };
        let named = write();
        remove_quietly(&temporary);
        named
    }

    /// Gives `temporary` the name `target` unless that is taken. Uses `fallback` where this cannot be atomic.
    fn name(&self, temporary: &Path, target: &Path, fallback: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        if naming::name_atomically(temporary, target)? {
            return Ok(());
        }
        self.lacks_atomic_create.store(true, Relaxed);
        fallback()
    }
}

impl Storage for Directory {
    fn location(&self) -> String {
        self.root.display().to_string()
    }

    fn exact_location(&self) -> OsString {
        self.root.clone().into()
    }

    fn may_be_purged(&self) -> bool {
        true
    }

    fn renew(&self, key: &str) -> Result<()> {
        let Some(bytes) = self.read(key)? else { return Ok(()) };
        let target = self.root.join(key);
        self.with_temporary(&target, &bytes, |temporary| fs::rename(temporary, &target))?
            .map_err(failed("write", &target))
    }

    fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let path = self.root.join(prefix);
        let names =
            || fs::read_dir(&path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect();
        Ok(if_present(names, &path)?.unwrap_or_default())
    }

    fn stat(&self, key: &str) -> Result<Option<Stat>> {
        let path = self.root.join(key);
        let stat = || fs::metadata(&path).and_then(|file| Ok(Stat { size: file.len(), modified: file.modified()? }));
        if_present(stat, &path)
    }

    fn read(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let path = self.root.join(key);
        if_present(|| fs::read(&path), &path)
    }

    fn read_at(&self, key: &str, offset: u64, buffer: &mut [u8]) -> Result<bool> {
        Ok(self.read_within(key, |file| file.read_exact_at(buffer, offset))?.is_some())
    }

    fn read_bulk(&self, key: &str, offset: u64, length: usize, scratch: &mut Scratch) -> Result<Option<Range<usize>>> {
        // This goes through the page cache, so that a second load, or another rank's, needs no disk.
        if let Some((_, file)) = scratch.file.take().filter(|(open, _)| open == key)
            && file.read_exact_at(scratch.first(length), offset).is_ok()
        {
            scratch.file = Some((key.into(), file));
            return Ok(Some(0..length));
        }
        self.read_within(key, |file| {
            #[cfg(target_os = "linux")]
            if length >= MIN_READ_AHEAD {
                let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::Sequential);
            }
            file.read_exact_at(scratch.first(length), offset)?;
            scratch.file = file.try_clone().ok().map(|file| (key.into(), file));
            Ok(0..length)
        })
    }

    fn create(&self, key: &str, bytes: &[u8]) -> Result<Creation> {
        let target = self.root.join(key);
        let name = |temporary: &Path| {
            self.name(temporary, &target, || naming::rename_when_alone(temporary, &target, self.machine))
        };
        Ok(match self.with_temporary(&target, bytes, name)? {
            Ok(()) => Creation::Created,
            Err(cause) if cause.kind() == Cause::AlreadyExists => Creation::Taken,
            Err(cause) => Creation::Unknown(naming_error(&target, cause)),
        })
    }

    fn creates_atomically(&self) -> bool {
        !self.lacks_atomic_create.load(Relaxed)
    }

    fn sync(&self, prefix: &str) -> Result<()> {
        let path = self.root.join(prefix);
        match sync_directory(&path) {
            Err(cause) if !is_absent(&cause) => Err(failed("sync", &path)(cause)),
            _ => Ok(()),
        }
    }

    fn upload(&self, key: &str) -> Result<Box<dyn Upload>> {
        Ok(Box::new(self.open_new(self.upload_path(key), self.root.join(key))?))
    }

    fn publish(&self, keys: &[String]) -> Result<Vec<String>> {
        let (mut swept, mut directories) = (Vec::new(), BTreeSet::new());
        for key in keys {
            let (temporary, target) = (self.upload_path(key), self.root.join(key));
            match self.name(&temporary, &target, || fs::rename(&temporary, &target)) {
                Err(cause) if cause.kind() == Cause::NotFound => swept.push(key.clone()),
                Err(cause) if cause.kind() != Cause::AlreadyExists => return Err(naming_error(&target, cause)),
                // Nobody else knows this name, so if it exists, a repeat of our own link made it.
                _ => _ = directories.insert(parent(&target).to_owned()),
            }
        }
        if !fail_point::is_off("sync-pack-names") {
            directories.iter().try_for_each(|path| sync_directory(path).map_err(failed("sync", path)))?;
        }
        Ok(swept)
    }

    fn release(&self, key: &str) {
        remove_quietly(&self.upload_path(key));
    }

    fn sweep(&self, prefix: &str) -> Result<Sweep> {
        let names = self.list(prefix)?;
        let mut by_writer: HashMap<ProcessId, Vec<_>> = HashMap::new();
        for (name, (target, writer)) in names.iter().filter_map(|name| Some((name, ProcessId::parse(name)?))) {
            let path = self.root.join(prefix).join(name);
            if let Ok(file) = fs::symlink_metadata(&path) {
                by_writer.entry(writer).or_default().push((path, target, file));
            }
        }
        let is_old =
            |file: &fs::Metadata| file.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > GRACE));
        let mut sweep = Sweep::default();
        for (writer, files) in by_writer {
            let dead = writer.has_exited(self.machine) || files.iter().all(|(_, _, file)| is_old(file));
            for (path, target, file) in files {
                if !dead {
                    sweep.in_progress.insert(format!("{prefix}/{target}"));
                } else if fs::remove_file(path).is_ok() && !system::has_other_names(&file) {
                    sweep.freed += file.len();
                }
            }
        }
        Ok(sweep)
    }

    fn delete(&self, key: &str) -> Result<()> {
        let path = self.root.join(key);
        match fs::remove_file(&path) {
            Err(cause) if !is_absent(&cause) => Err(failed("delete", &path)(cause)),
            _ => Ok(()),
        }
    }
}

struct NewFile {
    writer: direct::DirectWriter,
    target: PathBuf,
}

impl Upload for NewFile {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer.append(bytes).map_err(failed("write", &self.target))
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let file = self.writer.finish().map_err(failed("write", &self.target))?;
        // Not retried: after a failed fsync Linux may drop the dirty pages and report success next time.
        if !fail_point::is_off("sync-files") {
            sync_file(&file).map_err(failed("sync", &self.target))?;
        }
        system::close(file).map_err(failed("close", &self.target))
    }
}

fn naming_error(target: &Path, cause: io::Error) -> Error {
    let error = Error::storage("create", target, &cause);
    if !is_unsupported(&cause) {
        return error;
    }
    error.hint("this file system can neither link nor rename a file; if it is a mounted bucket, use its s3://, gs:// or az:// URL")
}

/// If this fails, a later sweep deletes the file.
fn remove_quietly(path: &Path) {
    let _ = fs::remove_file(path);
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn is_absent(cause: &io::Error) -> bool {
    matches!(cause.kind(), Cause::NotFound | Cause::NotADirectory)
}

/// A file that is being deleted can look like a fault: NFS reports a stale handle, and rclone an I/O error.
/// A second try tells which it is.
fn if_present<T>(mut read: impl FnMut() -> io::Result<T>, path: &Path) -> Result<Option<T>> {
    let result = read().or_else(|cause| {
        if system::errno_of(&cause) == Some(libc::EIO) {
            // A deletion holds its directory's lock, so a listing waits for it to end.
            let _ = fs::read_dir(parent(path)).map(|mut names| names.next());
        } else if cause.kind() != Cause::StaleNetworkFileHandle {
            return Err(cause);
        }
        read()
    });
    match result {
        Err(cause) if is_absent(&cause) => Ok(None),
        other => other.map(Some).map_err(failed("read", path)),
    }
}

fn failed<'a>(action: &'a str, path: &'a Path) -> impl FnOnce(io::Error) -> Error + 'a {
    move |cause| Error::storage(action, path, &cause)
}
