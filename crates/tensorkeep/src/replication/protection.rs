//! Gives a checkpoint its pin, its versions and their aliases in another store.
//!
//! This only ever adds, so a stale source undoes nothing. An alias moves only for a ref that names it.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::update::Update;
use crate::catalog::{AliasHistory, Catalog, CheckpointEntry, VersionStatus};
use crate::schema::log::Change;
use crate::util::error::{Error, Result};
use crate::util::id::Id;

/// The version that a ref such as `chat:3` or `chat:prod` names at the source.
pub(crate) struct NamedVersion {
    model: String,
    number: u64,
    alias: Option<String>,
}

impl NamedVersion {
    /// `None` for any other kind of ref.
    pub fn of(catalog: &Catalog, reference: &str) -> Option<Self> {
        let found = catalog.resolve_version(reference).ok()?;
        let (_, word) = reference.split_once(':')?;
        let alias = found.aliases.into_iter().find(|alias| alias == word);
        Some(Self { model: found.model, number: found.version, alias })
    }

    /// Fails unless the ref can come to name `checkpoint` in the destination's `catalog` too.
    pub fn check(&self, catalog: &Catalog, checkpoint: Id) -> Result<()> {
        let Self { model, number, alias } = self;
        catalog.check_complete().map_err(|error| error.context("cannot change the registry there"))?;
        let by_id = format!("give its id, {}, as the ref", checkpoint.short());
        match (Slot::of(catalog, model, *number, checkpoint), alias) {
            (Slot::Taken(other), _) => Err(Error::conflict(format!("{model}:{number} is {other} there"))
                .hint(format!("{by_id}; the checkpoint is then copied and pinned, and you can register it there"))),
            (Slot::Same(VersionStatus::Archived), Some(alias)) => {
                Err(Error::conflict(format!("{model}:{number} is archived there, so it cannot be {model}:{alias}"))
                    .hint(format!("unarchive it there, or {by_id} and register it there as a new version")))
            }
            _ => Ok(()),
        }
    }
}

/// What the destination has under a version's number.
enum Slot {
    Free,
    Same(VersionStatus),
    /// Another checkpoint has the number. The text describes it.
    Taken(String),
}

impl Slot {
    fn of(catalog: &Catalog, model: &str, number: u64, checkpoint: Id) -> Self {
        if !catalog.models.get(model).is_some_and(|model| model.has_given(number)) {
            return Self::Free;
        }
        match catalog.version(model, number) {
            Ok((version, saved)) if saved.record.id == checkpoint => Self::Same(version.status),
            Ok((_, saved)) => Self::Taken(saved.record.label()),
            Err(_) => Self::Taken("a checkpoint whose log entry is lost".into()),
        }
    }
}

/// The pin and the versions that protect a checkpoint at the source.
pub(crate) struct Protection {
    checkpoint: Id,
    label: String,
    pinned: bool,
    /// Archived versions are left out.
    versions: Vec<Version>,
}

struct Version {
    model: String,
    number: u64,
    created: Timestamp,
    status: VersionStatus,
    aliases: BTreeMap<String, AliasHistory>,
}

impl Protection {
    pub fn of(catalog: &Catalog, saved: &CheckpointEntry) -> Self {
        let version = |(name, number): &(String, u64)| {
            let model = catalog.models.get(name)?;
            let known = model.versions.get(number)?;
            let aliases = model.aliases.iter().filter(|(_, target)| *target == number);
            let aliases = aliases.map(|(alias, _)| (alias.clone(), model.history_of(alias))).collect();
            let (created, status) = (known.created, known.status);
            Some(Version { model: name.clone(), number: *number, created, status, aliases })
        };
        let versions = saved.versions.iter().filter_map(version).collect();
        Self { checkpoint: saved.record.id, label: saved.record.label(), pinned: saved.pinned, versions }
    }

    /// The checkpoint must be held there, or arrive earlier in the same entry.
    pub fn merge_into(&self, catalog: &Catalog, named: Option<&NamedVersion>, update: &mut Update) {
        let (checkpoint, label, mut needs_pin) = (self.checkpoint, &self.label, self.pinned);
        for version @ Version { model, number, created, status, .. } in &self.versions {
            let status_there = match Slot::of(catalog, model, *number, checkpoint) {
                Slot::Same(VersionStatus::Archived) => continue,
                // An entry that cannot be understood may have taken the number, or archived the version.
                _ if catalog.check_complete().is_err() => {
                    needs_pin = true;
                    update.warn(
                        format!("part of the log is unreadable, so {label} is pinned in place of {model}:{number}"),
                        "run `tensorkeep repair` there, and copy it again",
                    );
                    continue;
                }
                Slot::Taken(other) => {
                    needs_pin = true;
                    update.warn(
                        format!("{model}:{number} is {other}, so {label} is pinned and does not get that version"),
                        "the two stores gave out the same number; register it there to give it another",
                    );
                    continue;
                }
                Slot::Same(status) => status,
                Slot::Free => {
                    let (model, version, created) = (model.clone(), *number, *created);
                    update.changes.push(Change::Register { model, version, checkpoint, created });
                    VersionStatus::Registered
                }
            };
            if *status > status_there {
                update.changes.push(Change::Publish { model: model.clone(), version: *number });
            }
            let named = named.filter(|named| version.is(named));
            version.merge_aliases(catalog, named.and_then(|named| named.alias.as_deref()), update);
        }
        if let Some(named) = named.filter(|named| !self.versions.iter().any(|version| version.is(named))) {
            update.warn(
                format!("{}:{} is archived, so {label} is copied without that version", named.model, named.number),
                "register it in the other store, or pin it there, if it should stay",
            );
        }
        let is_pinned = catalog.checkpoints.get(&checkpoint).is_some_and(|saved| saved.held && saved.pinned);
        if needs_pin && !is_pinned {
            update.changes.push(Change::Pin { checkpoint, pinned: true });
        }
    }
}

impl Version {
    fn is(&self, named: &NamedVersion) -> bool {
        self.model == named.model && self.number == named.number
    }

    fn merge_aliases(&self, catalog: &Catalog, named: Option<&str>, update: &mut Update) {
        let Self { model, number, .. } = self;
        let there = |alias: &str| catalog.models.get(model).map(|known| known.history_of(alias)).unwrap_or_default();
        let set = |alias: &str| Change::Alias { model: model.clone(), alias: alias.into(), version: Some(*number) };
        if let Some(alias) = named.filter(|alias| there(alias).current != Some(*number)) {
            update.changes.push(set(alias));
        }
        for (alias, here) in self.aliases.iter().filter(|(alias, _)| Some(alias.as_str()) != named) {
            let there = there(alias);
            match there.current {
                // An alias that was removed there, from this version or a later one, must not come back.
                None if there.former.last() < Some(number) => update.changes.push(set(alias)),
                Some(other) if other != *number && !there.is_ahead_of(here) => update.warn(
                    format!(
                        "{model}:{alias} stays {model}:{other}, although the other store has it as {model}:{number}"
                    ),
                    &format!("if it should move, push or pull {model}:{alias} by that name"),
                ),
                _ => {}
            }
        }
    }
}
