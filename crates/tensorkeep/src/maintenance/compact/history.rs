//! Lines up the chunks of a run's checkpoints, so that each can be compared with its earlier and later versions.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::choice::BaseChoice;
use crate::catalog::{Catalog, CheckpointEntry, Content};
use crate::chunks::Context;
use crate::schema::manifest::{Contents, Manifest};
use crate::tree::Dtype;
use crate::util::error::{Result, split_damage};
use crate::util::id::{Digest, Id};

/// Identifies a tensor across checkpoints: its path, dtype and shape, and a count among tensors that share those.
type TensorKey = (String, &'static str, Vec<u64>, usize);

pub(super) struct History {
    /// The newest checkpoints of each run, which stay self-contained.
    newest: Vec<Arc<Content>>,
    /// Parents come before their children.
    timelines: Vec<Timeline>,
}

/// The held checkpoints of a run before or since its last restart, oldest first.
struct Timeline {
    checkpoints: Vec<Arc<Content>>,
    /// The held checkpoints of other runs that these were made from.
    parents: BTreeMap<Id, Arc<Content>>,
}

impl History {
    pub fn of(catalog: &Catalog) -> Self {
        let content = |saved: &CheckpointEntry| saved.held_content().ok().cloned();
        let (mut newest, mut timelines) = (Vec::new(), Vec::new());
        let mut runs: Vec<_> = catalog.runs.iter().collect();
        runs.sort_by_key(|(_, run)| run.created);
        for (name, run) in runs {
            let held: Vec<&CheckpointEntry> =
                run.held.iter().filter_map(|(_, id)| catalog.checkpoints.get(id)).collect();
            let latest = held.last().copied().into_iter().chain(catalog.resumable(name).next_back());
            newest.extend(latest.filter_map(content));
            let (earlier, current) =
                held.split_at(held.partition_point(|saved| saved.record.sequence < run.first_sequence));
            for timeline in [earlier, current].into_iter().filter(|timeline| timeline.len() > 1) {
                let parents = timeline.iter().flat_map(|saved| &saved.record.details.parents);
                let parents =
                    parents.filter_map(|id| catalog.checkpoints.get(id)).filter(|one| one.record.run != *name);
                timelines.push(Timeline {
                    checkpoints: timeline.iter().copied().filter_map(content).collect(),
                    parents: parents.filter_map(|parent| Some((parent.record.id, content(parent)?))).collect(),
                });
            }
        }
        newest.dedup_by(|one, other| Arc::ptr_eq(one, other));
        Self { newest, timelines }
    }

    pub fn choose(&self, context: &Context, choice: &mut BaseChoice) -> Result<()> {
        for content in &self.newest {
            for hash in tensors_of(context, content)?.into_iter().flat_map(|(.., chunks)| chunks) {
                choice.keep_self_contained(hash);
            }
        }
        for timeline in &self.timelines {
            let mut inherited = HashMap::new();
            for parent in timeline.parents.values() {
                inherited.extend(tensors_of(context, parent)?.into_iter().map(|(key, _, chunks)| (key, chunks)));
            }
            let mut tensors: BTreeMap<TensorKey, (Dtype, Vec<Vec<Digest>>)> = BTreeMap::new();
            for content in &timeline.checkpoints {
                for (key, dtype, chunks) in tensors_of(context, content)? {
                    let (_, positions) = tensors.entry(key).or_insert((dtype, Vec::new()));
                    positions.resize(positions.len().max(chunks.len()), Vec::new());
                    for (versions, hash) in positions.iter_mut().zip(chunks) {
                        if versions.last() != Some(&hash) {
                            versions.push(hash);
                        }
                    }
                }
            }
            for (key, (dtype, positions)) in tensors {
                for (number, versions) in positions.iter().enumerate() {
                    choice.decide(dtype, inherited.get(&key).and_then(|chunks| chunks.get(number)).copied(), versions);
                }
            }
        }
        Ok(())
    }
}

/// The tensors of a checkpoint, with their chunks. A manifest that is damaged or was just deleted is skipped.
fn tensors_of(context: &Context, content: &Content) -> Result<Vec<(TensorKey, Dtype, Vec<Digest>)>> {
    context.check_interrupt()?;
    let (mut tensors, mut seen) = (Vec::new(), HashMap::new());
    for manifest in &content.manifests {
        let contents = Manifest::read(&*context.storage, manifest).and_then(Manifest::into_contents);
        let Ok(Contents { state, chunks, listing, .. }) = split_damage(contents)? else { continue };
        let mut paths = state.tensor_paths();
        for file in &listing.files {
            // The names of a run's files usually differ in nothing but the step.
            let path = file.path.replace(|character: char| character.is_ascii_digit(), "");
            file.segments.iter().for_each(|&segment| paths[segment].clone_from(&path));
        }
        for ((tensor, path), chunks) in state.tensors.iter().zip(paths).zip(chunks) {
            let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
            let count = seen.entry((path.clone(), dtype.name(), shape.clone())).or_insert(0);
            *count += 1;
            tensors.push(((path, dtype.name(), shape, *count), dtype, chunks));
        }
    }
    Ok(tensors)
}
