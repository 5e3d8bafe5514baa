//! Checks a repair's plan against the latest catalog, and turns it into one log entry and a report.

use std::collections::{BTreeMap, HashSet};

use super::plan::{CheckpointPlan, Inspection, Orphan, Plan};
use super::{RECOVERED, Repaired};
use crate::catalog::{Catalog, Checkpoint, CheckpointEntry, Content};
use crate::schema::log::{Change, Commit, Mended, Repair};
use crate::schema::pack::PackRef;
use crate::schema::record::Record;
use crate::schema::summary;
use crate::util::error::Result;
use crate::util::id::Id;

/// Returns no report if the plan is out of date.
pub(super) fn decide(
    catalog: &Catalog,
    inspection: &Inspection,
    plan: &Plan,
) -> Result<(Vec<Change>, Option<Repaired>)> {
    catalog.check_understood()?;
    if catalog.generation != inspection.generation {
        return Ok((Vec::new(), None));
    }
    let mut draft = Draft { catalog, repair: Repair::default(), changes: Vec::new(), report: Repaired::default() };
    let dropped = draft.drop_again(plan);
    draft.write_off(inspection, &dropped)?;
    let mut named: Vec<&CheckpointPlan> = Vec::new();
    for (id, planned) in &plan.held {
        if let Some(saved) = catalog.checkpoints.get(id).filter(|saved| saved.held && !dropped.contains(id)) {
            draft.mend(saved, planned);
            if planned.is_changed || planned.is_outdated {
                named.push(planned);
            }
        }
    }
    let mut recovered = HashSet::new();
    let is_unclaimed = |orphan: &&Orphan| {
        !catalog.manifests.contains_key(&orphan.manifest) && !catalog.retired.contains(&orphan.manifest)
    };
    for orphan in plan.orphans.iter().filter(is_unclaimed) {
        // Equal states have equal manifests, so two orphans can have found one record in the mirror.
        if !catalog.checkpoints.contains_key(&orphan.record.id) && recovered.insert(orphan.record.id) {
            draft.recover(orphan);
            named.push(&orphan.planned);
        }
    }
    let packs: BTreeMap<Id, PackRef> = named.iter().flat_map(|planned| planned.packs.clone()).collect();
    let manifests = named.iter().flat_map(|planned| &planned.manifests).map(|manifest| &manifest.name);
    let names_retired = packs.keys().chain(manifests).any(|name| catalog.retired.contains(name));
    if names_retired || named.iter().any(|planned| planned.is_outdated) {
        return Ok((Vec::new(), None));
    }

    let Draft { mut repair, mut changes, mut report, .. } = draft;
    let is_adopted = |pack: &PackRef| !catalog.packs.contains_key(&pack.name) && !plan.written.contains(&pack.name);
    repair.doubtful.extend(packs.into_values().filter(is_adopted));
    repair.doubtful.sort_by_key(|pack| pack.name);
    if repair != Repair::default() {
        changes.insert(0, Change::Repair(Box::new(repair)));
    }
    report.ok = report.damaged.is_empty();
    Ok((changes, Some(report)))
}

struct Draft<'a> {
    catalog: &'a Catalog,
    repair: Repair,
    changes: Vec<Change>,
    report: Repaired,
}

impl Draft<'_> {
    /// Drops again the checkpoints that a lost entry must have dropped and retired, and returns them.
    fn drop_again(&mut self, plan: &Plan) -> Vec<Id> {
        let Some((last_lost, _)) = self.catalog.lost else { return Vec::new() };
        let mut checkpoints = Vec::new();
        for (id, _) in plan.held.iter().filter(|(_, planned)| planned.was_dropped) {
            if let Some(saved) = self.catalog.checkpoints.get(id)
                && saved.held
                && saved.entry < last_lost
                && !saved.pinned
                && saved.versions.is_empty()
            {
                let label = saved.record.label();
                self.report.lost.push(format!("{label} has no manifest, so a lost entry most likely dropped it"));
                checkpoints.push(*id);
            }
        }
        if !checkpoints.is_empty() {
            self.changes.push(Change::Drop { checkpoints: checkpoints.clone() });
        }
        checkpoints
    }

    fn write_off(&mut self, inspection: &Inspection, dropped: &[Id]) -> Result<()> {
        let catalog = self.catalog;
        let causes = inspection.audit.lost.iter().map(|cause| cause.message());
        let Some((last, cause)) = &catalog.lost else {
            self.report.fixed.extend(causes.map(|cause| format!("{cause}, but what it recorded is still known")));
            if !inspection.audit.lost.is_empty() {
                self.repair.catalog = Some(summary::CATALOG.seal(catalog)?.into());
            }
            return Ok(());
        };
        self.repair.catalog = Some(summary::CATALOG.seal(catalog)?.into());
        let causes = causes.chain(inspection.audit.lost.is_empty().then(|| cause.message()));
        self.report.lost.extend(causes.map(|cause| format!("{cause}, so what it recorded is unknown")));
        let versions = catalog.lost_versions();
        self.report.lost.extend(versions.iter().map(|version| format!("the checkpoint of {version} is unknown")));

        let in_doubt = catalog.packs.iter().filter(|(_, pack)| !pack.doubtful && catalog.may_be_retired(pack));
        self.repair.doubtful.extend(in_doubt.map(|(&name, pack)| PackRef { name, size: pack.size }));
        // Only checkpoints that retention could drop need a pin, and only attempts apply retention.
        let needs_pin = |saved: &CheckpointEntry| {
            let has_attempts = catalog.runs.get(&saved.record.run).is_some_and(|run| !run.attempts.is_empty());
            saved.entry < *last && !saved.pinned && (has_attempts || saved.record.attempt.is_some())
        };
        for (saved, _) in catalog.held().filter(|(saved, _)| needs_pin(saved) && !dropped.contains(&saved.record.id)) {
            self.changes.push(Change::Pin { checkpoint: saved.record.id, pinned: true });
            self.report.pinned.push(Checkpoint { pinned: true, ..catalog.view(saved) });
        }
        Ok(())
    }

    fn mend(&mut self, saved: &CheckpointEntry, planned: &CheckpointPlan) {
        let (checkpoint, damaged) = (saved.record.id, planned.fault.is_some());
        if planned.is_changed {
            let mut packs = planned.packs.clone();
            // A damaged checkpoint keeps its old packs too, in case more can be recovered from them later.
            for &name in saved.content.iter().filter(|_| damaged).flat_map(|content| &content.packs) {
                packs.extend(self.catalog.packs.get(&name).map(|pack| (name, PackRef { name, size: pack.size })));
            }
            let old = saved.content.iter().flat_map(|content| &content.manifests).map(|manifest| manifest.name);
            let replaced = Vec::from_iter(old.filter(|name| planned.manifests.iter().all(|new| new.name != *name)));
            if !replaced.is_empty() {
                self.changes.push(Change::retiring(replaced));
            }
            let (manifests, packs) = (planned.manifests.clone(), packs.into_values().collect());
            self.repair.mended.push(Mended { checkpoint, manifests, packs });
        }
        if !damaged && (planned.is_changed || saved.damaged) {
            self.report.healed.push(Checkpoint { damaged, ..self.catalog.view(saved) });
        }
        self.report_damage(saved, planned);
    }

    fn recover(&mut self, Orphan { manifest, record, planned }: &Orphan) {
        let mut record: Record = record.clone();
        if record.run.is_empty() {
            // It goes into a new run, since in an existing one it would become the latest.
            let names = std::iter::once(RECOVERED.into()).chain((2..).map(|number| format!("{RECOVERED}-{number}")));
            record.run = names.into_iter().find(|name| !self.catalog.runs.contains_key(name)).unwrap_or_default();
            record.sequence = self.report.recovered.len() as u64;
        }
        let content = Content { manifests: planned.manifests.clone(), packs: planned.packs.keys().copied().collect() };
        let saved = CheckpointEntry::new(record.clone(), Some(content));
        let (manifests, packs) = (planned.manifests.clone(), planned.packs.values().copied().collect());
        self.changes.push(Change::Commit(Box::new(Commit { record, manifests, packs })));
        self.changes.push(Change::retiring([*manifest]));
        self.report.recovered.push(Checkpoint { damaged: planned.fault.is_some(), ..self.catalog.view(&saved) });
        self.report_damage(&saved, planned);
    }

    fn report_damage(&mut self, saved: &CheckpointEntry, planned: &CheckpointPlan) {
        let damaged = planned.fault.is_some();
        if saved.damaged != damaged {
            self.changes.push(Change::Mark { checkpoint: saved.record.id, damaged });
        }
        if let Some(fault) = &planned.fault {
            self.report.lost.push(format!("{}: {}", saved.record.label(), fault.message()));
            self.report.damaged.push(Checkpoint { damaged, ..self.catalog.view(saved) });
        }
    }
}
