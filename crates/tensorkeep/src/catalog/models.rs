//! The registry in the catalog: models, their numbered versions, and the aliases of those.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::similar::did_you_mean;
use super::{Catalog, Checkpoint, CheckpointEntry};
use crate::util::error::{Error, Result};
use crate::util::id::Id;

const FORMS: &str = "write MODEL:NUMBER or MODEL:ALIAS, such as chat:3 or chat:prod";

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Model {
    pub versions: BTreeMap<u64, Version>,
    pub aliases: BTreeMap<String, u64>,
    /// The versions that each alias has been moved or removed from.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    former_aliases: BTreeMap<String, BTreeSet<u64>>,
}

/// The versions that an alias names and has named in one store.
#[derive(Default)]
pub(crate) struct AliasHistory {
    pub current: Option<u64>,
    pub former: BTreeSet<u64>,
}

impl AliasHistory {
    /// Whether this alias has left the version that `other` names, and `other` has not left the one that this names.
    pub fn is_ahead_of(&self, other: &Self) -> bool {
        let has_left = |one: &Self, two: &Self| two.current.is_some_and(|number| one.former.contains(&number));
        has_left(self, other) && !has_left(other, self)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Version {
    checkpoint: Id,
    pub created: Timestamp,
    pub status: VersionStatus,
    /// Whether it was copied from another store without the version before it. That gap is then not a loss.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    follows_gap: bool,
    /// Whether it was published before it was archived.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    was_published: bool,
}

/// The status of a model's version. It moves down this list, unless an archive is undone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VersionStatus {
    /// Its checkpoint is exempt from retention and removal.
    Registered,
    /// Its checkpoint cannot be annotated either.
    Published,
    /// It is out of the listings, has no aliases, and protects nothing.
    Archived,
}

impl FromStr for VersionStatus {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let all = [Self::Registered, Self::Published, Self::Archived];
        all.into_iter().find(|status| status.to_string().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
            Error::invalid(format!("{text:?} is not the status of a version"))
                .hint("use registered, published or archived")
        })
    }
}

impl fmt::Display for VersionStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A numbered version of a model.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ModelVersion {
    /// The model's name.
    pub model: String,
    /// Counted from 1. A number is never given twice.
    pub version: u64,
    /// Its status.
    pub status: VersionStatus,
    /// Its aliases, sorted.
    pub aliases: Vec<String>,
    /// When it was registered.
    pub created: Timestamp,
    /// The checkpoint that it points at, which never changes.
    pub checkpoint: Checkpoint,
}

impl ModelVersion {
    /// Its ref, such as `chat:3`.
    pub fn label(&self) -> String {
        version_label(&self.model, self.version)
    }
}

fn version_label(model: &str, version: u64) -> String {
    format!("{model}:{version}")
}

/// Applying changes.
impl Catalog {
    pub(super) fn register(&mut self, model: String, number: u64, checkpoint: Id, created: Timestamp) {
        let versions = &mut self.models.entry(model.clone()).or_default().versions;
        let follows_gap = self.lost.is_none() && number > 1 && !versions.contains_key(&(number - 1));
        if let Entry::Vacant(slot) = versions.entry(number) {
            slot.insert(Version {
                checkpoint,
                created,
                status: VersionStatus::Registered,
                follows_gap,
                was_published: false,
            });
            self.edit(checkpoint, |saved| saved.versions.push((model, number)));
        }
    }

    /// Moves the alias even if the new version's entry is lost, since it must not keep naming the old version.
    pub(super) fn move_alias(&mut self, model: String, alias: String, number: Option<u64>) {
        let model = self.models.entry(model).or_default();
        if let Some(former) = model.aliases.remove(&alias) {
            model.former_aliases.entry(alias.clone()).or_default().insert(former);
        }
        if let Some(number) = number {
            model.aliases.insert(alias, number);
        }
    }

    pub(super) fn advance_version(&mut self, name: &str, number: u64, status: VersionStatus) {
        let Some(model) = self.models.get_mut(name) else { return };
        if status == VersionStatus::Archived {
            for (alias, _) in model.aliases.iter().filter(|(_, target)| **target == number) {
                model.former_aliases.entry(alias.clone()).or_default().insert(number);
            }
            model.aliases.retain(|_, target| *target != number);
        }
        let Some(version) = model.versions.get_mut(&number) else { return };
        version.was_published |= status == VersionStatus::Archived && version.status == VersionStatus::Published;
        version.status = version.status.max(status);
        if let (VersionStatus::Archived, Some(saved)) = (status, self.checkpoints.get_mut(&version.checkpoint)) {
            saved.versions.retain(|(model, other)| (model.as_str(), *other) != (name, number));
        }
    }

    pub(super) fn unarchive(&mut self, name: String, number: u64) {
        let version = self.models.get_mut(&name).and_then(|model| model.versions.get_mut(&number));
        let Some(version) = version.filter(|version| version.status == VersionStatus::Archived) else { return };
        version.status = if version.was_published { VersionStatus::Published } else { VersionStatus::Registered };
        let checkpoint = version.checkpoint;
        self.edit(checkpoint, |saved| saved.versions.push((name, number)));
    }
}

/// Looking things up.
impl Catalog {
    pub fn model(&self, name: &str) -> Result<&Model> {
        self.models.get(name).ok_or_else(|| {
            let hint = match did_you_mean(name, self.models.keys().map(String::as_str), str::to_owned) {
                _ if self.runs.contains_key(name) => format!("that is a run, whose steps are written {name}@STEP"),
                Some(guess) => guess,
                None => "`tensorkeep model ls` lists the models".into(),
            };
            Error::not_found(format!("there is no model {name:?}")).hint(hint)
        })
    }

    /// The version that `MODEL:NUMBER` or `MODEL:ALIAS` names.
    pub fn resolve_version(&self, reference: &str) -> Result<ModelVersion> {
        let (name, number) = self.version_number(reference)?;
        self.view_version(name, number)
    }

    pub(super) fn resolve_registered(&self, reference: &str) -> Result<&CheckpointEntry> {
        let (name, number) = self.version_number(reference)?;
        Ok(self.version(name, number)?.1)
    }

    fn version_number<'a>(&self, reference: &'a str) -> Result<(&'a str, u64)> {
        let Some((name, word)) = reference.split_once(':').filter(|(name, word)| !name.is_empty() && !word.is_empty())
        else {
            return Err(Error::invalid(format!("{reference:?} names no version of a model")).hint(FORMS));
        };
        let model = self.model(name)?;
        let (what, number) = match word.bytes().all(|byte| byte.is_ascii_digit()) {
            true => ("version", word.parse().ok().filter(|number| model.versions.contains_key(number))),
            false => ("alias", model.aliases.get(word).copied()),
        };
        let absent = || Error::not_found(format!("model {name:?} has no {what} {word:?}")).hint(model.choices(name));
        Ok((name, number.ok_or_else(absent)?))
    }

    pub fn version(&self, name: &str, number: u64) -> Result<(&Version, &CheckpointEntry)> {
        let version = self.model(name)?.versions.get(&number);
        version.and_then(|version| Some((version, self.checkpoints.get(&version.checkpoint)?))).ok_or_else(|| {
            Error::damaged(format!("the log entry that registered {name}:{number} has been lost"))
                .hint("restore the file that `tensorkeep verify` names from a backup, or run `tensorkeep repair` and register again")
        })
    }

    pub fn view_version(&self, name: &str, number: u64) -> Result<ModelVersion> {
        let (&Version { status, created, .. }, saved) = self.version(name, number)?;
        let aliases = self.model(name)?.aliases.iter().filter(|(_, target)| **target == number);
        let aliases = aliases.map(|(alias, _)| alias.clone()).collect();
        Ok(ModelVersion { model: name.into(), version: number, status, aliases, created, checkpoint: self.view(saved) })
    }

    /// Lists versions by model, newest first. A version whose checkpoint was in a lost entry is left out.
    pub fn list_versions(&self, only: Option<&str>, archived: bool) -> Result<Vec<ModelVersion>> {
        if let Some(name) = only {
            self.model(name)?;
        }
        let models = self.models.iter().filter(|(name, _)| only.is_none_or(|only| only == *name));
        let numbers = models.flat_map(|(name, model)| model.versions.keys().rev().map(move |number| (name, *number)));
        let versions = numbers.filter_map(|(name, number)| self.view_version(name, number).ok());
        Ok(versions.filter(|version| archived || version.status != VersionStatus::Archived).collect())
    }

    /// The versions that other entries show to exist, but whose checkpoint is unknown because an entry is lost.
    pub fn lost_versions(&self) -> Vec<String> {
        let numbers = self.models.iter().flat_map(|(name, model)| {
            let known: BTreeSet<u64> = model.versions.keys().chain(model.aliases.values()).copied().collect();
            let implies_one =
                |number: &&u64| **number > 1 && model.versions.get(number).is_none_or(|it| !it.follows_gap);
            let before: Vec<u64> = known.iter().filter(implies_one).map(|number| number - 1).collect();
            known.into_iter().chain(before).collect::<BTreeSet<_>>().into_iter().map(move |number| (name, number))
        });
        let lost = numbers.filter(|(name, number)| self.version(name, *number).is_err());
        lost.map(|(name, number)| version_label(name, number)).collect()
    }

    /// Fails if a version or a pin protects the checkpoint.
    pub fn check_removable(&self, saved: &CheckpointEntry) -> Result<()> {
        if saved.versions.is_empty() {
            let pinned = || Error::conflict(format!("cannot remove {}: it is pinned", saved.record.label()));
            return if saved.pinned { Err(pinned().hint("unpin it first")) } else { Ok(()) };
        }
        let status = |(model, number): &(String, u64)| {
            Ok(format!("{} as {model}:{number}", self.version(model, *number)?.0.status))
        };
        let reasons = saved.versions.iter().map(status).collect::<Result<Vec<_>>>()?.join(" and ");
        Err(Error::conflict(format!("cannot remove {}: it is {reasons}", saved.record.label()))
            .hint(format!("archive {} first, with `tensorkeep model archive`", saved.version_labels().join(" and "))))
    }

    /// Fails if the checkpoint is published.
    pub fn check_editable(&self, saved: &CheckpointEntry) -> Result<()> {
        let refusal = || format!("cannot annotate {}", saved.record.label());
        for (model, number) in &saved.versions {
            if self.version(model, *number)?.0.status == VersionStatus::Published {
                return Err(Error::conflict(format!("{}: it is published as {model}:{number}", refusal()))
                    .hint("annotate before publishing; to change it now, archive that version and register it again"));
            }
            // An entry that cannot be understood may be the one that published it.
            self.check_complete().map_err(|error| error.context(refusal()))?;
        }
        Ok(())
    }
}

impl Model {
    /// The highest version number in use. Aliases count too, since one may be all that is left of a lost version.
    pub fn newest_number(&self) -> u64 {
        self.versions.keys().chain(self.aliases.values()).copied().max().unwrap_or(0)
    }

    pub fn has_given(&self, number: u64) -> bool {
        self.versions.contains_key(&number) || self.aliases.values().any(|target| *target == number)
    }

    pub fn history_of(&self, alias: &str) -> AliasHistory {
        let former = self.former_aliases.get(alias).cloned().unwrap_or_default();
        AliasHistory { current: self.aliases.get(alias).copied(), former }
    }

    /// A hint that lists refs that would work.
    pub(super) fn choices(&self, name: &str) -> String {
        let newest = self.versions.iter().rfind(|(_, version)| version.status != VersionStatus::Archived);
        let words = newest.map(|(number, _)| number.to_string()).into_iter().chain(self.aliases.keys().cloned());
        let refs: Vec<_> = words.map(|word| format!("{name}:{word}")).collect();
        match refs.is_empty() {
            true => "`tensorkeep model ls --archived` lists the versions".into(),
            false => format!("the model has {}; `tensorkeep model ls` lists all versions", refs.join(", ")),
        }
    }
}

impl CheckpointEntry {
    pub(super) fn version_labels(&self) -> Vec<String> {
        self.versions.iter().map(|(model, number)| version_label(model, *number)).collect()
    }
}
