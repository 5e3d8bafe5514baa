//! Power cuts under the real directory backend.
//!
//! This program has an `fsync` of its own, which the standard library calls in place of the C library's. It notes
//! what each sync makes durable. A cut keeps that, and of everything else whatever it likes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{OsString, c_int};
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use tempfile::TempDir;
use tensorkeep::Store;

use crate::content::Recipe;
use crate::oracle::Oracle;
use crate::random::Random;
use crate::work::{Process, WRITING, Work};
use crate::{each_seed, share};

type Inode = u64;

#[derive(Clone, PartialEq)]
enum Node {
    File(Vec<u8>),
    Directory(BTreeMap<OsString, Inode>),
}

type Nodes = HashMap<Inode, Arc<Node>>;

/// An instant at which the power may fail.
struct Moment {
    now: Nodes,
    durable: Nodes,
    oracle: Oracle,
}

struct Disk {
    root: PathBuf,
    oracle: Arc<Oracle>,
    /// Held open, so that no inode's number is given out twice.
    seen: HashMap<Inode, File>,
    now: Nodes,
    durable: Nodes,
    moments: Vec<Moment>,
    random: Random,
}

static DISKS: Mutex<Vec<Arc<Mutex<Disk>>>> = Mutex::new(Vec::new());

// SAFETY: it has the signature of the function that it stands in for.
#[unsafe(no_mangle)]
extern "C" fn fsync(descriptor: c_int) -> c_int {
    let link = format!("/proc/self/fd/{descriptor}");
    let (path, disks) = (fs::read_link(&link).unwrap(), DISKS.lock().unwrap().clone());
    for disk in disks {
        let mut disk = disk.lock().unwrap();
        if path.starts_with(&disk.root) && !disk.sync(fs::metadata(&link).unwrap().ino()) {
            // SAFETY: the pointer is to this thread's `errno`.
            unsafe { *libc::__errno_location() = libc::EIO };
            return -1;
        }
    }
    0
}

impl Disk {
    /// A file may vanish while this looks.
    fn look(&mut self, path: &Path) -> Option<Inode> {
        let file = File::open(path).ok()?;
        let metadata = file.metadata().unwrap();
        let node = if metadata.is_dir() {
            let entries = fs::read_dir(path).unwrap().map(Result::unwrap);
            Node::Directory(entries.filter_map(|entry| Some((entry.file_name(), self.look(&entry.path())?))).collect())
        } else {
            let mut bytes = vec![0; metadata.len() as usize];
            file.read_exact_at(&mut bytes, 0).unwrap();
            Node::File(bytes)
        };
        self.seen.entry(metadata.ino()).or_insert(file);
        if self.now.get(&metadata.ino()).is_none_or(|known| **known != node) {
            self.now.insert(metadata.ino(), Arc::new(node));
        }
        Some(metadata.ino())
    }

    fn note_moment(&mut self) {
        self.look(&self.root.clone());
        self.moments.push(Moment { now: self.now.clone(), durable: self.durable.clone(), oracle: self.oracle.copy() });
    }

    /// Some fail, which leaves what a writer would that was killed just before it.
    fn sync(&mut self, inode: Inode) -> bool {
        self.note_moment();
        let succeeds = !self.random.one_in(25);
        self.durable.extend(self.now.get(&inode).filter(|_| succeeds).map(|node| (inode, node.clone())));
        succeeds
    }
}

impl Moment {
    /// Writes to `path` one thing that a cut may leave of `inode`. `is_lost` decides on each change that is not synced.
    fn leave(&self, inode: Inode, path: &Path, random: &mut Random, is_lost: fn(&mut Random) -> bool) {
        match (&*self.now[&inode], self.durable.get(&inode).map(|node| &**node)) {
            (Node::Directory(now), durable) => {
                let durable = if let Some(Node::Directory(entries)) = durable { entries } else { &BTreeMap::new() };
                fs::create_dir_all(path).unwrap();
                for name in now.keys().chain(durable.keys()).collect::<BTreeSet<_>>() {
                    if let Some(&inode) = if is_lost(random) { durable } else { now }.get(name) {
                        self.leave(inode, &path.join(name), random, is_lost);
                    }
                }
            }
            (file @ Node::File(bytes), durable) => {
                let mut bytes = bytes.clone();
                if durable != Some(file) && is_lost(random) {
                    let [from, to] = [(); 2].map(|()| random.below(bytes.len() + 1));
                    if from < to { bytes[from..to].fill(0) } else { bytes.truncate(to) }
                }
                fs::write(path, bytes).unwrap();
            }
        }
    }
}

fn scratch() -> TempDir {
    TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap()
}

/// Returns how many cuts it tried.
fn cut_everywhere(seed: u64) -> u64 {
    let (directory, oracle, mut random) = (scratch(), Arc::new(Oracle::default()), Random(seed));
    let (root, (seen, now, durable, moments)) = (directory.path().canonicalize().unwrap(), Default::default());
    let disk = Disk { root: root.clone(), oracle: oracle.clone(), seen, now, durable, moments, random: Random(!seed) };
    let disk = Arc::new(Mutex::new(disk));
    DISKS.lock().unwrap().push(disk.clone());
    let mut process = Process::new(0, seed, &oracle, || Store::open(root.join("new/store")));
    for work in [Work::Save; 3].into_iter().chain((0..9).map(|_| *random.pick(&WRITING))) {
        if !process.perform(work) {
            process.restart();
        }
        disk.lock().unwrap().note_moment();
    }
    DISKS.lock().unwrap().retain(|other| !Arc::ptr_eq(other, &disk));

    let moments = std::mem::take(&mut disk.lock().unwrap().moments);
    assert!(moments.len() > 20, "the syncs went unheard");
    let losses: [fn(&mut Random) -> bool; 3] = [|_| true, |random| random.one_in(2), |random| random.one_in(4)];
    for (moment, is_lost) in moments.iter().flat_map(|moment| losses.map(|is_lost| (moment, is_lost))) {
        let left = scratch();
        moment.leave(root.metadata().unwrap().ino(), left.path(), &mut random, is_lost);
        let (store, recipe) = (Store::open(left.path().join("new/store")).unwrap(), Recipe::of(&[1, 2]));
        let oracle = moment.oracle.copy();
        oracle.acknowledge(recipe.save(&store, "afterwards").unwrap().id, recipe);
        store.gc().unwrap();
        oracle.check(&store);
    }
    (moments.len() * losses.len()) as u64
}

#[test]
fn every_acknowledged_checkpoint_survives() {
    println!("{} power cuts", each_seed(share(2, 100), cut_everywhere));
}
