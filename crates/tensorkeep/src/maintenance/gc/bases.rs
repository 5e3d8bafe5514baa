//! Which bases clean-up must keep, and which cost more than their differences save.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::recode::{Form, Job};
use crate::chunks::pack_cache::OpenPack;
use crate::schema::pack::{Base, StoredChunk};
use crate::util::id::{Digest, Id};

/// What a chunk's row takes in an index, at most.
const ROW: u64 = 112;

/// The differences in some packs, and which of them a held checkpoint needs.
#[derive(Default)]
pub(super) struct Differences {
    packs: BTreeMap<Id, Arc<OpenPack>>,
    unneeded: HashMap<Digest, Vec<(Id, Base)>>,
    /// For each base, the needed differences from it: their pack, their hash, and what they save.
    by_base: HashMap<Digest, Vec<(Id, Digest, u32)>>,
}

impl Differences {
    pub fn add(&mut self, pack: Arc<OpenPack>) {
        for chunk in pack.index.chunks.values() {
            if let Some(base) = chunk.base {
                self.unneeded.entry(chunk.hash).or_default().push((pack.name, base));
            }
        }
        self.packs.insert(pack.name, pack);
    }

    pub fn hashes(&self) -> impl Iterator<Item = &Digest> {
        self.unneeded.keys()
    }

    /// Notes that a checkpoint needs these chunks.
    pub fn need(&mut self, chunks: &HashSet<Digest>) {
        if self.unneeded.is_empty() {
            return;
        }
        for hash in chunks {
            for (pack, base) in self.unneeded.remove(hash).unwrap_or_default() {
                self.by_base.entry(base.hash).or_default().push((pack, *hash, base.saves));
            }
        }
    }

    pub fn is_base(&self, hash: &Digest) -> bool {
        self.by_base.contains_key(hash)
    }

    /// Jobs that expand differences into full chunks, wherever an otherwise dead base costs more than they save.
    pub fn expansions<'a>(
        &self,
        otherwise_dead: impl Iterator<Item = &'a StoredChunk>,
        is_live: impl Fn(&Id) -> bool,
    ) -> Vec<Job> {
        let mut forms: BTreeMap<Id, HashMap<Digest, Form>> = BTreeMap::new();
        for base in otherwise_dead.filter(|chunk| chunk.base.is_none()) {
            let users = self.by_base.get(&base.hash).into_iter().flatten().filter(|(pack, ..)| is_live(pack));
            let savings: HashMap<_, _> = users.clone().map(|&(_, hash, saves)| (hash, u64::from(saves))).collect();
            if savings.values().sum::<u64>() < u64::from(base.length) + ROW {
                users.for_each(|&(pack, hash, _)| _ = forms.entry(pack).or_default().insert(hash, Form::SelfContained));
            }
        }
        forms.into_iter().map(|(pack, forms)| Job { pack: self.packs[&pack].clone(), forms }).collect()
    }
}
