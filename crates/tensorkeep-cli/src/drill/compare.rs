//! Finds where two trials part.

use tensorkeep::{OpenedSource, Result, SourceName, Store, Verdict};

use super::trial::{Observations, Step, Trial};

/// Observations under this name are of models and optimizers, which matter even if nothing saved depends on them.
pub const UNREGISTERED: &str = "unregistered/";

/// How two trials differ at one step.
#[derive(Default)]
pub struct Difference {
    pub step: u64,
    pub paths: Vec<String>,
    /// The greatest absolute difference between two numbers of a tensor.
    pub largest: f64,
    /// The observations that differed as the step began. They are causes, where the rest may be effects.
    pub observed: Vec<String>,
}

/// The difference at each step that both trials reached, in order.
pub fn compare(one: &Trial, other: &Trial) -> Result<Vec<Difference>> {
    let mut differences: Vec<Difference> = Vec::new();
    for step in &one.steps {
        let is_same_step = |twin: &&Step| (twin.step, twin.rank, &twin.prefix) == (step.step, step.rank, &step.prefix);
        let Some(twin) = other.steps.iter().find(is_same_step) else { continue };
        let known = differences.pop_if(|last| last.step == step.step);
        let mut difference = known.unwrap_or(Difference { step: step.step, ..Difference::default() });
        if let Some((left, right)) = open(one, step)?.zip(open(other, twin)?) {
            let diff = left.diff(&right)?;
            let tensors = diff.tensors.into_iter().filter(|tensor| tensor.verdict != Verdict::Identical);
            for tensor in tensors {
                difference.largest = difference.largest.max(tensor.distance.map_or(0.0, |distance| distance.max_abs));
                difference.paths.push(format!("{}{}", step.prefix, tensor.path));
            }
            difference.paths.extend(diff.values.into_iter().map(|value| format!("{}{}", step.prefix, value.path)));
        }
        let at_end = differing(&step.after, &twin.after);
        add_new(&mut difference.paths, at_end.iter().filter(|name| name.starts_with(UNREGISTERED)));
        // A loop that never calls a torch module is observed only at the end of each step.
        let at_start = if step.before.is_empty() { at_end } else { differing(&step.before, &twin.before) };
        add_new(&mut difference.observed, &at_start);
        differences.push(difference);
    }
    Ok(differences)
}

fn open(trial: &Trial, step: &Step) -> Result<Option<OpenedSource>> {
    let Some((store, id)) = &step.checkpoint else { return Ok(None) };
    Store::open(trial.directory.join(store))?.open_source(SourceName::Ref(id.clone())).map(Some)
}

/// A variable that only one of them has yet is left over from the step before.
fn differing(one: &Observations, other: &Observations) -> Vec<String> {
    let differs = |(name, digest): &(&String, &String)| other.get(*name).is_some_and(|other| other != *digest);
    one.iter().filter(differs).map(|(name, _)| name.clone()).collect()
}

fn add_new<'a>(known: &mut Vec<String>, names: impl IntoIterator<Item = &'a String>) {
    for name in names {
        if !known.contains(name) {
            known.push(name.clone());
        }
    }
}
