//! Which of the files that a script writes into a model's folder belong to the model, and which are logs or data.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::Globs;
use crate::interop::files::Stamp;
use crate::interop::reader::shards;
use crate::interop::reader::weights::USUAL_NAMES;
use crate::schema::layout::MARKER;
use crate::util::environment::names_in;
use crate::util::file_names;

/// The files of a folder, by relative path.
pub(super) type Stamps = BTreeMap<String, Stamp>;

const OTHER_FOLDERS: &str = "log logs runs wandb mlruns tensorboard tb data dataset datasets cache samples tmp temp \
    checkpoints ckpts pycache venv";
const OTHER_SUFFIXES: &str =
    "log out err tmp temp part lock pid arrow parquet feather tfrecord tfrecords sqlite db lmdb";
const TABLE_SUFFIXES: &str = "csv tsv jsonl ndjson";
/// Files with these suffixes may be data or a part of the model, so the words of their names decide.
const GENERAL_SUFFIXES: &str = "txt json npy npz pt pth pkl pickle bin h5 hdf5 safetensors gz zip tar";
const DATA_WORDS: &str = "log logs data dataset corpus train test val valid validation dev predictions preds features \
    samples batch cache cached";
const MODEL_WORDS: &str = "model weights config args tokenizer vocab label labels class classes mapping results";
/// An array file of this size is taken for data whatever its name.
const LARGE_ARRAY: u64 = 16 << 20;

/// A subfolder with more entries than this is taken for data, which also bounds the cost of a look.
const MAX_IN_SUBFOLDER: usize = 1000;

fn is_among(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|known| known == word)
}

fn is_checkpoint(name: &str) -> bool {
    name.starts_with("checkpoint-") || file_names::labelled_step_in(name).or(file_names::epoch_in(name)).is_some()
}

fn is_other_folder(name: &str) -> bool {
    is_checkpoint(name) || file_names::words(name).last().is_some_and(|word| is_among(OTHER_FOLDERS, word))
}

fn is_other_file(name: &str, size: u64) -> bool {
    let lowercase = name.to_lowercase();
    let unrotated = lowercase.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    let (stem, suffix) = if unrotated.ends_with(".log") { unrotated } else { &lowercase }
        .rsplit_once('.')
        .unwrap_or((&lowercase, "txt"));
    let has_word = |list| file_names::words(stem).iter().any(|word| is_among(list, word));
    let may_be_data = is_among(TABLE_SUFFIXES, suffix)
        || (matches!(suffix, "npy" | "npz") && size > LARGE_ARRAY)
        || (is_among(GENERAL_SUFFIXES, suffix) && has_word(DATA_WORDS));
    is_among(OTHER_SUFFIXES, suffix)
        || name.contains("tfevents")
        || (may_be_data && !has_word(MODEL_WORDS))
        || (is_checkpoint(name) && file_names::has_model_suffix(name))
}

/// Whether a file at this relative path could be a part of a model, as far as its name tells.
pub(super) fn may_belong(path: &str) -> bool {
    let (folders, name) = path.rsplit_once('/').unwrap_or(("", path));
    !path.split('/').any(|part| part.starts_with('.'))
        && !folders.split('/').any(is_other_folder)
        && !is_other_file(name, 0)
}

pub(super) fn is_shard(name: &str) -> bool {
    shards::is_shard(name)
}

/// The name without its numbers, such as `model.safetensors` for `model-00001-of-00002.safetensors`.
fn unsharded(name: &str) -> String {
    match name.split_once('-').zip(name.rsplit_once('.')).filter(|_| is_shard(name)) {
        Some(((stem, _), (_, suffix))) => format!("{stem}.{suffix}"),
        None => name.trim_end_matches(".index.json").into(),
    }
}

/// Whether libraries give this name to the weights in a model's folder, or to a shard or the index of them.
pub(super) fn is_usual_weights(name: &str) -> bool {
    USUAL_NAMES.contains(&unsharded(name).as_str())
}

/// Whether these are usual weights, and no more shards follow.
pub(super) fn ends_a_model(name: &str) -> bool {
    let numbers = file_names::stem(name).rsplit_once("-of-").filter(|_| is_shard(name));
    is_usual_weights(name) && numbers.is_none_or(|(head, count)| head.ends_with(count))
}

pub(super) fn are_shards_of_one(one: &str, other: &str) -> bool {
    let count = |name| str::rsplit_once(name, "-of-").map(|(_, count)| count);
    is_shard(one) && unsharded(one) == unsharded(other) && count(one) == count(other)
}

/// Whether `other` holds the same weights as `one`, but is cut into another number of files. Shards need an index.
pub(super) fn are_other_layouts(one: &str, other: &str) -> bool {
    unsharded(one) == unsharded(other) && !(is_shard(one) && shards::is_index(other))
}

/// The files under `folder` that could be a part of its model. A file that cannot be looked at is left out.
pub(super) fn candidates(folder: &Path, exclude: &Globs) -> Stamps {
    let mut found = Stamps::new();
    add(folder, "", exclude, &mut found, &mut { usize::MAX });
    found
}

/// Returns `false` once it has seen more entries than `room`.
fn add(directory: &Path, prefix: &str, exclude: &Globs, found: &mut Stamps, room: &mut usize) -> bool {
    for path in names_in(directory).unwrap_or_default() {
        let Some(left) = room.checked_sub(1) else { return false };
        *room = left;
        let name = path.file_name().and_then(|name| name.to_str()).filter(|name| !name.starts_with('.'));
        let Some((name, seen)) = name.filter(|_| !exclude.matches(&path)).zip(fs::metadata(&path).ok()) else {
            continue;
        };
        if seen.is_file() && !is_other_file(name, seen.len()) {
            found.insert(format!("{prefix}{name}"), Stamp::of(&seen));
        } else if seen.is_dir() && !is_other_folder(name) && !path.is_symlink() && !path.join(MARKER).exists() {
            let (mut inner, mut own_room) = (Stamps::new(), MAX_IN_SUBFOLDER);
            let room = if prefix.is_empty() { &mut own_room } else { &mut *room };
            // The library `datasets` describes what it saves in such a file.
            if !path.join("dataset_info.json").exists() && !path.join("dataset_dict.json").exists() {
                if add(&path, &format!("{prefix}{name}/"), exclude, &mut inner, room) {
                    found.append(&mut inner);
                } else if !prefix.is_empty() {
                    return false;
                }
            }
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logs_data_and_other_checkpoints_are_told_from_the_parts_of_a_model() {
        let parts = "tokenizer.json vocab.txt merges.txt spiece.model chat_template.jinja README.md LICENSE labels.csv \
            training_args.bin modeling_custom.py train.py head.pt model.onnx model.onnx.data mean.npy rng_state_1.pth \
            model-00001-of-00002.safetensors preprocessor_config.json train_results.json added_tokens.json";
        parts.split_whitespace().for_each(|name| assert!(!is_other_file(name, 100), "{name}"));
        let others = "train.log train.log.1 log.txt slurm-12.out events.out.tfevents.1.host train.jsonl metrics.csv \
            data-00000-of-00001.arrow features.npy train_data.pt epoch_3.pt checkpoint-500.pt predictions.json";
        others.split_whitespace().for_each(|name| assert!(is_other_file(name, 100), "{name}"));
        for name in ["1_Pooling", "2_Dense", "scheduler", "text_encoder_2", "onnx", "variables", "feature_extractor"] {
            assert!(!is_other_folder(name), "{name}");
        }
        for name in
            ["checkpoint-5", "checkpoint-best", "global_step10", "lightning_logs", "runs", "__pycache__", "data"]
        {
            assert!(is_other_folder(name), "{name}");
        }
    }
}
