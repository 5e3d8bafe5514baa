//! Finds a stored copy of a chunk that is valid and not old, so that a save need not write another.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::Context;
use super::pack_cache::OpenPack;
use crate::schema::pack::PackRef;
use crate::schema::purge;
use crate::util::fail_point;
use crate::util::id::{Digest, Id};
use crate::util::process::lock;

pub(crate) struct Reuse<'a> {
    context: &'a Context,
    opened: Mutex<HashMap<Id, Option<Arc<OpenPack>>>>,
    damage: Mutex<Option<String>>,
}

impl<'a> Reuse<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self { context, opened: Mutex::default(), damage: Mutex::default() }
    }

    /// Returns a pack with a valid copy. Any error counts as no copy, since writing the chunk again is always safe.
    pub fn find(&self, hash: Digest, buffer: &mut Vec<u8>) -> Option<PackRef> {
        let hinted: Vec<Id> = self.context.index().packs_with(hash).collect();
        let mut damage = None;
        let found = hinted.into_iter().find_map(|name| {
            let live = self.context.peek(|catalog| catalog.reusable(name))?;
            let pack = self.open(name).filter(|pack| {
                purge::age_if_old(&*self.context.storage, pack.stat).is_none()
                    || fail_point::is_off("share-nothing-old")
            })?;
            let chunk = if fail_point::is_off("share-no-difference") {
                pack.index.chunks.get(&hash)
            } else {
                pack.index.self_contained(hash)
            }?;
            match pack.check_once(&*self.context.storage, chunk, buffer) {
                Ok(()) => Some(live),
                // Skip this pack from now on, or each of its chunks would wait for the network again.
                Err(error) if self.context.storage.is_remote() && !error.is_damage() => {
                    lock(&self.opened).insert(name, None);
                    None
                }
                Err(error) => {
                    // A pack that vanished was most likely just cleaned up.
                    if self.context.packs().open(&*self.context.storage, name).is_ok() {
                        damage = Some(error.message().to_owned());
                    }
                    None
                }
            }
        });
        if let (None, Some(damage)) = (found, damage) {
            lock(&self.damage).get_or_insert(damage);
        }
        found
    }

    /// The first damage that was met in a chunk with no valid copy.
    pub fn into_damage(self) -> Option<String> {
        lock(&self.damage).take()
    }

    fn open(&self, name: Id) -> Option<Arc<OpenPack>> {
        let known = lock(&self.opened).get(&name).cloned();
        known.unwrap_or_else(|| {
            let pack = self.context.packs().open(&*self.context.storage, name).ok();
            lock(&self.opened).entry(name).or_insert(pack).clone()
        })
    }
}
