//! Copies the needed chunks out of packs that are to go, as they are stored.

use std::collections::{HashMap, HashSet};

use super::plan::Plan;
use crate::context::Context;
use crate::error::{Result, split_damage};
use crate::id::{Digest, Id};
use crate::pack::{PackRef, PackWriter, ReadAhead, WrittenPack};
use crate::parallel::Task;
use crate::save::Uploads;

/// Fills in each victim's homes, and returns the bytes written. A pack whose needed chunk is bad is no victim after all.
pub(super) fn copy_out(context: &Context, uploads: &Uploads, plan: &mut Plan) -> Result<u64> {
    let total = plan.victims.iter().flat_map(|victim| &victim.to_copy).map(|chunk| u64::from(chunk.length)).sum();
    let task = Task::new(&*context.watcher, "repacking", total);
    let mut copies = Copies::default();
    let (mut writer, mut in_writer, mut spared) = (None, HashSet::new(), HashSet::<Id>::new());
    for victim in &plan.victims {
        // Checked first, or every clean-up would copy the sound part of a damaged pack once more.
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
            // An index has one row for a hash, and a difference cannot stand in for another form.
            if !in_writer.insert(chunk.hash) {
                copies.finish(writer.take())?;
                in_writer = HashSet::from([chunk.hash]);
            }
            let pack = match &mut writer {
                Some(pack) => pack,
                none => none.insert(uploads.begin_pack()?),
            };
            pack.add(*chunk, stored)?;
            copies.finish(writer.take_if(|pack| pack.is_full()))?;
            task.advance(chunk.length.into())?;
        }
    }
    copies.finish(writer)?;

    plan.victims.retain(|victim| !spared.contains(&victim.name));
    let going: HashSet<Id> = plan.victims.iter().map(|victim| victim.name).collect();
    for victim in &mut plan.victims {
        let stays = |(_, home): &&(Digest, PackRef)| !going.contains(&home.name);
        let copied =
            victim.to_copy.iter().map(|chunk| &chunk.hash).chain(victim.elsewhere.iter().map(|(hash, _)| hash));
        let homes = copied
            .flat_map(|hash| copies.homes.get(hash).into_iter().flatten())
            .chain(victim.elsewhere.iter().filter(stays).map(|(_, home)| home));
        victim.homes = homes.map(|home| (home.name, *home)).collect();
    }
    Ok(copies.written)
}

#[derive(Default)]
struct Copies {
    homes: HashMap<Digest, Vec<PackRef>>,
    written: u64,
}

impl Copies {
    fn finish(&mut self, writer: Option<PackWriter>) -> Result<()> {
        let Some(WrittenPack { pack, upload, hashes }) = writer.map(PackWriter::close).transpose()? else {
            return Ok(());
        };
        upload.finish()?;
        hashes.into_iter().for_each(|hash| self.homes.entry(hash).or_default().push(pack));
        self.written += pack.size;
        Ok(())
    }
}
