//! Copies the annotation and the rules that a user has given a run to another store. The later edit wins.

use crate::catalog::Catalog;
use crate::schema::log::{Change, RunAnnotation, RunRules};

#[derive(Default)]
pub(crate) struct RunEdits {
    run: String,
    annotation: Option<RunAnnotation>,
    rules: Option<RunRules>,
}

impl RunEdits {
    pub fn of(catalog: &Catalog, name: &str) -> Self {
        let Some(run) = catalog.runs.get(name) else { return Self::default() };
        let rules = run.pruned.as_ref().map(|pruned| pruned.rules.clone());
        Self { run: name.into(), annotation: run.annotation.clone(), rules }
    }

    /// A push of one checkpoint must not change what the other store keeps.
    pub fn without_rules(self) -> Self {
        Self { rules: None, ..self }
    }

    pub fn changes_for(&self, catalog: &Catalog) -> impl Iterator<Item = Change> {
        let (there, run) = (Self::of(catalog, &self.run), || self.run.clone());
        let annotation = self.annotation.clone().filter(|own| Some(own.time) > there.annotation.map(|it| it.time));
        let rules = self.rules.clone().filter(|own| Some(own.time) > there.rules.map(|it| it.time));
        let annotating = annotation.map(|annotation| Change::AnnotateRun { run: run(), annotation });
        annotating.into_iter().chain(rules.map(|rules| Change::Keep { run: run(), rules: Box::new(rules) }))
    }
}
