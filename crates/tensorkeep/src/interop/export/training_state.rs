//! Tells what only training needs from the rest of a tree: optimizers, schedulers, random streams and loaders.

use crate::tree::{Tagged, Value};

/// The entry in which the trainer integrations keep what they need for themselves.
pub(crate) const OWN_ENTRY: &str = "tensorkeep";

/// The usual names of such entries. `scaler` and `opt` are not among them, since those may belong to the model.
const NAMES: &str = "optimizer optimizers optimizer_state optimizer_states optimizer_state_dict opt_state lr_scheduler \
    lr_schedulers scheduler_state_dict rng rngs rng_state rng_states cuda_rng_state random_state random_states";

/// The keys of the state dicts of torch's optimizers, schedulers and `GradScaler`, and of NumPy's generators.
const STATE_KEYS: [&[&str]; 5] = [
    &["state", "param_groups"],
    &["last_epoch", "_last_lr"],
    &["last_epoch", "base_lrs"],
    &["scale", "_growth_tracker"],
    &["bit_generator", "state"],
];

/// Deeper than this lie the tensors of a model, which are not looked at.
const DEPTH: usize = 2;

/// The tree without its training state, if it has any.
pub(super) fn without_training_state(tree: &Value) -> Option<Value> {
    let mut pruned = tree.clone();
    let is_of_lightning = tree.get("pytorch-lightning_version").is_some();
    let is_unneeded = |name: &str| name == OWN_ENTRY || (is_of_lightning && matches!(name, "loops" | "callbacks"));
    prune(&mut pruned, DEPTH, &is_unneeded).then_some(pruned)
}

/// Returns whether it has left anything out.
fn prune(value: &mut Value, depth: usize, is_unneeded: &dyn Fn(&str) -> bool) -> bool {
    let entries = match value {
        Value::Tagged(tagged) => return !is_state_dict(tagged) && prune(&mut tagged.value, depth, is_unneeded),
        Value::Dict(entries) if depth > 0 => entries,
        _ => return false,
    };
    let (before, mut has_changed) = (entries.len(), false);
    entries.retain_mut(|(key, item)| {
        let name = key.path_step();
        let is_named = depth == DEPTH && (is_unneeded(&name) || NAMES.split_whitespace().any(|known| known == name));
        if is_named || is_training_state(item) {
            return false;
        }
        has_changed |= prune(item, depth - 1, &|_| false);
        true
    });
    has_changed || entries.len() < before
}

fn is_state_dict(tagged: &Tagged) -> bool {
    tagged.tag == "state" || (tagged.tag == "ordered_dict" && tagged.attrs.contains_key("attributes"))
}

fn is_training_state(value: &Value) -> bool {
    match value {
        // A `Checkpointer` marks the state of loaders and generators.
        Value::Tagged(tagged) if tagged.tag == "state" && tagged.attrs.contains_key("training") => true,
        Value::Tagged(tagged) => tagged.attrs.contains_key("optimizer") || is_training_state(&tagged.value),
        Value::List(items) | Value::Tuple(items) => !items.is_empty() && items.iter().all(is_training_state),
        Value::Dict(entries) => {
            let has = |name: &&str| entries.iter().any(|(key, _)| matches!(key, Value::Str(key) if key == name));
            STATE_KEYS.iter().any(|keys| keys.iter().all(has))
        }
        _ => false,
    }
}
