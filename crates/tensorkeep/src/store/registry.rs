//! Registers checkpoints as versions of models, and names, publishes and archives those.

use super::Store;
use crate::catalog::{Catalog, ModelVersion, VersionStatus};
use crate::schema::log::Change;
use crate::schema::record;
use crate::util::error::{Error, Result};

impl Store {
    /// Makes a checkpoint the next version of `model`, which exempts it from retention and removal.
    pub fn register(&self, reference: &str, model: &str) -> Result<ModelVersion> {
        record::check_ref_part("model name", model)?;
        self.change_registry(|catalog| {
            let saved = catalog.resolve(reference)?;
            saved.held_content().map_err(|error| error.context(format!("cannot register a version of {model:?}")))?;
            if saved.damaged {
                return Err(Error::damaged(format!("cannot register {}: it is damaged", saved.record.label()))
                    .hint("choose another, or run `tensorkeep verify` if it has been repaired"));
            }
            let version = catalog.models.get(model).map_or(0, |model| model.newest_number()) + 1;
            let change =
                Change::Register { model: model.into(), version, checkpoint: saved.record.id, created: record::now() };
            Ok((Some(change), model.into(), version))
        })
    }

    /// Makes `MODEL:alias` name this version, in place of any other of its model.
    pub fn alias(&self, version: &str, alias: &str) -> Result<ModelVersion> {
        check_alias(alias)?;
        self.change_version(version, |found| {
            check_not_archived(found, "give an alias to")?;
            let change =
                Change::Alias { model: found.model.clone(), alias: alias.into(), version: Some(found.version) };
            Ok(found.aliases.iter().all(|known| known != alias).then_some(change))
        })
    }

    /// Removes the alias in `MODEL:ALIAS`, and returns the version that had it.
    pub fn unalias(&self, reference: &str) -> Result<ModelVersion> {
        self.change_version(reference, |found| {
            let word = reference.split_once(':').map(|(_, word)| word);
            let Some(alias) = found.aliases.iter().find(|alias| Some(alias.as_str()) == word) else {
                return Err(Error::invalid(format!("{reference} is a version's number, not an alias"))
                    .hint(format!("name the alias to remove, as in {}:ALIAS", found.model)));
            };
            Ok(Some(Change::Alias { model: found.model.clone(), alias: alias.clone(), version: None }))
        })
    }

    /// Freezes a version: its checkpoint can no longer be annotated. Its aliases may still move.
    pub fn publish(&self, version: &str) -> Result<ModelVersion> {
        self.change_version(version, |found| {
            check_not_archived(found, "publish")?;
            let change = Change::Publish { model: found.model.clone(), version: found.version };
            Ok((found.status != VersionStatus::Published).then_some(change))
        })
    }

    /// Takes a version out of the listings, removes its aliases, and ends its protection. Its number still resolves.
    pub fn archive(&self, version: &str) -> Result<ModelVersion> {
        self.change_version(version, |found| {
            let change = Change::Archive { model: found.model.clone(), version: found.version };
            Ok((found.status != VersionStatus::Archived).then_some(change))
        })
    }

    /// Undoes an archive, if the checkpoint is still held. The version has its status back, but not its aliases.
    pub fn unarchive(&self, version: &str) -> Result<ModelVersion> {
        self.change_version(version, |found| {
            if !found.checkpoint.held {
                let (version, checkpoint) = (found.label(), found.checkpoint.label());
                return Err(Error::not_found(format!("cannot unarchive {version}: {checkpoint} has been dropped"))
                    .hint("if another store still holds that checkpoint, pull it by its id first"));
            }
            let change = Change::Unarchive { model: found.model.clone(), version: found.version };
            Ok((found.status == VersionStatus::Archived).then_some(change))
        })
    }

    /// The versions of one model or of all: by model, and then newest first.
    pub fn versions(&self, model: Option<&str>, archived: bool) -> Result<Vec<ModelVersion>> {
        self.list(|catalog| catalog.list_versions(model, archived))?
    }

    fn change_version(
        &self,
        reference: &str,
        decide: impl Fn(&ModelVersion) -> Result<Option<Change>> + Sync,
    ) -> Result<ModelVersion> {
        self.change_registry(|catalog| {
            let found = catalog.resolve_version(reference)?;
            Ok((decide(&found)?, found.model, found.version))
        })
    }

    /// `decide` also returns the model and number of the version that it concerns.
    fn change_registry(
        &self,
        decide: impl Fn(&Catalog) -> Result<(Option<Change>, String, u64)> + Sync,
    ) -> Result<ModelVersion> {
        let (model, number) = self.context.transact(|catalog| {
            // An entry that cannot be understood may have taken the next number, or moved the alias.
            catalog.check_complete().map_err(|error| error.context("cannot change the registry"))?;
            let (change, model, number) = decide(catalog)?;
            Ok((Vec::from_iter(change), (model, number)))
        })?;
        // The storage is not read again: a failure now would make the caller repeat a change that is done.
        self.context.peek(|catalog| catalog.view_version(&model, number))
    }
}

fn check_alias(alias: &str) -> Result<()> {
    record::check_ref_part("alias", alias)?;
    // `chat:v3` or `chat:+3` naming version 5 would mislead as much as `chat:3`.
    let digits = alias.trim().trim_start_matches(['v', 'V', '+', '-', '#']);
    if !digits.is_empty() && digits.chars().all(char::is_numeric) {
        return Err(Error::invalid(format!("the alias {alias:?} looks like a version's number"))
            .hint("use a word, such as prod"));
    }
    Ok(())
}

fn check_not_archived(version: &ModelVersion, action: &str) -> Result<()> {
    match version.status {
        VersionStatus::Archived => Err(Error::conflict(format!("cannot {action} {}: it is archived", version.label()))
            .hint("undo that first, with `tensorkeep model unarchive`")),
        _ => Ok(()),
    }
}
