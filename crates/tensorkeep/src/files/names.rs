//! What the usual names of checkpoint files say.

use crate::error::{Error, Result};

const TENSOR_SUFFIXES: [&str; 8] = [".pth.tar", ".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".npz", ".npy"];
const OTHER_MODEL_SUFFIXES: [&str; 8] = [".pkl", ".pickle", ".joblib", ".onnx", ".h5", ".keras", ".ubj", ".msgpack"];

const STEP_WORDS: [&str; 6] = ["step", "steps", "iter", "iteration", "checkpoint", "ckpt"];
const EPOCH_WORDS: [&str; 3] = ["epoch", "epochs", "ep"];
/// A number after one of these counts the parts of one checkpoint, or tells variants apart.
const PART_WORDS: [&str; 9] = ["of", "rank", "shard", "part", "rng", "random", "fold", "seed", "consolidated"];
/// How the names begin of files that go with a model's weights.
const COMPANIONS: [&str; 8] = ["optim", "sched", "lr_sched", "scaler", "rng", "random", "sampler", "training_args"];

fn strip_any<'a>(name: &'a str, suffixes: &[&str]) -> Option<&'a str> {
    suffixes.iter().find_map(|suffix| {
        let (stem, end) = name.split_at_checked(name.len().checked_sub(suffix.len())?)?;
        end.eq_ignore_ascii_case(suffix).then_some(stem)
    })
}

pub(crate) fn has_tensor_suffix(name: &str) -> bool {
    strip_any(name, &TENSOR_SUFFIXES).is_some()
}

pub(crate) fn has_model_suffix(name: &str) -> bool {
    stem(name) != name
}

/// The name without a suffix that models have.
pub(crate) fn stem(name: &str) -> &str {
    strip_any(name, &TENSOR_SUFFIXES).or_else(|| strip_any(name, &OTHER_MODEL_SUFFIXES)).unwrap_or(name)
}

pub(crate) fn is_companion(name: &str) -> bool {
    COMPANIONS.iter().any(|start| name.to_lowercase().starts_with(start))
}

/// Whether it says that it was written last, like `last.ckpt` or `model_final.pth`.
pub(crate) fn says_last(name: &str) -> bool {
    words(name).iter().any(|word| matches!(word.as_str(), "last" | "latest" | "final"))
}

pub(crate) fn checkpoint_name(name: &str) -> Option<String> {
    Some(stem(name).replace(char::is_control, "_").chars().take(255).collect()).filter(|name: &String| !name.is_empty())
}

/// The runs of letters and of digits in a name's stem.
fn words(name: &str) -> Vec<String> {
    let letters: Vec<char> = stem(name).to_lowercase().chars().collect();
    let kind = |c: &char| (c.is_ascii_digit(), c.is_alphabetic());
    let runs = letters.chunk_by(|one, other| kind(one) == kind(other));
    runs.filter(|run| kind(&run[0]) != (false, false)).map(String::from_iter).collect()
}

fn number_after(name: &str, labels: &[&str]) -> Option<u64> {
    let words = words(name);
    let number = |pair: &[String]| pair[1].parse::<i64>().ok().filter(|_| labels.contains(&pair[0].as_str()));
    // The earlier label wins, so that `checkpoint-3-step-500` is at step 500.
    let numbers =
        words.windows(2).filter_map(|pair| Some((labels.iter().position(|label| *label == pair[0]), number(pair)?)));
    numbers.min().map(|(_, number)| number as u64)
}

pub(crate) fn epoch_in(name: &str) -> Option<u64> {
    number_after(name, &EPOCH_WORDS)
}

/// The step that follows a word for it, as in `checkpoint-500` and `epoch=1-step=500.ckpt`.
pub(crate) fn labelled_step_in(name: &str) -> Option<u64> {
    number_after(name, &STEP_WORDS).filter(|_| !words(name).iter().any(|word| word == "of"))
}

/// Also the number that ends a model file's stem, as in `model-500.pth` but not `resnet50.pth`.
pub(crate) fn step_in(name: &str) -> Option<u64> {
    labelled_step_in(name).or_else(|| {
        let last = stem(name).rsplit(['-', '_']).next()?;
        let is_other = |word: &String| PART_WORDS.contains(&word.as_str());
        let last_label = words(name).into_iter().rev().nth(1).unwrap_or_default();
        // Numbered arrays are the parts of something, such as a joblib dump.
        let is_step = has_model_suffix(name)
            && !name.ends_with(".npy")
            && last.bytes().all(|byte| byte.is_ascii_digit())
            && !EPOCH_WORDS.contains(&last_label.as_str())
            && !words(name).iter().any(is_other);
        last.parse::<i64>().ok().filter(|_| is_step).map(|step| step as u64)
    })
}

/// Fails unless joining `path` to a directory stays inside it.
pub(crate) fn check_relative(path: &str) -> Result<()> {
    if path.contains('\0') || path.split('/').any(|part| matches!(part, "" | "." | "..")) {
        return Err(Error::damaged(format!("the file name {path:?} is not a plain relative path")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_are_read_from_the_usual_names() {
        let at_500 = "model-500.pth model_0000500.PT 500.pt checkpoint-500 global_step500 epoch=1-step=500.ckpt \
            epoch=1-step=500-v2.ckpt step=500-val_loss=0.25.ckpt iter_500.pth checkpoint_500.pth.tar 模型-500.pt \
            checkpoint-3-step-500.pt resnet50_500.joblib";
        at_500.split_whitespace().for_each(|name| assert_eq!(step_in(name), Some(500), "{name}"));
    }

    #[test]
    fn other_numbers_are_no_steps() {
        let without = "resnet50.pth model-00001-of-00002.safetensors checkpoint-00001-of-00002.bin rng_state_0.pth \
            epoch_3.pth epoch=3.ckpt loss-0.25.pt llama-3 a.pkl_01.npy last-v1.ckpt model-99999999999999999999.pt .pt";
        without.split_whitespace().for_each(|name| assert_eq!(step_in(name), None, "{name}"));
    }

    #[test]
    fn paths_that_lead_outside_are_refused() {
        for path in ["", "/etc/x", "../x", "a/../../x", "a//b", ".", "a/", "a\0"] {
            assert!(check_relative(path).is_err(), "{path:?}");
        }
        assert!(check_relative("a/..b/c d.pt").is_ok());
    }
}
