//! Chooses which chunks stay self-contained, and a base for each of the others.
//!
//! A difference grows only slowly with the distance from its base, and a base costs as much as several differences.
//! So bases are few, and chunks that must be self-contained anyway are preferred. The newest version is the exception,
//! so that damage to it leaves older ones to fall back to.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use crate::chunks::pack_cache::OpenPack;
use crate::maintenance::gc::Form;
use crate::tree::Dtype;
use crate::util::fail_point;
use crate::util::id::Digest;

/// No chunk is more versions than this from its base.
const REACH: usize = 16;

/// In a smaller chunk, naming the base would eat what a difference saves.
const MIN_SIZE: u32 = 256;

#[derive(Default)]
pub(super) struct BaseChoice {
    /// The raw size of each chunk that has a self-contained copy.
    sizes: HashMap<Digest, u32>,
    /// The chunks that must stay self-contained.
    fixed: HashSet<Digest>,
    /// The base of each existing difference.
    bases: HashMap<Digest, Digest>,
    chosen: HashMap<Digest, (Digest, Dtype)>,
}

impl BaseChoice {
    pub fn new(packs: &[Arc<OpenPack>]) -> Self {
        let mut choice = Self::default();
        for chunk in packs.iter().flat_map(|pack| pack.index.chunks.values()) {
            match chunk.base {
                Some(base) => {
                    choice.bases.insert(chunk.hash, base.hash);
                    if !fail_point::is_off("bases-stay-self-contained") {
                        choice.keep_self_contained(base.hash);
                    }
                }
                None if chunk.size >= MIN_SIZE => _ = choice.sizes.insert(chunk.hash, chunk.size),
                None => {}
            }
        }
        choice
    }

    pub fn keep_self_contained(&mut self, hash: Digest) {
        self.fixed.insert(hash);
    }

    pub fn form_of(&self, hash: Digest) -> Option<Form> {
        self.chosen.get(&hash).map(|&(base, dtype)| Form::Difference { base, dtype })
    }

    fn is_free(&self, hash: &Digest) -> bool {
        self.sizes.contains_key(hash) && !self.fixed.contains(hash) && !self.chosen.contains_key(hash)
    }

    /// Chooses bases for the `versions` of one chunk of a tensor, oldest first. `parent` is that chunk in a parent run.
    pub fn decide(&mut self, dtype: Dtype, parent: Option<Digest>, versions: &[Digest]) {
        // A base cannot be a difference, so if the parent is one, its base is used instead.
        let base_or_self =
            |hash| self.chosen.get(&hash).map(|(base, _)| base).or(self.bases.get(&hash)).map_or(hash, |base| *base);
        let parent = parent.map(base_or_self).filter(|hash| self.sizes.contains_key(hash));
        self.fixed.extend(parent);
        let first = usize::from(parent.is_some());
        let versions: Vec<Digest> = parent.into_iter().chain(versions.iter().copied()).collect();

        let is_anchor = |&at: &usize| {
            let is_newest = at >= first && versions.last() == Some(&versions[at]);
            !is_newest && self.fixed.contains(&versions[at]) && self.sizes.contains_key(&versions[at])
        };
        let mut anchors: BTreeSet<usize> = (0..versions.len()).filter(is_anchor).collect();
        for at in (0..versions.len()).rev() {
            if self.is_free(&versions[at]) && anchors.range(at.saturating_sub(REACH)..=at + REACH).next().is_none() {
                let unreached = anchors.range(..at).next_back().map_or(0, |before| before + REACH + 1);
                let middle = at.saturating_sub(REACH).max((unreached + at).div_ceil(2));
                let anchor = (middle..at).find(|&anchor| self.is_free(&versions[anchor])).unwrap_or(at);
                anchors.insert(anchor);
                self.keep_self_contained(versions[anchor]);
            }
        }
        for (at, hash) in versions.iter().enumerate() {
            let base = match (anchors.range(..at).next_back(), anchors.range(at..).next()) {
                (Some(&before), Some(&after)) if after - at < at - before => after,
                (Some(&nearest), _) | (None, Some(&nearest)) => nearest,
                (None, None) => continue,
            };
            if self.is_free(hash) && self.sizes[hash] == self.sizes[&versions[base]] {
                self.chosen.insert(*hash, (versions[base], dtype));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The base of each of `count` versions, of which the last and those in `fixed` must stay self-contained.
    fn bases(count: u8, fixed: &[u8]) -> Vec<u8> {
        let versions: Vec<Digest> = (0..count).map(|version| Digest::of(&[version])).collect();
        let mut choice =
            BaseChoice { sizes: versions.iter().map(|&hash| (hash, 1000)).collect(), ..BaseChoice::default() };
        for &version in fixed.iter().chain(&[count - 1]) {
            choice.keep_self_contained(versions[usize::from(version)]);
        }
        choice.decide(Dtype::FLOAT32, None, &versions);
        let base_of = |hash| choice.chosen.get(hash).map_or(hash, |(base, _)| base);
        versions.iter().map(|hash| versions.iter().position(|other| other == base_of(hash)).unwrap() as u8).collect()
    }

    #[test]
    fn a_short_run_has_one_base_which_is_not_its_newest() {
        assert_eq!(bases(10, &[]), [4, 4, 4, 4, 4, 4, 4, 4, 4, 9]);
    }

    #[test]
    fn compacting_often_makes_no_more_bases() {
        assert_eq!(bases(6, &[1]), [1, 1, 1, 1, 1, 5]);
        assert_eq!(bases(10, &[1]), [1, 1, 1, 1, 1, 1, 1, 1, 1, 9]);
    }

    #[test]
    fn a_long_run_has_few_bases_and_none_is_far_or_a_difference() {
        for count in [17, 18, 40, 100, 200] {
            let bases = bases(count, &[]);
            assert!((0..count).zip(&bases).all(|(at, &base)| usize::from(at.abs_diff(base)) <= REACH));
            assert!(bases.iter().all(|&base| bases[usize::from(base)] == base));
            assert!(bases.iter().collect::<HashSet<_>>().len() <= 3 + usize::from(count) / (2 * REACH));
        }
    }
}
