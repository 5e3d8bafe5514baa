//! Copies the needed chunks out of packs that are to go, as they are stored.

use std::collections::{HashMap, HashSet};

use super::plan::Plan;
use crate::chunks::{Context, PackSink, Uploads, WrittenPack};
use crate::schema::pack::{PackRef, ReadAhead};
use crate::util::error::{Result, split_damage};
use crate::util::id::{Digest, Id};
use crate::util::parallel::Task;

/// Fills in each victim's locations, and returns the bytes written. A pack with a damaged needed chunk is spared.
pub(super) fn copy_out(context: &Context, uploads: &Uploads, plan: &mut Plan) -> Result<u64> {
    let total = plan.victims.iter().flat_map(|victim| &victim.to_copy).map(|chunk| u64::from(chunk.length)).sum();
    let task = Task::new(&*context.watcher, "repacking", total);
    let (mut sink, mut spared) = (PackSink::new(uploads), HashSet::<Id>::new());
    for victim in &plan.victims {
        // Check before copying, or every clean-up would copy the valid part of a damaged pack again.
        let (chunks, mut ahead) = (&victim.to_copy, ReadAhead::new(&*context.storage, victim.name));
        if split_damage((0..chunks.len()).try_for_each(|number| ahead.first_of(&chunks[number..]).map(drop)))?.is_err()
        {
            spared.insert(victim.name);
            continue;
        }
        for (number, chunk) in chunks.iter().enumerate() {
            let Ok(stored) = split_damage(ahead.first_of(&chunks[number..]))? else {
                spared.insert(victim.name);
                break;
            };
            sink.add(*chunk, stored)?;
            task.advance(chunk.length.into())?;
        }
    }
    let written = sink.close()?;
    let mut copies: HashMap<Digest, Vec<PackRef>> = HashMap::new();
    for WrittenPack { pack, hashes } in &written {
        for hash in hashes {
            copies.entry(*hash).or_default().push(*pack);
        }
    }

    plan.victims.retain(|victim| !spared.contains(&victim.name));
    let going: HashSet<Id> = plan.victims.iter().map(|victim| victim.name).collect();
    for victim in &mut plan.victims {
        let stays = |(_, location): &&(Digest, PackRef)| !going.contains(&location.name);
        let copied =
            victim.to_copy.iter().map(|chunk| &chunk.hash).chain(victim.elsewhere.iter().map(|(hash, _)| hash));
        let locations = copied
            .flat_map(|hash| copies.get(hash).into_iter().flatten())
            .chain(victim.elsewhere.iter().filter(stays).map(|(_, location)| location));
        victim.locations = locations.map(|location| (location.name, *location)).collect();
    }
    Ok(written.iter().map(|written| written.pack.size).sum())
}
