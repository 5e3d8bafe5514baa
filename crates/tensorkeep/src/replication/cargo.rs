//! Gets a checkpoint's chunks into durable packs at the destination, and remembers which pack has which.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex};

use super::origin::{Located, Origin, Scratch};
use crate::catalog::Catalog;
use crate::chunks::delivery::deliver;
use crate::chunks::reuse::Reuse;
use crate::chunks::{Context, PackSink, Uploads, WrittenPack};
use crate::schema::manifest::{CHUNK_SIZE, ManifestRef};
use crate::schema::pack::{PackRef, TARGET_SIZE};
use crate::util::error::Result;
use crate::util::id::{Digest, Id};
use crate::util::parallel::{Task, threads_for};
use crate::util::process::lock;
use crate::util::watch::Unwatched;

/// Packs are delivered one, two, four and so on at a time, up to this many. That bounds what a kill costs.
const MAX_DELIVERY: usize = 32;

pub(crate) struct Cargo<'a> {
    to: &'a Context,
    origin: &'a Origin,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// The catalog's doubts when the homes were last checked against it.
    doubts: Option<u64>,
    homes: HashMap<Digest, PackRef>,
    /// Our packs that no entry names yet.
    undelivered: Vec<PackRef>,
    delivered: usize,
    sent: u64,
    /// Kept open, so that clean-up tries to spare them.
    uploads: Vec<Uploads>,
}

impl<'a> Cargo<'a> {
    pub fn new(to: &'a Context, origin: &'a Origin) -> Self {
        Self { to, origin, progress: Mutex::default() }
    }

    pub fn sent(&self) -> u64 {
        lock(&self.progress).sent
    }

    /// Sends the chunks of which the destination has no sound copy. Returns the packs that hold them all, unless
    /// clean-up has swept one away.
    pub fn send_chunks(&self) -> Result<Option<Vec<PackRef>>> {
        self.to.read(|catalog| {
            let mut progress = lock(&self.progress);
            let trusted = progress.doubts.replace(catalog.doubts) == Some(catalog.doubts);
            let stands = |pack: &PackRef| trusted && !catalog.retired.contains(&pack.name);
            progress.homes.retain(|_, pack| stands(pack));
            progress.undelivered.retain(stands);
            Ok(())
        })?;
        self.to.index_reusable(usize::MAX)?;
        self.share()?;
        let missing = self.homeless();
        if !missing.is_empty() {
            self.send(&self.origin.locate(missing)?)?;
        }
        let homes = &lock(&self.progress).homes;
        let packs: BTreeMap<Id, PackRef> = homes.values().map(|pack| (pack.name, *pack)).collect();
        Ok((homes.len() == self.origin.chunks.len()).then(|| packs.into_values().collect()))
    }

    fn homeless(&self) -> HashSet<Digest> {
        let homes = &lock(&self.progress).homes;
        self.origin.chunks.iter().copied().filter(|hash| !homes.contains_key(hash)).collect()
    }

    fn share(&self) -> Result<()> {
        let (reuse, mut hinted) = (Reuse::new(self.to), self.homeless());
        let index = self.to.index();
        hinted.retain(|&hash| index.packs_with(hash).next().is_some());
        drop(index);
        // Their sizes are not known yet, so progress counts each as a whole chunk.
        let (each, total) = (CHUNK_SIZE as u64, (hinted.len() * CHUNK_SIZE) as u64);
        let mut buffers = vec![Vec::new(); threads_for(total, 4 * each)];
        Task::new(&*self.to.watcher, "checking", total).run(&mut buffers, hinted.into_iter(), |buffer, hash| {
            let home = reuse.find(hash, buffer);
            lock(&self.progress).homes.extend(home.map(|pack| (hash, pack)));
            Ok(each)
        })?;
        if let Some(damage) = reuse.into_damage() {
            let location = self.to.storage.location();
            let warning = format!("in {location}, {damage}; it is sent again\nhint: run `tensorkeep verify` there");
            self.to.watcher.warning(&warning);
        }
        Ok(())
    }

    fn send(&self, chunks: &[Located]) -> Result<()> {
        let length =
            |copy: &Located| u64::from(copy.chunk.length) + copy.chunk.base.map_or(0, |base| base.saves.into());
        let (total, mut filled) = (chunks.iter().map(length).sum(), 0);
        let packs = chunks.split_inclusive(|copy| {
            filled = if filled >= TARGET_SIZE { 0 } else { filled } + length(copy);
            filled >= TARGET_SIZE
        });
        let packs: Vec<_> = packs.collect();
        let mut workers: Vec<_> = (0..threads_for(total, TARGET_SIZE)).map(|_| Scratch::default()).collect();
        let task = Task::new(&*self.to.watcher, "copying", total);
        let sent = task.run(&mut workers, packs.iter(), |scratch, chunks| {
            self.send_pack(chunks, scratch)?;
            let is_due = {
                let progress = lock(&self.progress);
                progress.undelivered.len() > progress.delivered.min(MAX_DELIVERY - 1)
            };
            if is_due && packs.len() > 1 {
                self.deliver()?;
            }
            Ok(chunks.iter().map(length).sum())
        });
        // Whatever stopped this may well stop that too, and is the error to report.
        sent.inspect_err(|_| _ = self.deliver())
    }

    fn send_pack(&self, chunks: &[Located], scratch: &mut Scratch) -> Result<()> {
        let mut uploads = Uploads::new(self.to);
        let mut sink = PackSink::new(&uploads);
        self.origin.read(chunks, scratch, |chunk, stored| sink.add(chunk, stored))?;
        let written = sink.close()?;
        if uploads.publish()?.is_empty() {
            self.to.add_to_index(&written);
            let mut progress = lock(&self.progress);
            for WrittenPack { pack, hashes } in written {
                progress.homes.extend(hashes.into_iter().map(|hash| (hash, pack)));
                progress.undelivered.push(pack);
                progress.sent += pack.size;
            }
            progress.uploads.push(uploads);
        }
        Ok(())
    }

    /// Only packs that are live in the log may be shared, so this is what lets a later transfer continue.
    fn deliver(&self) -> Result<()> {
        let packs = {
            let mut progress = lock(&self.progress);
            progress.delivered += progress.undelivered.len();
            std::mem::take(&mut progress.undelivered)
        };
        let doubts = lock(&self.progress).doubts;
        match doubts {
            Some(doubts) if !packs.is_empty() => deliver(&self.to.watched(Arc::new(Unwatched)), &packs, doubts),
            _ => Ok(()),
        }
    }

    /// Whether an object that was written or found since [`send_chunks`](Self::send_chunks) began may still be named.
    pub fn is_unretired(&self, catalog: &Catalog, name: Id) -> bool {
        lock(&self.progress).doubts == Some(catalog.doubts) && !catalog.retired.contains(&name)
    }

    /// They get new names, since the old ones may have been used and retired here. `None` if one was swept away.
    pub fn send_manifests(&self) -> Result<Option<Vec<ManifestRef>>> {
        let (mut uploads, mut manifests) = (Uploads::new(self.to), Vec::new());
        for sealed in &self.origin.manifests {
            self.to.check_interrupt()?;
            manifests.push(uploads.write_manifest(sealed)?);
        }
        let swept = uploads.publish()?;
        let mut progress = lock(&self.progress);
        progress.uploads.push(uploads);
        progress.sent += manifests.iter().map(|manifest| manifest.size).sum::<u64>();
        Ok(swept.is_empty().then_some(manifests))
    }
}
